"""Cuts a device's timeline into batches, each with the wait before it, and the stretches that are left out."""

from __future__ import annotations

from typing import Any, NamedTuple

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


class Span(NamedTuple):
    """The marks of one batch. Its time runs from `since`, the end of the batch before, to `end`."""

    since: Any
    start: Any
    end: Any
    pauses: tuple[_Pause, ...]
    gaps: tuple[_Gap, ...]  # before `since`


class Timeline:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._since = clock.mark()
        self._start: Any = None
        self._pauses: tuple[_Pause, ...] = ()
        self._gaps: tuple[_Gap, ...] = ()
        self._paused_at: Any = None
        self._paused_for = ""
        self._depth = 0

    @property
    def is_paused(self) -> bool:
        return self._depth > 0

    def start_batch(self) -> None:
        self._start = self.clock.arrival()

    def end_batch(self) -> Span:
        span = Span(self._since, self._start, self.clock.mark(), self._pauses, self._gaps)
        self._since, self._start, self._pauses, self._gaps = span.end, None, (), ()
        return span

    def abandon_batch(self, cause: str) -> None:
        """A batch that did not finish leaves neither work nor step time behind."""
        self._start = None
        self.skip_gap(cause)

    def skip_gap(self, cause: str) -> None:
        """Leave out the time since the last batch ended."""
        if self._start is None:
            gap = _Gap(cause, self._since, self.clock.mark(), self._pauses)
            self._since, self._pauses, self._gaps = gap.end, (), (*self._gaps, gap)
            if self._depth:
                self._paused_at = self._since

    def pause(self, cause: str) -> None:
        self._depth += 1
        if self._depth == 1:
            self._paused_at, self._paused_for = self.clock.mark(), cause

    def resume(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._pauses += (
                _Pause(self._paused_for, self._paused_at, self.clock.mark(), self._start is not None),
            )

    def read(self, span: Span) -> tuple[float, float]:
        """A finished span's time, and how much of it passed before the batch started. Read each once, in order."""
        seconds = self.clock.seconds
        total, waited = seconds(span.since, span.end), self.clock.idle_seconds(span.since, span.start)
        for _, begin, end, in_batch in span.pauses:
            paused = seconds(begin, end)
            total -= paused
            if not in_batch:
                waited -= paused
        self.clock.recycle(span.since)
        return total, min(max(waited, 0.0), total)

    def read_outside(self, span: Span) -> Outside:
        """What was left out before and in a finished span. Read this first."""
        return self._read_outside(span.gaps, span.pauses) if span.gaps or span.pauses else ()

    def _read_outside(self, gaps: tuple[_Gap, ...], pauses: tuple[_Pause, ...]) -> Outside:
        outside = [(pause.cause, self.clock.seconds(pause.begin, pause.end)) for pause in pauses]
        for gap in gaps:
            inside = self._read_outside((), gap.pauses)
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
        return self._read_outside(gaps, ())
