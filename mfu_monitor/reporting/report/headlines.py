"""The headline numbers: tiles for one run, and a table for several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mfu_monitor.reporting.console import duration, number, percent
from mfu_monitor.reporting.report.runs import Run
from mfu_monitor.reporting.report.schema import StoredSummary


class Tile(NamedTuple):
    label: str
    value: str | None
    caption: str
    fill: float | None = None  # of its bar


class Cell(NamedTuple):
    value: str | None
    change: str = ""  # against the first run
    best: bool = False
    fill: float | None = None


def _share(fraction: float) -> str:
    return f"{fraction:.1%}"


def _gib(value: float) -> str:
    return f"{value:.3g} GiB" if value < 1000 else f"{value:,.0f} GiB"


def _utilisation(label: str, value: float | None, name: str, peaks: list[tuple[str, float | None]]) -> Tile:
    if value is None:
        lacking = [dtype for dtype, tflops in peaks if tflops is None]
        return Tile(label, None, f"no {' or '.join(lacking)} {name}" if lacking else "see the sources")
    if len(peaks) == 1 and peaks[0][1]:
        return Tile(
            label, percent(value), f"of the {peaks[0][0]} {name}, {number(peaks[0][1])} TFLOP/s", value
        )
    dtypes = " and ".join(dict.fromkeys(dtype for dtype, _ in peaks))
    return Tile(label, percent(value), f"of the {dtypes} {name}s", value)


def tiles(s: StoredSummary) -> list[Tile]:
    if not s.steady_steps:
        return []
    found = [
        _utilisation("MFU", s.mfu, "peak", [(peak.dtype, peak.theoretical_tflops) for peak in s.peaks]),
        _utilisation("MAMFU", s.mamfu, "MAMF", [(peak.dtype, peak.mamf_tflops) for peak in s.peaks]),
    ]
    if s.tokens_per_s is not None:
        caption = f"{number(s.samples_per_s)} samples/s" if s.samples_per_s else ""
        if s.padding_fraction:
            caption = f"{percent(s.padding_fraction)} of them padding"
        found.append(Tile("Tokens/s", number(s.tokens_per_s), caption))
    elif s.samples_per_s is not None:
        found.append(Tile("Samples/s", number(s.samples_per_s), "of the whole job"))
    if s.tflops is not None:
        recomputed = s.hfu is not None and s.hfu != s.mfu
        caption = f"per device; HFU {percent(s.hfu or 0)}" if recomputed else "per device"
        found.append(Tile("TFLOP/s", number(s.tflops), caption))
    if s.step_time_median_s is not None:
        caption = "median" + (f"; p90 {duration(s.step_time_p90_s)}" if s.step_time_p90_s else "")
        found.append(Tile("Step time", duration(s.step_time_median_s), caption))
    if s.data_wait_fraction is not None:
        found.append(Tile("Data wait", _share(s.data_wait_fraction), "of step time"))
    return found


# The field, how it is shown, and which value is best.
_COLUMNS: dict[str, tuple[str, Callable[[float], str], Callable | None]] = {
    "MFU": ("mfu", percent, max),
    "MAMFU": ("mamfu", percent, max),
    "Tokens/s": ("tokens_per_s", number, max),
    "Samples/s": ("samples_per_s", number, max),
    "TFLOP/s": ("tflops", number, max),
    "Step time": ("step_time_median_s", duration, None),
    "Data wait": ("data_wait_fraction", _share, None),
    "Peak memory": ("peak_memory_gib", _gib, None),
}


def comparison(runs: Sequence[Run]) -> dict[str, list[Cell]]:
    """Columns by their titles. One that no run has is left out."""
    columns = {}
    for title, (name, show, pick) in _COLUMNS.items():
        values = [getattr(run.summary, name) for run in runs]
        known = [value for value in values if value is not None]
        if not known or (name == "samples_per_s" and all(run.summary.tokens_per_s for run in runs)):
            continue
        best = pick(known) if pick and len(set(known)) > 1 else None
        columns[title] = [
            Cell(None)
            if value is None
            else Cell(
                show(value),
                f"{value / values[0]:.2f}\N{MULTIPLICATION SIGN}" if pick and index and values[0] else "",
                value == best,
                value if name in ("mfu", "mamfu") else None,
            )
            for index, value in enumerate(values)
        ]
    return columns


def notices(runs: Sequence[Run]) -> dict[str, list[str]]:
    """What to know before trusting the numbers, each with the names of the runs that it is about."""
    found: dict[str, list[str]] = {}
    if len({run.summary.attention for run in runs}) > 1:
        found["These runs count attention differently, so their MFU, MAMFU and TFLOP/s do not compare."] = []
    for run in runs:
        s = run.summary
        texts = ["There are no rates, since the log has no steady step."] * (not s.steady_steps)
        texts += [f"The FLOP count is too low. Not counted: {'; '.join(s.missing)}"] * bool(s.missing)
        for text in (*texts, *run.notes, *s.warnings):
            found.setdefault(text, []).append(run.name)
    return found
