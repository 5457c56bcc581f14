"""What `explain` finds, and its text form. The run log stores these classes field by field."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from mfu_monitor.text import duration, number, percent, table

IDEAL = "ideal"  # the part of the waterfall that is the model's FLOPs at the theoretical peak
MAMF_GAP = "mamf_gap"  # what those take longer at MAMF, which no change to the model can gain
VISIBLE = 0.0005  # a smaller share of the step would be shown as 0.0%
INCOMPLETE = (
    "The FLOP count is incomplete, so the MFU is a lower bound. Work that was not counted is in the other parts, "
    "as if it were a loss."
)


@dataclass(frozen=True, kw_only=True)
class Part:
    """One bar of the waterfall. The first is `IDEAL`, whose share of the step is the MFU."""

    name: str
    label: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Matmul:
    shape: str  # such as "8192 x 768 x 50257"
    dtype: str
    calls: float
    seconds: float
    tflops: float


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    calls: float
    seconds: float
    time_share: float
    flops_share: float


@dataclass(frozen=True, kw_only=True)
class Advice:
    name: str
    title: str
    evidence: str
    change: str
    saved_s: float
    predicted_step_time_s: float
    measured: bool  # whether the gain was timed, or only estimated
    # The range of `predicted_step_time_s`. Older run logs have none.
    fastest_step_time_s: float | None = None
    slowest_step_time_s: float | None = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Times and calls are per step."""

    steps: int
    step_time_s: float
    mfu: float | None
    padding_fraction: float | None
    waterfall: tuple[Part, ...]
    matmuls: tuple[Matmul, ...]
    kernels: tuple[Kernel, ...]
    advice: tuple[Advice, ...]  # by expected gain
    notes: tuple[str, ...]
    flops_incomplete: bool = False  # then `mfu` and the part "ideal" are lower bounds

    def __str__(self) -> str:
        return explanation_text(self)


_WIDTH = 100
_BAR = 30  # characters for a whole step
_NAME = 52  # characters of a kernel's name
_ROWS = 6


def _wrapped(text: str, first: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
    )


def _cut(name: str) -> str:
    return name if len(name) <= _NAME else f"{name[: _NAME - 15]}...{name[-12:]}"


def _waterfall(e: Explanation) -> list[str]:
    left = "" if e.mfu is None else "MFU left, at least" if e.flops_incomplete else "MFU left"
    rows = [("", "time", "share", left)]
    bars = [""]
    so_far = 0.0
    for part in e.waterfall:
        so_far += part.seconds
        share = part.seconds / e.step_time_s
        if abs(share) >= VISIBLE or part.name == IDEAL:
            left = percent(e.mfu * e.step_time_s / so_far) if e.mfu is not None and so_far > 0 else ""
            sign = "-" if share < 0 else ""
            rows.append((part.label, sign + duration(abs(part.seconds)), f"{share:.1%}", left))
            bars.append("#" * min(round(share * _BAR), _BAR))
    return [f"{line}  {bar}".rstrip() for line, bar in zip(table(rows, indent="  "), bars, strict=True)]


def explanation_text(e: Explanation) -> str:
    if e.mfu is None:
        at = ""
    elif e.flops_incomplete:
        at = f" with an MFU of at least {percent(e.mfu)}"
    else:
        at = f" at {percent(e.mfu)} MFU"
    lines = [f"Where a step of {duration(e.step_time_s)}{at} goes ({e.steps} profiled)", *_waterfall(e)]
    if e.flops_incomplete:
        lines += _wrapped(INCOMPLETE, "  ")
    if e.padding_fraction:
        lines.append(f"  Of the counted work, {percent(e.padding_fraction)} is wasted on padding.")
    if e.matmuls:
        rows = [("M x N x K", "dtype", "calls", "time", "TFLOP/s")]
        for m in e.matmuls[:_ROWS]:
            rows.append((_cut(m.shape), m.dtype, f"{m.calls:.4g}", duration(m.seconds), number(m.tflops)))
        lines += ["", "Heaviest matmuls", *table(rows, indent="  ")]
    if e.kernels:
        rows = [("", "calls", "time", "of time", "of counted FLOPs" if e.flops_incomplete else "of FLOPs")]
        for k in e.kernels[:_ROWS]:
            shares = f"{k.time_share:.1%}", f"{k.flops_share:.1%}"
            rows.append((_cut(k.name), f"{k.calls:.4g}", duration(k.seconds), *shares))
        lines += ["", "Heaviest other kernels", *table(rows, indent="  ")]
    lines += [
        "",
        "Advice" if e.advice else "No advice: nothing was found that would clearly shorten the step.",
    ]
    for rank, advice in enumerate(e.advice, 1):
        gain = f"{duration(e.step_time_s)} -> {duration(advice.predicted_step_time_s)} a step"
        lines += _wrapped(
            f"{advice.title}: {gain} ({'measured' if advice.measured else 'estimated'})", f"  {rank}. "
        )
        lines += [*_wrapped(advice.evidence, " " * 5), *_wrapped(advice.change, "     Change: ")]
    if e.notes:
        lines += ["", "Notes", *(line for note in e.notes for line in _wrapped(note, "  - "))]
    return "\n".join(lines)
