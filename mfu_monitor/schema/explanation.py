"""What `explain` finds, and its text form. The run log stores these classes field by field."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from mfu_monitor.schema.records import Share
from mfu_monitor.text import duration, number, percent, printable, shortened, table

IDEAL = "ideal"  # the part of the waterfall that is the model's FLOPs at the theoretical peak
MAMF_GAP = "mamf_gap"  # what those take longer at MAMF, which no change to the model can gain
VISIBLE = 0.0005  # a smaller share of the step would be shown as 0.0%
COMPUTE, MEMORY, HOST = "compute", "memory", "host"  # what can limit a module or a kernel
ITSELF = " itself"  # after the path of a module whose children have their own rows
THE_REST = "(the rest)"  # the row of all modules that are too light for their own
MOST_KERNELS = 10  # the heaviest are listed, and as many matmuls
TRY_THEM = "To try the speed-ups that need no edit of the model's code: mfu-monitor tune train.py ARGS"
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
class Load:
    """What a module or a kernel does in a step. None is "not known"."""

    flops: Share | None = None  # as they ran, with any recomputation
    bytes_moved: Share | None = None  # if each operator reads its inputs and writes its results once
    limit: str | None = None  # `COMPUTE`, `MEMORY` or `HOST`


@dataclass(frozen=True, kw_only=True)
class ModuleTime(Load):
    """A module with all that it calls. A name that ends in `ITSELF` leaves out the children."""

    name: str  # such as "model.layers.*.mlp"
    count: int = 1  # the blocks that are folded into it
    forward_s: Share = 0.0
    backward_s: Share = 0.0
    recompute_s: Share = 0.0
    update_s: Share = 0.0  # of the row for the optimizer
    idle_s: Share = 0.0  # the device's, while the host is in this module
    times_usual: float | None = None  # of a block that is singled out: its time over the median of its like

    @property
    def busy_s(self) -> float:
        return self.forward_s + self.backward_s + self.recompute_s + self.update_s

    @property
    def seconds(self) -> float:
        return self.busy_s + self.idle_s


@dataclass(frozen=True, kw_only=True)
class Roofline:
    """The device's peaks, and the ceiling: the MFU of this step with all overhead gone."""

    peak_tflops: Share | None = None  # for the step's mix of dtypes
    peak_gb_per_s: Share | None = None
    peak_gb_per_s_source: str = ""  # or why there is no figure
    ceiling_mfu: float | None = None
    ceiling_step_time_s: float | None = None
    no_ceiling_because: str = ""


@dataclass(frozen=True, kw_only=True)
class Matmul(Load):
    shape: str  # such as "8192 x 768 x 50257"
    dtype: str
    calls: float
    seconds: float
    tflops: Share


@dataclass(frozen=True, kw_only=True)
class Kernel(Load):
    name: str
    calls: float
    seconds: float
    time_share: float
    flops_share: float | None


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
    modules: tuple[ModuleTime, ...] = ()  # by time; they do not overlap
    roofline: Roofline | None = None

    def __str__(self) -> str:
        return explanation_text(self)


_WIDTH = 100
_BAR = 30  # characters for a whole step
_NAME = 44  # characters of a kernel's name
_ROWS = 5
_LOAD = ("FLOPs", "bytes", "limit")


def _wrapped(text: str, first: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
    )


def amount(value: float | None, unit: str = "") -> str:
    """Writes FLOPs or bytes with a decimal prefix, as in "1.2 GB". What is not known is "?"."""
    if value is None:
        return "?"
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5 or prefix == "P":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip() if value else "0"


def _range_of(advice: Advice) -> tuple[float, float]:
    middle_s = advice.predicted_step_time_s
    return advice.fastest_step_time_s or middle_s, advice.slowest_step_time_s or middle_s


def saved_shares(advice: Advice, step_time_s: float) -> tuple[float, float]:
    """The least and the most of a step's time that it would save."""
    most, least = (min(max(0.0, 1 - seconds / step_time_s), 1.0) for seconds in _range_of(advice))
    return least, most


def predicted_text(advice: Advice) -> str:
    """Such as "92 to 112 ms"."""
    fastest_s, slowest_s = _range_of(advice)
    scale, unit = (1, "s") if slowest_s >= 1 else (1e3, "ms") if slowest_s >= 1e-3 else (1e6, "us")
    return f"{_span(fastest_s * scale, slowest_s * scale)} {unit}"


def speed_up_text(advice: Advice, step_time_s: float) -> str:
    """Such as "1.25 to 1.52 times as fast"."""
    fastest_s, slowest_s = _range_of(advice)
    if min(fastest_s, slowest_s) <= 0:
        return "many times as fast"
    return f"{_span(step_time_s / slowest_s, step_time_s / fastest_s)} times as fast"


def _span(low: float, high: float) -> str:
    ends = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (low, high))
    return " to ".join(dict.fromkeys(ends))


def ceiling_text(roofline: Roofline) -> str:
    if roofline.ceiling_mfu is None or roofline.ceiling_step_time_s is None:
        text = f"The ceiling is not known, since {roofline.no_ceiling_because}."
    else:
        left = "the matmuls, attention and the update" if roofline.peak_gb_per_s else "the arithmetic"
        text = (
            f"Ceiling: {percent(roofline.ceiling_mfu)} MFU, or {duration(roofline.ceiling_step_time_s)} a step, "
            f"if only {left} took time. Tuning at these shapes and dtypes stays below it."
        )
    if not roofline.peak_gb_per_s:
        text += (
            " Telling compute from memory as the limit needs peak_gb_per_s=, "
            f"since {roofline.peak_gb_per_s_source or 'the memory bandwidth is not known'}."
        )
    return text


def module_label(module: ModuleTime) -> str:
    return f"{module.name} (x{module.count})" if module.count > 1 else module.name


def module_remarks(e: Explanation) -> list[str]:
    remarks = [
        f"{module.name} takes {module.times_usual:,.1f} times as long as the others of its kind."
        for module in e.modules
        if module.times_usual
    ]
    if any(module.name.endswith(ITSELF) for module in e.modules):
        remarks.append(
            '"Itself" is what a module does outside its children, such as a loss or a residual sum.'
        )
    return remarks


def _module_phases(e: Explanation) -> dict[str, str]:
    """Returns the times of a module that are worth a column: each one's field, by its heading."""
    fields = {"forward": "forward_s", "backward": "backward_s", "recompute": "recompute_s", "idle": "idle_s"}
    return {
        heading: field
        for heading, field in fields.items()
        if sum(getattr(module, field) for module in e.modules) > 0.005 * e.step_time_s
    }


def shows_flops_shares(e: Explanation) -> bool:
    """A kernel's own FLOPs say more than its share, and a trace without shapes has neither."""
    return not e.roofline and bool(e.matmuls or any(kernel.flops_share for kernel in e.kernels))


def _load(load: Load) -> tuple[str, str, str]:
    return amount(load.flops), amount(load.bytes_moved, "B"), load.limit or "?"


def _modules(e: Explanation) -> list[str]:
    phases = _module_phases(e)
    scale, unit = (1, "s") if e.step_time_s >= 10 else (1e3, "ms")
    digits = 1 if e.step_time_s * scale >= 20 else 2
    figures = [("time", *phases, *_LOAD)]
    for m in e.modules:
        times = m.seconds, *(getattr(m, field) for field in phases.values())
        figures.append(
            (*(f"{seconds * scale:.{digits}f}" if seconds else "" for seconds in times), *_load(m))
        )
    columns = table(figures, left=0)
    room = _WIDTH - 4 - len(columns[0])
    names = ["", *(printable(module_label(m)) for m in e.modules)]
    names = [name if len(name) <= room else f"...{name[3 - room :]}" for name in names]  # the end tells most
    lines = [f"Modules, in {unit} a step", *table(zip(names, columns, strict=True), left=2, indent="  ")]
    return lines + [line for remark in module_remarks(e) for line in _wrapped(printable(remark), "  ")]


def _kernels(e: Explanation) -> list[str]:
    lines = []
    if e.matmuls:
        rows = [["M x N x K", "dtype", "calls", "time", "TFLOP/s", *(_LOAD if e.roofline else ())]]
        for m in e.matmuls[:_ROWS]:
            rows.append(
                [shortened(m.shape, _NAME), m.dtype, f"{m.calls:.4g}", duration(m.seconds), number(m.tflops)]
            )
            rows[-1] += _load(m) if e.roofline else ()
        lines += ["", "Heaviest matmuls", *table(rows, indent="  ")]
    if e.kernels:
        of_flops = "of counted FLOPs" if e.flops_incomplete else "of FLOPs"
        has_shares = shows_flops_shares(e)
        rows = [
            ["", "calls", "time", "of time", *(_LOAD if e.roofline else [of_flops] if has_shares else [])]
        ]
        for k in e.kernels[:_ROWS]:
            rows.append(
                [shortened(k.name, _NAME), f"{k.calls:.4g}", duration(k.seconds), f"{k.time_share:.1%}"]
            )
            share = "?" if k.flops_share is None else f"{k.flops_share:.1%}"
            rows[-1] += _load(k) if e.roofline else [share] if has_shares else []
        lines += [
            "",
            "Heaviest other kernels" if e.matmuls else "Heaviest kernels",
            *table(rows, indent="  "),
        ]
    return lines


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
    if e.roofline:
        lines += _wrapped(ceiling_text(e.roofline), "  ")
    if e.modules:
        lines += ["", *_modules(e)]
    lines += _kernels(e)
    lines += [
        "",
        "Advice" if e.advice else "No advice: nothing was found that would clearly shorten the step.",
    ]
    for rank, advice in enumerate(e.advice, 1):
        gain = f"{duration(e.step_time_s)} -> {predicted_text(advice)} a step, {speed_up_text(advice, e.step_time_s)}"
        basis = "measured" if advice.measured else "estimated"
        lines += [*_wrapped(advice.title, f"  {rank}. "), *_wrapped(f"{gain} ({basis})", " " * 5)]
        lines += [*_wrapped(advice.evidence, " " * 5), *_wrapped(advice.change, "     Change: ")]
    if e.advice:
        lines += _wrapped(TRY_THEM, "  ")
    if e.notes:
        lines += ["", "Notes", *(line for note in e.notes for line in _wrapped(note, "  - "))]
    return "\n".join(lines)
