"""`mfu-monitor batch-size`."""

import dataclasses
from typing import Annotated

import typer

from mfu_monitor.cli.arguments import Precision, usual_precision
from mfu_monitor.cli.output import Json, print_json, print_table
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.text import number
from mfu_monitor.tuning.progress import progress_bar


def batch_size(
    model: Annotated[
        str,
        typer.Argument(
            help="tiny, GPT-2's small, medium, large or xl, or a Hugging Face config as for `flops`."
        ),
    ] = "small",
    seq_len: Annotated[int, typer.Option(min=1, help="Tokens in a sequence.")] = 1024,
    precision: Precision = None,
    forward_only: Annotated[
        bool, typer.Option("--forward-only", help="No backward and no optimizer.")
    ] = False,
    compile: Annotated[
        bool, typer.Option("--compile", help="Compile the model, anew for each size.")
    ] = False,
    min_size: Annotated[int, typer.Option(min=1)] = 1,
    max_size: Annotated[int, typer.Option(min=1)] = 4096,
    objective: Annotated[str, typer.Option(help="throughput, or largest.")] = "throughput",
    headroom: Annotated[float, typer.Option(help="The share of memory to leave free.")] = 0.1,
    budget_s: Annotated[float | None, typer.Option(help="Start no trial after this many seconds.")] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cuda:1 or cpu. By default the accelerator.")
    ] = None,
    json: Json = False,
) -> None:
    """Find the batch size with the highest throughput, and show the curve."""
    from mfu_monitor.bench.cases import require_room
    from mfu_monitor.hardware.devices import find_device, identify
    from mfu_monitor.hardware.memory import is_out_of_memory
    from mfu_monitor.schema.batch_sizes import Trial
    from mfu_monitor.tuning.batch_size.search import Settings, find_batch_size
    from mfu_monitor.workloads.training import Batch, Training, model_spec

    settings = Settings(
        min_size=min_size, max_size=max_size, objective=objective, headroom=headroom, budget_s=budget_s
    )
    spec, found = model_spec(model), find_device(device)
    precision = precision or usual_precision(found.type == "cpu")
    too_large = f"even a batch of {min_size} of {spec.name} does not fit in the memory of {found}"
    try:
        require_room(found, spec.host_bytes(min_size, seq_len, forward_only=forward_only))
        training = Training(
            spec,
            precision=precision,
            device=found,
            compiled=compile,
            forward_only=forward_only,
            max_seq_len=seq_len,
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(f"{too_large} ({describe(error)})") from error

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
            device=found,
            progress=show,
            **dataclasses.asdict(settings),
        )
    if json:
        context = {
            "model": spec.name,
            "device": str(identify(found)),
            "precision": precision,
            "seq_len": seq_len,
        }
        print_json({**context, "forward_only": forward_only, **dataclasses.asdict(result)})
    else:
        print(
            f"{spec.name}, {seq_len} tokens, {precision}{', forward only' * forward_only}, on {identify(found)}\n"
        )
        print_table(*result.table(), text_columns=0)
        print(f"\n{result.conclusion()}")
