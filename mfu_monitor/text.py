"""Writes numbers and tables as text, the same way for every terminal and page."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence

# Control codes, marks that hide or reorder text, halves of characters, and line and paragraph separators.
_UNPRINTABLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str, *, keep: str = "") -> str:
    """Puts "?" for each character that could steer a terminal, but for those in `keep`."""
    return "".join("?" if unicodedata.category(c) in _UNPRINTABLE and c not in keep else c for c in text)


def shortened(text: str, width: int) -> str:
    """Makes it printable and cuts out its middle, since kernels' names and paths differ at their ends."""
    text = printable(text)
    start = math.ceil(width / 3)
    return text if len(text) <= width else f"{text[:start]}...{text[start + 3 - width :]}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 999.95 else f"{value:.4g}"


def percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{fraction * 100:.2g}%"


def money(value: float) -> str:
    """Writes an amount in no currency: cents, or three digits of what is less than 1."""
    if value >= 1000 or value < 1e-12:
        return f"{value:,.0f}"
    return f"{value:.{2 if value >= 1 else 2 - math.floor(math.log10(value))}f}"


def energy(kwh: float) -> str:
    return f"{number(kwh)} kWh" if kwh >= 1 else f"{number(kwh * 1000)} Wh"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def clock_time(seconds: float) -> str:
    """A wait as people say it, in its two largest units: "45 s", "3 min 20 s", "2 h 5 min", "3 d 4 h"."""
    minutes, rest_s = divmod(round(seconds), 60)
    hours, rest_min = divmod(minutes, 60)
    days, rest_h = divmod(hours, 24)
    if days:
        return f"{days:,} d {rest_h} h"
    if hours:
        return f"{hours} h {rest_min} min"
    return f"{minutes} min {rest_s} s" if minutes else f"{rest_s} s"


def table(rows: Iterable[Sequence[str]], *, left: int = 1, indent: str = "") -> list[str]:
    """The lines of a table. Its first `left` columns are aligned left, and the numbers after them right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]
        lines.append((indent + "  ".join(cells)).rstrip())
    return lines
