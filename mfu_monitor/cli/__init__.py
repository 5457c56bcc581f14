"""The `mfu-monitor` command. Each command imports torch only when it runs."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from mfu_monitor.cli import (
    batch_size,
    bench,
    compare,
    dashboard,
    demo,
    devices,
    explain,
    flops,
    mamf,
    report,
    run,
    script,
    tune,
    watch,
)
from mfu_monitor.schema.version import __version__
from mfu_monitor.text import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short at 80 columns
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command(context_settings=script.SETTINGS)(run.run)
app.command(context_settings=script.SETTINGS)(tune.tune)
app.command()(watch.watch)
app.command()(devices.devices)
app.command()(flops.flops)
app.add_typer(bench.app, name="bench")
app.command()(mamf.mamf)
app.command("batch-size")(batch_size.batch_size)
app.command()(explain.explain)
app.command()(report.report)
app.command()(compare.compare)
app.command()(dashboard.dashboard)
for _command in (*app.registered_commands, *bench.app.registered_commands):
    _command.short_help = _command.callback.__doc__  # or else it is cut to one line
_REWRITES = {"mamf": mamf.spread_values, "batch-size": batch_size.set_script_apart}  # what Typer cannot parse


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """How much of your accelerator does your training use?"""
    if version:
        print(f"mfu-monitor {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main() -> None:
    """A user's mistake is one line on stderr and exit status 2."""
    try:
        args = sys.argv[1:]
        if args and args[0] in _REWRITES:
            args = _REWRITES[args[0]](args)
        status = app(args, prog_name="mfu-monitor", standalone_mode=False)
    except typer.Abort:
        status = 130
    except Exception as error:
        # Typer's usage errors are known by their method: their class has moved between its versions.
        format_message = getattr(error, "format_message", None)
        if format_message is None and not isinstance(error, ValueError | OSError | ModuleNotFoundError):
            raise
        message = " ".join((format_message() if format_message else str(error)).split())
        print(f"mfu-monitor: {printable(message)}", file=sys.stderr)
        status = 2
    sys.exit(status or 0)
