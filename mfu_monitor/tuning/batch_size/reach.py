"""Finds everything that some objects hold, and so everything of theirs that a trial might change."""

from __future__ import annotations

import argparse
import contextlib
import io
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from mfu_monitor.flops.watching.snapshot import is_library, is_shared
from mfu_monitor.torch_compat.state import script_attributes

_ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)
_DATA = (DataLoader, Dataset, Sampler)
# The libraries' classes that belong to one run. Their others may be in use by other threads.
_OF_THE_RUN = (
    nn.Module,
    torch.optim.Optimizer,
    LRScheduler,
    torch.amp.GradScaler,
    argparse.Namespace,
    *_DATA,
)
_DEPTH = 12  # from the nearest module; an object and its __dict__ count one each
_MAX_ITEMS, _MAX_DATA_ITEMS = 100_000, 1000  # the items of a longer container are not looked into
_MAX_DATA_OBJECTS = 3000  # nor, in data, those of any sequence once this many objects are found


def reach(objects: Iterable[Any], data: Iterable[Any] = ()) -> tuple[list[Any], list[Any]]:
    """What the objects hold, and what is held only by `data` or by their loaders, datasets and samplers."""
    seen: dict[int, Any] = {}
    found = _walk(objects, seen, is_data=False)
    sources = [seen.pop(id(value)) for value in found if isinstance(value, _DATA)]
    state = [value for value in found if not isinstance(value, _DATA)]
    return state, _walk([*sources, *data], seen, is_data=True)


def _walk(roots: Iterable[Any], seen: dict[int, Any], *, is_data: bool) -> list[Any]:
    found, waiting = [], deque((root, 0) for root in roots)
    while waiting:
        value, depth = waiting.popleft()
        if id(value) in seen or (is_data and isinstance(value, nn.Module)):
            continue
        seen[id(value)] = value
        found.append(value)
        depth = 0 if isinstance(value, nn.Module) else depth
        if depth < _DEPTH and (is_data or not isinstance(value, _DATA)):
            is_full = len(found) + len(waiting) > _MAX_DATA_OBJECTS and isinstance(
                value, list | tuple | deque
            )
            held = _held(value, _MAX_ITEMS if not is_data else 0 if is_full else _MAX_DATA_ITEMS)
            waiting += ((item, depth + 1) for item in held if not isinstance(item, _ATOMS))
    return found


def _held(value: Any, max_items: int) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | set | deque):
        if len(value) <= max_items:
            yield from list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, types.MethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.FunctionType):
        yield getattr(value, "__wrapped__", None)
        if not is_library(value.__globals__.get("__name__", "")):
            yield from (value.__defaults__, value.__closure__)
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            yield value.cell_contents
    elif isinstance(value, torch.Tensor):
        yield vars(value)
    elif is_open(value):
        yield getattr(value, "__dict__", None)
        yield from slots(value).values()
        if isinstance(value, torch.jit.ScriptModule):
            yield from (*value.children(), *script_attributes(value).values())


def is_open(value: Any) -> bool:
    """Whether its attributes are followed and put back."""
    return isinstance(value, _OF_THE_RUN) or not (isinstance(value, torch.Tensor) or is_shared(value))


def slots(value: Any) -> dict[Any, Any]:
    """The values of its filled `__slots__`, by descriptor."""
    found = {}
    for kind in type(value).__mro__:
        for slot in vars(kind).values() if vars(kind).get("__slots__") else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[slot] = slot.__get__(value)
    return found


def file_position(value: Any) -> int | None:
    """Of a file that is open for reading and can be wound back."""
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return value.tell() if value.readable() and value.seekable() else None
    return None


def is_one_shot(value: Any) -> bool:
    """An iterator whose place cannot be put back, such as a generator or a pipe."""
    if isinstance(value, io.IOBase):
        return not value.closed and not value.writable() and file_position(value) is None
    return isinstance(value, Iterator) and not is_open(value)
