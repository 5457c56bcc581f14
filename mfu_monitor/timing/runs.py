"""Times repeated calls of a function on a device."""

from __future__ import annotations

from collections.abc import Callable

import torch

from mfu_monitor.timing.clock import clock_for


def time_runs(
    fn: Callable[[], object], device: torch.device, repeats: int, flush: torch.Tensor | None = None
) -> list[float]:
    """Seconds of each call. All are queued before any is read; zeroing `flush` empties the cache between."""
    clock = clock_for(device)
    marks = []
    for _ in range(repeats):
        if flush is not None:
            flush.zero_()
        start = clock.mark()
        fn()
        marks.append((start, clock.mark()))
    clock.wait(marks[-1][1])
    return [clock.seconds(start, end) for start, end in marks]


def flush_buffer(device: torch.device) -> torch.Tensor | None:
    """Twice the device's L2, so that writing it leaves nothing else there. A CPU's caches are left warm."""
    if device.type == "cpu":
        return None
    read = getattr(torch.get_device_module(device), "get_device_properties", None)
    l2_bytes = getattr(read(device), "L2_cache_size", 0) if read else 0
    return torch.empty((2 * l2_bytes or 256 * 2**20) // 4, dtype=torch.int32, device=device)
