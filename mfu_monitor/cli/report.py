"""`mfu-monitor report` prints the summaries of run logs, or draws them as a page."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from mfu_monitor.cli.arguments import Price, expand_home
from mfu_monitor.cli.output import Json, print_json, print_lines


def report(
    run_logs: Annotated[
        list[Path], typer.Argument(metavar="RUN_LOG...", help="Run logs, or folders that hold them.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write an HTML page to this file.")
    ] = None,
    price: Price = None,
    json: Json = False,
) -> None:
    """Print the summary of a run log, or draw one or several as a page that needs no network."""
    from mfu_monitor.report.cost import check_price
    from mfu_monitor.report.files import check_output, write_report
    from mfu_monitor.report.runs import read_runs

    check_price(price)
    if output:
        output = expand_home(output)
        check_output(output)  # before a long read
    runs = read_runs(map(expand_home, run_logs))
    if output:
        write_report(runs, output, price)
    if json:
        print_json({"runs": [_fields(run, price) for run in runs], "report": output and str(output)})
    elif output:
        print_lines(f"The report is in {output}")
    else:
        texts = [run.text(price) for run in runs]
        if len(runs) > 1:
            texts = [f"== {run.name} ==\n{text}" for run, text in zip(runs, texts, strict=True)]
        print_lines("\n\n".join(texts))


def _fields(run: Any, price: float | None) -> dict[str, Any]:
    from msgspec import to_builtins

    from mfu_monitor.schema.summary import standing

    return {
        "name": run.name,
        "run_log": str(run.path),
        "finished": run.finished,
        "lower_bound": run.lower_bound,
        "resumed_at": run.resumed_at,
        "notes": run.notes,
        **dataclasses.asdict(run.summary),
        "explanation": to_builtins(run.summary.explanation),  # with only the fields that the log has
        "batch_size": dataclasses.asdict(run.batch_sizes) if run.batch_sizes else None,
        "published": dataclasses.asdict(standing(run.summary)),
        "cost": dataclasses.asdict(run.cost(price)) if price else None,
    }
