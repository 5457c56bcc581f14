"""Reads a whole run log into segments. A damaged line is counted and skipped."""

from __future__ import annotations

import io
import json
from functools import partial
from pathlib import Path
from typing import TextIO

from mfu_monitor.report.lines import MAX_LINE_LENGTH, Damage, LineParser
from mfu_monitor.report.segments import Segment, Step
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import Header, RunWarning
from mfu_monitor.schema.run_log import FORMAT
from mfu_monitor.schema.summary import Summary

_STEPS_AT_ONCE = 512  # few enough to stay in the CPU's cache


def _open(path: Path) -> TextIO:
    file = path.open("rb")
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
    text._CHUNK_SIZE = 2**16  # type: ignore[attr-defined]  # three times as fast as the default size
    return text


class Reader:
    def __init__(self, path: Path) -> None:
        self.segments: list[Segment] = []
        self.kinds: dict[str, int] = {}  # the numbers in the column "kind"
        self._steps: list[Step] = []
        parser = LineParser(path, Step)
        with _open(path) as file:
            for record in parser.records(iter(partial(file.readline, MAX_LINE_LENGTH), "")):
                if not isinstance(record, Step):
                    self._add(record)
                    continue
                self._steps.append(record)
                if len(self._steps) >= _STEPS_AT_ONCE:
                    self._store_steps()
        self._store_steps()
        parser.refuse_other_files()
        if not self.segments:
            raise ValueError(f"{path} is empty. A run writes its log once its first step has ended.")

    def _store_steps(self) -> None:
        if self._steps:
            self.segments[-1].add_steps(self._steps, self.kinds)
            self._steps.clear()

    def _add(self, record: object) -> None:
        self._store_steps()
        match record:
            case Header():
                self.segments.append(Segment(record))
            case Summary():
                self.segments[-1].summary = record
            case Explanation():
                self.segments[-1].explanation = record
            case BatchSizes():
                self.segments[-1].batch_sizes = record
            case RunWarning():
                self.segments[-1].warnings.append(record.message)
            case Damage(line):
                segment = self.segments[-1]
                segment.damaged_lines += 1
                segment.first_damaged_line = segment.first_damaged_line or line


def is_run_log(path: Path) -> bool:
    """Is also true of a run log that cannot be read, since it is damaged or from a newer release."""
    with _open(path) as file:
        start = file.read(2**16)
    is_page = start.lstrip().startswith("<")
    return not is_page and (FORMAT in start or '"perf/step_time_s"' in start)
