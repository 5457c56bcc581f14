"""Lays a run's status out as the lines of one screen.

Every piece of text passes through `_Frame.text`, and none is parsed as markup, so a name in a log stays text.
Where the screen is small, the charts shrink first and the blank lines go next. The state and the figures come first.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, cycle, repeat

from rich.text import Text

from mfu_monitor.report.headlines import against
from mfu_monitor.report.live import wording
from mfu_monitor.report.live.charts import Glyphs, bar_widths, column_chart
from mfu_monitor.report.live.status import State, Status
from mfu_monitor.report.live.window import Figures, Window, summary_figures
from mfu_monitor.schema.metrics import Metric
from mfu_monitor.text import printable

_BADGES = {
    State.WAITING: "bold reverse",
    State.RUNNING: "bold reverse green",
    State.STALLED: "bold reverse red",
    State.ENDED: "bold reverse blue",
}
_CHART_COLOURS = {"mfu": "green", "mamfu": "cyan", "mbu": "cyan", "step_time_s": "magenta"}
_BAR_COLOURS = ("green", "yellow", "magenta", "cyan")
_ALARM, _FAINT = "yellow", "dim"
_LABEL_WIDTH = 11
_FIGURE_WIDTH = 9
_SCALE_WIDTH = 10
_BAR_WIDTH = 20
_LEAST_CHART_WIDTH = 8
_MOST_CHART_ROWS = 3
_LONGEST_TEXT = 1000  # characters of a name or a warning that are looked at


def frame(status: Status, width: int, height: int, glyphs: Glyphs) -> list[Text]:
    """Returns at most `height` lines, none wider than `width`."""
    return _Frame(status, width, glyphs).lines(height)


class _Frame:
    def __init__(self, status: Status, width: int, glyphs: Glyphs) -> None:
        self._status = status
        self._state = status.state
        self._width = width
        self._glyphs = glyphs
        self._columns = _columns(status)
        # The lines below the charts are of the whole run once it has ended.
        self._values = dict(status.window.now.values) if status.window else {}
        if status.summary:
            self._values |= summary_figures(status.summary).values

    def text(self, text: str, style: str = "") -> Text:
        return Text(printable(text[:_LONGEST_TEXT]), style)

    def lines(self, height: int) -> list[Text]:
        metrics = wording.headline_metrics(self._status, self._values) if self._status.window else []
        top, remarks, below = self._top(), self._remarks(), self._details()
        needed = len(top) + len(metrics) + bool(metrics) + len(remarks) + len(below)
        spare = height - needed
        warnings = self._warnings(max(spare - 3, min(spare, 2), 1))
        spare -= len(warnings)
        gap = [Text()] if spare >= 3 else []
        tall = max(len(metrics) - 1, 1)  # the step time keeps to one row
        rows = min(1 + max(spare - 3, 0) // tall, _MOST_CHART_ROWS)
        lines = list(top)
        for section in (self._headlines(metrics, rows) + remarks, below, warnings):
            lines += gap + section if section else []
        if len(lines) > height > len(top) + len(metrics) and warnings:  # the newest one takes the last line
            lines[height - 1] = warnings[-1]
        return [self._fit(line, self._width) for line in lines[:height]]

    def _fit(self, line: Text, width: int) -> Text:
        line.rstrip()
        if line.cell_len > width:
            ellipsis = self._glyphs.ellipsis[: max(width, 0)]
            line.truncate(max(width - len(ellipsis), 0), overflow="crop")
            line.append(ellipsis)
        return line

    def _sides(self, left: Text, right: Text) -> Text:
        """The left side gives way, as far as it can."""
        left = self._fit(left, max(self._width - right.cell_len - 2, min(left.cell_len, 12)))
        return Text.assemble(left, " " * max(self._width - left.cell_len - right.cell_len, 2), right)

    def _top(self) -> list[Text]:
        status, state = self._status, self._state
        pulse = wording.pulse(status, state)
        style = "bold red" if state is State.STALLED else _ALARM if pulse.is_alarming else _FAINT
        badge = self.text(f" {state.name} ", _BADGES[state])
        title = Text.assemble(badge, " ", self.text(status.name, "bold"))
        lines = [self._sides(title, self.text(pulse.text, style))]
        if setting := wording.setting(status):
            lines.append(self.text(setting, _FAINT))
        if progress := wording.progress(status, state):
            lines.append(Text("   ").join(self.text(part) for part in progress))
        return lines

    def _headlines(self, metrics: list[Metric], rows: int) -> list[Text]:
        """A table of figures, with a chart to the right of each metric's."""
        if (window := self._status.window) is None:
            return []
        titles, *heads = self._table(metrics)
        indent = titles.cell_len
        chart_width = self._width - indent - _SCALE_WIDTH
        has_charts = chart_width >= _LEAST_CHART_WIDTH
        span = f"steps {window.first_number:,} to {window.last_step.step:,}"
        lines = [titles.append(span, _FAINT) if has_charts and len(span) <= self._width - indent else titles]
        for metric, head in zip(metrics, heads, strict=True):
            caption = self._caption(metric)
            if metric.name not in self._values:
                lines.append(head.append(self.text(caption or "not known", _FAINT)))
            elif has_charts:
                chart = self._chart(window, metric, chart_width, 1 if metric is metrics[-1] else rows)
                under = self.text((caption if len(caption) < indent else "").ljust(indent), _FAINT)
                lines += map(Text.assemble, chain([head, under], repeat(Text(" " * indent))), chart)
            else:
                lines.append(head)
        return lines

    def _table(self, metrics: list[Metric]) -> list[Text]:
        """Returns the line of titles, and one for each metric. The figure that matters most is bold."""
        rows = [["", *self._columns]]
        for metric in metrics:
            figures = (wording.figure(metric, own, self._glyphs.at_least) for own in self._columns.values())
            rows.append([metric.label, *figures])
        widths = [max(_FIGURE_WIDTH, *map(len, column)) for column in zip(*rows, strict=True)]
        styles = ("", "", "bold") if self._status.summary else ("", "bold", "")
        lines = []
        for row in rows:
            cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
            texts = map(self.text, cells, repeat(_FAINT) if row is rows[0] else styles)
            lines.append(Text("  ").join(texts).append("   "))
        return lines

    def _chart(self, window: Window, metric: Metric, width: int, rows: int) -> list[Text]:
        """Its first line ends with the highest value, which is its scale."""
        values = window.curve(metric, width)
        style = _FAINT if self._state is State.STALLED else _CHART_COLOURS.get(metric.name, "blue")
        lines = [self.text(line, style) for line in column_chart(values, width, rows, self._glyphs)]
        if top := max((value for value in values if value > 0), default=None):
            scale = wording.figure(
                metric, replace(window.mean, values={metric.name: top}), self._glyphs.at_least
            )
            if len(scale) < _SCALE_WIDTH:
                lines[0] = Text.assemble(lines[0], " ", self.text(scale, _FAINT))
        return lines

    def _caption(self, metric: Metric) -> str:
        """Says what a utilisation was divided by, or what is lacking."""
        described = self._status.summary or self._status.header
        value = self._values.get(metric.name)
        if not described or not described.peaks or metric.name not in ("mfu", "mamfu"):
            return ""
        name = "peak" if metric.name == "mfu" else "MAMF"
        peaks = [
            (p.dtype, p.theoretical_tflops if name == "peak" else p.mamf_tflops) for p in described.peaks
        ]
        if value is not None:
            return against(name, peaks, value).replace("of the ", "", 1)
        return f"not known: {against(name, peaks, value)}" if any(rate is None for _, rate in peaks) else ""

    def _remarks(self) -> list[Text]:
        texts = wording.doubts(list(self._columns.values()), self._glyphs.at_least)
        texts += wording.log_remarks(self._status, self._state)
        return [self.text(line, _ALARM) for text in texts for line in _wrap(text, self._width)]

    def _details(self) -> list[Text]:
        lines = {
            "In a step": self._bar(wording.step_shares(self._values)),
            "Wall time": self._bar(wording.wall_shares(self._values)),
        }
        for label, phrases in wording.details(self._values, self._status.cost).items():
            lines[label] = Text("   ").join(
                self.text(p.text, _ALARM if p.is_alarming else "") for p in phrases
            )
        return [Text.assemble(label.ljust(_LABEL_WIDTH), line) for label, line in lines.items() if line]

    def _bar(self, shares: Mapping[str, float]) -> Text:
        """The bar takes the room that its legend leaves."""
        if not shares:
            return Text()
        colours = [colour for colour, _ in zip(cycle(_BAR_COLOURS), shares)]
        names = (f"{name} {share:.0%}" for name, share in shares.items())
        legend = Text("  ").join(map(self.text, names, colours))
        room = min(self._width - _LABEL_WIDTH - legend.cell_len - 2, _BAR_WIDTH)
        if room < _LEAST_CHART_WIDTH:
            return legend
        fills = (
            fill * n for fill, n in zip(cycle(self._glyphs.fills), bar_widths(list(shares.values()), room))
        )
        return Text.assemble(*map(self.text, fills, colours), "  ", legend)

    def _warnings(self, room: int) -> list[Text]:
        """The newest comes first. Only the last one that is shown may be cut short."""
        status = self._status
        if not status.warnings:
            return [self.text("No warnings", _FAINT)] if status.window else []
        has_title = room > 1
        lines: list[str] = []
        shown = 0
        for warning in reversed(status.warnings):
            if (left := room - has_title - len(lines)) > 0:
                own = _wrap(wording.warning(warning, status), self._width - 2)
                own[left - 1 :] = [" ".join(own[left - 1 :])] if len(own) >= left else []
                lines += [f"! {own[0]}", *(f"  {line}" for line in own[1:])]
                shown += 1
        count = status.warning_count
        title = "Warnings" if shown == count else f"Warnings (the newest {shown} of {count:,})"
        texts = [self.text(line, _ALARM) for line in lines]
        return [self.text(title, "bold"), *texts] if has_title else texts


def _columns(status: Status) -> dict[str, Figures]:
    """The two columns of figures, by their titles."""
    if (window := status.window) is None:
        return {}
    if status.summary:
        return {
            "last": window.now,
            "resumed run" if status.resumed_at else "whole run": summary_figures(status.summary),
        }
    return {"now" if status.state is State.RUNNING else "last": window.now, "mean": window.mean}


def _wrap(text: str, width: int) -> list[str]:
    return textwrap.wrap(text[:_LONGEST_TEXT], max(width, 1)) or [""]
