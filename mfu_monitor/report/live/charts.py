"""Small charts made of characters, in blocks or, for a terminal that lacks them, in ASCII."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import isnan
from typing import NamedTuple


class Glyphs(NamedTuple):
    levels: str  # a cell that is filled from below, from empty to full
    gap: str  # for a point that has no value
    fills: str  # for the parts of a bar, which differ without colour too
    at_least: str
    ellipsis: str


BLOCKS = Glyphs(" ▁▂▃▄▅▆▇█", "·", "━═─┄", "≥", "…")
ASCII = Glyphs(" _.:=#", " ", "#=+-", ">=", "...")

_WIDEST_COLUMN = 3  # in cells, while a run has few steps


def column_chart(values: Sequence[float], width: int, rows: int, glyphs: Glyphs) -> list[str]:
    """Returns its lines from the top. The scale is from 0 to the highest value, so noise looks as small as it is."""
    steps = len(glyphs.levels) - 1
    top = max((value for value in values if value > 0), default=1.0)
    # The highest column stops short of the top, which keeps it apart from a chart above.
    heights = [0 if isnan(value) else max(round(value / top * rows * (steps - 1)), 1) for value in values]
    column_width = min(width // len(values), _WIDEST_COLUMN)
    lines = [
        "".join(glyphs.levels[min(max(height - row * steps, 0), steps)] * column_width for height in heights)
        for row in reversed(range(rows))
    ]
    return [*lines[:-1], lines[-1].replace(" ", glyphs.gap)]


def bar_widths(shares: Sequence[float], width: int) -> list[int]:
    """Divides a bar among its parts. It is their edges that are rounded, so the widths add up."""
    total = sum(shares) or 1.0
    edges = [round(sum(shares[:count]) / total * width) for count in range(len(shares) + 1)]
    return [end - start for start, end in pairwise(edges)]
