"""The headline numbers: tiles for one run, and a table for several.

A figure from an incomplete FLOP count is only a lower bound, and a comparison claims no more than follows from that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfu_monitor.report.runs import Run
from mfu_monitor.schema.metrics import BY_NAME, FRACTION, GENERATION, HIGHER, METRICS, RATE, Metric
from mfu_monitor.schema.records import TOO_HIGH, TOO_LOW, TRAINING
from mfu_monitor.schema.summary import (
    Summary,
    bounded,
    caveats,
    estimated_text,
    generates_without_training,
    has_rates,
    shows_time_between_batches,
    training_part,
)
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


def against(name: str, peaks: list[tuple[str, float | None]], value: float | None) -> str:
    """Says which peak a utilisation was divided by, or which is lacking. `peaks` are dtypes and their TFLOP/s."""
    if value is None:
        lacking = [dtype for dtype, tflops in peaks if tflops is None]
        return f"no {' or '.join(lacking)} {name}" if lacking else "see the sources"
    dtype, tflops = peaks[0] if len(peaks) == 1 else ("", None)
    if tflops:
        return f"of the {dtype} {name}, {number(tflops)} TFLOP/s"
    return f"of the {' and '.join(dict.fromkeys(dtype for dtype, _ in peaks))} {name}s"


def tile_rows(s: Summary) -> list[list[Tile]]:
    """What matters most comes first, which for inference is generation."""
    if not has_rates(s):
        return []
    rows = [_step_tiles(s), _generation_tiles(s)]
    if generates_without_training(s):
        rows.reverse()
    return [row for row in rows if row]


def _generation_tiles(s: Summary) -> list[Tile]:
    moved = f"{number(s.decode_gb_per_s)} GB/s" if s.decode_gb_per_s else "while decoding"
    captions = {
        "training_mfu": "outside generation",
        "mbu": f"{moved}, of a peak of {number(s.peak_gb_per_s)} GB/s" if s.peak_gb_per_s else moved,
        "generated_tokens_per_s": "while generating",
        "time_to_first_token_s": "mean",
        "time_per_token_s": "mean, after the first",
        "generation_fraction": "of step time",
    }
    tiles = []
    for name, caption in captions.items():
        metric = BY_NAME[name]
        if figure := _figure(s, metric):
            tiles.append(Tile(metric.label, figure.text, caption, figure.fill))
        elif name == "mbu" and s.decode_gb_per_s:
            tiles.append(Tile(metric.label, None, f"{moved}; no peak bandwidth"))
    return tiles


def _step_tiles(s: Summary) -> list[Tile]:
    speed = f"{number(s.samples_per_s)} samples/s" if s.samples_per_s else ""
    recomputed = s.hfu is not None and s.hfu != s.mfu
    captions = {
        "mfu": against("peak", [(peak.dtype, peak.theoretical_tflops) for peak in s.peaks], s.mfu),
        "mamfu": against("MAMF", [(peak.dtype, peak.mamf_tflops) for peak in s.peaks], s.mamfu),
        "ofu": s.hardware_check or "by the GPU's counters",
        "tokens_per_s": f"{percent(s.padding_fraction)} of them padding" if s.padding_fraction else speed,
        "samples_per_s": "of the whole job",
        "tflops": f"per device; HFU {bounded(percent(s.hfu or 0), s)}" if recomputed else "per device",
        "step_time_s": f"median; p90 {duration(s.step_time_p90_s)}" if s.step_time_p90_s else "median",
        "data_wait_fraction": "of step time",
        "between_batches_fraction": "of step time, on other work",
    }
    if not s.steady_steps:
        captions["step_time_s"] = "not steady"
    if generates_without_training(s) and not s.tokens_per_s:
        del captions["tokens_per_s"]
    elif s.tokens_per_s is not None:
        del captions["samples_per_s"]
    tiles = []
    for name, caption in captions.items():
        metric = BY_NAME[name]
        if figure := _figure(s, metric):
            tiles.append(Tile(metric.label, figure.text, caption, figure.fill))
        elif _has_bar(metric):  # what a reader looks for first is shown even if it is not known
            tiles.append(Tile(metric.label, None, caption))
    return tiles


def comparisons(runs: Sequence[Run]) -> list[dict[str, list[Cell]]]:
    """Generation has a table of its own, since one for everything would be wider than a screen."""
    compared = [metric for metric in METRICS.values() if metric.compared]
    steps = _comparison(runs, [metric for metric in compared if metric.section != GENERATION])
    generation = _comparison(runs, [metric for metric in compared if metric.section == GENERATION])
    if not generation:
        return [steps]
    is_inference = all(generates_without_training(run.summary) for run in runs)
    return [generation, steps] if is_inference else [steps, generation]


def _comparison(runs: Sequence[Run], metrics: Sequence[Metric]) -> dict[str, list[Cell]]:
    """Returns a table's columns by their titles. Runs are ranked by the metrics in which higher is better."""
    columns = {}
    for metric in metrics:
        figures = [_figure(run.summary, metric) for run in runs]
        if not any(figures):
            continue
        if metric.name == "samples_per_s" and all(run.summary.tokens_per_s for run in runs):
            continue
        ranked = metric.better is HIGHER
        best = _best(figures) if ranked and len(_stages(runs)) == 1 else None
        cells = []
        for run, figure in zip(runs, figures, strict=True):
            if figure is None:
                cells.append(Cell(None))
                continue
            has_ratio = ranked and run is not runs[0] and run.summary.stage == runs[0].summary.stage
            ratio = _ratio(figure, figures[0]) if has_ratio else ""
            cells.append(Cell(figure.text, figure.doubt or ratio, figure.value == best, figure.fill))
        columns[metric.label] = cells
    return columns


def _stages(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(run.summary.stage for run in runs))


class _Figure(NamedTuple):
    value: float
    text: str
    fill: float | None
    is_bound: bool
    doubt: str  # why it cannot be ranked


def _has_bar(metric: Metric) -> bool:
    return metric.unit == FRACTION and metric.better is HIGHER


def _figure(s: Summary, metric: Metric) -> _Figure | None:
    if (value := getattr(s, metric.summary_field, None)) is None:
        return None
    if metric.name == "between_batches_fraction" and not shows_time_between_batches(s):
        return None
    if metric.name == "training_mfu":
        if s.stage != TRAINING:
            return None
        s = training_part(s)
    doubt = "" if s.steady_steps or metric.better is not HIGHER else "not steady"
    if metric.counted and s.hardware_check in _CONTRADICTIONS:
        doubt = s.hardware_check
    return _Figure(
        value=value,
        text=bounded(metric.text(value), s) if metric.counted else metric.text(value),
        fill=value if _has_bar(metric) else None,
        is_bound=metric.counted and bool(s.missing),
        doubt=doubt,
    )


def _best(figures: Sequence[_Figure | None]) -> float | None:
    """Returns None where another run may really be better: a lower bound can win, but it cannot lose."""
    known = [figure for figure in figures if figure]
    best = max(figure.value for figure in known)
    beaten = [figure for figure in known if figure.value != best]
    if not beaten or any(own.is_bound for own in beaten) or any(own.doubt for own in known):
        return None
    return best


def _ratio(figure: _Figure, first: _Figure | None) -> str:
    if not first or not first.value or first.doubt or (figure.is_bound and first.is_bound):
        return ""
    text = f"{figure.value / first.value:.2f}\N{MULTIPLICATION SIGN}"
    if figure.is_bound:
        return f"at least {text}"
    return f"at most {text}" if first.is_bound else text


def _counted_labels(s: Summary) -> str:
    metrics = [m for m in METRICS.values() if m.counted and m.aggregate is RATE]
    has_training_mfu = (
        s.stage == TRAINING and s.training_mfu is not None and training_part(s).missing == s.missing
    )
    *others, last = (m.label for m in metrics if m.name != "training_mfu" or has_training_mfu)
    return f"{', '.join(others)} and {last}"


def notices(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Returns what to know before trusting the numbers, each with the names of the runs that it is about."""
    names_by_notice: dict[str, list[str]] = {}
    if len({run.summary.attention for run in runs}) > 1:
        names_by_notice[
            "These runs count attention differently, so their MFU, MAMFU and TFLOP/s do not compare."
        ] = []
    if len(stages := _stages(runs)) > 1:
        names_by_notice[
            f"These runs are of different stages ({', '.join(stages)}), so they are not ranked."
        ] = []
    for run in runs:
        s = run.summary
        counted = _counted_labels(s)
        texts = []
        if s.rates_note:
            texts.append(f"Rates: {s.rates_note.removesuffix('.')}.")
        elif not has_rates(s):
            texts.append("There are no rates, since the log has no steady step.")
        if s.estimated_fraction:
            texts.append(f"{counted} rest on an estimate: {estimated_text(s)}.")
        if s.missing:
            texts.append(f"{counted} are lower bounds. Not counted: {'; '.join(s.missing)}")
        if how := _CONTRADICTIONS.get(s.hardware_check):
            texts.append(f"By the GPU's own counters the FLOP count is {how}, and so are {counted}.")
        if s.validation:
            texts += [f"Validation: {text}" for text in (*caveats(s.validation), *s.validation.warnings)]
        for text in (*texts, *run.notes, *s.warnings):
            names_by_notice.setdefault(text, []).append(run.name)
    return names_by_notice
