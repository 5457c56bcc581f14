"""A run's summary, and its text form."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from mfu_monitor.schema.explanation import VISIBLE, Explanation
from mfu_monitor.schema.published import Training
from mfu_monitor.schema.records import (
    CONFIRMED,
    TOO_HIGH,
    TOO_LOW,
    TRAINING,
    UNSEEN_GENERATION,
    Amount,
    DevicePeak,
    Share,
    Workload,
)
from mfu_monitor.schema.standing import Standing, beside_published, what_is_unlike
from mfu_monitor.text import duration, energy, number, percent


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Rates are over steady steps, or as `rates_note` says. What is not known is None. `print` it to read it."""

    stage: str = TRAINING  # or "validation", "test", "prediction" or "inference"
    steps: int = 0
    steady_steps: int = 0
    rates_note: str = ""  # what the rates rest on, if few steps were steady
    left_out: dict[str, int] = field(default_factory=dict)
    device: str = ""
    devices: int = 1
    tokens_per_s: Amount | None = None
    samples_per_s: Amount | None = None
    tflops: Amount | None = None
    mfu: Amount | None = None
    mamfu: Amount | None = None
    hfu: Amount | None = None
    ofu: Amount | None = None
    dram_active: Amount | None = None
    hardware_check: str = ""  # "confirmed", "count too high" or "count too low"
    hardware_note: str = ""  # why a GPU's counters gave none of those
    attention: str = "full"
    mfu_by_attention: dict[str, Amount] = field(default_factory=dict)
    tflops_by_attention: dict[str, Amount] = field(default_factory=dict)
    step_time_median_s: Amount | None = None
    step_time_p10_s: Amount | None = None
    step_time_p90_s: Amount | None = None
    data_wait_fraction: Share | None = None
    between_batches_fraction: Share | None = None
    padding_fraction: Share | None = None
    generation_fraction: Share | None = None
    training_mfu: Share | None = None
    mbu: Amount | None = None
    decode_gb_per_s: Amount | None = None
    generated_tokens_per_s: Amount | None = None
    time_to_first_token_s: Amount | None = None
    time_per_token_s: Amount | None = None
    peak_gb_per_s: Amount | None = None  # the memory bandwidth that MBU was divided by
    peak_gb_per_s_source: str = ""  # or why there is none, in a run that decodes
    peak_memory_gib: Amount | None = None
    goodput: Share | None = None
    time_outside_steps: dict[str, Share] = field(default_factory=dict)  # shares of the wall time, by cause
    energy_kwh: Amount | None = None
    layout: str = ""
    straggler_spread: Share | None = None
    slowest_rank: int | None = None
    flops_source: str = ""
    estimated_fraction: Share | None = None  # of the FLOPs of all steps
    missing: tuple[str, ...] = ()
    peaks: tuple[DevicePeak, ...] = ()
    workload: Workload | None = None
    warnings: tuple[str, ...] = ()
    explanation: Explanation | None = None
    validation: Summary | None = None  # of the validation inside a training run

    def __str__(self) -> str:
        return summary_text(self)


def has_rates(s: Summary) -> bool:
    figures = s.tokens_per_s, s.samples_per_s, s.tflops, s.mfu, s.generation_fraction, s.step_time_median_s
    return s.steady_steps > 0 or any(figure is not None for figure in figures)


def training_part(s: Summary) -> Summary:
    """Without the gap in the count that concerns generation alone."""
    return replace(s, missing=tuple(text for text in s.missing if text != UNSEEN_GENERATION))


def generates_without_training(s: Summary) -> bool:
    return s.stage != TRAINING and s.generation_fraction is not None


def shows_time_between_batches(s: Summary) -> bool:
    return (s.between_batches_fraction or 0.0) >= VISIBLE


def bounded(text: str, s: Summary) -> str:
    """Marks a figure that is made from the FLOP count as a lower bound, if it is one."""
    return f"at least {text}" if s.missing else text


def estimated_text(s: Summary) -> str:
    return f"{percent(s.estimated_fraction or 0.0)} of the FLOPs were neither seen nor derived exactly"


def brief_text(s: Summary) -> str:
    """The main figures in one line, for the validation that is shown beside training."""
    figures = []
    if s.tokens_per_s:
        figures.append(f"{number(s.tokens_per_s)} tokens/s")
    elif s.samples_per_s:
        figures.append(f"{number(s.samples_per_s)} samples/s")
    if s.mfu is not None:
        figures.append(f"MFU {bounded(percent(s.mfu), s)}")
    elif s.tflops is not None:
        figures.append(f"{bounded(number(s.tflops), s)} TFLOP/s per device")
    if s.generated_tokens_per_s is not None:
        figures.append(f"{number(s.generated_tokens_per_s)} generated tokens/s")
    if s.mbu is not None:
        figures.append(f"MBU {percent(s.mbu)}")
    if s.data_wait_fraction is not None:
        figures.append(f"data wait {s.data_wait_fraction:.1%}")
    return f"{', '.join(figures) or 'no rates'} ({s.steady_steps:,} steady steps of {s.steps:,})"


def caveats(s: Summary) -> list[str]:
    """What a reader of `brief_text` must know before trusting it."""
    found = [text for text in (s.rates_note, s.layout) if text]
    if s.estimated_fraction:
        found.append(estimated_text(s))
    if s.missing:
        found.append("not counted: " + "; ".join(s.missing))
    return found


def fastest_step_note(kind: str) -> str:
    """Whatever keeps a step from being steady also slows it, so the fastest is the nearest to a steady one."""
    return f"no step was steady, so these are of the fastest, a {kind} step, and may be too low"


_VERDICTS = {
    CONFIRMED: "the GPU's counters confirm the count",
    TOO_HIGH: "the GPU's counters say that the count is too high",
    TOO_LOW: "the GPU's counters say that the count is too low",
}


def _hardware(s: Summary) -> str:
    verdict = _VERDICTS.get(s.hardware_check) or ": ".join(
        filter(None, ["count not confirmed", s.hardware_note])
    )
    if s.ofu is None or s.dram_active is None:
        return verdict
    return f"OFU {percent(s.ofu)}, memory bandwidth {percent(s.dram_active)}; {verdict}"


def _generation(s: Summary) -> list[tuple[str, str]]:
    rows = []
    if s.generated_tokens_per_s is not None:
        rows.append(("generated", f"{number(s.generated_tokens_per_s)} tokens/s while generating"))
    latencies = []
    if s.time_to_first_token_s is not None:
        latencies.append(f"{duration(s.time_to_first_token_s)} to the first token")
    if s.time_per_token_s is not None:
        latencies.append(f"{duration(s.time_per_token_s)} for each later token")
    if latencies:
        rows.append(("latency", ", ".join(latencies)))
    if s.mbu is not None or s.decode_gb_per_s is not None:
        mbu = "not known: see below" if s.mbu is None else percent(s.mbu)
        if s.decode_gb_per_s is not None:
            mbu += f" (decoding moves {number(s.decode_gb_per_s)} GB/s per device)"
        rows.append(("MBU", mbu))
    if s.generation_fraction is None:
        return rows
    share = ("generation", f"{percent(s.generation_fraction)} of step time")
    if s.stage != TRAINING:
        return [*rows, share]
    if s.training_mfu is not None:
        rows.insert(
            0, ("training MFU", f"{bounded(percent(s.training_mfu), training_part(s))} outside generation")
        )
    return [share, *rows]


def _throughput(s: Summary) -> list[tuple[str, str]]:
    rows = []
    if s.tokens_per_s is not None and (s.tokens_per_s or not generates_without_training(s)):
        padding = f" ({percent(s.padding_fraction)} of them padding)" if s.padding_fraction else ""
        apart = "" if s.generated_tokens_per_s is None else ", not counting the generated ones"
        rows.append(("tokens/s", number(s.tokens_per_s) + padding + apart))
    if s.samples_per_s is not None:
        rows.append(("samples/s", number(s.samples_per_s)))
    elif s.tokens_per_s is None and s.generated_tokens_per_s is None and s.flops_source and s.devices == 1:
        rows.append(
            ("tokens/s", "not known: no tokens or samples were seen in the batch or the model's inputs")
        )
    bound = "at least " if s.missing else ""
    for label, value in (("MFU", s.mfu), ("MAMFU", s.mamfu)):
        rows.append((label, "not known: see below" if value is None else bound + percent(value)))
    if s.hfu is not None and s.hfu != s.mfu:
        rows.append(("HFU", f"{bound}{percent(s.hfu)} (with recomputation)"))
    if s.tflops is not None:
        rows.append(("TFLOP/s", f"{bound}{number(s.tflops)} per device"))
    if s.ofu is not None or s.hardware_note:
        rows.append(("hardware", _hardware(s)))
    if len(s.tflops_by_attention) > 1:
        shown = {label: f"{bound}{number(value)} TFLOP/s" for label, value in s.tflops_by_attention.items()}
        shown |= {label: f"MFU {bound}{percent(value)}" for label, value in s.mfu_by_attention.items()}
        other = next(label for label in s.tflops_by_attention if label != s.attention)
        is_same = math.isclose(s.tflops_by_attention[other], s.tflops_by_attention[s.attention], rel_tol=1e-3)
        differs = f", same as {other}" if is_same else f"; counted as {other}: {shown[other]}"
        rows.append(("attention", s.attention + differs))
    return rows


def _times(s: Summary) -> list[tuple[str, str]]:
    rows = []
    if s.step_time_median_s is not None and not s.steady_steps:
        rows.append(("step time", duration(s.step_time_median_s)))
    elif s.step_time_median_s is not None and s.step_time_p10_s is not None and s.step_time_p90_s is not None:
        spread = f"p10 to p90: {duration(s.step_time_p10_s)} to {duration(s.step_time_p90_s)}"
        rows.append(("step time", f"median {duration(s.step_time_median_s)} ({spread})"))
    if s.data_wait_fraction is not None:
        wait = f"{s.data_wait_fraction:.1%} of step time"
        if shows_time_between_batches(s):
            wait += f"; other work between batches {s.between_batches_fraction:.1%}"
        rows.append(("data wait", wait))
    return rows


def standing(s: Summary) -> Standing:
    """Sets a run beside the published ones."""
    dtypes = {peak.dtype for peak in s.peaks}
    if s.stage != TRAINING or s.generation_fraction:
        return Standing.without("that generates" if s.generation_fraction else "without training")
    if unlike := what_is_unlike(s.workload, s.device, dtypes, is_text=bool(s.tokens_per_s)):
        return Standing.without(unlike)
    is_in_doubt = not s.steady_steps or s.hardware_check in (TOO_HIGH, TOO_LOW)
    if is_in_doubt or not (s.mfu and s.tflops and s.tokens_per_s and s.samples_per_s and s.devices > 0):
        return Standing("not compared, since this run's own figures are lacking or in doubt")
    training = Training(
        flops_per_token=s.tflops * 1e12 * s.devices / s.tokens_per_s,
        sequence=s.tokens_per_s / s.samples_per_s,
        device=s.device,
        devices=s.devices,
        dtype="fp8" if "fp8" in dtypes else "bf16",
        attention=s.attention,
    )
    return beside_published(s.mfu, training, is_bound=bool(s.missing), names_model=s.workload is not None)


def _beside_others(s: Summary) -> list[tuple[str, str]]:
    found = standing(s)
    rows = [("published", found.text)]
    for own in found.nearest:
        rows += [("", f"{percent(own.mfu)}  {own.run}"), ("", f"       {own.source}")]
    rows += [("", remark) for remark in found.remarks]
    if ceiling := ceiling_mfu(s):
        rows.append(("ceiling", f"{percent(ceiling)} MFU for this step with all overhead gone, by explain"))
    return rows


def ceiling_mfu(s: Summary) -> float | None:
    return s.explanation.roofline.ceiling_mfu if s.explanation and s.explanation.roofline else None


def _figures(s: Summary) -> list[tuple[str, str]]:
    if not has_rates(s):
        return [("rates", s.rates_note or "none: the run ended before its first steady step")]
    note = [("rates", s.rates_note)] if s.rates_note else []
    if generates_without_training(s):
        return [*note, *_generation(s), *_throughput(s), *_times(s)]
    return [*note, *_throughput(s), *_times(s), *_generation(s)]


def summary_text(s: Summary) -> str:
    if s.rates_note and not s.steps:  # it says why nothing was measured
        return f"mfu-monitor: {s.rates_note}"
    stage = "" if s.stage == TRAINING else f"{s.stage}, "
    title = f"mfu-monitor: {stage}{s.steady_steps:,} steady steps of {s.steps:,}"
    if s.device:
        title += f" on {f'{s.devices} x ' if s.devices > 1 else ''}{s.device}"
    rows = _figures(s)
    if s.validation:
        rows.append(("validation", brief_text(s.validation)))
        if remarks := caveats(s.validation):
            rows.append(("", "; ".join(remarks)))
    if s.layout:
        rows.append(("layout", s.layout))
    if s.straggler_spread is not None:
        spread = f"ranks arrive {s.straggler_spread:.1%} of a step apart"
        rows.append(("stragglers", f"{spread}; rank {s.slowest_rank} is waited for most"))
    if s.goodput is not None and not generates_without_training(s):
        rest = (f"{cause} {share:.1%}" for cause, share in s.time_outside_steps.items() if share >= 0.0005)
        rows.append(
            ("goodput", "; ".join(filter(None, [f"{s.goodput:.1%} of the wall time", ", ".join(rest)])))
        )
    if s.energy_kwh is not None:
        rows.append(("energy", energy(s.energy_kwh)))
    if s.peak_memory_gib is not None:
        rows.append(("peak memory", f"{s.peak_memory_gib:.2f} GiB"))
    if s.left_out:
        rows.append(("left out", ", ".join(f"{steps} {kind}" for kind, steps in s.left_out.items())))
    if s.flops_source:
        rows.append(("FLOP count", s.flops_source))
    if s.estimated_fraction:
        rows.append(("estimated", estimated_text(s)))
    if s.missing:
        rows.append(("incomplete", "not counted: " + "; ".join(s.missing)))
    for peak in s.peaks:
        for label, tflops, source in (
            ("peak", peak.theoretical_tflops, peak.theoretical_source),
            ("MAMF", peak.mamf_tflops, peak.mamf_source),
        ):
            rows.append(
                (f"{peak.dtype} {label}", f"{f'{number(tflops)} TFLOP/s' if tflops else 'unknown'}; {source}")
            )
    if s.time_per_token_s is not None and (s.peak_gb_per_s or s.peak_gb_per_s_source):
        bandwidth = f"{number(s.peak_gb_per_s)} GB/s" if s.peak_gb_per_s else "unknown"
        rows.append(("MBU peak", "; ".join(filter(None, [bandwidth, s.peak_gb_per_s_source]))))
    if s.mfu is not None:
        rows += _beside_others(s)
    rows += [("warning", message) for message in s.warnings]
    if s.validation:
        rows += [("warning", f"in validation: {message}") for message in s.validation.warnings]
    lines = [title, *(f"  {label:<12} {text}" for label, text in rows)]
    return "\n".join(lines if s.explanation is None else [*lines, "", str(s.explanation)])
