"""`mfu-monitor flops` counts a model from its config, and turns a throughput into an MFU or an MFU into a time."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from mfu_monitor.bench.projection import known_peaks, project
from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli.output import Json, print_json, print_lines, print_table
from mfu_monitor.flops.config.formula import config_flops
from mfu_monitor.options import CONVENTIONS, Options, check_choice, check_positive
from mfu_monitor.text import duration, number, percent, table

_LARGEST = 1e30


def flops(
    config: Annotated[
        str,
        typer.Argument(help="A config.json, its folder, a hub name, or a preset such as llama-3.1-8b."),
    ],
    seq_len: Annotated[float, typer.Option(metavar="N", help="Tokens in one sequence.")],
    attention: arg.Attention = Options.attention,
    tokens_per_s: Annotated[
        float | None, typer.Option(help="The whole job's throughput, to get its MFU.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="A name from `mfu-monitor devices`, or cuda:0.")] = None,
    device_count: Annotated[
        float | None, typer.Option(metavar="N", help="Devices in the job; 1 by default.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Which of the device's peaks; bf16 by default.")] = None,
    peak_tflops: arg.PeakTflops = None,
    mfu: Annotated[float | None, typer.Option(help="An expected MFU, such as 0.4, to get the time.")] = None,
    tokens: Annotated[float | None, typer.Option(help="The token budget, such as 1e12.")] = None,
    json: Json = False,
) -> None:
    """Count parameters and training FLOPs from a model's config; get an MFU or a training time."""
    length = _whole("--seq-len", seq_len)
    devices = 1 if device_count is None else _whole("--device-count", device_count)
    check_choice("--attention", attention, CONVENTIONS)
    numbers = {"--tokens-per-s": tokens_per_s, "--peak-tflops": peak_tflops, "--mfu": mfu, "--tokens": tokens}
    for flag, value in numbers.items():
        if value is not None:
            _check_range(flag, value)
    if mfu is not None and mfu > 1:
        raise ValueError(f"--mfu is a fraction: for {mfu:g}% pass {mfu / 100:g}")
    Options(peak_tflops=peak_tflops)  # catches a peak given in FLOP/s
    flags = numbers | {"--device": device, "--device-count": device_count, "--dtype": dtype}
    _check_combination({flag for flag, value in flags.items() if value is not None})

    count = config_flops(config, length, attention=attention)
    result = {**dataclasses.asdict(count), "seq_len": length, "attention": attention}
    result |= known_peaks(device, dtype or "bf16", peak_tflops)
    result |= project(result, devices, tokens_per_s, mfu, tokens)
    if result.get("mfu", 0) > 1:
        print("mfu-monitor: MFU is over 100%: check --device-count, --dtype and --attention", file=sys.stderr)
    if json:
        print_json(result)
    else:
        _show(result)


def _check_range(flag: str, value: float) -> None:
    check_positive(flag, value)
    if not 1 / _LARGEST < value < _LARGEST:  # so that no product of them overflows
        raise ValueError(f"{flag} must be between {1 / _LARGEST:g} and {_LARGEST:g}, not {value:g}")


def _whole(flag: str, value: float) -> int:
    if value < 1 or not value.is_integer():
        raise ValueError(f"{flag} must be a positive whole number, not {value:g}")
    _check_range(flag, value)
    return int(value)


def _check_combination(given: set[str]) -> None:
    if {"--mfu", "--tokens-per-s"} <= given:
        raise ValueError("give --tokens-per-s to get the MFU, or --mfu to get the time, but not both")
    peak, rate = ("--device", "--peak-tflops"), ("--tokens-per-s", "--mfu")
    for flag, one_of in (
        ("--mfu", ("--tokens",)),
        ("--mfu", peak),
        ("--tokens-per-s", (*peak, "--tokens")),
        ("--tokens", rate),
        ("--device", rate),
        ("--peak-tflops", rate),
        ("--device-count", peak),
        ("--dtype", ("--device",)),
    ):
        if flag in given and given.isdisjoint(one_of):
            raise ValueError(f"{flag} needs {' or '.join(one_of)}")


def _count(value: float) -> str:
    for unit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if value >= 0.9995 * unit:
            return f"{value:,.0f} ({value / unit:.3g}{suffix})"
    return f"{value:,.0f}"


def _time(seconds: float) -> str:
    for unit, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * unit:
            return f"{number(seconds / unit)} {name}"
    return duration(seconds)


def _show(r: dict[str, Any]) -> None:
    total = r["flops_per_token"]
    rows = [
        ("model", f"{r['model_class']} ({r['model_type']})"),
        ("parameters", _count(r["parameters"])),
        ("active parameters", _count(r["active_parameters"])),
        ("sequence", f"{r['seq_len']:,} tokens, {r['attention']} attention"),
        ("FLOPs per token", f"{total:,.0f}, forward and backward"),
    ]
    if "tokens_per_s" in r:
        rows.append(("tokens/s", number(r["tokens_per_s"])))
    if "mfu" in r:
        devices = f"{r['device_count']:,}" + (f" x {r['device']}, {r['dtype']}" if "device" in r else "")
        rows += [
            ("devices", devices),
            ("TFLOP/s", f"{number(r['tflops'])} per device"),
            ("MFU", f"{percent(r['mfu'])} of {number(r['peak_tflops'])} TFLOP/s; {r['peak_source']}"),
        ]
        mamfu = f"{percent(r['mamfu'])} of {number(r['mamf_tflops'])} TFLOP/s" if "mamfu" in r else None
        rows.append(("MAMFU", f"{mamfu or 'not known'}; {r['mamf_source']}"))
    if "time_s" in r:
        budget = f"{r['tokens']:g} tokens, {r['total_flops']:.3g} FLOPs"
        rows.append(("time", f"{_time(r['time_s'])} for {budget}"))
    print_lines(*table(rows, left=2), "")
    parts = ([name.replace("_", " "), f"{n:,.0f}", percent(n / total)] for name, n in r["by_part"].items())
    print_table(["part", "FLOPs per token", "share"], parts)
