"""`mfu-monitor flops` counts a model from its config, and turns a throughput into an MFU or an MFU into a time."""

import dataclasses
import sys
from typing import Annotated, Any

import typer

from mfu_monitor.bench.projection import known_peaks, priced, project
from mfu_monitor.cli import arguments as arg
from mfu_monitor.cli.output import Json, print_json, print_lines, print_table
from mfu_monitor.flops.config.formula import config_flops
from mfu_monitor.options import CONVENTIONS, Options, check_choice, check_positive
from mfu_monitor.text import duration, money, number, percent, table

_LARGEST = 1e30
_IN_TOKENS = {"--tokens-per-s", "--tokens"}


def flops(
    config: Annotated[
        str,
        typer.Argument(help="A config.json, its folder, a hub name, or a preset such as llama-3.1-8b."),
    ],
    seq_len: Annotated[
        float | None, typer.Option(metavar="N", help="Tokens in one sequence. A vision model needs none.")
    ] = None,
    attention: arg.Attention = Options.attention,
    decoder_seq_len: Annotated[
        float | None,
        typer.Option(metavar="N", help="An encoder-decoder's target tokens; --seq-len by default."),
    ] = None,
    image_size: Annotated[
        float | None, typer.Option(metavar="N", help="The side of each sample's square image, in pixels.")
    ] = None,
    lora_rank: Annotated[
        float | None, typer.Option(metavar="N", help="Train only LoRA adapters of this rank.")
    ] = None,
    lora_targets: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Such as q_proj,v_proj or all-linear; peft's choice by default."),
    ] = None,
    model_class: Annotated[
        str | None, typer.Option(metavar="NAME", help="A class of transformers, in place of the config's.")
    ] = None,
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
    samples_per_s: Annotated[
        float | None, typer.Option(help="As --tokens-per-s, in images or whole sequences.")
    ] = None,
    samples: Annotated[float | None, typer.Option(help="As --tokens, in images or whole sequences.")] = None,
    price: arg.Price = None,
    json: Json = False,
) -> None:
    """Count parameters and training FLOPs from a model's config; get an MFU, a training time or a cost."""
    length = _whole("--seq-len", seq_len)
    devices = _whole("--device-count", device_count) or 1
    check_choice("--attention", attention, CONVENTIONS)
    numbers = {"--tokens-per-s": tokens_per_s, "--peak-tflops": peak_tflops, "--mfu": mfu, "--tokens": tokens}
    numbers |= {"--samples-per-s": samples_per_s, "--samples": samples, "--price": price}
    for flag, value in numbers.items():
        if value is not None:
            _check_range(flag, value)
    if mfu is not None and mfu > 1:
        raise ValueError(f"--mfu is a fraction: for {mfu:g}% pass {mfu / 100:g}")
    Options(peak_tflops=peak_tflops)  # catches a peak given in FLOP/s
    flags: dict[str, object] = numbers | {
        "--device": device,
        "--device-count": device_count,
        "--dtype": dtype,
    }
    flags |= {"--lora-rank": lora_rank, "--lora-targets": lora_targets}
    given = {flag for flag, value in flags.items() if value is not None}
    unit = "token" if samples is None and samples_per_s is None else "sample"
    _check_combination(given, unit)

    count = config_flops(
        config,
        length,
        attention=attention,
        model_class=model_class,
        decoder_seq_len=_whole("--decoder-seq-len", decoder_seq_len),
        image_size=_whole("--image-size", image_size),
        lora_rank=_whole("--lora-rank", lora_rank),
        lora_targets=",".join(lora_targets) if lora_targets else None,
    )
    if count.flops_per_token is None and given & _IN_TOKENS:
        raise ValueError(f"{count.model_class} reads no tokens: use --samples-per-s and --samples")
    result = {**dataclasses.asdict(count), "attention": attention}
    result |= known_peaks(device, dtype or "bf16", peak_tflops)
    result |= project(result, devices, unit, tokens_per_s or samples_per_s, mfu, tokens or samples)
    if price:
        result |= priced(result, devices, unit, price)
    if result.get("mfu", 0) > 1:
        print("mfu-monitor: MFU is over 100%: check --device-count, --dtype and --attention", file=sys.stderr)
    if json:
        print_json(result)
    else:
        _show(result, unit)


def _check_range(flag: str, value: float) -> None:
    check_positive(flag, value)
    if not 1 / _LARGEST < value < _LARGEST:  # so that no product of them overflows
        raise ValueError(f"{flag} must be between {1 / _LARGEST:g} and {_LARGEST:g}, not {value:g}")


def _whole(flag: str, value: float | None) -> int | None:
    if value is None:
        return None
    if value < 1 or not value.is_integer():
        raise ValueError(f"{flag} must be a positive whole number, not {value:g}")
    _check_range(flag, value)
    return int(value)


def _check_combination(given: set[str], unit: str) -> None:
    if unit == "sample" and given & _IN_TOKENS:
        raise ValueError("give the throughput and the budget both in tokens, or both in samples")
    speed, budget = f"--{unit}s-per-s", f"--{unit}s"
    if {"--mfu", speed} <= given:
        raise ValueError(f"give {speed} to get the MFU, or --mfu to get the time, but not both")
    peak, rate = ("--device", "--peak-tflops"), (speed, "--mfu")
    for flag, one_of in (
        ("--mfu", (budget, "--price")),
        ("--mfu", peak),
        (speed, (*peak, budget, "--price")),
        ("--price", rate),
        (budget, rate),
        ("--device", rate),
        ("--peak-tflops", rate),
        ("--device-count", (*peak, "--price")),
        ("--dtype", ("--device",)),
        ("--lora-targets", ("--lora-rank",)),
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


def _sample(r: dict[str, Any]) -> tuple[str, str]:
    sizes = {
        "seq_len": "{0:,} tokens",
        "decoder_seq_len": "{0:,} in the decoder",
        "image_size": "{0} x {0} pixels",
    }
    words = [text.format(r[key]) for key, text in sizes.items() if r[key]]
    return "sequence" if r["seq_len"] else r["unit"], ", ".join([*words, f"{r['attention']} attention"])


def _show(r: dict[str, Any], rate_unit: str) -> None:
    total, per_unit = r["flops_per_token"] or r["flops_per_sample"], f"FLOPs per {r['unit']}"
    rows = [
        ("model", f"{r['model_class']} ({r['model_type']})"),
        ("counted by", r["method"]),
        ("parameters", _count(r["parameters"])),
        ("active parameters", _count(r["active_parameters"])),
    ]
    if r["lora_rank"]:
        rows.append(("trainable parameters", _count(r["trainable_parameters"])))
        rows.append(("LoRA", f"rank {r['lora_rank']} on {', '.join(r['lora_targets'])}"))
    rows += [_sample(r), (per_unit, f"{total:,.0f}, forward and backward")]
    if r["seq_len"] and (r["decoder_seq_len"] or r["image_size"]):
        rows.append(("FLOPs per sample", f"{r['flops_per_sample']:,.0f}"))
    if rate := r.get(f"{rate_unit}s_per_s"):
        rows.append((f"{rate_unit}s/s", number(rate)))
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
        budget = f"{r[rate_unit + 's']:g} {rate_unit}s, {r['total_flops']:.3g} FLOPs"
        rows.append(("time", f"{_time(r['time_s'])} for {budget}"))
    if "price" in r:
        rows.append(("price", f"{r['device_count']:,} x {money(r['price'])} an hour"))
        whole = f"{money(r['cost'])} in all, " if "cost" in r else ""
        rows.append(("cost", f"{whole}{money(r[f'cost_per_million_{rate_unit}s'])} per million {rate_unit}s"))
    print_lines(*table(rows, left=2), "")
    parts = ([name.replace("_", " "), f"{n:,.0f}", percent(n / total)] for name, n in r["by_part"].items())
    print_table(["part", per_unit, "share"], parts)
    if remarks := [
        *(f"left out: {part}" for part in r["left_out"]),
        *(f"note: {note}" for note in r["notes"]),
    ]:
        print_lines("", *remarks)
