"""Finds everything that some objects hold, and so everything of theirs that a trial might change.

Loaders, datasets and samplers are walked apart from the rest and within tighter limits, since they may hold a corpus.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from mfu_monitor.flops.watching.objects import ATOMS, Link, Walk, held, is_library, is_shared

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
_CACHED_FUNCTION = type(functools.cache(len))
_DEPTH = 12  # from the nearest module; an object and its __dict__ count one each
_MAX_ITEMS = 100_000  # the items of a longer container are not looked into
_MAX_DATA_ITEMS = 1000  # the same in data
_MAX_DATA_OBJECTS = 3000  # nor, in data, those of any sequence once this many objects are found


class Holdings(NamedTuple):
    state: list[Any]
    data: list[Any]


def state_and_data(objects: Iterable[Any], data: Iterable[Any] = ()) -> Holdings:
    """What the objects hold, and what is held only by `data` or by their loaders, datasets and samplers."""

    def follow_state(value: Any, depth: int) -> Iterable[tuple[Any, int]]:
        return () if isinstance(value, _DATA) else _follow(value, depth, _MAX_ITEMS)

    def follow_data(value: Any, depth: int) -> Iterable[tuple[Any, int]]:
        is_full = len(in_data) > _MAX_DATA_OBJECTS and isinstance(value, list | tuple | deque)
        near = _follow(value, depth, 0 if is_full else _MAX_DATA_ITEMS)
        return [(item, left) for item, left in near if is_data(item)]

    def is_data(value: Any) -> bool:
        return id(value) not in state and not isinstance(value, nn.Module)

    everything = list(Walk(follow_state).over(objects, _DEPTH))
    state = {id(value): value for value in everything if not isinstance(value, _DATA)}
    in_data: list[Any] = []
    for value in Walk(follow_data).over(filter(is_data, [*everything, *data]), _DEPTH):
        in_data.append(value)  # one by one, since `follow_data` counts them
    return Holdings(list(state.values()), in_data)


def _follow(value: Any, depth: int, max_items: int) -> Iterator[tuple[Any, int]]:
    if depth == 0:
        return
    links = {Link.ITEM, Link.SELF, Link.PARTIAL, Link.WRAPPED}
    if isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__", "")):
        links |= {Link.DEFAULTS, Link.CLOSURE}
    elif isinstance(value, torch.Tensor):
        links = {Link.DICT}
    elif is_open(value):
        links |= {Link.DICT, Link.SLOT, Link.SCRIPTED}
    for _, item in held(value, links, max_items):
        if not isinstance(item, ATOMS):
            yield item, _DEPTH if isinstance(item, nn.Module) else depth - 1


def cached_entries(dataset: Any) -> int:
    """A number that grows if the dataset keeps what it reads, in a dict, a list with gaps or an `lru_cache`."""
    entries = 0
    for each in state_and_data((), [dataset]).data:
        if isinstance(each, Dataset) or each is dataset:
            for value in [*getattr(each, "__dict__", {}).values(), *vars(type(each)).values()]:
                if isinstance(value, dict):
                    entries += len(value)
                elif isinstance(value, list):
                    entries -= sum(item is None for item in value)
                elif isinstance(value, _CACHED_FUNCTION):
                    entries += value.cache_info().currsize
    return entries


def is_open(value: Any) -> bool:
    """Whether its attributes are followed and put back."""
    return isinstance(value, _OF_THE_RUN) or not (isinstance(value, torch.Tensor) or is_shared(value))


def file_position(value: Any) -> int | None:
    """The position of a file that is open for reading and can be wound back. None for anything else."""
    if isinstance(value, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            return value.tell() if value.readable() and value.seekable() else None
    return None


def is_one_shot(value: Any) -> bool:
    """Whether it is an iterator whose place cannot be put back, such as a generator or a pipe."""
    if isinstance(value, io.IOBase):
        return not value.closed and not value.writable() and file_position(value) is None
    return isinstance(value, Iterator) and not is_open(value)
