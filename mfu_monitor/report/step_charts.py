"""Charts over the steps of one or several runs: one for each metric whose row in the table names a chart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mfu_monitor.report import plots
from mfu_monitor.report.curves import BUCKETS, Curve, Points
from mfu_monitor.report.plots import Chart, Json, plain, rounded
from mfu_monitor.report.runs import Run
from mfu_monitor.schema.metrics import BY_NAME, FRACTION, GENERATION, METRICS, UTILISATION, Metric
from mfu_monitor.schema.records import TRAINING
from mfu_monitor.schema.summary import shows_time_between_batches
from mfu_monitor.text import duration

_RUNS_IN_FULL = 12  # more share the points of that many
_FEW_POINTS = 50
_LEAST_PERCENT = 5  # so that a loss that does not matter does not fill its chart
_SPIKE = 8  # times the median, from where a linear axis flattens the rest
_STEP_TIME = BY_NAME["step_time_s"]
_UTILISATIONS = ("mfu", "mamfu", "hfu", "ofu", "training_mfu")  # for a single run, these share one chart
# Each is drawn only if a run lacks the other.
_STANDS_IN_FOR = {"tflops": "mfu", "samples_per_s": "tokens_per_s", "decode_gb_per_s": "mbu"}
_ESTIMATED = "Rings mark steps whose FLOP count was estimated."


class _Series(NamedTuple):
    name: str
    curve: Curve
    color: str
    run: int
    is_bound: bool


def step_charts(runs: Sequence[Run]) -> list[Chart]:
    panels: dict[str, list[Metric]] = {}
    # What is made from the FLOP count comes first, with the GPU's own check on it.
    for metric in sorted(METRICS.values(), key=lambda m: not (m.counted or m.name in _UTILISATIONS)):
        if _is_drawn(metric, runs):
            shares_chart = len(runs) == 1 and metric.name in _UTILISATIONS
            panels.setdefault(UTILISATION if shares_chart else metric.chart, []).append(metric)
    return [_chart(title, metrics, runs) for title, metrics in panels.items()]


def _has_curve(run: Run, metric: Metric) -> bool:
    return metric.name in run.curves and (metric.name != "training_mfu" or run.summary.stage == TRAINING)


def _is_drawn(metric: Metric, runs: Sequence[Run]) -> bool:
    if not any(_has_curve(run, metric) for run in runs):
        return False
    if metric.name == "between_batches_fraction":
        return any(shows_time_between_batches(run.summary) for run in runs)
    if other := _STANDS_IN_FOR.get(metric.name):
        if metric.section == GENERATION:
            runs = [run for run in runs if _has_curve(run, metric)]
        return any(other not in run.curves for run in runs if run.summary.steady_steps)
    return metric.name != "hfu" or any(run.summary.hfu != run.summary.mfu for run in runs)


def _series(metrics: list[Metric], runs: Sequence[Run]) -> list[_Series]:
    """A single run has a colour for each metric, and several have one for each run."""
    buckets = BUCKETS * _RUNS_IN_FULL // max(len(runs), _RUNS_IN_FULL)
    return [
        _Series(
            name=metric.label if len(runs) == 1 else run.name,
            curve=run.curves[metric.name].thinned(buckets),
            color=plots.color_of(place if len(runs) == 1 else index),
            run=index,
            is_bound=run.lower_bound and metric.counted,
        )
        for index, run in enumerate(runs)
        for place, metric in enumerate(metrics)
        if _has_curve(run, metric)
    ]


def _unit(metric: Metric, runs: Sequence[Run]) -> tuple[float, str]:
    """Returns what a chart multiplies the values by, and what it writes after them."""
    if metric.unit == FRACTION:
        return 100, "%"
    if metric.unit == "s" and all((getattr(run.summary, metric.summary_field, 0) or 0) < 1 for run in runs):
        return 1000, " ms"
    return 1, metric.suffix


def _chart(title: str, metrics: list[Metric], runs: Sequence[Run]) -> Chart:
    series = _series(metrics, runs)
    scale, suffix = _unit(metrics[0], runs)

    def trace(own: _Series, points: Points, width: float, remark: str) -> Json:
        bound = "at least " if own.is_bound else ""
        return {
            "x": points.steps.astype(int).tolist(),
            "y": rounded(points.values * scale),
            "name": plain(own.name),
            "meta": own.run,
            "mode": "lines+markers" if len(points.steps) <= _FEW_POINTS else "lines",
            "line": {"color": own.color, "width": width, "dash": plots.dash_of(own.run)},
            "marker": {"size": 5},
            "hovertemplate": f"{bound}%{{y:,.5~r}}{suffix} {remark} step %{{x:,}}",
        }

    data: list[Json] = [
        trace(own, own.curve.extremes, 0.8, "at") | {"opacity": 0.3} for own in series if own.curve.extremes
    ]
    data += [trace(own, own.curve.line, 1.8, "around" if own.curve.extremes else "at") for own in series]
    rings = [
        trace(own, own.curve.estimated, 0, "(estimated) at")
        | {"mode": "markers", "marker": {"symbol": "circle-open", "size": 9, "color": own.color}}
        for own in series
        if own.curve.estimated
    ]
    data += rings
    top = max(max(own["y"]) for own in data)
    top = max(top, _LEAST_PERCENT) if metrics[0].is_loss else top
    y = plots.y_axis(top, suffix, range=[0, 1.1 * top or 1])
    key = []
    if metrics[0].name in _UTILISATIONS and len(runs) == 1:
        key = [(own.name, own.color) for own in series]
    if _STEP_TIME in metrics:
        if top > _SPIKE * scale * min(np.median(own.curve.line.values) for own in series):
            low = min(min(own["y"]) for own in data)
            y |= {"type": "log", "range": np.log10([0.7 * low, 1.4 * top]).tolist()}
            y["tickvals"] = _log_ticks(low, top)
            title += " (log scale)"
        if len(runs) == 1 and runs[0].left_out:
            data += [_left_out(kind, points, scale, 1.07 * top) for kind, points in runs[0].left_out.items()]
            key = [("steady", series[0].color), ("left out", plots.GREY)]
    resumes = runs[0].resumed_at[-20:] if len(runs) == 1 else []
    dotted = {"color": plots.GREY, "width": 1, "dash": "dot"}
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "line": dotted}
    shapes = [line | {"x0": step, "x1": step} for step in resumes]
    bounds = ", ".join(own.name for own in series if own.is_bound)
    remarks = [_ESTIMATED] if rings else []
    if bounds:
        remarks.append(f"Lower bounds, from an incomplete FLOP count: {bounds}")
    return Chart(
        title=title,
        data=data,
        layout={"xaxis": _step_axis(runs), "yaxis": y, "shapes": shapes},
        key=key,
        remark=" ".join(remarks),
    )


def _step_axis(runs: Sequence[Run]) -> Json:
    first, last = min(run.first_step for run in runs), max(run.last_step for run in runs)
    margin = max(0.02 * (last - first), 0.5)
    return plots.x_axis(
        "step",
        range=[first - margin, last + margin],
        tickformat="~s" if last - first >= 1e4 else ",d",
        **({"dtick": 1} if last - first < 6 else {"nticks": 6}),
    )


def _log_ticks(low: float, high: float) -> list[float]:
    digits = (1, 2, 5) if high < 100 * low else (1,)
    return [digit * 10.0**power for power in range(-4, 9) for digit in digits]


def _left_out(kind: str, points: Points, scale: float, ceiling: float) -> Json:
    """A compilation can take a thousand times a step, so such a step is an arrow at the chart's top."""
    steps, seconds = points
    return {
        "x": steps.astype(int).tolist(),
        "y": rounded(np.minimum(seconds * scale, ceiling)),
        "name": plain(kind),
        "mode": "markers",
        "marker": {
            "color": plots.GREY,
            "size": 7,
            "symbol": ["triangle-up" if own * scale > ceiling else "circle" for own in seconds],
        },
        "cliponaxis": False,
        "text": list(map(duration, seconds)),
        "hovertemplate": "%{text} at step %{x:,}",
    }
