"""`mfu-monitor compare` says whether a run got slower and why, and can be a gate in CI."""

import dataclasses
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from mfu_monitor.cli.arguments import Price, expand_home
from mfu_monitor.cli.output import Json, print_json, print_lines


def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="A run log, or a folder of repeats.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same, after a change.")],
    fail_slower: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            parser=lambda text: float(text.removesuffix("%")),
            help="End with status 1 if throughput fell by more than this, and with 3 if that cannot be told.",
        ),
    ] = None,
    price: Price = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print a comment for a pull request.")] = False,
    json: Json = False,
) -> None:
    """Say whether a run got slower, how sure that is, and why."""
    from mfu_monitor.report.compare import comparison
    from mfu_monitor.report.compare.gate import EXIT_STATUSES

    if markdown and json:
        raise ValueError("give --markdown or --json, but not both")
    result = comparison.compare(expand_home(base), expand_home(new), fail_slower=fail_slower, price=price)
    with suppress(BrokenPipeError):  # as under `| head`, for which Typer's status is that of "slower"
        if json:
            print_json(dataclasses.asdict(result))
        else:
            print_lines(result.markdown() if markdown else str(result))
    raise typer.Exit(EXIT_STATUSES[result.verdict])
