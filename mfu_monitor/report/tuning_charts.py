"""The waterfall of `explain`, and the curve of a batch-size search."""

from __future__ import annotations

from collections.abc import Sequence

from mfu_monitor.report import plots
from mfu_monitor.report.plots import Chart, Json, axis, plain
from mfu_monitor.report.runs import Run
from mfu_monitor.schema.explanation import INCOMPLETE, Explanation
from mfu_monitor.text import duration

_VISIBLE = 0.0005  # of the step: less would be drawn as 0.0
_LOSS, _GIVEN = "#e8b08a", "#c3cad4"


def waterfall(explanation: Explanation) -> Chart | None:
    """A part's share of the step time is also the points of MFU that it costs."""
    whole = explanation.step_time_s
    if not explanation.waterfall:
        return None
    ideal = sum(part.seconds for part in explanation.waterfall if part.name == "ideal")
    losses = [p for p in explanation.waterfall if p.name != "ideal" and abs(p.seconds) >= _VISIBLE * whole]
    has_mfu = explanation.mfu is not None and ideal > 0
    avoidable = [part for part in losses if part.name != "mamf_gap"]
    worst = max(avoidable, key=lambda part: part.seconds, default=None)
    # Each bar: its label, its left end and its length in percent, its colour, its text and its time.
    bars = [("Theoretical peak" if has_mfu else "Whole step", 0.0, 100.0, _GIVEN, "100%", whole)]
    level = 100.0
    for part in losses:
        share = 100 * part.seconds / whole
        color = plots.GREEN if share < 0 else plots.RED if part is worst else _LOSS
        color = color if part in avoidable else _GIVEN
        text = f"{-share:+.1f}".replace("-", "\N{MINUS SIGN}") if has_mfu else f"{share:.1f}%"
        bars.append((part.label, min(level, level - share), abs(share), color, text, part.seconds))
        level -= share
    if ideal > 0:
        share = 100 * ideal / whole
        label = next(part.label for part in explanation.waterfall if part.name == "ideal")
        text = f"at least {share:.1f}%" if explanation.flops_incomplete else f"{share:.1f}%"
        bars.append(
            ("MFU in these steps" if has_mfu else label, 0, share, plots.BLUE, f"<b>{text}</b>", ideal)
        )
    labels, bases, lengths, colors, texts, seconds = map(list, zip(*bars, strict=True))
    labels = [label[:1].upper() + label[1:] for label in labels]
    rows = list(range(len(bars)))
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": rows,
        "x": lengths,
        "base": bases,
        "marker": {"color": colors},
        "text": texts,
        "textposition": "outside",
        "textfont": {"color": plots.INK, "size": 13},
        "constraintext": "none",
        "cliponaxis": False,
        "hovertext": [f"{plain(label)}: {_signed(own)}" for label, own in zip(labels, seconds, strict=True)],
        "hoverinfo": "text",
    }
    right = max(base + length for base, length in zip(bases, lengths, strict=True))
    layout = {
        "xaxis": axis(range=[min(bases), right], ticksuffix="%", dtick=25, tickangle=0, fixedrange=True),
        "yaxis": axis(
            tickvals=rows,
            ticktext=[plain(label, 34) for label in labels],
            range=[len(bars) - 0.5, -0.5],
            showgrid=False,
            fixedrange=True,
            tickfont={"color": plots.INK, "size": 13},
        ),
        "meta": {"narrow_labels": [plain(label, 20) for label in labels]},
        "margin": {"l": 4, "r": 46, "t": 2, "b": 4},
        "bargap": 0.3,
    }
    title = "Where the MFU goes" if has_mfu else "Where the step time goes"
    remark = INCOMPLETE if explanation.flops_incomplete else ""
    return Chart(title=title, data=[trace], layout=layout, height=30 + 33 * len(bars), remark=remark)


def _signed(seconds: float) -> str:
    return duration(seconds) + " of a step" if seconds >= 0 else duration(-seconds) + " gained"


def batch_size_charts(runs: Sequence[Run]) -> list[Chart]:
    trials = [trial for run in runs if run.batch_sizes for trial in run.batch_sizes.trials]
    if all(trial.tokens_per_s for trial in trials if trial.samples_per_s):
        speed = ("Tokens per second", "tokens_per_s", "")
    else:
        speed = ("Samples per second", "samples_per_s", "")
    charts = []
    for title, name, suffix in (speed, ("Peak memory", "peak_memory_gib", " GiB")):
        data = [trace for index, run in enumerate(runs) for trace in _trials(run, index, name, suffix)]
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
        y = axis(range=[0, 1.2 * top], ticksuffix=suffix, tickformat="~s" if top >= 1e4 else ",~g", nticks=6)
        charts.append(Chart(title=title, data=data, layout={"xaxis": x, "yaxis": y}, height=240))
    return charts


def _trials(run: Run, index: int, name: str, suffix: str) -> list[Json]:
    if run.batch_sizes is None:
        return []
    ran = [trial for trial in run.batch_sizes.trials if getattr(trial, name) is not None]
    failed = [trial for trial in run.batch_sizes.trials if trial.status != "ok"]
    chosen = [trial.batch_size == run.batch_sizes.batch_size for trial in ran]
    color, shared = plots.color_of(index), {"name": plain(run.name), "meta": index, "cliponaxis": False}
    curve = {
        "x": [trial.batch_size for trial in ran],
        "y": [getattr(trial, name) for trial in ran],
        "mode": "lines+markers+text",
        "text": [f"chosen: {run.batch_sizes.batch_size}" * own for own in chosen],
        "textposition": "top left",
        "textfont": {"color": color},
        "line": {"color": color, "width": 1.8, "dash": plots.dash_of(index)},
        "marker": {"size": [13 if own else 7 for own in chosen], "opacity": 1},
        "hovertemplate": f"%{{y:,.5~r}}{suffix} at batch size %{{x}}",
    }
    crosses = {
        "x": [trial.batch_size for trial in failed],
        "y": [0] * len(failed),
        "mode": "markers",
        "marker": {"symbol": "x", "size": 9, "color": color},
        "hovertext": [f"{trial.batch_size}: {plain(trial.status)}" for trial in failed],
        "hoverinfo": "text+name",
    }
    return [shared | curve, *[shared | crosses] * bool(failed)] if ran else []
