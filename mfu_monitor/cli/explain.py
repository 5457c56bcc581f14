"""`mfu-monitor explain` reads a profiler's trace, or profiles the training step of a model with random weights."""

import dataclasses
import os
import shlex
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli.output import Json, print_json, print_lines
from mfu_monitor.cli.script import PYTHON_FILES
from mfu_monitor.explain.saved.trace_file import is_trace, read_trace
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import MonitorWarning, describe
from mfu_monitor.tuning.progress import progress_bar


def explain(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"{arg.MODELS} 124M; tiny on a CPU. Or a trace of torch.profiler, .json or .json.gz."
        ),
    ] = None,
    named: Annotated[str | None, typer.Option("--model", hidden=True)] = None,  # as `bench model` takes it
    layers: arg.Layers = None,
    width: arg.Width = None,
    heads: arg.Heads = None,
    vocab: Annotated[int | None, arg.size("The GPT's vocabulary, in place of its own.")] = None,
    batch_size: Annotated[int | None, arg.size("Sequences in a batch; 8, or 4 on a CPU.")] = None,
    seq_len: Annotated[int | None, arg.size("Tokens in a sequence; 1024, or 128 on a CPU.")] = None,
    precision: arg.Precision = None,
    compile: arg.Compile = False,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Checkpoint each of the GPT's blocks.")
    ] = False,
    explicit_attention: Annotated[
        bool, typer.Option("--explicit-attention", help="Write the GPT's attention out as matmuls.")
    ] = False,
    forward_only: arg.ForwardOnly = False,
    steps: Annotated[
        int, typer.Option(min=12, metavar="N", help="Steps to run, of which a few are profiled.")
    ] = 24,
    attention: arg.Attention = Options.attention,
    peak_tflops: arg.PeakTflops = None,
    mamf_tflops: arg.MamfTflops = None,
    run_log: arg.RunLog = None,
    device: arg.Device = None,
    json: Json = False,
) -> None:
    """Profile a model's training step, or read a trace: where the time goes, and what to change."""
    if model and model.endswith(PYTHON_FILES):
        raise ValueError(f"{model} is a script. Use `mfu-monitor run --explain {shlex.quote(model)}`.")
    if model and is_trace(path := arg.expand_home(Path(model))):
        _refuse_options_of_a_model(context)
        _explain_trace(path, json)
        return

    from mfu_monitor.bench.monitored import monitored
    from mfu_monitor.workloads.gpt import GPTConfig
    from mfu_monitor.workloads.training import ModelSpec, Training, custom_spec, model_spec

    target, cpu = arg.device_to_time(device)
    options: dict[str, Any] = {"attention": attention, "peak_tflops": peak_tflops, "mamf_tflops": mamf_tflops}
    options["run_log"] = arg.expand_home(run_log) if run_log else None
    Options(**options)  # a mistake shows before the model is built
    if model and named:
        raise ValueError("give the model once")
    model = model or named
    if layers and width and not model:
        spec = custom_spec(layers, width, heads, vocab)
    elif layers or width or heads:
        raise ValueError("a custom size needs both --layers and --width, and no model's name")
    else:
        try:
            spec = model_spec(model or ("tiny" if cpu else "124M"))
        except ValueError:
            _refuse_run_logs(model or "")  # only now, since a folder of logs may be named after a model
            raise
    changes = {"vocab": vocab, "checkpointing": checkpointing, "explicit_attention": explicit_attention}
    if changes := {name: value for name, value in changes.items() if value}:
        if not isinstance(spec.config, GPTConfig):
            raise ValueError(f"--{next(iter(changes)).replace('_', '-')} is for the packaged GPT only")
        spec = ModelSpec(spec.name, dataclasses.replace(spec.config, **changes))  # type: ignore[arg-type]
    batch_size = batch_size or (4 if cpu else 8)
    seq_len = seq_len or (128 if cpu else 1024)
    precision = precision or arg.usual_precision(cpu)

    message = f"{spec.name} at {batch_size} x {seq_len} does not fit in the memory of {target}"
    with arg.too_large(lambda _: message):
        training = Training(
            spec,
            precision=precision,
            device=target,
            compiled=compile,
            forward_only=forward_only,
            max_seq_len=seq_len,
            must_fit=batch_size,
        )
        batch = training.batch(batch_size, seq_len)
        with progress_bar(rapid=True) as update, warnings.catch_warnings():
            warnings.simplefilter("ignore", MonitorWarning)  # the result lists them
            summary = monitored(training, _repeat(batch, steps, update), explain=True, **options)
    if summary.explanation is None:
        raise ValueError("; ".join(summary.warnings))

    if json:
        run = {"model": spec.name, "device": summary.device, "precision": precision, "batch_size": batch_size}
        run |= {"seq_len": seq_len, "compiled": compile, "forward_only": forward_only}
        run |= {"missing": summary.missing, "warnings": summary.warnings}
        print_json(run | dataclasses.asdict(summary.explanation))
    else:
        print_lines(f"{spec.name}, batch {batch_size} x {seq_len}, {precision}, on {summary.device}\n")
        print_lines(str(summary.explanation), *(f"Warning: {warning}" for warning in summary.warnings))


def _refuse_run_logs(name: str) -> None:
    from mfu_monitor.report.reader import is_run_log

    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        return
    files = [path, *path.glob("*.jsonl"), *path.glob("*/*.jsonl")]
    if not (path / "config.json").exists() and any(file.is_file() and is_run_log(file) for file in files):
        raise ValueError(
            f"{name} {'holds run logs' if path.is_dir() else 'is a run log'}. Use `mfu-monitor report "
            f"{shlex.quote(name)}`, which has the explanation of a run that was made with --explain."
        ) from None


def _refuse_options_of_a_model(context: typer.Context) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name not in ("model", "json") and source and source.name == "COMMANDLINE":
            raise ValueError(f"{option.opts[0]} is for a model, and this is a trace")


def _explain_trace(path: Path, json: bool) -> None:
    file = read_trace(path)
    from mfu_monitor.explain.saved.explaining import explain_events  # with torch, which takes seconds

    try:
        explanation, has_shapes, has_steps = explain_events(file.events)
    except ValueError as error:
        raise ValueError(f"{path} cannot be explained: {error}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # The arguments of events are too many, and differ too much between versions, to check each one.
        raise ValueError(f"{path} is not as torch.profiler writes it ({describe(error)})") from None
    if not json:
        print_lines(f"{path.name}, on {file.device_name}\n" if file.device_name else f"{path.name}\n")
        print_lines(str(explanation))
        return
    about = {"trace": str(path), "device": file.device_name, "has_shapes": has_shapes, "has_steps": has_steps}
    print_json(about | dataclasses.asdict(explanation))


def _repeat(batch: Any, steps: int, update: Callable[[str, float], None]) -> Iterator[Any]:
    for step in range(steps):
        update(f"step {step + 1} of {steps}", step / steps)
        yield batch
