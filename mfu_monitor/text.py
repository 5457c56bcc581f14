"""Writes numbers and tables as text, the same way for every terminal and page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{fraction * 100:.2g}%"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def table(rows: Iterable[Sequence[str]], *, left: int = 1, indent: str = "") -> list[str]:
    """The lines of a table. Its first `left` columns are aligned left, and the numbers after them right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]
        lines.append((indent + "  ".join(cells)).rstrip())
    return lines
