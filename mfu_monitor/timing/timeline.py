"""Cuts a device's timeline into batches, each with the wait before it, and the stretches that are left out.

    end of batch 1 ... gap (validation) ... | wait | batch 2 ... pause ... | end of batch 2
                                          since  start                    end

Only marks are taken while training goes on. They are read once the device has passed them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import Struct

from mfu_monitor.schema.records import Outside
from mfu_monitor.timing.clock import Clock


class _Pause(NamedTuple):
    cause: str
    begin: Any
    end: Any
    in_batch: bool


class _Gap(NamedTuple):
    cause: str
    begin: Any
    end: Any
    pauses: tuple[_Pause, ...]  # which keep their own causes


class Span(Struct, frozen=True, gc=False):
    """The marks of one batch. Its time runs from `since`, the end of the batch or gap before, to `end`."""

    since: Any
    start: Any
    end: Any
    pauses: tuple[_Pause, ...]
    gaps: tuple[_Gap, ...]  # before `since`
    fetch_s: float | None  # the host's time in a loader between `since` and `start`, if it was in one
    waits: tuple[tuple[Any, Any], ...]  # the marks around each fetch between `start` and `end`


class Timeline:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        # What is known of the span of the batch that is running, or comes next.
        self._since = clock.mark()
        self._start: Any = None
        self._pauses: tuple[_Pause, ...] = ()
        self._gaps: tuple[_Gap, ...] = ()
        self._fetch_s: float | None = None
        self._waits: tuple[tuple[Any, Any], ...] = ()
        self._paused_at: Any = None
        self._paused_for = ""
        self._depth = 0

    @property
    def is_paused(self) -> bool:
        return self._depth > 0

    def fetched(self, seconds: float) -> None:
        """The host has just spent so long on getting a batch."""
        if self._start is None and not self._depth:
            self._fetch_s = (self._fetch_s or 0.0) + seconds

    def fetched_in_batch(self, began: Any) -> None:
        """Notes a fetch in the middle of a batch. From `began` to a mark taken now, the device has nothing to do."""
        self._waits += ((began, self.clock.mark()),)

    def start_batch(self) -> None:
        self._start = self.clock.arrival()

    def end_batch(self) -> Span:
        end = self.clock.mark()
        span = Span(self._since, self._start, end, self._pauses, self._gaps, self._fetch_s, self._waits)
        self._since = end
        self._start = self._fetch_s = None
        self._pauses = self._gaps = self._waits = ()
        return span

    def abandon_batch(self, cause: str) -> None:
        self._start = None
        self._waits = ()
        self.skip_gap(cause)

    def skip_gap(self, cause: str) -> None:
        """Leaves out the time since the last batch ended."""
        if self._start is None:
            end = self.clock.mark()
            self._gaps += (_Gap(cause, self._since, end, self._pauses),)
            self._since = end
            self._pauses = ()
            self._fetch_s = None
            if self._depth:
                self._paused_at = end

    def pause(self, cause: str) -> None:
        self._depth += 1
        if self._depth == 1:
            self._paused_at = self.clock.mark()
            self._paused_for = cause

    def resume(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            in_batch = self._start is not None
            self._pauses += (_Pause(self._paused_for, self._paused_at, self.clock.mark(), in_batch),)

    def read(self, span: Span) -> tuple[float, float, Outside]:
        """A finished span's time, the part of it before the batch started, and what was left out.

        Read each once, in order.
        """
        outside = self._outside(span.gaps, span.pauses) if span.gaps or span.pauses else ()
        total, waited = self.clock.read_batch(span.since, span.start, span.end)
        for pause in span.pauses:
            paused = self.clock.seconds(pause.begin, pause.end)
            total -= paused
            if not pause.in_batch:
                waited -= paused
        return total, 0.0 if waited < 0 else total if waited > total else waited, outside

    def _outside(self, gaps: tuple[_Gap, ...], pauses: tuple[_Pause, ...]) -> Outside:
        outside = [(pause.cause, self.clock.seconds(pause.begin, pause.end)) for pause in pauses]
        for gap in gaps:
            inside = self._outside((), gap.pauses)
            rest = self.clock.seconds(gap.begin, gap.end) - sum(seconds for _, seconds in inside)
            outside += [*inside, (gap.cause, max(rest, 0.0))]
        return tuple(outside)

    def read_rest(self, cause: str) -> Outside:
        """At the end of a run: what was left out after its last batch. This waits for the device."""
        if self._pauses:
            self.abandon_batch(cause)
        gaps, self._gaps = self._gaps, ()
        if gaps:
            self.clock.wait(gaps[-1].end)
        return self._outside(gaps, ())
