"""The curves over a run's steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mfu_monitor.report import plots
from mfu_monitor.report.curves import BUCKETS, Curve, Points
from mfu_monitor.report.headlines import COUNTED
from mfu_monitor.report.plots import Chart, Json, axis, plain, rounded
from mfu_monitor.report.runs import Run
from mfu_monitor.text import duration

_RUNS_IN_FULL = 12  # more share the points of that many
_FEW_POINTS = 50
_LEAST_PERCENT = 5  # so that a loss that does not matter does not fill its chart
_SPIKE = 8  # times the median, from where a linear axis flattens the rest


class _Panel(NamedTuple):
    title: str
    series: dict[str, str]  # labels by column
    suffix: str = ""
    scale: float = 1


class _Series(NamedTuple):
    name: str
    curve: Curve
    color: str
    run: int
    is_bound: bool


def step_charts(runs: Sequence[Run]) -> list[Chart]:
    charts = []
    span = min(run.steps[0] for run in runs), max(run.steps[1] for run in runs)
    for panel in _panels(runs):
        if len(runs) == 1:
            found = runs[0].curves
            labels = [(key, label) for key, label in panel.series.items() if key in found]
            series = [
                _Series(label, found[key], plots.color_of(i), 0, _is_bound(runs[0], key))
                for i, (key, label) in enumerate(labels)
            ]
        else:
            buckets = BUCKETS * _RUNS_IN_FULL // max(len(runs), _RUNS_IN_FULL)
            series = [
                _Series(run.name, run.curves[key].thinned(buckets), plots.color_of(i), i, _is_bound(run, key))
                for i, run in enumerate(runs)
                for key in panel.series
                if key in run.curves
            ]
        if series:
            charts.append(_chart(panel, series, runs, _step_axis(*span)))
    return charts


def _is_bound(run: Run, key: str) -> bool:
    return run.lower_bound and key in COUNTED


def _panels(runs: Sequence[Run]) -> list[_Panel]:
    def some_lack(key: str) -> bool:
        return any(key not in run.curves for run in runs if run.summary.steady_steps)

    shares = {"mfu": "MFU", "mamfu": "MAMFU"}
    if any(run.summary.hfu != run.summary.mfu for run in runs):
        shares["hfu"] = "HFU"
    shares["ofu"] = "OFU"
    if len(runs) == 1:
        panels = [_Panel("Utilisation", shares, "%", 100)]
    else:
        panels = [_Panel(label, {key: label}, "%", 100) for key, label in shares.items()]
    if some_lack("mfu"):
        panels.append(_Panel("TFLOP/s per device", {"tflops": "TFLOP/s"}))
    panels.append(_Panel("Tokens per second", {"tokens_per_s": "tokens/s"}))
    if some_lack("tokens_per_s"):
        panels.append(_Panel("Samples per second", {"samples_per_s": "samples/s"}))
    slow = any((run.summary.step_time_median_s or 0) >= 1 for run in runs)
    return [
        *panels,
        _Panel("Step time", {"step_time_s": "step time"}, *((" s", 1) if slow else (" ms", 1000))),
        _Panel("Data wait, of step time", {"data_wait_fraction": "data wait"}, "%", 100),
        _Panel("Memory bandwidth in use", {"dram_active": "bandwidth"}, "%", 100),
        _Panel("Peak memory", {"peak_memory_gib": "peak memory"}, " GiB"),
        _Panel("Power", {"power_w": "power"}, " W"),
        _Panel("SM clock", {"sm_clock_mhz": "clock"}, " MHz"),
        _Panel("Spread between ranks, of step time", {"straggler_spread": "spread"}, "%", 100),
    ]


def _chart(panel: _Panel, series: list[_Series], runs: Sequence[Run], x: Json) -> Chart:
    def trace(own: _Series, points: Points, width: float, remark: str) -> Json:
        bound = "at least " if own.is_bound else ""
        return {
            "x": points[0].astype(int).tolist(),
            "y": rounded(points[1] * panel.scale),
            "name": plain(own.name),
            "meta": own.run,
            "mode": "lines+markers" if len(points[0]) <= _FEW_POINTS else "lines",
            "line": {"color": own.color, "width": width, "dash": plots.dash_of(own.run)},
            "marker": {"size": 5},
            "hovertemplate": f"{bound}%{{y:,.5~r}}{panel.suffix} {remark} step %{{x:,}}",
        }

    data: list[Json] = [
        trace(own, own.curve.extremes, 0.8, "at") | {"opacity": 0.3} for own in series if own.curve.extremes
    ]
    data += [trace(own, own.curve.line, 1.8, "around" if own.curve.extremes else "at") for own in series]
    top = max(max(own["y"]) for own in data)
    top = max(top, _LEAST_PERCENT) if panel.title.endswith("of step time") else top
    y = axis(
        ticksuffix=panel.suffix, tickformat="~s" if top >= 1e4 else ",~g", range=[0, 1.1 * top or 1], nticks=6
    )
    key = [(own.name, own.color) for own in series] if len(runs) == 1 and len(panel.series) > 1 else []
    if "step_time_s" in panel.series:
        if top > _SPIKE * panel.scale * min(np.median(own.curve.line[1]) for own in series):
            low = min(min(own["y"]) for own in data)
            y |= {"type": "log", "range": np.log10([0.7 * low, 1.4 * top]).tolist()}
            y["tickvals"] = _log_ticks(low, top)
        if len(runs) == 1 and runs[0].left_out:
            data += [
                _left_out(kind, points, panel.scale, 1.07 * top) for kind, points in runs[0].left_out.items()
            ]
            key = [("steady", series[0].color), ("left out", plots.GREY)]
    resumes = runs[0].resumed_at[-20:] if len(runs) == 1 else []
    line = {
        "type": "line",
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": plots.GREY, "width": 1, "dash": "dot"},
    }
    shapes = [line | {"x0": step, "x1": step} for step in resumes]
    title = panel.title + (" (log scale)" if "type" in y else "")
    bounds = ", ".join(own.name for own in series if own.is_bound)
    return Chart(
        title=title,
        data=data,
        layout={"xaxis": x, "yaxis": y, "shapes": shapes},
        key=key,
        remark=bounds and f"Lower bounds, from an incomplete FLOP count: {bounds}",
    )


def _step_axis(first: int, last: int) -> Json:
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
