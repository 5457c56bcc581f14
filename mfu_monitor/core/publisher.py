"""Hands rows and notes to the sinks, the header first. A sink that fails costs one warning."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from mfu_monitor.core.protocols import Note, Sink
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import Header, Row, RunWarning
from mfu_monitor.schema.summary import Summary


class Publisher:
    def __init__(self, sinks: Sequence[Sink], header: Callable[[], Header], warn_once: WarnOnce) -> None:
        self._sinks = sinks
        self._header = header
        self._warn_once = warn_once
        self._early_notes: list[Note] | None = []  # until the first row, when the header is known
        # Kept for each sink, so that Ctrl-C inside one costs the others no row.
        self._unsent: list[list[Row]] = [[] for _ in sinks]
        warn_once.listen(lambda message: self.note(RunWarning(message=message, time=round(time.time(), 3))))

    def write(self, rows: Sequence[Row]) -> None:
        for unsent in self._unsent:
            unsent += rows
        if (notes := self._early_notes) is not None:
            notes.insert(0, self._header())
            while notes:
                self._send(notes.pop(0))
            self._early_notes = None
        for index, sink in enumerate(self._sinks):
            unsent, self._unsent[index] = self._unsent[index], []
            if unsent:
                self._call(sink, "rows", sink.write, unsent)

    def note(self, note: Note) -> None:
        if (notes := self._early_notes) is not None:
            notes.append(note)
        else:
            self._send(note)

    def _send(self, note: Note) -> None:
        for sink in self._sinks:
            self._call(sink, type(note).__name__.lower(), sink.note, note)

    def interim(self, summary: Summary) -> None:
        if self._early_notes is None:
            for sink in self._sinks:
                self._call(sink, "summary", sink.interim, summary)

    def flush(self) -> None:
        if any(self._unsent):
            self.write([])
        for sink in self._sinks:
            self._call(sink, "last rows", sink.flush)

    def close(self) -> None:
        self._warn_once.listen(None)
        for sink in self._sinks:
            self._call(sink, "end of the run", sink.close)

    def _call(self, sink: Sink, what: str, method: Callable[..., None], *args: object) -> None:
        try:
            method(*args)
        except ours() as error:  # the next call may work: a server can come back
            self._warn_once(f"sink {sink.name}", f"{sink.name} failed to take the {what} ({describe(error)})")
