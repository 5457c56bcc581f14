"""What `compare` returns, and its wording. The terminal, Markdown and the HTML report show the same sections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mfu_monitor.report.compare.causes import VISIBLE, PartChange
from mfu_monitor.report.compare.differences import Difference
from mfu_monitor.report.compare.intervals import Change, is_clear
from mfu_monitor.report.compare.layout import Section, as_markdown, as_text
from mfu_monitor.report.cost import CostChange
from mfu_monitor.text import duration, money, number, percent


@dataclass(frozen=True)
class Described:
    name: str
    runs: int
    steady_steps: int
    device: str

    def __str__(self) -> str:
        repeats = f" in {self.runs} runs" if self.runs > 1 else ""
        return f"{self.name}, {self.steady_steps:,} steady steps{repeats} on {self.device or 'an unnamed device'}"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Every ratio is NEW over BASE. What is not known is None. `print` it to read it."""

    speed_ratio: float
    verdict: str | None  # "passed", "slower" or "cannot tell", if a slowdown to allow was given
    reason: str
    base: Described
    new: Described
    unit: str  # of the throughput, such as "token"
    throughput: Change
    mfu: Change | None
    step_time_s: Change  # the mean
    peak_memory_gib: Change | None
    obstacles: tuple[str, ...]  # why the speeds may not compare
    causes: tuple[str, ...]
    parts: tuple[PartChange, ...]
    waterfall: tuple[PartChange, ...]
    modules: tuple[PartChange, ...]
    kernels: tuple[PartChange, ...]
    differences: tuple[Difference, ...]
    cost: CostChange | None
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return as_text(sections(self))

    def markdown(self) -> str:
        """The same as a comment for a pull request."""
        return as_markdown(sections(self))


def _signed(ratio: float) -> str:
    if ratio >= 10:
        return f"{number(round(ratio, 1))}x"
    return f"{ratio - 1:+.1%}".replace("-0.0%", "+0.0%")


def _interval(change: Change) -> str:
    if change.low is None or change.high is None:
        return "too few steps"
    return f"{_signed(change.low)} to {_signed(change.high)}"


def headline(c: Comparison, new: str = "NEW", base: str = "BASE") -> str:
    speed = c.throughput
    if not is_clear(speed):
        return f"no clear change in speed from {base} to {new} ({_interval(speed)})"
    if speed.ratio >= 2:
        return f"{new} is {speed.ratio:.2f} times as fast as {base}"
    return f"{new} is {percent(abs(speed.ratio - 1))} {'faster' if speed.ratio > 1 else 'slower'} than {base}"


def _figures(c: Comparison) -> Section:
    figures: list[tuple[str, Change | None, Callable[[float], str]]] = [
        (f"{c.unit}s/s", c.throughput, number),
        ("MFU", c.mfu, percent),
        ("mean step time", c.step_time_s, duration),
        ("peak memory", c.peak_memory_gib, "{:.2f} GiB".format),
    ]
    rows = [["", "BASE", "NEW", "change", "95% interval"]]
    for label, change, text in figures:
        if change:
            is_one_reading = change is c.peak_memory_gib and c.base.runs == c.new.runs == 1
            interval = "one reading each" if is_one_reading else _interval(change)
            rows.append([label, text(change.base), text(change.new), _signed(change.ratio), interval])
    lines = [f"BASE: {c.base}", f"NEW: {c.new}"]
    if others := [text for text in c.obstacles if text != c.reason]:
        lines.append(f"In doubt, since {', and '.join(others)}.")
    if c.verdict:
        lines.append(f"{c.verdict.upper()}: {c.reason}.")
    return Section(f"mfu-monitor: {headline(c)}", lines, rows)


def _times(parts: Sequence[PartChange]) -> list[list[str]]:
    rows = [["", "BASE", "NEW", "change"]]
    for part in parts:
        cells = {"base": _time(part.base_s), "new": _time(part.new_s)}
        change = ("+" if part.added_s >= 0 else "") + _time(part.added_s)
        if part.bounded:
            cells[part.bounded] = f"at most {cells[part.bounded]}"
            change += " or more"
        rows.append([part.name, *cells.values(), change])
    return rows


def _time(seconds: float) -> str:
    return ("-" if seconds < 0 else "") + duration(abs(seconds)) if abs(seconds) >= 1e-9 else "0"


def _differs(c: Comparison) -> bool:
    return is_clear(c.throughput) or bool(c.obstacles)


def _why(c: Comparison) -> Iterator[Section]:
    if not _differs(c):
        return
    lines = list(c.causes)
    # Whether the parts are for other than a whole step of NEW.
    if abs(c.throughput.ratio * c.step_time_s.ratio - 1) > VISIBLE:
        lines.append(f"The steps differ in size, so times are for as many {c.unit}s as a step of BASE has.")
    yield Section("Why", lines, _times(c.parts))
    for title, parts in (("waterfall", c.waterfall), ("module", c.modules), ("kernel", c.kernels)):
        if parts:
            yield Section(f"By {title}, in the few steps that were profiled", [], _times(parts))


def _cost(cost: CostChange, unit: str, *, differs: bool) -> Section:
    per_million = f"per million {unit}s"
    rows = [["", "BASE", "NEW"], [per_million, money(cost.base_per_million), money(cost.new_per_million)]]
    rows.append(["so far", money(cost.base_so_far), money(cost.new_so_far)])
    if cost.base_to_the_end or cost.new_to_the_end:
        rows.append(
            [
                "to the end",
                *(money(own) if own else "-" for own in (cost.base_to_the_end, cost.new_to_the_end)),
            ]
        )
    added = cost.new_per_million - cost.base_per_million
    line = (
        f"NEW costs {money(abs(added))} {'more' if added > 0 else 'less'} {per_million}, "
        f"and {money(abs(cost.added_to_run))} over all of its steps."
    )
    return Section(f"Cost, at {money(cost.price)} a device-hour", [line] if differs else [], rows)


def sections(c: Comparison) -> list[Section]:
    found = [_figures(c), *_why(c)]
    if c.differences:
        rows = [["", "BASE", "NEW"], *([own.name, own.base, own.new] for own in c.differences)]
        found.append(Section("What differs", [], rows, text_columns=3))
    if c.cost:
        found.append(_cost(c.cost, c.unit, differs=_differs(c)))
    if c.notes:
        found.append(Section("Notes", list(c.notes), []))
    return found
