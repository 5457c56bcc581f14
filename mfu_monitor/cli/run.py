"""`mfu-monitor run` measures a training script that was not edited."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from mfu_monitor.cli.arguments import Attention, MamfTflops, PeakTflops, Price, expand_home, size
from mfu_monitor.cli.script import Command, Module, resolved
from mfu_monitor.options import Options
from mfu_monitor.text import printable


def run(
    command: Command,
    module: Module = False,
    run_log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The run log. By default in a new folder in mfu_runs.")
    ] = None,
    steps: Annotated[int | None, size("End the script after so many optimizer steps.")] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say where the step time goes and what to change.")
    ] = False,
    apply: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="Make the changes that `tune` has found.")
    ] = None,
    attention: Attention = Options.attention,
    estimator: Annotated[
        str, typer.Option(help="auto, operators, formula, thop or fvcore.")
    ] = Options.estimator,
    flops_per_batch: Annotated[
        float | None, typer.Option(help="Forward and backward FLOPs of one micro-batch of one replica.")
    ] = None,
    tokens_per_batch: Annotated[
        float | None, typer.Option(help="Tokens in one micro-batch of one replica.")
    ] = None,
    peak_tflops: PeakTflops = None,
    mamf_tflops: MamfTflops = None,
    peak_gb_per_s: Annotated[
        float | None, typer.Option(help="One device's peak memory bandwidth, for MBU and --explain.")
    ] = None,
    parallelism: Annotated[
        str | None,
        typer.Option(metavar="SIZES", help="Group sizes that cannot be seen, as in tensor=2,context=2."),
    ] = None,
    log_every_n_steps: Annotated[
        int, size("How often wandb and a trainer's loggers get a row.")
    ] = Options.log_every_n_steps,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Save a wandb workspace for the run's project.")
    ] = False,
    dashboard_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Save that workspace, under this name.")
    ] = None,
    nvtx: Annotated[
        bool, typer.Option("--nvtx", help="Put each batch in an NVTX range, for Nsight.")
    ] = False,
    price: Price = None,
) -> None:
    """Run a training script as it is, measure every step, and end with the summary and a report."""
    import msgspec

    from mfu_monitor.launch.command import end_with, run_command
    from mfu_monitor.launch.outcome import outcome
    from mfu_monitor.launch.plan import Fact, Plan, new_run_log
    from mfu_monitor.launch.stopping import wait_for_the_rest
    from mfu_monitor.report.cost import check_price
    from mfu_monitor.schema.recipe import read_recipe

    options: dict[str, Any] = {
        "explain": explain,
        "attention": attention,
        "estimator": estimator,
        "flops_per_batch": flops_per_batch,
        "tokens_per_batch": tokens_per_batch,
        "peak_tflops": peak_tflops,
        "mamf_tflops": mamf_tflops,
        "peak_gb_per_s": peak_gb_per_s,
        "parallelism": None if parallelism is None else _group_sizes(parallelism),
        "log_every_n_steps": log_every_n_steps,
        "dashboard": dashboard if dashboard_name is None else dashboard_name,
        "nvtx": nvtx,
    }
    try:
        Options(**options)  # a mistake must show now, and not after the script has loaded its model
    except ValueError as error:
        name, _, rest = str(error).partition(" ")
        raise ValueError(f"--{name.replace('_', '-')} {rest}" if name in options else error) from None
    check_price(price)
    command = resolved(command, is_module=module)
    recipe = msgspec.json.encode(read_recipe(expand_home(apply))).decode() if apply else None
    log = Path(os.path.abspath(expand_home(run_log)) if run_log else new_run_log())
    _check_log(log)
    with tempfile.TemporaryDirectory(prefix="mfu-monitor-", ignore_cleanup_errors=True) as folder:
        plan = Plan(folder, str(log), options, steps, os.getpid(), recipe)
        plan.save()
        if sys.stderr.isatty():
            _say(f"mfu-monitor: follow this run in another terminal with `mfu-monitor watch {log}`")
        status = run_command(command, plan)
        if refusals := plan.facts().get(Fact.REFUSED):
            raise ValueError(refusals[0])
        with contextlib.suppress(KeyboardInterrupt):
            status = wait_for_the_rest(plan, status)
            _say(f"\n{outcome(plan, status, price)}")
    end_with(status)


def _say(text: str) -> None:
    """Prints on stderr, since stdout is the script's. The exit status is the script's too, whatever happens here."""
    with contextlib.suppress(OSError):
        print(printable(text, keep="\n"), file=sys.stderr, flush=True)


def _group_sizes(text: str) -> dict[str, int]:
    try:
        return {name.strip(): int(size) for name, size in (part.split("=") for part in text.split(","))}
    except ValueError:
        raise ValueError(f"--parallelism takes sizes such as tensor=2,context=2, not {text!r}") from None


def _check_log(log: Path) -> None:
    from mfu_monitor.report.reader import is_run_log

    existing = next(path for path in (log, *log.parents) if path.exists())
    if existing == log and not log.is_file():
        raise ValueError(f"--run-log must name a file, and {log} is not one")
    if existing == log and log.stat().st_size and not is_run_log(log):
        raise ValueError(f"{log} is not a run log, so nothing is added to it. Name another with --run-log.")
    try:
        with log.open("ab") if existing == log else tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        message = f"the run log {log} cannot be written ({error.strerror}). Name another with --run-log."
        raise OSError(message) from None
