"""`mfu-monitor batch-size` runs the batch-size search on a model with random weights."""

import dataclasses
from typing import Annotated

import typer

from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli.output import Json, print_json, print_lines, print_table
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.text import number
from mfu_monitor.tuning.progress import progress_bar


def batch_size(
    model: Annotated[str, typer.Argument(help=f"{arg.MODELS} small is 124M.")] = "small",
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
