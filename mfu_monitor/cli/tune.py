"""`mfu-monitor tune` tries changes on a training script that was not edited."""

import dataclasses
import os
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mfu_monitor.cli.arguments import Price, expand_home
from mfu_monitor.cli.output import print_lines
from mfu_monitor.cli.script import Command, Module, is_verbatim, resolved

if TYPE_CHECKING:
    from mfu_monitor.schema.recipe import Recipe


def tune(
    command: Command,
    module: Module = False,
    output: Annotated[Path, typer.Option(metavar="RECIPE", help="Where to save the changes.")] = Path(
        "mfu_recipe.json"
    ),
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help="Changes not to try: attention, experts, checkpointing, channels_last, cudnn_benchmark, "
            "fused_optimizer, compile, loader, tf32 or bf16.",
        ),
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Let it choose tf32 or bf16, which keep fewer bits."),
    ] = None,
    budget_s: Annotated[
        float, typer.Option(help="Start no trial that would end after this many seconds.")
    ] = 300,
    price: Price = None,
) -> None:
    """Try speed-ups on a training script as it is, and save those that work as a recipe for `run --apply`."""
    from mfu_monitor.launch.searching.journal import TUNE
    from mfu_monitor.launch.searching.supervisor import search_script
    from mfu_monitor.options import check_positive
    from mfu_monitor.report.cost import check_price, tuning_cost_lines
    from mfu_monitor.schema.tuning import NEEDS_CONSENT, SKIPPABLE, Request, names_in

    check_positive("--budget-s", budget_s)
    check_price(price)
    request = Request(
        skip=names_in("--skip", _split(skip), SKIPPABLE),
        allow=names_in("--allow", _split(allow), NEEDS_CONSENT),
        budget_s=budget_s,
    )
    path = expand_home(output)
    _check_output(path)
    journal, early_end = search_script(resolved(command, is_module=module), TUNE, dataclasses.asdict(request))
    tuning = journal.tuning
    if tuning is None or (early_end and not tuning.trials):
        raise ValueError(f"the script {early_end} before a change was tried. Each takes about 60 steps.")
    if early_end:
        note = f"The script {early_end} before all changes were tried. Each takes about 60 steps."
        tuning = dataclasses.replace(tuning, notes=(*tuning.notes, note))
    print_lines("", str(tuning), "")
    if tuning.kept:
        tuning.recipe().save(path)
        before = ["-m"] if module else ["--"] if is_verbatim(command) else []
        print_lines(
            "Or, with no edit:",
            f"  {shlex.join(['mfu-monitor', 'run', '--apply', str(path), *before, *command])}",
        )
    else:
        print_lines(_save_empty(tuning.recipe(), path))
    if price:
        print_lines("", *tuning_cost_lines(tuning, price))


def _split(values: list[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",")]


def _save_empty(recipe: "Recipe", path: Path) -> str:
    """Scripts may count on the file, but an earlier search's changes must not be lost. Returns what to say."""
    if _has_changes(path):
        return f"The recipe {path} is left as it is, with the changes of an earlier search."
    recipe.save(path)
    return f"The recipe {path} has no changes."


def _has_changes(path: Path) -> bool:
    from mfu_monitor.schema.recipe import is_recipe, read_recipe

    try:
        return path.is_file() and bool(read_recipe(path).changes)
    except ValueError:  # one that is damaged or from a later release may have some
        return is_recipe(path)


def _check_output(path: Path) -> None:
    """A mistake must show now, and not after minutes of trials."""
    from mfu_monitor.schema.recipe import is_recipe

    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_recipe(path))):
        raise ValueError(f"{path} is not a recipe, so it is not replaced. Name another file with --output.")
    folder = next(each for each in Path(os.path.abspath(path)).parents if each.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"{path} cannot be written ({error.strerror}). Name another with --output.") from None
