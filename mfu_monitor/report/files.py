"""Writes the page whole or not at all, and never over a run log."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from mfu_monitor.report.reader import is_run_log
from mfu_monitor.report.runs import Run
from mfu_monitor.safety.atomic import write_atomically


def check_output(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file for the page, such as {path / 'report.html'}.")
    # The suffix protects a log that is still empty, or about to be written.
    if path.suffix.lower() == ".jsonl" or (path.is_file() and is_run_log(path)):
        raise ValueError(f"{path} is a run log or named like one, so the page is not written to it")


def write_report(runs: Sequence[Run], path: Path, price: float | None = None) -> None:
    from mfu_monitor.report.page import render

    if path.exists() and any(run.path.exists() and path.samefile(run.path) for run in runs):
        raise ValueError(f"{path} is one of the run logs, so the page is not written to it")
    page = render(runs, price).encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is not to be replaced
            path.write_bytes(page)
        else:
            write_atomically(Path(os.path.realpath(path)), page)
    except OSError as error:
        raise OSError(f"{path} could not be written ({error.strerror or error})") from None
