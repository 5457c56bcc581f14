"""Reads a run log into segments. A damaged line is counted and skipped, and a file that is no run log is refused.

Nearly every line is a step, which msgspec decodes in one call. Only a line that fails there is looked at more closely.
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import msgspec

from mfu_monitor.report.segments import Segment, Step
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import LARGEST, Header, RunWarning
from mfu_monitor.schema.run_log import FILE_NAME, FORMAT, RECORDS, VERSION
from mfu_monitor.schema.summary import Summary

# These two make it quick to refuse a large file of another kind.
_MAX_LINE_LENGTH = 16 * 2**20
_LINES_TO_FIND_HEADER = 100
_STEPS_AT_ONCE = 512  # few enough to stay in the CPU's cache
_HEADER_START = '{"type":"header"'


def _open(path: Path) -> TextIO:
    file = path.open("rb")
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
    text._CHUNK_SIZE = 2**16  # type: ignore[attr-defined]  # three times as fast as the default size
    return text


class Reader:
    def __init__(self, path: Path) -> None:
        self.segments: list[Segment] = []
        self.kinds: dict[str, int] = {}  # the numbers in the column "kind"
        self._path = path
        self._steps: list[Step] = []
        self._cause = ""  # why this is no run log, should no header turn up
        with _open(path) as file:
            self._read(iter(partial(file.readline, _MAX_LINE_LENGTH), ""))
        if not self.segments and self._cause:
            raise ValueError(f"{path} is not a run log: {self._cause}. A run's log is its {FILE_NAME}.")
        if not self.segments:
            raise ValueError(f"{path} is empty. A run writes its log once its first step has ended.")

    def _read(self, lines: Iterator[str]) -> None:
        decode = msgspec.json.Decoder(Step).decode
        for number, line in enumerate(lines, 1):
            try:
                self._steps.append(decode(line))
            except (msgspec.DecodeError, RecursionError):
                self._read_other(line, number)
            if len(self._steps) >= _STEPS_AT_ONCE or not self.segments:
                self._store_steps()
                if not self.segments and (number >= _LINES_TO_FIND_HEADER or len(line) >= _MAX_LINE_LENGTH):
                    return
        self._store_steps()

    def _store_steps(self) -> None:
        if self._steps and self.segments:
            self.segments[-1].add_steps(self._steps, self.kinds)
        elif self._steps:
            self._cause = "it has steps but no header before them, so its first line is lost or damaged"
        self._steps.clear()

    def _read_other(self, line: str, number: int) -> None:
        """Reads any line but a well-formed step."""
        text = line.strip(" \t\n\x1a\ufeff")  # joining files can leave Ctrl-Z or a BOM between them
        if not text:
            return
        # A log may have been joined to the torn end of another.
        fields = _parse(text) or _parse(text[max(text.rfind(_HEADER_START), 0) :])
        if fields is None:
            self._cause = self._cause or _why_unreadable(text)
            if line.endswith("\n"):  # or else it is the last, and may still be being written
                self._count_damage(number)
            return
        kind = Step if fields.get("type") == "step" else RECORDS.get(str(fields.get("type")))
        if kind is None:
            self._cause = self._cause or "it is JSON, but has no run log's header"
            return
        if kind is Header and fields.get("format") != FORMAT:
            self._cause = f"its header has the format {fields.get('format')!r:.60}"
            self._count_damage(number)
            return
        if kind is Header:
            self._check_version(fields.get("version"), number)
            fields.pop("batch_flops_by_dtype", None)  # no report shows it, so damage to it refuses no log
        try:
            self._add(msgspec.convert(fields, kind, strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            if kind is Header:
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
        match record:
            case Header():
                self.segments.append(Segment(record))
            case _ if not self.segments:
                self._cause = self._cause or "it has no header, so its first line is lost"
            case Summary():
                if record.tflops_by_attention and record.attention not in record.tflops_by_attention:
                    raise msgspec.ValidationError("a summary lacks the figures of its attention convention")
                self.segments[-1].summary = record
            case Explanation():
                times = [record.step_time_s, *(part.seconds for part in record.waterfall)]
                if record.step_time_s < 1 / LARGEST or max(map(abs, times)) > LARGEST:
                    raise msgspec.ValidationError("an explanation's parts are no shares of its step time")
                self.segments[-1].explanation = record
            case BatchSizes():
                self.segments[-1].batch_sizes = record
            case RunWarning():
                self.segments[-1].warnings.append(record.message)

    def _count_damage(self, number: int) -> None:
        if self.segments:
            segment = self.segments[-1]
            segment.damaged_lines += 1
            segment.first_damaged_line = segment.first_damaged_line or number


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    """Null, NaN and infinity mean "not known". Such a field is left out, and so takes its default."""
    fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    is_explanation = "waterfall" in fields  # whose fields have no defaults
    return {key: value for key, value in fields.items() if value is not None or is_explanation}


def _parse(text: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(text, object_hook=_known)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _why_unreadable(text: str) -> str:
    if not text[:200].expandtabs().isprintable() or "\N{REPLACEMENT CHARACTER}" in text[:200]:
        return "it is binary, such as a checkpoint, or it is compressed and must be unpacked first"
    if text.startswith("<"):
        return "it is HTML or XML"
    if text.startswith("["):
        return "it is a JSON array or a settings file, and a run log has one JSON object on each line"
    if text.startswith(_HEADER_START):
        return "its header is cut short"
    if text.startswith("{"):
        return "its lines are not one JSON object each"
    return f"it is not JSON Lines, and starts with {text[:40]!r}"


def is_run_log(path: Path) -> bool:
    """Is also true of a run log that cannot be read, since it is damaged or from a newer release."""
    with _open(path) as file:
        start = file.read(2**16)
    is_page = start.lstrip().startswith("<")
    return not is_page and (FORMAT in start or '"perf/step_time_s"' in start)
