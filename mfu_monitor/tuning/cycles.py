"""Keeps the trials' batches out of an `itertools.cycle` over a loader, which would repeat them for the whole run."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from typing import Any

from mfu_monitor.safety.instances import instances_of
from mfu_monitor.torch_compat.loading import is_loader_iterator

_DEPTH = 6  # of wrappers. A generator's frame and a `zip`'s tuple count too


class Cycles:
    def __init__(self) -> None:
        self._stores: dict[int, tuple[list[Any], int]] = {}  # each one's list of items, and its own length

    def find(self, *, are_new: bool = False) -> None:
        """With `are_new`, those not found before were made by a trial, and have no items of their own."""
        for cycle in instances_of(itertools.cycle):
            if _reads_a_loader(cycle):
                (store,) = (each for each in gc.get_referents(cycle) if type(each) is list)
                self._stores.setdefault(id(store), (store, 0 if are_new else len(store)))

    def forget_trials(self) -> None:
        for store, length in self._stores.values():
            del store[length:]


def _reads_a_loader(iterator: Any) -> bool:
    level = [iterator]
    for _ in range(_DEPTH):
        level = [each for each in gc.get_referents(*level) if _may_wrap(type(each))]
        if any(map(is_loader_iterator, level)):
            return True
    return False


def _may_wrap(kind: type) -> bool:
    return issubclass(kind, Iterator) or kind is tuple or kind.__name__ == "frame"
