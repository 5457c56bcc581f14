"""The run log: JSON Lines, appended to as the run goes on. docs/formats.md describes it."""

from __future__ import annotations

import datetime
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from mfu_monitor.schema.run_log import FORMAT, VERSION

_encode = msgspec.json.Encoder(enc_hook=float).encode  # ten times as fast as `json`; the hook is for NumPy


def header_record(fields: Mapping[str, Any]) -> dict[str, Any]:
    started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return {"format": FORMAT, "version": VERSION, "started": started, **fields}


class RunLogWriter:
    """Never overwrites: a second run, or a resumed one, adds its own header and steps."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        self._lines: list[bytes] = []
        try:
            self._end_torn_line()
        except BaseException:
            self.close()
            raise

    def _end_torn_line(self) -> None:
        if self._file.seekable() and self._file.seek(0, os.SEEK_END):
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")

    def write(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._lines.append(_encode({"type": kind, **fields}))

    def write_step(self, step: int, kind: str, metrics: Mapping[str, float]) -> None:
        line = {"type": "step", "step": step, "kind": kind, "time": round(time.time(), 3), **metrics}
        self._lines.append(_encode(line))

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            self._file.write(b"\n".join([*lines, b""]))

    def close(self) -> None:
        self._file.close()
