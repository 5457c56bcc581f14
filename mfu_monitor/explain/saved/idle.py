"""Finds when the device of a saved trace has nothing to do, and what the host does then. Times are in microseconds."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mfu_monitor.explain.profile import Spent
from mfu_monitor.explain.saved.events import end_of, is_driver_call
from mfu_monitor.explain.trace import Event, Trace

_LONGEST_PAUSE = 100.0  # a device that has a kernel in its queue starts it well within this
_WAITING = re.compile(r"Synchronize|Memcpy")


class Span(NamedTuple):
    start: float
    end: float
    queued: float = math.inf  # when the host had launched this kernel, or the one that ends this gap


def spans_of(spent: Iterable[Spent]) -> Iterator[Span]:
    return (Span(one.stretch.start, one.stretch.end) for one in spent)


def device_spans(kernels: list[Event], events: list[Event]) -> Iterator[Span]:
    launched = {call["args"].get("correlation"): end_of(call) for call in events if is_driver_call(call)}
    for kernel in kernels:
        yield Span(
            kernel["ts"], end_of(kernel), launched.get(kernel["args"].get("correlation", -1), math.inf)
        )


def gaps_between(spans: Iterable[Span]) -> list[Span]:
    """Returns the times that no span covers, in order. The first and the last are endless."""
    gaps, reached = [], -math.inf
    for span in sorted(spans):
        if span.start > reached:
            gaps.append(Span(reached, span.start, span.queued))
        reached = max(reached, span.end)
    return [*gaps, Span(reached, math.inf)]


def is_held_up(gap: Span) -> bool:
    """Whether the next kernel had been launched before the gap began, which clears the host."""
    return gap.queued < gap.start and gap.end - gap.start > _LONGEST_PAUSE


def weight_at(trace: Trace, moment: float) -> float:
    batch, _ = trace.place(moment)
    return trace.recording.weights[batch] if batch >= 0 else 0.0


class Idle:
    """The times in which the device has nothing to do."""

    def __init__(self, trace: Trace, gaps: list[Span]) -> None:
        self._trace, self._gaps = trace, gaps
        self._starts, self._ends = [gap.start for gap in gaps], [gap.end for gap in gaps]

    def seconds_in(self, event: Event) -> float:
        """What the idle time during an event on the host adds to one step."""
        start, end = event["ts"], end_of(event)
        gaps = self._gaps[bisect_right(self._ends, start) : bisect_left(self._starts, end)]
        idle: float = sum(min(gap.end, end) - max(gap.start, start) for gap in gaps)
        return weight_at(self._trace, (start + end) / 2) * idle / 1e6


def idle_in_the_driver(events: list[Event], idle: Idle) -> dict[str, float]:
    """Returns the idle seconds by call, of calls that take a millisecond. Starting CUDA takes seconds."""
    found: dict[str, float] = defaultdict(float)
    for call in events:
        if call["dur"] > 1000 and is_driver_call(call) and not _WAITING.search(call["name"]):
            found[call["name"]] += idle.seconds_in(call)
    return found
