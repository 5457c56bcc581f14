"""Looks into the user's Python objects."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

import torch

from mfu_monitor.flops.watching.snapshot import ATOMS

_MAX_DEPTH = 5


def map_leaves(
    value: Any, kind: type | types.UnionType, convert: Callable[[Any], Any], depth: int = _MAX_DEPTH
) -> Any:
    """A copy of nested containers and plain objects (a key-value cache, say), with each `kind` converted."""
    if isinstance(value, kind):
        return convert(value)
    # An old Dynamo makes Hugging Face's output classes, which are dicts, callable.
    if depth == 0 or isinstance(value, ATOMS) or (callable(value) and not isinstance(value, dict)):
        return value

    def inner(item: Any) -> Any:
        return map_leaves(item, kind, convert, depth - 1)

    if isinstance(value, tuple | list):
        items = [inner(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, dict) and not hasattr(value, "__dict__"):
        return value
    duplicate = copy.copy(value)
    if duplicate is value:  # an enum or another singleton
        return value
    if isinstance(value, dict):
        for key, item in value.items():
            duplicate[key] = inner(item)
    else:
        vars(duplicate).update({key: inner(item) for key, item in vars(value).items()})
    return duplicate


def tensors_within(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_leaves(value, torch.Tensor, note)
    return found
