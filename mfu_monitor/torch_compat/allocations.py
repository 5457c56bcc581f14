"""Records of single allocations, which torch gives only through private APIs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def requested_bytes(device: torch.device) -> Callable[[], int] | None:
    """Gives a function for all the bytes that have been asked of the device's allocator, if it keeps that sum."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    index = torch.cuda.current_device() if device.index is None else device.index
    return lambda: torch._C._cuda_memoryStats(index)["requested_bytes"]["all"]["allocated"]


def cpu_peak_bytes(fn: Callable[[], object]) -> int | None:
    """The CPU's allocator keeps no statistics, but it tells a profiler of each allocation and release."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fn()
    results: Any = profile.kineto_results
    events = sorted((e for e in results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=None)


@contextmanager
def memory_snapshot(path: Path) -> Iterator[None]:
    """Records CUDA allocations. The file is written after running out of memory too, when it matters most."""
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(max_entries=200_000, stacks="python")
    try:
        yield
    finally:
        try:
            torch.cuda.memory._dump_snapshot(str(path))
        finally:
            torch.cuda.memory._record_memory_history(None)
