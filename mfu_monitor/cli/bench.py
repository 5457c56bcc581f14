"""`mfu-monitor bench`."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mfu_monitor.cli.output import Json, print_json, print_table
from mfu_monitor.options import CONVENTIONS, Options, check_choice, check_positive
from mfu_monitor.precisions import precision_name

if TYPE_CHECKING:
    from mfu_monitor.tuning.bench.report import Report

app = typer.Typer(help="Time a model's training step, attention or matmuls. Comma lists sweep.")

_LARGEST = 2**31 - 1


def _listed(*flags: str, help: str) -> Any:
    return typer.Option(*flags, metavar="LIST", help=help)


def _size(help: str) -> Any:
    return typer.Option(min=1, max=_LARGEST, metavar="N", help=help)


Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda:1 and so on; the accelerator by default.")]
Repeats = Annotated[int | None, _size("Timed runs of each case; by default as many as fit a short budget.")]
ForwardOnly = Annotated[bool, typer.Option("--forward-only", help="Run without gradients.")]
Convention = Annotated[
    str, typer.Option(help="full counts every query-key pair; masked only those that the mask keeps.")
]
BatchSizes = Annotated[str | None, _listed("--batch-sizes", "--batch-size", help="Sequences in a batch.")]
SeqLens = Annotated[
    str | None, _listed("--seq-lens", "--seq_lens", "--seq-len", help="Tokens in a sequence.")
]
Dtypes = Annotated[str | None, _listed("--dtypes", "--dtype", help="bf16 by default; fp32 on a CPU.")]


@app.command()
def model(
    models: Annotated[
        str | None,
        _listed("--models", "--model", help="tiny, 124M, 355M, 774M, 1558M, or a Hugging Face config."),
    ] = None,
    layers: Annotated[int | None, _size("A custom GPT's layers.")] = None,
    width: Annotated[int | None, _size("A custom GPT's width.")] = None,
    heads: Annotated[int | None, _size("A custom GPT's heads; width / 64 by default.")] = None,
    vocab: Annotated[int | None, _size("A custom GPT's vocabulary; 50304 by default.")] = None,
    batch_sizes: BatchSizes = None,
    seq_lens: SeqLens = None,
    precisions: Annotated[
        str | None, _listed("--precisions", "--precision", help="fp32, tf32, bf16-mixed, bf16.")
    ] = None,
    modes: Annotated[str, _listed("--modes", "--mode", help="eager, compiled.")] = "eager",
    forward_only: ForwardOnly = False,
    attention: Convention = "full",
    peak_tflops: Annotated[float | None, typer.Option(help="The peak for MFU, in TFLOP/s.")] = None,
    mamf_tflops: Annotated[float | None, typer.Option(help="The peak for MAMFU, in TFLOP/s.")] = None,
    memory_snapshot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a CUDA memory snapshot of each case.")
    ] = None,
    nvtx: Annotated[bool, typer.Option("--nvtx", help="Emit an NVTX range for each phase.")] = False,
    repeats: Repeats = None,
    device: Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Forward, backward and optimizer time, tokens/s, MFU, MAMFU and peak memory of a training step."""
    from mfu_monitor.tuning.bench import columns, report
    from mfu_monitor.tuning.bench.model import MODES, ModelSweep
    from mfu_monitor.workloads.training import TRAINING_PRECISIONS, custom_spec, model_spec

    found, cpu = _start(device, csv, json)
    options = Options(attention=attention, peak_tflops=peak_tflops, mamf_tflops=mamf_tflops)
    for flag, given in (("--nvtx", nvtx), ("--memory-snapshot", memory_snapshot)):
        if given and found.type != "cuda":
            raise ValueError(f"{flag} needs a CUDA device, not {found}")
    snapshot = memory_snapshot.expanduser() if memory_snapshot else None
    if snapshot and (
        snapshot.is_dir() or not snapshot.parent.is_dir() or not os.access(snapshot.parent, os.W_OK)
    ):
        raise ValueError(f"--memory-snapshot must be a file in a folder that can be written, not {snapshot}")
    grid = (
        _choices("--precisions", precisions, "fp32" if cpu else "bf16-mixed", TRAINING_PRECISIONS),
        _choices("--modes", modes, "", MODES),
        _numbers("--batch-sizes", batch_sizes, "2" if cpu else "8"),
        _numbers("--seq-lens", seq_lens, "128" if cpu else "1024"),
    )
    custom = [custom_spec(layers, width, heads, vocab)] if layers and width else []
    if not custom and (layers or width or heads or vocab):
        raise ValueError("a custom size needs both --layers and --width")
    names = [] if custom and models is None else _items("--models", models, "tiny" if cpu else "124M")
    sweep = ModelSweep(
        device=found,
        options=options,
        forward_only=forward_only,
        repeats=repeats,
        nvtx=nvtx,
        snapshot=snapshot,
    )
    result = report.sweep(sweep.cases([*map(model_spec, names), *custom], *grid), columns.MODEL, found)
    sources = dict.fromkeys(
        f"{label} is of {row[f'{key}_tflops']:.4g} TFLOP/s: {row[f'{key}_source']}"
        for key, label in (("peak", "MFU"), ("mamf", "MAMFU"))
        for row in result.rows
        if f"{key}_tflops" in row
    )
    _print(result, csv, json, 3, f"Times are means. FLOPs count {attention} attention.", *sources)


@app.command()
def attention(
    implementations: Annotated[
        str | None,
        _listed(
            "--implementations",
            "--impl",
            help="explicit, compiled, sdpa-math, sdpa-flash, sdpa-efficient, sdpa-cudnn, tiled.",
        ),
    ] = None,
    d_heads: Annotated[str, _listed("--d-heads", "--d_heads", help="Sizes of a head.")] = "64",
    seq_lens: SeqLens = None,
    batch_sizes: BatchSizes = None,
    heads: Annotated[str | None, _listed("--heads", help="Numbers of heads.")] = None,
    dtypes: Dtypes = None,
    causal: Annotated[str, _listed("--causal", help="yes, no, or yes,no for both.")] = "yes",
    forward_only: ForwardOnly = False,
    attention: Convention = "full",
    repeats: Repeats = None,
    device: Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Compare explicit, compiled, SDPA and tiled attention, each checked against the reference first."""
    from mfu_monitor.tuning.bench import columns, report
    from mfu_monitor.tuning.bench.attention import TOLERANCES, AttentionSweep
    from mfu_monitor.tuning.bench.attention_kernels import IMPLEMENTATIONS

    found, cpu = _start(device, csv, json)
    check_choice("--attention", attention, CONVENTIONS)
    usual = [name for name in IMPLEMENTATIONS if not (cpu and name == "compiled")]  # slow to compile there
    cases = AttentionSweep(
        device=found, attention=attention, forward_only=forward_only, repeats=repeats
    ).cases(
        _choices("--implementations", implementations, ",".join(usual), IMPLEMENTATIONS),
        _dtypes(dtypes, cpu, TOLERANCES),
        [answer == "yes" for answer in _choices("--causal", causal, "", ("yes", "no"))],
        _numbers("--batch-sizes", batch_sizes, "1" if cpu else "4"),
        _numbers("--heads", heads, "4" if cpu else "16"),
        _numbers("--d-heads", d_heads, ""),
        _numbers("--seq-lens", seq_lens, "128,512" if cpu else "1024,4096"),
    )
    pairs = "every query-key pair" if attention == "full" else "only the pairs that the mask keeps"
    legend = f"Mean to TFLOP/s are of the forward pass. Relative is speed over explicit. FLOPs count {pairs}."
    _print(report.sweep(cases, columns.ATTENTION, found), csv, json, 3, legend)


@app.command()
def matmul(
    shapes: Annotated[str | None, _listed("--shapes", "--shape", help="MxNxK, where K is shared.")] = None,
    dtypes: Dtypes = None,
    experts: Annotated[
        str | None, _listed("--experts", help="Also split the M rows among this many experts.")
    ] = None,
    routings: Annotated[str | None, _listed("--routings", "--routing", help="even, skewed.")] = None,
    skew: Annotated[
        float | None, typer.Option(help="The Zipf exponent of skewed routing; 1 by default.")
    ] = None,
    repeats: Repeats = None,
    device: Device = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Time matmuls of exact shapes, dense or grouped by expert under even and skewed routing."""
    from mfu_monitor.tuning.bench import columns, report
    from mfu_monitor.tuning.bench.matmul import ROUTINGS, MatmulSweep
    from mfu_monitor.tuning.matmul import DTYPES, Shape

    found, cpu = _start(device, csv, json)
    if skew is not None:
        check_positive("--skew", skew)
    dense_only = shapes is not None and experts is None
    if dense_only and (routings is not None or skew is not None):
        raise ValueError("--routings and --skew need --experts")
    listed = _items("--shapes", shapes, "512x512x512" if cpu else "4096x4096x4096,16384x2048x4096")
    cases = MatmulSweep(device=found, skew=skew or 1.0, repeats=repeats).cases(
        [Shape(*_sides(text)) for text in listed],
        _dtypes(dtypes, cpu, DTYPES),
        [] if dense_only else _numbers("--experts", experts, "8" if cpu else "8,64"),
        _choices("--routings", routings, ",".join(ROUTINGS), ROUTINGS),
    )
    legend = "Relative is speed over the dense product. Imbalance is the busiest expert's rows over the mean."
    _print(report.sweep(cases, columns.MATMUL, found), csv, json, 2, *[legend] * (not dense_only))


def _start(device: str | None, csv: bool, json: bool) -> tuple[Any, bool]:
    """The device, and whether it is a CPU, which gets smaller defaults."""
    from mfu_monitor.hardware.devices import find_device

    if csv and json:
        raise ValueError("give --csv or --json, but not both")
    found = find_device(device)
    if found.type == "meta":
        raise ValueError("the meta device computes nothing, so it cannot be timed")
    return found, found.type == "cpu"


def _items(flag: str, text: str | None, default: str) -> list[str]:
    items = [item.strip() for item in (default if text is None else text).split(",") if item.strip()]
    if not items:
        raise ValueError(f"{flag} is empty")
    return list(dict.fromkeys(items))


def _choices(flag: str, text: str | None, default: str, choices: tuple[str, ...]) -> list[str]:
    items = _items(flag, text and text.lower().replace("_", "-"), default)
    for item in items:
        check_choice(flag, item, choices)
    return items


def _dtypes(text: str | None, cpu: bool, choices: Iterable[str]) -> list[str]:
    names = map(precision_name, _items("--dtypes", text, "fp32" if cpu else "bf16"))
    return _choices("--dtypes", ",".join(names), "", tuple(choices))


def _whole(flag: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or not 0 < int(text) <= _LARGEST:
        raise ValueError(f"{flag} takes whole numbers from 1 to {_LARGEST:,}, not {text!r}")
    return int(text)


def _numbers(flag: str, text: str | None, default: str) -> list[int]:
    return [_whole(flag, item) for item in _items(flag, text, default)]


def _sides(text: str) -> list[int]:
    sides = text.lower().split("x")
    if len(sides) != 3:
        raise ValueError(f"a shape is MxNxK, such as 4096x8192x4096, not {text!r}")
    return [_whole("--shapes", side) for side in sides]


def _print(result: "Report", csv: bool, json: bool, text_columns: int, *legend: str) -> None:
    if json:
        print_json(result.as_json())
    elif csv:
        print(result.as_csv(), end="")
    elif result.rows:
        headers, cells, footnotes = result.as_table()
        print_table(headers, cells, text_columns=text_columns)
        print("", *footnotes, *legend, sep="\n")
    if result.interrupted:
        raise typer.Exit(130)
