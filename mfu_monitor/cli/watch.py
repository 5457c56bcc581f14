"""`mfu-monitor watch` shows where a run stands, from its log."""

from pathlib import Path
from typing import Annotated

import typer

from mfu_monitor.cli.arguments import expand_home
from mfu_monitor.cli.output import print_lines


def watch(run_log: Annotated[Path, typer.Argument(metavar="RUN_LOG", help="A run log.")]) -> None:
    """Show where the latest run of a log stands."""
    from mfu_monitor.report.runs import read_runs

    print_lines(str(read_runs([expand_home(run_log)])[-1].summary))
