"""The headline numbers: tiles for one run, and a table for several.

A figure from an incomplete FLOP count is only a lower bound, and a comparison claims no more than follows from that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfu_monitor.report.runs import Run
from mfu_monitor.schema.metrics import BY_NAME, FRACTION, HIGHER, METRICS, RATE, Metric
from mfu_monitor.schema.records import TOO_HIGH, TOO_LOW
from mfu_monitor.schema.summary import Summary
from mfu_monitor.text import duration, number, percent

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


def bounded(text: str, summary: Summary) -> str:
    """Marks a figure that is made from the FLOP count as a lower bound, if it is one."""
    return f"at least {text}" if summary.missing else text


def _against(name: str, peaks: list[tuple[str, float | None]], value: float | None) -> str:
    """Says which peak a utilisation was divided by, or which is lacking. `peaks` are dtypes and their TFLOP/s."""
    if value is None:
        lacking = [dtype for dtype, tflops in peaks if tflops is None]
        return f"no {' or '.join(lacking)} {name}" if lacking else "see the sources"
    dtype, tflops = peaks[0] if len(peaks) == 1 else ("", None)
    if tflops:
        return f"of the {dtype} {name}, {number(tflops)} TFLOP/s"
    return f"of the {' and '.join(dict.fromkeys(dtype for dtype, _ in peaks))} {name}s"


def tiles(s: Summary) -> list[Tile]:
    speed = f"{number(s.samples_per_s)} samples/s" if s.samples_per_s else ""
    recomputed = s.hfu is not None and s.hfu != s.mfu
    captions = {
        "mfu": _against("peak", [(peak.dtype, peak.theoretical_tflops) for peak in s.peaks], s.mfu),
        "mamfu": _against("MAMF", [(peak.dtype, peak.mamf_tflops) for peak in s.peaks], s.mamfu),
        "ofu": s.hardware_check or "by the GPU's counters",
        "tokens_per_s": f"{percent(s.padding_fraction)} of them padding" if s.padding_fraction else speed,
        "samples_per_s": "of the whole job",
        "tflops": f"per device; HFU {bounded(percent(s.hfu or 0), s)}" if recomputed else "per device",
        "step_time_s": f"median; p90 {duration(s.step_time_p90_s)}" if s.step_time_p90_s else "median",
        "data_wait_fraction": "of step time",
    }
    if s.tokens_per_s is not None:
        del captions["samples_per_s"]
    found = []
    for name, caption in captions.items():
        metric = BY_NAME[name]
        if figure := _figure(s, metric):
            found.append(Tile(metric.label, figure.text, caption, figure.fill))
        elif _has_bar(metric):  # what a reader looks for first is shown even if it is not known
            found.append(Tile(metric.label, None, caption))
    return found


def comparison(runs: Sequence[Run]) -> dict[str, list[Cell]]:
    """Returns the table's columns by their titles. Runs are ranked by the metrics in which higher is better."""
    columns = {}
    for metric in (metric for metric in METRICS.values() if metric.compared):
        figures = [_figure(run.summary, metric) for run in runs]
        if not any(figures):
            continue
        if metric.name == "samples_per_s" and all(run.summary.tokens_per_s for run in runs):
            continue
        ranked = metric.better is HIGHER
        best = _best(figures) if ranked else None
        cells = []
        for figure in figures:
            if figure is None:
                cells.append(Cell(None))
                continue
            ratio = _ratio(figure, figures[0]) if ranked and figure is not figures[0] else ""
            cells.append(Cell(figure.text, figure.contradiction or ratio, figure.value == best, figure.fill))
        columns[metric.label] = cells
    return columns


class _Figure(NamedTuple):
    value: float
    text: str
    fill: float | None
    is_bound: bool
    contradiction: str


def _has_bar(metric: Metric) -> bool:
    return metric.unit == FRACTION and metric.better is HIGHER


def _figure(s: Summary, metric: Metric) -> _Figure | None:
    if (value := getattr(s, metric.summary_field, None)) is None:
        return None
    return _Figure(
        value=value,
        text=bounded(metric.text(value), s) if metric.counted else metric.text(value),
        fill=value if _has_bar(metric) else None,
        is_bound=metric.counted and bool(s.missing),
        contradiction=s.hardware_check if metric.counted and s.hardware_check in _CONTRADICTIONS else "",
    )


def _best(figures: Sequence[_Figure | None]) -> float | None:
    """Returns None where another run may really be better: a lower bound can win, but it cannot lose."""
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
    """Returns what to know before trusting the numbers, each with the names of the runs that it is about."""
    found: dict[str, list[str]] = {}
    if len({run.summary.attention for run in runs}) > 1:
        found["These runs count attention differently, so their MFU, MAMFU and TFLOP/s do not compare."] = []
    *others, last = (m.label for m in METRICS.values() if m.counted and m.aggregate is RATE)
    counted = f"{', '.join(others)} and {last}"
    for run in runs:
        s = run.summary
        texts = []
        if not s.steady_steps:
            texts.append("There are no rates, since the log has no steady step.")
        if s.missing:
            texts.append(f"{counted} are lower bounds. Not counted: {'; '.join(s.missing)}")
        if how := _CONTRADICTIONS.get(s.hardware_check):
            texts.append(f"By the GPU's own counters the FLOP count is {how}, and so are {counted}.")
        for text in (*texts, *run.notes, *s.warnings):
            found.setdefault(text, []).append(run.name)
    return found
