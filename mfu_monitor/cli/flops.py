"""`mfu-monitor flops`."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from mfu_monitor.cli.arguments import Convention
from mfu_monitor.cli.output import Json, print_fields, print_json, print_table
from mfu_monitor.flops.config.formula import config_flops
from mfu_monitor.options import CONVENTIONS, Options, check_choice, check_positive
from mfu_monitor.text import duration, number, percent

_LARGEST = 1e30


def flops(
    config: Annotated[
        str,
        typer.Argument(help="A config.json, its folder, a hub name, or a preset such as llama-3.1-8b."),
    ],
    seq_len: Annotated[float, typer.Option(metavar="N", help="Tokens in one sequence.")],
    attention: Convention = "full",
    tokens_per_s: Annotated[
        float | None, typer.Option(help="The whole job's throughput, to get its MFU.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="A name from `mfu-monitor devices`, or cuda:0.")] = None,
    device_count: Annotated[
        float | None, typer.Option(metavar="N", help="Devices in the job; 1 by default.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Which of the device's peaks; bf16 by default.")] = None,
    peak_tflops: Annotated[float | None, typer.Option(help="One device's peak, in TFLOP/s.")] = None,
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
    result |= _peaks(device, dtype or "bf16", peak_tflops)
    if mfu is not None:
        tokens_per_s = mfu * result["peak_tflops"] * 1e12 * devices / count.flops_per_token
    if tokens_per_s is not None:
        result["tokens_per_s"] = tokens_per_s
        if "peak_tflops" in result:
            tflops = tokens_per_s * count.flops_per_token / devices / 1e12
            result |= {"device_count": devices, "tflops": tflops}
            result["mfu"] = mfu or tflops / result["peak_tflops"]
            if "mamf_tflops" in result:
                result["mamfu"] = tflops / result["mamf_tflops"]
        if tokens is not None:
            total = tokens * count.flops_per_token
            result |= {"tokens": tokens, "total_flops": total, "time_s": tokens / tokens_per_s}
    if result.get("mfu", 0) > 1:
        print("mfu-monitor: MFU is over 100%: check --device-count, --dtype and --attention", file=sys.stderr)
    (print_json if json else _show)(result)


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


def _peaks(device: str | None, dtype: str, peak_tflops: float | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if device is not None:
        from mfu_monitor.hardware.peaks import device_peak

        peak = device_peak(device, dtype)
        if peak.theoretical_tflops is None and peak_tflops is None:
            raise ValueError(f"{peak.theoretical_source}; see `mfu-monitor devices`, or give --peak-tflops")
        found = {"device": peak.device, "dtype": peak.dtype}
        found |= {"peak_tflops": peak.theoretical_tflops, "peak_source": peak.theoretical_source}
        found |= {"mamf_tflops": peak.mamf_tflops, "mamf_source": peak.mamf_source}
    if peak_tflops is not None:
        found |= {"peak_tflops": peak_tflops, "peak_source": "given by --peak-tflops"}
        found.setdefault("mamf_source", "it needs --device")
    return {key: value for key, value in found.items() if value is not None}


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
        rows.append(
            ("time", f"{_time(r['time_s'])} for {r['tokens']:g} tokens, {r['total_flops']:.3g} FLOPs")
        )
    print_fields(rows)
    print()
    parts = ([name.replace("_", " "), f"{n:,.0f}", percent(n / total)] for name, n in r["by_part"].items())
    print_table(["part", "FLOPs per token", "share"], parts)
