"""`mfu-monitor explain`."""

import dataclasses
import warnings
from pathlib import Path
from typing import Annotated

import typer

from mfu_monitor.cli.arguments import (
    Convention,
    Device,
    ForwardOnly,
    Heads,
    Layers,
    MamfTflops,
    PeakTflops,
    Precision,
    Width,
    device_to_time,
    expand_home,
    size,
    usual_precision,
)
from mfu_monitor.cli.output import Json, print_json
from mfu_monitor.safety.warn_once import MonitorWarning
from mfu_monitor.tuning.progress import progress_bar


def explain(
    model: Annotated[
        str | None,
        typer.Argument(help="tiny, 124M, 355M, 774M, 1558M, or a Hugging Face config. 124M; tiny on a CPU."),
    ] = None,
    named: Annotated[str | None, typer.Option("--model", hidden=True)] = None,  # as `bench model` takes it
    layers: Layers = None,
    width: Width = None,
    heads: Heads = None,
    vocab: Annotated[int | None, size("The GPT's vocabulary, in place of its own.")] = None,
    batch_size: Annotated[int | None, size("Sequences in a batch; 8, or 4 on a CPU.")] = None,
    seq_len: Annotated[int | None, size("Tokens in a sequence; 1024, or 128 on a CPU.")] = None,
    precision: Precision = None,
    compile: Annotated[bool, typer.Option("--compile", help="Compile the model.")] = False,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Checkpoint each of the GPT's blocks.")
    ] = False,
    explicit_attention: Annotated[
        bool, typer.Option("--explicit-attention", help="Write the GPT's attention out as matmuls.")
    ] = False,
    forward_only: ForwardOnly = False,
    steps: Annotated[
        int, typer.Option(min=12, metavar="N", help="Steps to run, of which a few are profiled.")
    ] = 24,
    attention: Convention = "full",
    peak_tflops: PeakTflops = None,
    mamf_tflops: MamfTflops = None,
    run_log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a run log, for `report`.")
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Profile a model's training step: where its time goes, and what to change."""
    from mfu_monitor.bench.cases import require_room
    from mfu_monitor.bench.monitored import monitored
    from mfu_monitor.hardware.memory import is_out_of_memory
    from mfu_monitor.options import Options
    from mfu_monitor.workloads.gpt import GPTConfig
    from mfu_monitor.workloads.training import ModelSpec, Training, custom_spec, model_spec

    found, cpu = device_to_time(device)
    options = {
        "attention": attention,
        "peak_tflops": peak_tflops,
        "mamf_tflops": mamf_tflops,
        "run_log": expand_home(run_log) if run_log else None,
    }
    Options(**options)  # type: ignore[arg-type]  # a mistake shows before the model is built
    if model and named:
        raise ValueError("give the model once")
    model = model or named
    if layers and width and not model:
        spec = custom_spec(layers, width, heads, vocab)
    elif layers or width or heads:
        raise ValueError("a custom size needs both --layers and --width, and no model's name")
    else:
        spec = model_spec(model or ("tiny" if cpu else "124M"))
    changes = {"vocab": vocab, "checkpointing": checkpointing, "explicit_attention": explicit_attention}
    if changes := {name: value for name, value in changes.items() if value}:
        if not isinstance(spec.config, GPTConfig):
            raise ValueError(f"--{next(iter(changes)).replace('_', '-')} is for the packaged GPT only")
        spec = ModelSpec(spec.name, dataclasses.replace(spec.config, **changes))  # type: ignore[arg-type]
    batch_size, seq_len = batch_size or (4 if cpu else 8), seq_len or (128 if cpu else 1024)
    precision = precision or usual_precision(cpu)

    try:
        scores = 12 * batch_size * spec.sizes.layers * spec.sizes.heads * seq_len**2 * explicit_attention
        require_room(found, spec.host_bytes(batch_size, seq_len, forward_only=forward_only) + scores)
        training = Training(
            spec,
            precision=precision,
            device=found,
            compiled=compile,
            forward_only=forward_only,
            max_seq_len=seq_len,
        )
        batch = training.batch(batch_size, seq_len)
        with progress_bar(rapid=True) as update, warnings.catch_warnings():
            warnings.simplefilter("ignore", MonitorWarning)  # the result lists them
            batches = (update(f"step {step + 1} of {steps}", step / steps) or batch for step in range(steps))
            summary = monitored(training, batches, explain=True, **options)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ValueError(
            f"{spec.name} at {batch_size} x {seq_len} does not fit in the memory of {found}"
        ) from None
    if summary.explanation is None:
        raise ValueError("; ".join(summary.warnings))

    if json:
        run = {"model": spec.name, "device": summary.device, "precision": precision, "batch_size": batch_size}
        run |= {
            "seq_len": seq_len,
            "compiled": compile,
            "forward_only": forward_only,
            "missing": summary.missing,
            "warnings": summary.warnings,
        }
        print_json(run | dataclasses.asdict(summary.explanation))
    else:
        print(f"{spec.name}, batch {batch_size} x {seq_len}, {precision}, on {summary.device}\n")
        print(summary.explanation, *(f"Warning: {message}" for message in summary.warnings), sep="\n")
