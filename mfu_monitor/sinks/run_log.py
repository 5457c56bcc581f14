"""The run log: JSON Lines, appended to as the run goes on. docs/formats.md describes it."""

from __future__ import annotations

import dataclasses
import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from mfu_monitor.core.protocols import Note, Sink
from mfu_monitor.core.rows import weights_of
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import Header, Row
from mfu_monitor.schema.run_log import FORMAT, RECORDS, VERSION

_ENCODER = msgspec.json.Encoder(enc_hook=float)  # ten times as fast as `json`; the hook is for NumPy


class RunLogSink(Sink):
    """It never overwrites: a second run, or a resumed one, adds its own header and steps."""

    name = "the run log"

    def __init__(self, path: Path, warn_once: WarnOnce) -> None:
        self._path = path
        self._warn_once = warn_once
        self._file: io.FileIO | None = None
        self._is_closed = False

    def write(self, rows: Sequence[Row]) -> None:
        now = round(time.time(), 3)
        records = [{"type": "step", "step": r.step, "kind": r.kind, "time": now, **r.metrics} for r in rows]
        for record, row in zip(records, rows, strict=True):
            if row.work.generation_s or row.work.estimated_flops:
                record |= weights_of(row.work)
        self._append(records)

    def note(self, note: Note) -> None:
        name = next(name for name, kind in RECORDS.items() if isinstance(note, kind))
        record: dict[str, Any] = {"type": name}
        if isinstance(note, Header):
            record |= {"format": FORMAT, "version": VERSION}
        record |= dataclasses.asdict(note)
        record.pop("explanation", None)  # of a summary: it has a record of its own
        self._append([record])

    def _append(self, records: list[dict[str, Any]]) -> None:
        """In one unbuffered write, so that the lines of two threads cannot mix."""
        if self._is_closed:
            return
        try:
            (self._file or self._open()).write(_ENCODER.encode_lines(records))
        except ours(OSError, TypeError, ValueError) as error:
            self.close()
            self._warn_once("run log", f"the run log {self._path} is not written ({describe(error)})")

    def _open(self) -> io.FileIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = file = self._path.open("a+b", buffering=0)
        if file.seekable() and file.seek(0, os.SEEK_END):
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed run has left a torn line
                file.write(b"\n")
        return file

    def close(self) -> None:
        self._is_closed = True
        if self._file:
            self._file.close()
