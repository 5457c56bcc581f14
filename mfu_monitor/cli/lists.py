"""Reads the comma lists that `bench` sweeps over."""

import re
from collections.abc import Iterable
from typing import Any

import typer

from mfu_monitor.cli.arguments import LARGEST
from mfu_monitor.options import check_choice
from mfu_monitor.schema.precisions import precision_name


def option(*flags: str, help: str) -> Any:
    return typer.Option(*flags, metavar="LIST", help=help)


def items(flag: str, text: str | None, default: str) -> list[str]:
    """Splits an option's value, or `default` if it was not given. Repeats are dropped."""
    values = [item.strip() for item in (default if text is None else text).split(",") if item.strip()]
    if not values:
        raise ValueError(f"{flag} is empty")
    return list(dict.fromkeys(values))


def choices(flag: str, text: str | None, default: str, allowed: tuple[str, ...]) -> list[str]:
    values = items(flag, text and text.lower().replace("_", "-"), default)
    for item in values:
        check_choice(flag, item, allowed)
    return values


def dtypes(text: str | None, cpu: bool, allowed: Iterable[str]) -> list[str]:
    names = map(precision_name, items("--dtypes", text, "fp32" if cpu else "bf16"))
    return choices("--dtypes", ",".join(names), "", tuple(allowed))


def _whole(flag: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or not 0 < int(text) <= LARGEST:
        raise ValueError(f"{flag} takes whole numbers from 1 to {LARGEST:,}, not {text!r}")
    return int(text)


def numbers(flag: str, text: str | None, default: str) -> list[int]:
    return [_whole(flag, item) for item in items(flag, text, default)]


def sides(text: str) -> list[int]:
    parts = text.lower().split("x")
    if len(parts) != 3:
        raise ValueError(f"a shape is MxNxK, such as 4096x8192x4096, not {text!r}")
    return [_whole("--shapes", side) for side in parts]
