"""`mfu-monitor batch-size` runs the batch-size search on a model with random weights, or on a script."""

import contextlib
import dataclasses
import os
from typing import Annotated, Any

import typer

from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli import script
from mfu_monitor.cli.output import Json, print_json, print_lines, print_table
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.text import number
from mfu_monitor.tuning.progress import progress_bar


def batch_size(
    model_or_script: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL | SCRIPT.py ARGS... | -- COMMAND...]",
            help=f"{arg.MODELS} small is 124M, and the default. Or a training script that has a DataLoader.",
        ),
    ] = None,
    seq_len: Annotated[int, typer.Option(min=1, help="Tokens in a sequence.")] = 1024,
    precision: arg.Precision = None,
    forward_only: arg.ForwardOnly = False,
    compile: arg.Compile = False,
    min_size: Annotated[int, typer.Option(min=1)] = 1,
    max_size: Annotated[int, typer.Option(min=1)] = 4096,
    objective: Annotated[str, typer.Option(help="throughput, or largest.")] = "throughput",
    headroom: Annotated[float, typer.Option(help="The share of memory to leave free.")] = 0.1,
    budget_s: Annotated[float | None, typer.Option(help="Start no trial after this many seconds.")] = None,
    device: arg.Device = None,
    json: Json = False,
) -> None:
    """Find the batch size with the highest throughput, and show the curve."""
    model, *rest = model_or_script or ["small"]
    if model.endswith(script.PYTHON_FILES) or (rest and script.is_verbatim([model, *rest])):
        if (seq_len, precision, forward_only, compile, device) != (1024, None, False, False, None):
            raise ValueError(
                "a script has its own --seq-len, --precision, --forward-only, --compile and --device"
            )
        limits = {"min_size": min_size, "max_size": max_size, "headroom": headroom, "budget_s": budget_s}
        return _search_script([model, *rest], {**limits, "objective": objective}, json=json)
    if rest:
        raise ValueError(f"{model} is no Python script, so it takes no argument such as {rest[0]}")

    from mfu_monitor.hardware.devices import find_device, identify
    from mfu_monitor.schema.batch_sizes import Trial
    from mfu_monitor.tuning.batch_size.search import Settings, find_batch_size
    from mfu_monitor.workloads.training import Batch, Training, model_spec

    settings = Settings(
        min_size=min_size, max_size=max_size, objective=objective, headroom=headroom, budget_s=budget_s
    )
    spec = model_spec(model)
    target = find_device(device)
    precision = precision or arg.usual_precision(target.type == "cpu")
    message = f"even a batch of {min_size} of {spec.name} does not fit in the memory of {target}"
    with arg.too_large(lambda error: f"{message} ({describe(error)})"):
        training = Training(
            spec,
            precision=precision,
            device=target,
            compiled=compile,
            forward_only=forward_only,
            max_seq_len=seq_len,
            must_fit=min_size,
        )

    def run_step(size: int) -> Batch:
        batch = training.batch(size, seq_len)
        training.step(batch)
        return batch

    def show(trial: Trial) -> None:
        speed = f"{number(trial.tokens_per_s)} tokens/s" if trial.tokens_per_s else trial.status
        update(f"batch {trial.batch_size}: {speed}", None)

    with training.context(), progress_bar() as update:
        # The model is ours and thrown away, but a failed trial's leftovers must be cleared from it.
        result = find_batch_size(
            run_step,
            preserve=[training.model, training.optimizer],
            device=target,
            progress=show,
            **dataclasses.asdict(settings),
        )
    name = str(identify(target))
    if json:
        context = {"model": spec.name, "device": name, "precision": precision, "seq_len": seq_len}
        print_json({**context, "forward_only": forward_only, **dataclasses.asdict(result)})
    else:
        mode = f"{precision}, forward only" if forward_only else precision
        print_lines(f"{spec.name}, {seq_len} tokens, {mode}, on {name}\n")
        print_table(*result.table(), text_columns=0)
        print(f"\n{result.conclusion()}")


def set_script_apart(args: list[str]) -> list[str]:
    """Options may follow a model's name, but all that follows a script's is the script's."""
    place = next(
        (n for n, word in enumerate(args) if word == "--" or word.endswith(script.PYTHON_FILES)), None
    )
    return args if place is None or args[place] == "--" else [*args[:place], "--", *args[place:]]


def _search_script(words: list[str], settings: dict[str, Any], *, json: bool) -> None:
    from mfu_monitor.launch.searching.journal import BATCH_SIZE
    from mfu_monitor.launch.searching.supervisor import search_script
    from mfu_monitor.tuning.batch_size.search import Settings

    Settings(**settings)  # a mistake must show now, and not after the script has loaded its model
    command = script.resolved(words, is_module=False)
    with contextlib.ExitStack() as stack:
        if json:  # what the script prints goes to stderr
            stack.callback(os.dup2, os.dup(1), 1)
            os.dup2(2, 1)
        journal, early_end = search_script(command, BATCH_SIZE, settings)
    if early_end:
        raise ValueError(
            f"the script {early_end} after {len(journal.sizes)} sizes. Each takes up to 30 steps."
        )
    if json:
        print_json(journal.figures)
    else:
        print_lines("", journal.text)
