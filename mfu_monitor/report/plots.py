"""What the charts share. A figure is the plain JSON that Plotly's script takes."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

# Told apart with the common kinds of colour blindness too (after Okabe and Ito).
BLUE, GREEN, RED = "#0072b2", "#009e73", "#d55e00"
COLORS = (BLUE, "#e69f00", GREEN, "#cc79a7", RED, "#56b4e9", "#6f4fb3", "#3b4252")
INK, GREY, GRID = "#1b2430", "#8b95a3", "#e9ecf0"
FONT = "Inter, system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif"

Json = dict[str, Any]


@dataclass(kw_only=True)
class Chart:
    title: str
    data: list[Json]
    layout: Json
    height: int = 220
    key: list[tuple[str, str]] = field(default_factory=list)  # labels and their colours
    remark: str = ""

    @property
    def figure(self) -> Json:
        layout = {
            "height": self.height,
            "margin": {"l": 4, "r": 12, "t": 8, "b": 4},
            "font": {"family": FONT, "size": 12, "color": "#566170"},
            "hoverlabel": {"namelength": -1, "bgcolor": "white", "font": {"family": FONT, "color": INK}},
            "showlegend": False,
            **self.layout,
        }
        return {"data": self.data, "layout": layout}


def color_of(index: int) -> str:
    return COLORS[index % len(COLORS)]


def dash_of(index: int) -> str:
    return ("solid", "dash", "dot")[index // len(COLORS) % 3]


def axis(**options: Any) -> Json:
    return {"automargin": True, "gridcolor": GRID, "zeroline": False, "ticklabelstandoff": 5, **options}


def x_axis(title: str, **options: Any) -> Json:
    label = {"text": title, "standoff": 4, "font": {"size": 11}}
    return axis(title=label, showgrid=False, linecolor="#c9cfd8", **options)


def row_axis(labels: list[str], font_size: int) -> Json:
    """Returns the axis for horizontal bars at 0, 1, 2 and so on, from the top."""
    return axis(
        tickvals=list(range(len(labels))),
        ticktext=labels,
        range=[len(labels) - 0.5, -0.5],
        showgrid=False,
        fixedrange=True,
        tickfont={"color": INK, "size": font_size},
    )


def y_axis(top: float, suffix: str, **options: Any) -> Json:
    return axis(ticksuffix=suffix, tickformat="~s" if top >= 1e4 else ",~g", nticks=6, **options)


def plain(text: str, width: int = 60) -> str:
    """Wraps and escapes a label, in which Plotly would read tags, entities and %{fields}."""
    lines = textwrap.wrap(text, width, max_lines=3, placeholder="...")
    return "<br>".join(html.escape(line, quote=False).replace("%", "&#37;") for line in lines)


def rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
