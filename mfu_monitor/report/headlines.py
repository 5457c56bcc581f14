"""The headline numbers: tiles for one run, and a table for several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mfu_monitor.report.runs import Run
from mfu_monitor.schema.records import TOO_HIGH, TOO_LOW
from mfu_monitor.schema.run_log import StoredSummary
from mfu_monitor.text import duration, number, percent

COUNTED = ("mfu", "mamfu", "hfu", "tflops")  # the figures that are made from the FLOP count
_CONTRADICTIONS = {TOO_HIGH: "too high", TOO_LOW: "too low"}


class Tile(NamedTuple):
    label: str
    value: str | None
    caption: str
    fill: float | None = None  # of its bar


class Cell(NamedTuple):
    value: str | None
    change: str = ""  # against the first run, or why there is no telling
    best: bool = False
    fill: float | None = None


def _share(fraction: float) -> str:
    return f"{fraction:.1%}"


def _gib(value: float) -> str:
    return f"{value:.3g} GiB" if value < 1000 else f"{value:,.0f} GiB"


def bounded(text: str, summary: StoredSummary) -> str:
    """For a figure that is made from the FLOP count."""
    return f"at least {text}" if summary.missing else text


def _utilisation(
    s: StoredSummary, label: str, value: float | None, name: str, peaks: list[tuple[str, float | None]]
) -> Tile:
    if value is None:
        lacking = [dtype for dtype, tflops in peaks if tflops is None]
        return Tile(label, None, f"no {' or '.join(lacking)} {name}" if lacking else "see the sources")
    if len(peaks) == 1 and peaks[0][1]:
        caption = f"of the {peaks[0][0]} {name}, {number(peaks[0][1])} TFLOP/s"
    else:
        caption = f"of the {' and '.join(dict.fromkeys(dtype for dtype, _ in peaks))} {name}s"
    return Tile(label, bounded(percent(value), s), caption, value)


def tiles(s: StoredSummary) -> list[Tile]:
    if not s.steady_steps:
        return []
    found = [
        _utilisation(s, "MFU", s.mfu, "peak", [(peak.dtype, peak.theoretical_tflops) for peak in s.peaks]),
        _utilisation(s, "MAMFU", s.mamfu, "MAMF", [(peak.dtype, peak.mamf_tflops) for peak in s.peaks]),
    ]
    if s.ofu is not None:
        found.append(Tile("OFU", percent(s.ofu), s.hardware_check or "by the GPU's counters"))
    if s.tokens_per_s is not None:
        caption = f"{number(s.samples_per_s)} samples/s" if s.samples_per_s else ""
        if s.padding_fraction:
            caption = f"{percent(s.padding_fraction)} of them padding"
        found.append(Tile("Tokens/s", number(s.tokens_per_s), caption))
    elif s.samples_per_s is not None:
        found.append(Tile("Samples/s", number(s.samples_per_s), "of the whole job"))
    if s.tflops is not None:
        recomputed = s.hfu is not None and s.hfu != s.mfu
        caption = f"per device; HFU {bounded(percent(s.hfu or 0), s)}" if recomputed else "per device"
        found.append(Tile("TFLOP/s", bounded(number(s.tflops), s), caption))
    if s.step_time_median_s is not None:
        caption = "median" + (f"; p90 {duration(s.step_time_p90_s)}" if s.step_time_p90_s else "")
        found.append(Tile("Step time", duration(s.step_time_median_s), caption))
    if s.data_wait_fraction is not None:
        found.append(Tile("Data wait", _share(s.data_wait_fraction), "of step time"))
    return found


# The field, how it is shown, and whether runs are ranked by it.
_COLUMNS: dict[str, tuple[str, Callable[[float], str], bool]] = {
    "MFU": ("mfu", percent, True),
    "MAMFU": ("mamfu", percent, True),
    "OFU": ("ofu", percent, False),
    "Tokens/s": ("tokens_per_s", number, True),
    "Samples/s": ("samples_per_s", number, True),
    "TFLOP/s": ("tflops", number, True),
    "Step time": ("step_time_median_s", duration, False),
    "Data wait": ("data_wait_fraction", _share, False),
    "Memory bandwidth": ("dram_active", percent, False),
    "Peak memory": ("peak_memory_gib", _gib, False),
}


def comparison(runs: Sequence[Run]) -> dict[str, list[Cell]]:
    """Columns by their titles. One that no run has is left out."""
    summaries = [run.summary for run in runs]
    columns = {}
    for title, (name, show, ranked) in _COLUMNS.items():
        if all(getattr(s, name) is None for s in summaries):
            continue
        if name == "samples_per_s" and all(s.tokens_per_s for s in summaries):
            continue
        figures = [_figure(s, name) for s in summaries]
        best = _best(figures) if ranked else None
        cells = []
        for figure in figures:
            if figure is None:
                cells.append(Cell(None))
                continue
            text = f"at least {show(figure.value)}" if figure.is_bound else show(figure.value)
            ratio = _ratio(figure, figures[0]) if ranked and figure is not figures[0] else ""
            fill = figure.value if name in ("mfu", "mamfu") else None
            cells.append(Cell(text, figure.contradiction or ratio, figure.value == best, fill))
        columns[title] = cells
    return columns


class _Figure(NamedTuple):
    value: float
    is_bound: bool = False
    contradiction: str = ""


def _figure(s: StoredSummary, name: str) -> _Figure | None:
    if (value := getattr(s, name)) is None:
        return None
    if name not in COUNTED:
        return _Figure(value)
    return _Figure(value, bool(s.missing), s.hardware_check if s.hardware_check in _CONTRADICTIONS else "")


def _best(figures: Sequence[_Figure | None]) -> float | None:
    """None where another run may really be better: a lower bound can win, but it cannot lose."""
    known = [figure for figure in figures if figure]
    best = max(figure.value for figure in known)
    beaten = [figure for figure in known if figure.value != best]
    if not beaten or any(own.is_bound for own in beaten) or any(own.contradiction for own in known):
        return None
    return best


def _ratio(figure: _Figure, first: _Figure | None) -> str:
    if not first or not first.value or first.contradiction or (figure.is_bound and first.is_bound):
        return ""
    text = f"{figure.value / first.value:.2f}\N{MULTIPLICATION SIGN}"
    if figure.is_bound:
        return f"at least {text}"
    return f"at most {text}" if first.is_bound else text


def notices(runs: Sequence[Run]) -> dict[str, list[str]]:
    """What to know before trusting the numbers, each with the names of the runs that it is about."""
    found: dict[str, list[str]] = {}
    if len({run.summary.attention for run in runs}) > 1:
        found["These runs count attention differently, so their MFU, MAMFU and TFLOP/s do not compare."] = []
    for run in runs:
        s, texts = run.summary, []
        if not s.steady_steps:
            texts.append("There are no rates, since the log has no steady step.")
        if s.missing:
            texts.append(f"MFU, MAMFU, HFU and TFLOP/s are lower bounds. Not counted: {'; '.join(s.missing)}")
        if how := _CONTRADICTIONS.get(s.hardware_check):
            texts.append(
                f"By the GPU's own counters the FLOP count is {how}, and so are MFU, MAMFU, HFU and TFLOP/s."
            )
        for text in (*texts, *run.notes, *s.warnings):
            found.setdefault(text, []).append(run.name)
    return found
