"""Runs a sweep under a progress bar, and gives its rows as a table, CSV or a JSON object."""

from __future__ import annotations

import csv
import io
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mfu_monitor.bench.cases import Case, Row, run_case
from mfu_monitor.bench.columns import Column
from mfu_monitor.hardware.devices import identify, software
from mfu_monitor.schema.version import __version__
from mfu_monitor.text import table
from mfu_monitor.tuning.progress import progress_bar


@dataclass(frozen=True)
class Report:
    device: torch.device
    columns: Sequence[Column]
    rows: list[Row]
    interrupted: bool

    def as_json(self) -> dict[str, Any]:
        keys = [column.key for column in self.columns]
        return {
            "device": str(identify(self.device)),
            "versions": {
                "mfu_monitor": __version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "toolkit": torch.version.cuda or torch.version.hip,
            },
            "interrupted": self.interrupted,
            "rows": [{key: row[key] for key in keys if row.get(key) is not None} for row in self.rows],
        }

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow([*(column.key for column in self.columns), "device", "software"])
        machine = [str(identify(self.device)), software()]
        for row in self.rows:
            writer.writerow(map(_inert, [*(row.get(column.key) for column in self.columns), *machine]))
        return text.getvalue()

    def as_lines(self, text_columns: int) -> list[str]:
        """Returns a table and its footnotes. Notes are numbered, since one in full would squeeze every column."""
        notes = dict.fromkeys(row["note"] for row in self.rows if "note" in row)
        marks = {note: f"[{number}]" for number, note in enumerate(notes, 1)}
        rows = [row | {"note": marks.get(row.get("note"))} for row in self.rows]
        shown = [c for c in self.columns if c.header and any(row.get(c.key) is not None for row in rows)]
        cells = [["" if row.get(c.key) is None else c.show(row[c.key]) for c in shown] for row in rows]
        lines = table([[c.header for c in shown], *cells], left=text_columns)
        footnotes = [f"{mark} {note}" for note, mark in marks.items()]
        return [*lines, "", *footnotes, f"{identify(self.device)}, {software()}"]


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def sweep(cases: Sequence[Case], columns: Sequence[Column], device: torch.device) -> Report:
    """Ctrl-C ends it with the rows so far."""
    rows = []
    try:
        with progress_bar() as update:
            for done, case in enumerate(cases):
                given = (f"{key}={value}" for key, value in case.settings.items() if value is not None)
                update(f"{done + 1}/{len(cases)} {' '.join(given)}", done / len(cases))
                rows.append(run_case(case, device))
    except KeyboardInterrupt:
        return Report(device, columns, rows, interrupted=True)
    return Report(device, columns, rows, interrupted=False)
