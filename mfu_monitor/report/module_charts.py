"""The time of each module in a step that `explain` has profiled, and the roofline."""

from __future__ import annotations

import math
from typing import NamedTuple

from mfu_monitor.report import plots
from mfu_monitor.report.plots import Chart, Json, axis, plain
from mfu_monitor.schema.explanation import Explanation, Load, module_label
from mfu_monitor.schema.records import LARGEST
from mfu_monitor.text import duration, number

# A module's field, its name in the key, and its colour.
_PHASES = (
    ("forward_s", "forward", plots.COLORS[5]),
    ("backward_s", "backward", plots.BLUE),
    ("recompute_s", "recompute", plots.COLORS[3]),
    ("update_s", "update", plots.GREEN),
    ("idle_s", "device idle", plots.COLORS[1]),
)
_LABELLED = 3  # of the heaviest modules in the roofline, since more labels would overlap


def _tail(name: str, width: int) -> str:
    return plain(name if len(name) <= width else f"...{name[3 - width :]}")


def module_bars(explanation: Explanation) -> Chart:
    modules = explanation.modules
    rows = list(range(len(modules)))
    labels = list(map(module_label, modules))
    data, key = [], []
    for field, phase, color in _PHASES:
        times = [getattr(module, field) for module in modules]
        if not any(times):
            continue
        key.append((phase, color))
        hover = [f"{plain(label)}<br>{phase}: {duration(s)}" for label, s in zip(labels, times, strict=True)]
        data.append(
            {
                "type": "bar",
                "orientation": "h",
                "y": rows,
                "x": plots.rounded(1000 * seconds for seconds in times),
                "marker": {"color": color},
                "hovertext": hover,
                "hoverinfo": "text",
            }
        )
    layout = {
        "barmode": "stack",
        "bargap": 0.3,
        "xaxis": axis(ticksuffix=" ms", nticks=5, tickangle=0, fixedrange=True),
        "yaxis": plots.row_axis([_tail(label, 40) for label in labels], font_size=12),
        "meta": {"narrow_labels": [_tail(label, 22) for label in labels]},
    }
    return Chart(title="Time by module", data=data, layout=layout, height=40 + 31 * len(rows), key=key)


class _Point(NamedTuple):
    name: str
    intensity: float  # FLOPs a byte
    tflops: float
    seconds: float


def _points(rows: list[tuple[str, Load, float]]) -> list[_Point]:
    """Work without FLOPs has no place on these axes."""
    points = [
        _Point(name, load.flops / load.bytes_moved, load.flops / seconds / 1e12, seconds)
        for name, load, seconds in rows
        if load.flops and load.bytes_moved and seconds > 0
    ]
    return [point for point in points if _is_plausible(point.intensity) and _is_plausible(point.tflops)]


def _is_plausible(value: float | None) -> bool:
    """A damaged log can have any number, and these go on a log scale."""
    return value is not None and 1 / LARGEST < value < LARGEST


def roofline(explanation: Explanation) -> Chart | None:
    """Under the slope, work is limited by memory; under the flat part, by compute."""
    peaks = explanation.roofline
    if peaks is None:
        return None
    # A name in brackets, such as "(the rest)", is no single module.
    modules = _points([(m.name, m, m.seconds) for m in explanation.modules if not m.name.startswith("(")])
    kernels = _points(
        [(f"{m.shape}, {m.dtype}", m, m.seconds) for m in explanation.matmuls]
        + [(k.name, k, k.seconds) for k in explanation.kernels]
    )
    if not modules and not kernels:
        return None
    across = [point.intensity for point in modules + kernels]
    up = [point.tflops for point in modules + kernels]
    top = peaks.peak_tflops if _is_plausible(peaks.peak_tflops) else None
    slope = peaks.peak_gb_per_s / 1000 if peaks.peak_gb_per_s and _is_plausible(peaks.peak_gb_per_s) else None
    if top and slope:
        across.append(top / slope)
    left, right = min(across) / 3, max(across) * 2
    low, high = min(up) / 2, max([*up, top or 0]) * 1.8
    data = []
    if top and slope:
        data.append(_line([left, top / slope], [left * slope, top], f"{number(slope * 1000)} GB/s"))
        low = min(low, left * slope)
    if top:
        data.append(_line([top / slope if slope else left, right], [top, top], f"{number(top)} TFLOP/s"))
    data.append(_dots(kernels, plots.COLORS[1], explanation.step_time_s, labelled=0))
    data.append(_dots(modules, plots.BLUE, explanation.step_time_s, labelled=_LABELLED))
    scale = {"type": "log", "tickformat": ",~g", "fixedrange": True}
    layout = {
        "xaxis": plots.x_axis("FLOPs for each byte moved", **scale, **_log_range(left, right)),
        "yaxis": axis(title={"text": "TFLOP/s", "font": {"size": 11}}, **scale, **_log_range(low, high)),
    }
    remark = (
        ""
        if top and slope
        else f"The roof lacks the peak {'bandwidth' if top else 'rate'}, which is not known."
    )
    key = [("modules", plots.BLUE), ("kernels", plots.COLORS[1]), ("the device's peaks", plots.INK)]
    return Chart(title="Roofline", data=data, layout=layout, height=320, key=key, remark=remark)


def _log_range(low: float, high: float) -> Json:
    ends = [math.log10(low), math.log10(high)]
    digits = (1, 2, 5) if high < 1000 * low else (1,)
    powers = range(math.floor(ends[0]), math.ceil(ends[1]))
    return {"range": ends, "tickvals": [digit * 10.0**power for power in powers for digit in digits]}


def _line(x: list[float], y: list[float], name: str) -> Json:
    """It is named at its middle, which on a log scale is the geometric mean."""
    return {
        "x": plots.rounded([x[0], math.sqrt(x[0] * x[1]), x[1]]),
        "y": plots.rounded([y[0], math.sqrt(y[0] * y[1]), y[1]]),
        "mode": "lines+text",
        "text": ["", name, ""],
        "textposition": "top left",
        "line": {"color": plots.INK, "width": 1.5},
        "hoverinfo": "skip",
    }


def _dots(points: list[_Point], color: str, step_time_s: float, *, labelled: int) -> Json:
    """A dot's area grows with its time."""
    return {
        "x": plots.rounded(point.intensity for point in points),
        "y": plots.rounded(point.tflops for point in points),
        "mode": "markers+text",
        "text": [_tail(point.name, 30) if rank < labelled else "" for rank, point in enumerate(points)],
        "textposition": [
            ("bottom center", "middle right", "middle left")[rank % 3] for rank in range(len(points))
        ],
        "textfont": {"color": color},
        "marker": {
            "color": color,
            "opacity": 0.75,
            "size": plots.rounded(
                6 + 28 * math.sqrt(min(point.seconds / step_time_s, 1)) for point in points
            ),
        },
        "hovertext": [
            f"{plain(point.name)}<br>{duration(point.seconds)} at {number(point.tflops)} TFLOP/s, "
            f"{number(point.intensity)} FLOPs a byte"
            for point in points
        ],
        "hoverinfo": "text",
    }
