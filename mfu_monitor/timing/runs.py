"""Times repeated calls of a function on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from mfu_monitor.timing.clock import EventClock, clock_for

_POLL_S = 0.001


class Runs(NamedTuple):
    seconds: list[float]
    host_bound: bool  # whether the device mostly stood waiting for the calls to launch their work


def time_runs(
    fn: Callable[[], object],
    device: torch.device,
    repeats: int,
    *,
    warmup: int = 0,
    flush: torch.Tensor | None = None,
    while_busy: Callable[[], None] | None = None,
) -> Runs:
    """All calls are queued before any is read. Zeroing `flush` empties the cache before each."""
    clock = clock_for(device)
    marks, launches = [], []
    for _ in range(warmup + repeats):
        if flush is not None:
            flush.zero_()
        start, began = clock.mark(), time.perf_counter()
        fn()
        launch_s = time.perf_counter() - began
        marks.append((start, clock.mark()))
        # A launch that the device was too busy to notice costs the sample nothing.
        launches.append(launch_s if clock.is_ready(start) else 0.0)
    _, last_end = marks[-1]
    if while_busy:
        while_busy()
        while not clock.is_ready(last_end):
            time.sleep(_POLL_S)
            while_busy()
    clock.wait(last_end)
    seconds = [clock.seconds(start, end) for start, end in marks[warmup:]]
    waited = statistics.median(launches[warmup:]) > 0.25 * statistics.median(seconds)
    return Runs(seconds, waited and isinstance(clock, EventClock))


def flush_buffer(device: torch.device) -> torch.Tensor | None:
    """Four times the device's L2: writing it empties the cache, and lasts while the host queues the next call.

    A CPU's caches are left warm.
    """
    if device.type == "cpu":
        return None
    read = getattr(torch.get_device_module(device), "get_device_properties", None)
    l2_bytes = getattr(read(device), "L2_cache_size", 0) if read else 0
    # Torch does not report the 256 MiB cache behind an AMD card's L2, nor any cache of some devices.
    size = 256 * 2**20 if torch.version.hip or not l2_bytes else 4 * l2_bytes
    return torch.empty(size // 4, dtype=torch.int32, device=device)


def as_cuda_graph(fn: Callable[[], object], calls: int) -> Callable[[], None]:
    """One launch that does the work of `calls` calls."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fn()  # libraries set themselves up for each stream, which capture forbids
    stream.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(calls):
            fn()
    return graph.replay
