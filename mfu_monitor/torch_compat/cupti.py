"""Detaches CUPTI, NVIDIA's tracing library, as the profiler stops. Left attached, it slows every later launch.

The profiler does this only if TEARDOWN_CUPTI is 1. It then starts a thread, which has CUPTI finalised during the next
call to CUDA's runtime, and ends. Until that call, a new trace would be cut off by it, and the process could not exit.
So we make such calls until the thread is gone.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_VARIABLE = "TEARDOWN_CUPTI"
_SAFE_FROM = (12, 6)  # before it, attaching again crashes a process that has CUDA graphs
_PATIENCE_S = 2.0  # for a new thread that is another's


def will_detach() -> bool:
    """The user's own setting holds, and so does the one that torch makes for CUDA graphs."""
    if not torch.version.cuda:
        return False
    if _VARIABLE in os.environ:
        return os.environ[_VARIABLE] == "1"
    return tuple(map(int, torch.version.cuda.split(".")[:2])) >= _SAFE_FROM


@contextmanager
def detached_afterwards(call_runtime: Callable[[], None]) -> Iterator[None]:
    """Stop the profiler inside. The variable is not set as it starts, where it would end the new trace at once."""
    if not will_detach():
        yield
        return
    was_set = _VARIABLE in os.environ
    before = _threads()
    try:
        os.environ[_VARIABLE] = "1"
        yield
        started = _threads() - before
        deadline = time.monotonic() + (_PATIENCE_S if before else 0.2)
        while (started & _threads() or not before) and time.monotonic() < deadline:
            time.sleep(0.002)
            call_runtime()
    finally:
        if not was_set:
            os.environ.pop(_VARIABLE, None)


def _threads() -> set[str]:
    """Those of the whole process, or none on a system that does not list them."""
    try:
        return set(os.listdir("/proc/self/task"))
    except OSError:
        return set()
