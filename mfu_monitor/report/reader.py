"""Reads a whole run log into segments. A damaged line is counted and skipped."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from mfu_monitor.report.lines import MAX_LINE_LENGTH, Damage, LineParser
from mfu_monitor.report.segments import Segment, Step
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import PREDICTION, TEST, VALIDATION, Drop, Header, RunWarning
from mfu_monitor.schema.run_log import FILE_NAME, FORMAT
from mfu_monitor.schema.summary import Summary

EVALUATION = re.compile(rf"(.+)_(?:{VALIDATION}|{TEST}|{PREDICTION})\.jsonl")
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
            case Drop():
                self.segments[-1].drop = record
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


def candidates_below(folder: Path) -> Iterator[Path]:
    """Yields the files that may be run logs, without an evaluation's that stands beside its training's."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            is_log = name.endswith(".jsonl") and not _is_beside_its_training(name, names)
            if is_log and os.path.isfile(log := Path(parent, name)):
                yield log


def _is_beside_its_training(name: str, neighbours: list[str]) -> bool:
    match = EVALUATION.fullmatch(name)
    return match is not None and (FILE_NAME if match[1] == "mfu" else f"{match[1]}.jsonl") in neighbours
