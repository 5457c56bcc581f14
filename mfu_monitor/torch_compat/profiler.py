"""Tells when a torch profiler is running or about to start, for which torch has no public API.

All of torch's profilers share one global state, so a second one that starts or stops spoils the first one's trace.
"""

from __future__ import annotations

import gc
from collections.abc import Callable

import torch
from torch.autograd import profiler as backend

from mfu_monitor.torch_compat.patching import Patches

# Every profiler of torch's calls one of these before it touches the shared state.
_ENTRIES = ("_prepare_profiler", "_run_on_profiler_start")


def any_is_active() -> bool:
    if torch.autograd._profiler_enabled():
        return True
    # One that is warming up, or on another thread, sets no flag that we could read.
    return any(
        type(found) is backend.profile and getattr(found, "entered", False) and found.kineto_results is None
        for found in gc.get_referrers(backend.profile)
    )


def before_any_starts(patches: Patches, action: Callable[[], object]) -> None:
    for name in _ENTRIES:
        if name in vars(backend):
            patches.before(backend, name, action)
