"""Lays sections out for a terminal, or as Markdown. Names and commands from a log stay text in both."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from mfu_monitor.text import printable, shortened, table

_WIDTH = 100
_CELL, _MARKDOWN_CELL = 44, 300  # characters
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#!]")


class Section(NamedTuple):
    title: str
    lines: list[str]
    rows: list[list[str]]  # of a table, with its heading first
    text_columns: int = 1


def as_text(sections: Sequence[Section]) -> str:
    paragraphs = []
    for section in sections:
        lines = [printable(section.title)]
        for line in section.lines:
            lines += textwrap.wrap(printable(line), _WIDTH, initial_indent="  ", subsequent_indent="    ")
        rows = [[shortened(cell, _CELL) for cell in row] for row in section.rows]
        paragraphs.append("\n".join([*lines, *table(rows, left=section.text_columns, indent="  ")]))
    return "\n\n".join(paragraphs)


def _escaped(text: str) -> str:
    # The empty comment keeps GitHub from notifying whoever has that name.
    return _MARKUP.sub(r"\\\g<0>", shortened(text, _MARKDOWN_CELL)).replace("@", "@<!---->")


def as_markdown(sections: Sequence[Section]) -> str:
    paragraphs = []
    for section in sections:
        paragraphs.append(f"{'###' if section is sections[0] else '####'} {_escaped(section.title)}")
        paragraphs.append("\n".join(f"- {_escaped(line)}" for line in section.lines))
        if section.rows:
            heading, *rows = ([_escaped(cell) for cell in row] for row in section.rows)
            alignment = ["---" if place < section.text_columns else "--:" for place in range(len(heading))]
            paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in (heading, alignment, *rows)))
    return "\n\n".join(filter(None, paragraphs))
