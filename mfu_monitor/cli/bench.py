"""`mfu-monitor bench` times a model, attention or matmuls for each combination of the values in its comma lists."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli import lists
from mfu_monitor.cli.output import Json, print_json, print_lines
from mfu_monitor.options import CONVENTIONS, Options, check_choice, check_positive

if TYPE_CHECKING:
    from mfu_monitor.bench.report import Report

app = typer.Typer(help="Time a model's training step, attention or matmuls. Comma lists sweep.")

_KERNELS = "explicit, compiled, sdpa-math, sdpa-flash, sdpa-efficient, sdpa-cudnn, tiled."

Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Repeats = Annotated[
    int | None, arg.size("Timed runs of each case; by default as many as fit a short budget.")
]
BatchSizes = Annotated[
    str | None, lists.option("--batch-sizes", "--batch-size", help="Sequences in a batch.")
]
SeqLens = Annotated[
    str | None, lists.option("--seq-lens", "--seq_lens", "--seq-len", help="Tokens in a sequence.")
]
Dtypes = Annotated[str | None, lists.option("--dtypes", "--dtype", help="bf16 by default; fp32 on a CPU.")]


@app.command()
def model(
    models: Annotated[str | None, lists.option("--models", "--model", help=arg.MODELS)] = None,
    layers: arg.Layers = None,
    width: arg.Width = None,
    heads: arg.Heads = None,
    vocab: Annotated[int | None, arg.size("A custom GPT's vocabulary; 50304 by default.")] = None,
    batch_sizes: BatchSizes = None,
    seq_lens: SeqLens = None,
    precisions: Annotated[
        str | None, lists.option("--precisions", "--precision", help="fp32, tf32, bf16-mixed, bf16.")
    ] = None,
    modes: Annotated[str, lists.option("--modes", "--mode", help="eager, compiled.")] = "eager",
    forward_only: arg.ForwardOnly = False,
    attention: arg.Attention = Options.attention,
    peak_tflops: arg.PeakTflops = None,
    mamf_tflops: arg.MamfTflops = None,
    memory_snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a CUDA memory snapshot of each case.")
    ] = None,
    nvtx: Annotated[bool, typer.Option("--nvtx", help="Emit an NVTX range for each phase.")] = False,
    repeats: Repeats = None,
    device: arg.Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Forward, backward and optimizer time, tokens/s, MFU, MAMFU and peak memory of a training step."""
    from mfu_monitor.bench import cases, columns, report
    from mfu_monitor.bench.model import MODES, ModelSweep
    from mfu_monitor.workloads.training import TRAINING_PRECISIONS, custom_spec, model_spec

    target, cpu = _start(device, csv, json)
    options = Options(attention=attention, peak_tflops=peak_tflops, mamf_tflops=mamf_tflops)
    snapshot = arg.expand_home(memory_snapshot) if memory_snapshot else None
    for flag, given in (("--nvtx", nvtx), ("--memory-snapshot", memory_snapshot)):
        if given and target.type != "cuda":
            raise ValueError(f"{flag} needs a CUDA device, not {target}")
    if snapshot and (snapshot.is_dir() or not _is_writable_folder(snapshot.parent)):
        raise ValueError(f"--memory-snapshot must be a file in a folder that can be written, not {snapshot}")
    settings = cases.grid(
        precision=lists.choices("--precisions", precisions, arg.usual_precision(cpu), TRAINING_PRECISIONS),
        mode=lists.choices("--modes", modes, "", MODES),
        batch_size=lists.numbers("--batch-sizes", batch_sizes, "2" if cpu else "8"),
        seq_len=lists.numbers("--seq-lens", seq_lens, "128" if cpu else "1024"),
    )
    custom = [custom_spec(layers, width, heads, vocab)] if layers and width else []
    if not custom and (layers or width or heads or vocab):
        raise ValueError("a custom size needs both --layers and --width")
    names = [] if custom and models is None else lists.items("--models", models, "tiny" if cpu else "124M")
    sweep = ModelSweep(
        device=target,
        options=options,
        forward_only=forward_only,
        repeats=repeats,
        nvtx=nvtx,
        snapshot=snapshot,
    )
    result = report.sweep(sweep.cases([*map(model_spec, names), *custom], settings), columns.MODEL, target)
    sources = dict.fromkeys(
        f"{label} is of {row[f'{key}_tflops']:.4g} TFLOP/s: {row[f'{key}_source']}"
        for key, label in (("peak", "MFU"), ("mamf", "MAMFU"))
        for row in result.rows
        if f"{key}_tflops" in row
    )
    legend = [f"Times are means. FLOPs count {attention} attention.", *sources]
    _print(result, legend, csv=csv, json=json)


@app.command()
def attention(
    implementations: Annotated[str | None, lists.option("--implementations", "--impl", help=_KERNELS)] = None,
    d_heads: Annotated[str, lists.option("--d-heads", "--d_heads", help="Sizes of a head.")] = "64",
    seq_lens: SeqLens = None,
    batch_sizes: BatchSizes = None,
    heads: Annotated[str | None, lists.option("--heads", help="Numbers of heads.")] = None,
    dtypes: Dtypes = None,
    causal: Annotated[str, lists.option("--causal", help="yes, no, or yes,no for both.")] = "yes",
    forward_only: arg.ForwardOnly = False,
    attention: arg.Attention = Options.attention,
    repeats: Repeats = None,
    device: arg.Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Compare explicit, compiled, SDPA and tiled attention, each checked against the reference first."""
    from mfu_monitor.bench import cases, columns, report
    from mfu_monitor.bench.attention import TOLERANCES, AttentionSweep
    from mfu_monitor.bench.attention_kernels import IMPLEMENTATIONS

    target, cpu = _start(device, csv, json)
    check_choice("--attention", attention, CONVENTIONS)
    usual = [name for name in IMPLEMENTATIONS if not (cpu and name == "compiled")]  # slow to compile there
    names = lists.choices("--implementations", implementations, ",".join(usual), IMPLEMENTATIONS)
    problems = cases.grid(
        dtype=lists.dtypes(dtypes, cpu, TOLERANCES),
        causal=[answer == "yes" for answer in lists.choices("--causal", causal, "", ("yes", "no"))],
        batch_size=lists.numbers("--batch-sizes", batch_sizes, "1" if cpu else "4"),
        heads=lists.numbers("--heads", heads, "4" if cpu else "16"),
        d_head=lists.numbers("--d-heads", d_heads, ""),
        seq_len=lists.numbers("--seq-lens", seq_lens, "128,512" if cpu else "1024,4096"),
    )
    sweep = AttentionSweep(device=target, attention=attention, forward_only=forward_only, repeats=repeats)
    pairs = "every query-key pair" if attention == "full" else "only the pairs that the mask keeps"
    legend = f"Mean to TFLOP/s are of the forward pass. Relative is speed over explicit. FLOPs count {pairs}."
    result = report.sweep(sweep.cases(names, problems), columns.ATTENTION, target)
    _print(result, [legend], csv=csv, json=json)


@app.command()
def matmul(
    shapes: Annotated[
        str | None, lists.option("--shapes", "--shape", help="MxNxK, where K is shared.")
    ] = None,
    dtypes: Dtypes = None,
    experts: Annotated[
        str | None, lists.option("--experts", help="Also split the M rows among this many experts.")
    ] = None,
    routings: Annotated[str | None, lists.option("--routings", "--routing", help="even, skewed.")] = None,
    skew: Annotated[
        float | None, typer.Option(help="The Zipf exponent of skewed routing; 1 by default.")
    ] = None,
    repeats: Repeats = None,
    device: arg.Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Time matmuls of exact shapes, dense or grouped by expert under even and skewed routing."""
    from mfu_monitor.bench import columns, report
    from mfu_monitor.bench.matmul import ROUTINGS, MatmulSweep
    from mfu_monitor.hardware.matmul import DTYPES, Shape

    target, cpu = _start(device, csv, json)
    if skew is not None:
        check_positive("--skew", skew)
    dense_only = shapes is not None and experts is None
    if dense_only and (routings is not None or skew is not None):
        raise ValueError("--routings and --skew need --experts")
    listed = lists.items("--shapes", shapes, "512x512x512" if cpu else "4096x4096x4096,16384x2048x4096")
    cases = MatmulSweep(device=target, skew=skew or 1.0, repeats=repeats).cases(
        [Shape(*lists.sides(text)) for text in listed],
        lists.dtypes(dtypes, cpu, DTYPES),
        [] if dense_only else lists.numbers("--experts", experts, "8" if cpu else "8,64"),
        lists.choices("--routings", routings, ",".join(ROUTINGS), ROUTINGS),
    )
    legend = "Relative is speed over the dense product. Imbalance is the busiest expert's rows over the mean."
    result = report.sweep(cases, columns.MATMUL, target)
    _print(result, [] if dense_only else [legend], csv=csv, json=json, text_columns=2)


def _is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)


def _start(device: str | None, csv: bool, json: bool) -> tuple[Any, bool]:
    if csv and json:
        raise ValueError("give --csv or --json, but not both")
    return arg.device_to_time(device)


def _print(result: "Report", legend: list[str], *, csv: bool, json: bool, text_columns: int = 3) -> None:
    if json:
        print_json(result.as_json())
    elif csv:
        print(result.as_csv(), end="")
    elif result.rows:
        print_lines(*result.as_lines(text_columns), *legend)
    if result.interrupted:
        raise typer.Exit(130)
