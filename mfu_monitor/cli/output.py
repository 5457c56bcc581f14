"""Prints a command's result on stdout, as text for people or as one JSON object."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from mfu_monitor.text import printable, table

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def print_lines(*lines: str) -> None:
    """Text from a user or a file must not steer the terminal, or fail on one that lacks its characters."""
    text = printable("\n".join(lines), keep="\n\t")
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    print_lines(*table([headers, *rows], left=text_columns))
