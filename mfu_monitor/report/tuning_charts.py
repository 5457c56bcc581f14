"""The waterfall of `explain`, and the curve of a batch-size search."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfu_monitor.report import plots
from mfu_monitor.report.plots import Chart, Json, axis, plain
from mfu_monitor.report.runs import Run
from mfu_monitor.schema.batch_sizes import OK
from mfu_monitor.schema.explanation import IDEAL, INCOMPLETE, MAMF_GAP, VISIBLE, Explanation
from mfu_monitor.schema.metrics import BY_NAME, Metric
from mfu_monitor.text import duration

_LOSS = "#e8b08a"
_GIVEN = "#c3cad4"  # what no change to the run can gain


class _Bar(NamedTuple):
    label: str
    left: float  # this and the length are in percent of the step
    length: float
    color: str
    text: str
    seconds: float


def waterfall(explanation: Explanation) -> Chart | None:
    """A part's share of the step time is also the points of MFU that it costs."""
    whole = explanation.step_time_s
    if not explanation.waterfall:
        return None
    ideal = sum(part.seconds for part in explanation.waterfall if part.name == IDEAL)
    losses = [p for p in explanation.waterfall if p.name != IDEAL and abs(p.seconds) >= VISIBLE * whole]
    has_mfu = explanation.mfu is not None and ideal > 0
    avoidable = [part for part in losses if part.name != MAMF_GAP]
    worst = max(avoidable, key=lambda part: part.seconds, default=None)
    bars = [_Bar("Theoretical peak" if has_mfu else "Whole step", 0.0, 100.0, _GIVEN, "100%", whole)]
    level = 100.0
    for part in losses:
        share = 100 * part.seconds / whole
        if part not in avoidable:
            color = _GIVEN
        elif share < 0:
            color = plots.GREEN
        else:
            color = plots.RED if part is worst else _LOSS
        text = f"{-share:+.1f}".replace("-", "\N{MINUS SIGN}") if has_mfu else f"{share:.1f}%"
        bars.append(_Bar(part.label, min(level, level - share), abs(share), color, text, part.seconds))
        level -= share
    if ideal > 0:
        share = 100 * ideal / whole
        label = next(part.label for part in explanation.waterfall if part.name == IDEAL)
        text = f"at least {share:.1f}%" if explanation.flops_incomplete else f"{share:.1f}%"
        bars.append(
            _Bar("MFU in these steps" if has_mfu else label, 0, share, plots.BLUE, f"<b>{text}</b>", ideal)
        )
    labels = [bar.label[:1].upper() + bar.label[1:] for bar in bars]
    rows = list(range(len(bars)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": [bar.length for bar in bars],
        "base": [bar.left for bar in bars],
        "marker": {"color": [bar.color for bar in bars]},
        "text": [bar.text for bar in bars],
        "textposition": "outside",
        "textfont": {"color": plots.INK, "size": 13},
        "constraintext": "none",
        "cliponaxis": False,
        "hovertext": [f"{plain(label)}: {_signed(bar)}" for label, bar in zip(labels, bars, strict=True)],
        "hoverinfo": "text",
    }
    span = [min(bar.left for bar in bars), max(bar.left + bar.length for bar in bars)]
    layout = {
        "xaxis": axis(range=span, ticksuffix="%", dtick=25, tickangle=0, fixedrange=True),
        "yaxis": plots.row_axis([plain(label, 34) for label in labels], font_size=13),
        "meta": {"narrow_labels": [plain(label, 20) for label in labels]},
        "margin": {"l": 4, "r": 46, "t": 2, "b": 4},
        "bargap": 0.3,
    }
    title = "Where the MFU goes" if has_mfu else "Where the step time goes"
    remark = INCOMPLETE if explanation.flops_incomplete else ""
    return Chart(title=title, data=[trace], layout=layout, height=30 + 33 * len(bars), remark=remark)


def _signed(bar: _Bar) -> str:
    return f"{duration(bar.seconds)} of a step" if bar.seconds >= 0 else f"{duration(-bar.seconds)} gained"


def batch_size_charts(runs: Sequence[Run]) -> list[Chart]:
    trials = [trial for run in runs if run.batch_sizes for trial in run.batch_sizes.trials]
    has_tokens = all(trial.tokens_per_s for trial in trials if trial.samples_per_s)
    charts = []
    for metric in (BY_NAME["tokens_per_s" if has_tokens else "samples_per_s"], BY_NAME["peak_memory_gib"]):
        data = [trace for index, run in enumerate(runs) for trace in _trials(run, index, metric)]
        if not any(trace["x"] for trace in data):
            continue
        if len(runs) > 1:  # the labels would overlap, and the text above the charts has the sizes
            data = [trace | {"text": ""} for trace in data]
        sizes = sorted({trial.batch_size for trial in trials})
        ticks = sizes[:1]
        for size in sizes:  # on a log axis, as many as have room
            if size >= ticks[-1] * (sizes[-1] / sizes[0]) ** 0.09 and size != ticks[-1]:
                ticks.append(size)
        x = plots.x_axis("batch size", type="log", tickvals=ticks, tickformat="d")
        top = max(value for trace in data for value in trace["y"])
        y = plots.y_axis(top, metric.suffix, range=[0, 1.2 * top])
        charts.append(Chart(title=metric.chart, data=data, layout={"xaxis": x, "yaxis": y}, height=240))
    return charts


def _trials(run: Run, index: int, metric: Metric) -> list[Json]:
    if run.batch_sizes is None:
        return []
    ran = [trial for trial in run.batch_sizes.trials if getattr(trial, metric.name) is not None]
    if not ran:
        return []
    failed = [trial for trial in run.batch_sizes.trials if trial.status != OK]
    chosen = [trial.batch_size == run.batch_sizes.batch_size for trial in ran]
    color = plots.color_of(index)
    shared = {"name": plain(run.name), "meta": index, "cliponaxis": False}
    curve = {
        "x": [trial.batch_size for trial in ran],
        "y": [getattr(trial, metric.name) for trial in ran],
        "mode": "lines+markers+text",
        "text": [f"chosen: {run.batch_sizes.batch_size}" if own else "" for own in chosen],
        "textposition": "top left",
        "textfont": {"color": color},
        "line": {"color": color, "width": 1.8, "dash": plots.dash_of(index)},
        "marker": {"size": [13 if own else 7 for own in chosen], "opacity": 1},
        "hovertemplate": f"%{{y:,.5~r}}{metric.suffix} at batch size %{{x}}",
    }
    crosses = {
        "x": [trial.batch_size for trial in failed],
        "y": [0] * len(failed),
        "mode": "markers",
        "marker": {"symbol": "x", "size": 9, "color": color},
        "hovertext": [f"{trial.batch_size}: {plain(trial.status)}" for trial in failed],
        "hoverinfo": "text+name",
    }
    return [shared | curve, shared | crosses] if failed else [shared | curve]
