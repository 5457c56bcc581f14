"""`mfu-monitor demo` trains a small model with the callback, to show what it logs."""

import contextlib
import dataclasses
import io
import logging
import warnings
from pathlib import Path
from typing import Annotated

import typer

from mfu_monitor.cli.arguments import expand_home
from mfu_monitor.cli.output import Json, print_json

_OUTPUT = Path("mfu-demo")


def demo(
    steps: Annotated[
        int | None, typer.Option(min=3, max=100_000, help="Steps to train. By default 100, or 10 seconds.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Train on the CPU even if there is a GPU.")] = False,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="Folder for the logs and the report.")
    ] = _OUTPUT,
    json: Json = False,
) -> None:
    """Train a small GPT on Python's own source, and show its tokens/s, MFU and MAMFU."""
    output = expand_home(output)
    output.mkdir(parents=True, exist_ok=True)
    typer.echo("Training a small GPT on the source of Python's library...", err=True)
    from mfu_monitor.integrations.lightning import MFUCallback
    from mfu_monitor.report.files import write_report
    from mfu_monitor.report.runs import read_runs
    from mfu_monitor.workloads.demo import STEPS_TO_EXPLAIN, run_demo

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        # Its advice is about a script that the user did not write.
        warnings.filterwarnings("ignore", module="lightning")
        callback = MFUCallback(explain=steps is None or steps >= STEPS_TO_EXPLAIN)
        run_log = run_demo(callback, output, steps, cpu)
    summary = callback.summary()
    report = run_log.with_name("report.html")
    write_report(read_runs([run_log]), report)
    if json:
        print_json({**dataclasses.asdict(summary), "run_log": str(run_log), "report": str(report)})
    else:
        print(dataclasses.replace(summary, explanation=None))  # the report shows it better
        print(f"\nEach step is in {run_log}\nOpen the report in a browser: {report}")
