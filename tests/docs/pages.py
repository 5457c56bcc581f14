"""Finds the manual's pages and their code blocks."""

import re
from typing import NamedTuple

from tests.support.helpers import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<excuse>[^\n]+) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S
)


class Block(NamedTuple):
    language: str
    code: str
    excuse: str | None  # why it is not run


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    return [Block(**match.groupdict()) for match in _BLOCK.finditer(text_of(page))]


def edited(script, diff):
    for hunk in diff.split("...\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert script.count(old) == 1, f"the diff does not apply:\n{hunk}"
        script = script.replace(old, new)
    return script
