"""Cuts a device's timeline into batches, each with the wait that came before it."""

from __future__ import annotations

from typing import Any, NamedTuple

from mfu_monitor.timing.clock import Clock


class Span(NamedTuple):
    """The marks of one batch. Its time runs from `since`, the end of the batch before, to `end`."""

    since: Any
    start: Any
    end: Any
    pauses: tuple[tuple[Any, Any, bool], ...]  # from, to, and whether the batch had started


class Timeline:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._since = clock.mark()
        self._start: Any = None
        self._pauses: list[tuple[Any, Any, bool]] = []
        self._paused_at: Any = None
        self._depth = 0

    @property
    def is_paused(self) -> bool:
        return self._depth > 0

    def start_batch(self) -> None:
        self._start = self.clock.arrival()

    def end_batch(self) -> Span:
        span = Span(self._since, self._start, self.clock.mark(), tuple(self._pauses))
        self._since, self._start = span.end, None
        self._pauses.clear()
        return span

    def abandon_batch(self) -> None:
        """A batch that did not finish leaves neither work nor time behind."""
        self._start = None
        self.skip_gap()

    def skip_gap(self) -> None:
        """Leave out the time since the last batch ended."""
        if self._start is None:
            self._since = self.clock.mark()
            self._pauses.clear()
            if self._depth:
                self._paused_at = self._since

    def pause(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._paused_at = self.clock.mark()

    def resume(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._pauses.append((self._paused_at, self.clock.mark(), self._start is not None))

    def read(self, span: Span) -> tuple[float, float]:
        """A finished span's time, and how much of it passed before the batch started. Read each once, in order."""
        seconds = self.clock.seconds
        total, waited = seconds(span.since, span.end), self.clock.idle_seconds(span.since, span.start)
        for begin, end, in_batch in span.pauses:
            paused = seconds(begin, end)
            total -= paused
            if not in_batch:
                waited -= paused
        self.clock.recycle(span.since)
        return total, min(max(waited, 0.0), total)
