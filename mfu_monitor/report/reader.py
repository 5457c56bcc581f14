"""A run log's lines in, its segments out: one for each time that a run started or resumed."""

from __future__ import annotations

import codecs
import io
import json
import math
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import LARGEST
from mfu_monitor.schema.run_log import (
    COLUMNS,
    FILE_NAME,
    FORMAT,
    VERSION,
    BatchSizes,
    Header,
    Step,
    StoredSummary,
)

MAX_LINE_BYTES = 16 * 2**20
_LINES_TO_FIND_HEADER = 100
_STEPS_AT_ONCE = 512  # few enough to stay in the CPU's cache
_RECORDS = {
    "header": Header,
    "step": Step,
    "summary": StoredSummary,
    "explain": Explanation,
    "batch_size": BatchSizes,
}
_OTHER_FILES = {
    (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "it is compressed, so unpack it first",
    (b"PK\x03\x04",): "it is a zip archive or a checkpoint",
    (b"<",): "it is HTML or XML",
    (b"[",): "it is a JSON array or a settings file, and a run log has one JSON object on each line",
}


class Segment:
    """A header and what follows it. Steps are kept as columns, at 8 bytes a value."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.summary: StoredSummary | None = None
        self.explanation: Explanation | None = None
        self.batch_sizes: BatchSizes | None = None
        self.last_step: Step | None = None
        self.damaged_lines = self.first_damaged_line = 0
        self._columns = {name: array("d") for name in (*COLUMNS, "kind")}

    def add_steps(self, steps: list[Step], kinds: dict[str, int]) -> None:
        values = np.fromiter(chain.from_iterable(map(attrgetter(*COLUMNS), steps)), float)
        for name, column in zip(COLUMNS, values.reshape(-1, len(COLUMNS)).T, strict=True):
            self._columns[name].frombytes(column.tobytes())
        self._columns["kind"].extend([kinds.setdefault(step.kind, len(kinds)) for step in steps])
        self.last_step, self.summary = steps[-1], None  # a summary covers only the steps before it

    def __getitem__(self, name: str) -> np.ndarray:
        return np.frombuffer(self._columns[name])

    def take(self, name: str) -> np.ndarray:
        """Hands a column over, so that a long run is not in memory twice."""
        return np.frombuffer(self._columns.pop(name))


class Reader:
    def __init__(self, path: Path) -> None:
        self.segments: list[Segment] = []
        self.kinds: dict[str, int] = {}  # the numbers in the column "kind"
        self._path = path
        self._steps: list[Step] = []
        self._cause = ""  # why this is no run log, should no header turn up
        with io.BufferedReader(io.FileIO(path), 2**18) as file:  # three times as fast as the default size
            self._read(self._lines(file))
        if not self.segments:
            raise self._refusal()

    def _lines(self, file: io.BufferedReader[Any]) -> Iterator[bytes]:
        start = file.peek(4)[: 2**14]
        for signatures, cause in _OTHER_FILES.items():
            if start.startswith(signatures):
                self._cause = cause
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` saves it
            text = io.TextIOWrapper(file, "utf-16", errors="replace")
        elif b"\r{" in start:
            text = io.TextIOWrapper(file, "utf-8", errors="replace")
        else:
            return iter(partial(file.readline, MAX_LINE_BYTES), b"")
        return map(str.encode, iter(partial(text.readline, MAX_LINE_BYTES), ""))

    def _read(self, lines: Iterator[bytes]) -> None:
        decode, steps = msgspec.json.Decoder(Step).decode, self._steps
        for number, line in enumerate(lines, 1):
            try:
                steps.append(decode(line))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                self._read_slowly(line, number)
            if len(steps) >= _STEPS_AT_ONCE or not self.segments:
                self._store_steps()
                if not self.segments and (number >= _LINES_TO_FIND_HEADER or len(line) >= MAX_LINE_BYTES):
                    raise self._refusal()
        self._store_steps()

    def _store_steps(self) -> None:
        if self._steps and self.segments:
            self.segments[-1].add_steps(self._steps, self.kinds)
        elif self._steps:
            self._cause = "it has steps but no header before them, so its first line is lost or damaged"
        self._steps.clear()

    def _read_slowly(self, line: bytes, number: int) -> None:
        """Any line but a well-formed step."""
        if not line.strip(b" \t\r\n\x1a" + codecs.BOM_UTF8):
            return
        fields = _parse(line)
        if fields is None and (start := line.rfind(b'{"type":"header"')) > 0:
            fields = _parse(line[start:])  # a log that was joined to the torn end of another
        if fields is None:
            self._cause = self._cause or _unreadable(line)
            if line.endswith(b"\n"):  # or else it is the last, and may still be being written
                self._count_damage(number)
            return
        kind = fields.get("type")
        if not isinstance(kind, str) or kind not in _RECORDS:
            self._cause = self._cause or "it is JSON, but has no run log's header"
            return
        if kind == "header" and fields.get("format") != FORMAT:
            self._cause = f"its header has the format {fields.get('format')!r:.60}"
            self._count_damage(number)
            return
        if kind == "header":
            self._check_version(fields.get("version"), number)
        try:
            known = {key: value for key, value in fields.items() if value is not None or kind == "explain"}
            self._add(msgspec.convert(known, _RECORDS[kind], strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            if kind == "header":
                raise ValueError(f"{self._path}, line {number}: the header is damaged ({error})") from None
            self._count_damage(number)

    def _check_version(self, version: object, number: int) -> None:
        if not isinstance(version, int | float) or version < 1:
            raise ValueError(
                f"{self._path}, line {number}: {version!r:.60} is not a format version, which is a number from 1"
            )
        if version > VERSION:
            raise ValueError(
                f"{self._path} has run log format version {version}, and this mfu-monitor reads up to "
                f"version {VERSION}. Upgrade mfu-monitor."
            )

    def _add(self, record: object) -> None:
        if isinstance(record, Step):
            self._steps.append(record)
            return
        self._store_steps()
        if isinstance(record, Header):
            self.segments.append(Segment(record))
        elif not self.segments:
            self._cause = self._cause or "it has no header, so its first line is lost"
        elif isinstance(record, StoredSummary):
            self.segments[-1].summary = record
        elif isinstance(record, Explanation):
            times = [record.step_time_s, *(part.seconds for part in record.waterfall)]
            if record.step_time_s < 1 / LARGEST or max(map(abs, times)) > LARGEST:
                raise msgspec.ValidationError("an explanation's parts are no shares of its step time")
            self.segments[-1].explanation = record
        elif isinstance(record, BatchSizes):
            self.segments[-1].batch_sizes = record

    def _count_damage(self, number: int) -> None:
        for segment in self.segments[-1:]:
            segment.damaged_lines += 1
            segment.first_damaged_line = segment.first_damaged_line or number

    def _refusal(self) -> ValueError:
        if not self._cause:
            return ValueError(f"{self._path} is empty. A run writes its log once its first step has ended.")
        return ValueError(f"{self._path} is not a run log: {self._cause}. A run's log is its {FILE_NAME}.")


def _finite(text: str) -> float | None:
    value = float(text)
    return value if math.isfinite(value) else None


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        text = line.decode("utf-8-sig", errors="replace")
        fields = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _unreadable(line: bytes) -> str:
    line = line.removeprefix(codecs.BOM_UTF8).strip()
    if b"\0" in line:
        return "it is binary"
    if line.startswith(b'{"type":"header"'):
        return "its header is cut short"
    if line.startswith(b"{"):
        return "its lines are not one JSON object each"
    return f"it is not JSON Lines, and starts with {line[:40].decode(errors='replace')!r}"


def is_run_log(path: Path) -> bool:
    """Also one that cannot be read, since it is damaged or from a newer release."""
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"")
    is_page = start.lstrip().startswith(b"<")
    return not is_page and (FORMAT.encode() in start or b'"perf/step_time_s"' in start)
