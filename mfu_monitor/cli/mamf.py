"""`mfu-monitor mamf`. It takes the command lines of `mamf-finder.py` from stas00/ml-engineering as they are."""

import contextlib
import dataclasses
import datetime
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli.output import Json, print_json, print_lines
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.text import number, percent, table
from mfu_monitor.tuning.progress import progress_bar

if TYPE_CHECKING:
    from mfu_monitor.hardware.mamf.find import MamfResult
    from mfu_monitor.hardware.mamf.phases import MatmulTrial

_SEVERAL_VALUES = re.compile(r"--[mnk]([_-]range)?")


def spread_values(args: Sequence[str]) -> list[str]:
    """Rewrites `--m 1 2` as `--m 1 --m 2`, since Typer gives an option one value at a time."""
    spread: list[str] = []
    option = None
    for word in args:
        if option and not word.startswith("--"):
            spread += [word] if spread[-1] == option else [option, word]
        else:
            option = word if _SEVERAL_VALUES.fullmatch(word) else None
            spread.append(word)
    return spread


def _option(name: str, text: str, **settings: Any) -> Any:
    return typer.Option(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), help=text, **settings)


_RANGE = "START STOP STEP, where a start of 0 means one step."


def mamf(
    m: Annotated[list[int] | None, _option("m", "Rows of the result: one size or several.")] = None,
    n: Annotated[list[int] | None, _option("n", "Columns of the result.")] = None,
    k: Annotated[list[int] | None, _option("k", "The shared dimension.")] = None,
    m_range: Annotated[list[int] | None, _option("m_range", _RANGE)] = None,
    n_range: Annotated[list[int] | None, _option("n_range", _RANGE)] = None,
    k_range: Annotated[list[int] | None, _option("k_range", _RANGE)] = None,
    num_iterations: Annotated[int, _option("num_iterations", "Timed runs of a shape.", min=1)] = 100,
    num_warmup_iterations: Annotated[
        int, _option("num_warmup_iterations", "Untimed runs before.", min=0)
    ] = 50,
    dtype: Annotated[str, _option("dtype", "bf16, fp16, tf32, fp32, fp8 or int8, or torch's name.")] = "bf16",
    device: arg.Device = None,
    cuda_device: Annotated[int | None, _option("cuda_device", "The accelerator's index.", min=0)] = None,
    output_file: Annotated[
        Path | None, _option("output_file", "Write every trial here.", dir_okay=False)
    ] = None,
    notes: Annotated[str, _option("notes", "Text for the output file's header.")] = "",
    verbose: Annotated[
        bool, typer.Option(help="Show progress, and the result even with an output file.")
    ] = True,
    save: Annotated[
        bool | None,
        typer.Option("--save/--no-save", help="Keep as the calibration. By default a full search is."),
    ] = None,
    json: Json = False,
) -> None:
    """Measure a device's fastest matmul, which is saved for MAMFU, and its memory bandwidth."""
    from mfu_monitor.hardware.devices import find_device, identify
    from mfu_monitor.hardware.mamf import shapes
    from mfu_monitor.hardware.mamf.find import find_mamf
    from mfu_monitor.hardware.mamf.phases import Phase

    axes = {"m": (m, m_range), "n": (n, n_range), "k": (k, k_range)}
    grid = None
    if any(sizes or bounds for sizes, bounds in axes.values()):
        for name, (sizes, bounds) in axes.items():
            if bool(sizes) == bool(bounds):
                raise ValueError(
                    f"give either --{name} or --{name}_range, or no sizes at all for the automatic search"
                )
        grid = shapes.grid(
            *(sizes or shapes.span(f"--{name}_range", bounds or ()) for name, (sizes, bounds) in axes.items())
        )
    if device is not None and cuda_device is not None:
        raise ValueError("give either --device or --cuda_device")
    target = find_device(device)
    precision = precision_name(dtype)
    if cuda_device is not None and (cuda_device or target.type != "cpu"):
        target = find_device(f"{'cuda' if target.type == 'cpu' else target.type}:{cuda_device}")

    with contextlib.ExitStack() as stack:
        header = _header(f"{identify(target)} ({target})", precision, notes)
        write = _output(stack, output_file and arg.expand_home(output_file), header)
        update = stack.enter_context(progress_bar(enabled=verbose, rapid=True))
        best: dict[Phase, MatmulTrial] = {}

        def on_trial(trial: "MatmulTrial", done: float) -> None:
            write(f"{trial.phase:<8}{trial.shape:<22} {_rates(trial)}")
            best[trial.phase] = max(best.get(trial.phase, trial), trial, key=lambda t: t.mean_tflops)
            leader = best.get(Phase.CONFIRM) or best[Phase.SCOUT]
            update(f"{trial.phase}: best {number(leader.mean_tflops)} TFLOP/s at {leader.shape}", done)

        result = find_mamf(
            target,
            precision,
            shapes=grid,
            iterations=num_iterations,
            warmup_iterations=num_warmup_iterations,
            save=save,
            progress=on_trial,
        )
        write(f"\n{_report(result)}")
    if json:
        print_json(dataclasses.asdict(result))
    elif verbose or output_file is None:
        print_lines(_report(result))
    if result.interrupted:
        raise typer.Exit(130)


def _output(stack: contextlib.ExitStack, path: Path | None, header: str) -> Callable[[str], None]:
    """The file is opened at the first result, so that a refused search leaves an earlier one's file alone."""
    if path is None:
        return lambda _: None
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    file: TextIO | None = None

    def write(line: str) -> None:
        nonlocal file
        if file is None:
            file = stack.enter_context(path.open("w", encoding="utf-8", errors="backslashreplace"))
            print(header, file=file)
        print(line, file=file, flush=True)

    return write


def _header(device: str, precision: str, notes: str) -> str:
    from mfu_monitor.hardware.environment import environment

    versions = environment()
    cpu = versions.pop("cpu")
    rows = [
        ("command", shlex.join(["mfu-monitor", *sys.argv[1:]])),
        ("platform", versions.pop("platform")),
        ("device", device),
        ("versions", ", ".join(f"{name} {version}" for name, version in versions.items())),
        ("cpu", cpu),
        ("dtype", precision),
        ("started", datetime.datetime.now().astimezone().isoformat(timespec="seconds")),
        ("TunableOp", os.environ.get("PYTORCH_TUNABLEOP_ENABLED", "")),
        ("notes", notes),
    ]
    lines = table([(label, text) for label, text in rows if text], left=2)
    return "\n".join([*lines, "", "TFLOP/s of each shape, M x N x K:"])


def _rates(trial: "MatmulTrial") -> str:
    return f"mean {number(trial.mean_tflops):<8} median {number(trial.median_tflops):<8} max {number(trial.max_tflops)}"


def _bandwidth(result: "MamfResult") -> str:
    copy, peak = result.copy_gb_per_s, result.peak_gb_per_s
    measured = f"{number(copy)} GB/s in a large copy" if copy else "not measured"
    if peak is None:
        return f"{measured}; {result.peak_gb_per_s_source}"
    share = f" ({percent(copy / peak)} of peak)" if copy else ""
    return f"{measured}{share}; peak {number(peak)} GB/s ({result.peak_gb_per_s_source})"


def _report(result: "MamfResult") -> str:
    peak, published = result.theoretical_tflops, result.published_mamf_tflops

    def figure(tflops: float | None, shape: str | None, meaning: str) -> str:
        if tflops is None:
            return "not measured"
        if peak:
            meaning += f", {percent(tflops / peak)} of peak"
        return f"{number(tflops)} TFLOP/s at {shape} ({meaning})"

    sustained = "back to back"
    if result.power_w and result.sm_clock_mhz:
        sustained += f" at {result.power_w:.0f} W and {result.sm_clock_mhz:.0f} MHz"
    shapes = len({trial.shape for trial in result.trials})
    searched = f"{shapes} shapes (M x N x K) in {result.seconds:.1f} s"
    rows = [
        ("device", f"{result.device}, {result.dtype}, {result.software}"),
        ("MAMF", figure(result.mamf_tflops, result.mamf_shape, "mean")),
        ("burst", figure(result.burst_tflops, result.burst_shape, "best single run")),
        ("sustained", figure(result.sustained_tflops, result.sustained_shape, sustained)),
        ("peak", f"{number(peak)} TFLOP/s" if peak else "not known"),
        ("published", f"{number(published)} TFLOP/s MAMF" if published else "none"),
        ("memory", _bandwidth(result)),
        ("searched", f"{searched}, then interrupted" if result.interrupted else searched),
    ]
    if result.saved_to:
        rows.append(("saved", f"{result.saved_to}; MAMFU uses it from now on"))
    rows += [("skipped", text) for text in result.skipped[:10]]
    if len(result.skipped) > 10:
        rows.append(("skipped", f"and {len(result.skipped) - 10} more"))
    rows += [("note", text) for text in result.notes]
    return "\n".join(table(rows, left=2))
