"""Reads from a trace what the host did in a step: how long it worked, and where it waited for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mfu_monitor.explain.trace import Operator, Trace

_LONGEST_LAUNCH_US = 100.0  # a call to the driver that takes longer is waiting, as for room in the queue
_ALLOCATING = ("cudaMalloc", "cudaFree", "hipMalloc", "hipFree", "cuMemMap", "cuMemUnmap", "cuMemCreate")
LOADER = "enumerate(DataLoader)#"


class HostWork(NamedTuple):
    """Times are of one step under the profiler."""

    busy_s: float = 0.0  # in the batches, without its waits
    # How many times as long that is as without the profiler, which records shapes: at least, likely and at most.
    slowed_by: tuple[float, float, float] = (2.1, 2.4, 2.85)
    allocating_s: float = 0.0  # in the driver, for memory that the allocator's cache did not have
    has_loader: bool = False
    loader_has_workers: bool = False


def host_work(trace: Trace) -> HostWork:
    syncs = set(trace.syncs)
    waits = [
        (call.start, call.end - call.start)
        for call in trace.driver_calls
        if call in syncs or call.end - call.start > _LONGEST_LAUNCH_US
    ]
    allocations = [(c.start, c.end - c.start) for c in trace.driver_calls if c.name in _ALLOCATING]
    batches = [((start + end) / 2, end - start) for start, end in trace.batches]
    loaders = [event["name"] for event in trace.annotations if event["name"].startswith(LOADER)]
    return HostWork(
        busy_s=max(0.0, _in_batches_s(trace, batches) - _in_batches_s(trace, waits)),
        allocating_s=_in_batches_s(trace, allocations),
        has_loader=bool(loaders),
        loader_has_workers=any("MultiProcessing" in name for name in loaders),
    )


def _in_batches_s(trace: Trace, spans: Iterable[tuple[float, float]]) -> float:
    """Takes a moment within each span, and its microseconds."""
    places = [(*trace.place(moment), us) for moment, us in spans]
    weights = trace.recording.weights
    return sum(weights[batch] * us / 1e6 for batch, outside, us in places if batch >= 0 and not outside)


def updates_between_batches(trace: Trace) -> float:
    """The host's time in an optimizer that steps outside the monitored block."""
    places = [(*trace.place(start), duration) for start, duration in trace.updates]
    weights = (1.0,) if trace.recording.last_batch_only else trace.recording.weights
    return sum(weights[batch] * us / 1e6 for batch, outside, us in places if outside and batch >= 0)


def syncs_by_operator(trace: Trace) -> dict[str, float]:
    found: dict[str, float] = defaultdict(float)
    for sync in trace.syncs:
        batch, _ = trace.place(sync.start)
        if batch >= 0 and trace.recording.weights[batch]:
            found[_caller(sync)] += trace.recording.weights[batch]
    return dict(found)


def _caller(sync: Operator) -> str:
    callers = [operator.name for operator in sync.lineage() if operator.is_kernel]
    return callers[-1] if callers else sync.name
