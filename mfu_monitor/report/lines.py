"""Turns the lines of a run log into records. A damaged line is marked, and a file that is no run log is refused.

Nearly every line is a step, which msgspec decodes in one call. Only a line that fails there is looked at more closely.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import LARGEST, Header
from mfu_monitor.schema.run_log import FILE_NAME, FORMAT, RECORDS, VERSION
from mfu_monitor.schema.summary import Summary

# These two make it quick to refuse a large file of another kind.
MAX_LINE_LENGTH = 16 * 2**20
_LINES_TO_FIND_HEADER = 100
_HEADER_START = '{"type":"header"'


class Damage(NamedTuple):
    """Stands for a line that could not be read."""

    line: int


class LineParser:
    """Parses one file from its start. The lines may come in several lots, as the file grows."""

    def __init__(self, path: Path, step_type: type) -> None:
        self._path = path
        self._step_type = step_type
        self._decode_step: Any = msgspec.json.Decoder(step_type).decode
        self._number = 0
        self._has_header = False
        self._cause = ""  # why this is no run log, should no header turn up

    def records(self, lines: Iterable[str] | Iterable[bytes]) -> Iterator[Any]:
        """Yields a header first, and then steps, the other records of the format, and `Damage`."""
        for line in lines:
            self._number += 1
            try:
                record = self._decode_step(line)
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                record = self._other(line if isinstance(line, str) else line.decode(errors="replace"))
            if not self._has_header:
                self._look_for_header(record, len(line))
            if self._has_header and record is not None:
                yield record

    def refuse_other_files(self) -> None:
        """Raises if the lines so far had something in them, but no header."""
        if self._cause and not self._has_header:
            raise ValueError(f"{self._path} is not a run log: {self._cause}. A run's log is its {FILE_NAME}.")

    def _look_for_header(self, record: object, line_length: int) -> None:
        if isinstance(record, Header):
            self._has_header = True
        elif isinstance(record, self._step_type):
            self._cause = "it has steps but no header before them, so its first line is lost or damaged"
        elif record is not None:
            self._cause = self._cause or "it has no header, so its first line is lost"
        if self._number >= _LINES_TO_FIND_HEADER or line_length >= MAX_LINE_LENGTH:
            self._cause = self._cause or "it starts with nothing but blank space"
            self.refuse_other_files()

    def _other(self, line: str) -> object:
        """Parses any line but a well-formed step."""
        text = line.strip(" \t\r\n\x1a\ufeff")  # joining files can leave Ctrl-Z or a BOM between them
        if not text:
            self._number += max(line.count("\n") - 1, 0)  # blank lines may come as one
            return None
        # A log may have been joined to the torn end of another.
        fields = parse_object(text) or parse_object(text[max(text.rfind(_HEADER_START), 0) :])
        if fields is None:
            self._cause = self._cause or _why_unreadable(text)
            # A line without its end is the last, and may still be being written.
            return Damage(self._number) if line.endswith("\n") else None
        kind = self._step_type if fields.get("type") == "step" else RECORDS.get(str(fields.get("type")))
        if kind is None:
            self._cause = self._cause or "it is JSON, but has no run log's header"
            return None
        if kind is Header and fields.get("format") != FORMAT:
            self._cause = f"its header has the format {fields.get('format')!r:.60}"
            return Damage(self._number)
        if kind is Header:
            self._check_version(fields.get("version"))
            fields.pop("batch_flops_by_dtype", None)  # no report shows it, so damage to it refuses no log
        try:
            return _checked(msgspec.convert(fields, kind, strict=False))
        except (msgspec.ValidationError, UnicodeError) as error:
            if kind is Header:
                raise ValueError(
                    f"{self._path}, line {self._number}: the header is damaged ({error})"
                ) from None
            return Damage(self._number)

    def _check_version(self, version: object) -> None:
        if not isinstance(version, int | float) or version < 1:
            raise ValueError(
                f"{self._path}, line {self._number}: {version!r:.60} is not a format version, "
                "which is a number from 1"
            )
        if version > VERSION:
            raise ValueError(
                f"{self._path} has run log format version {version}, and this mfu-monitor reads up to "
                f"version {VERSION}. Upgrade mfu-monitor."
            )


def _checked(record: object) -> object:
    match record:
        case Summary():
            if record.tflops_by_attention and record.attention not in record.tflops_by_attention:
                raise msgspec.ValidationError("a summary lacks the figures of its attention convention")
        case Explanation():
            times = [record.step_time_s, *(part.seconds for part in record.waterfall)]
            if record.step_time_s < 1 / LARGEST or max(map(abs, times)) > LARGEST:
                raise msgspec.ValidationError("an explanation's parts are no shares of its step time")
    return record


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    """Null, NaN and infinity mean "not known". Such a field is left out, and so takes its default."""
    fields = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    is_explanation = "waterfall" in fields  # whose fields have no defaults
    return {key: value for key, value in fields.items() if value is not None or is_explanation}


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(text, object_hook=_known)
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def _why_unreadable(text: str) -> str:
    if "\0".join(FORMAT) in text[:400]:
        return "it has been saved again as UTF-16, and a run writes UTF-8"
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
