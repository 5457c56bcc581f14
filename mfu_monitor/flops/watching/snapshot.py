"""Remembers what some Python objects refer to, and puts that back. The values of tensors are not its business."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from mfu_monitor.flops.watching.objects import (
    ATOMS,
    CONTAINERS,
    Link,
    Walk,
    held,
    is_library,
    is_shared,
    slots,
)

_MAX_ITEMS = 100_000  # a longer container is not looked into, and a larger array is not copied
# The links that are followed, and the depth that each uses up.
_STEPS = {Link.ITEM: 1, Link.SLOT: 1, Link.DICT: 0, Link.SELF: 0, Link.FUNCTION: 0, Link.CLOSURE: 0}


class Snapshot:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._walk = Walk(_follow)

    def remember(self, value: Any) -> None:
        """Remembers the contents of this one container, or the slots of this one object."""
        if isinstance(value, CONTAINERS):
            self._undo.append(partial(_refill, value, _flat(value)))
        else:
            self._undo += [partial(slot.__set__, value, item) for slot, item in slots(value).items()]

    def add(self, root: Any, depth: int) -> None:
        """Remembers all that code could change near the root, which is 1 deep itself. Other modules stay closed."""
        if not (isinstance(root, nn.Module) or _is_users(root)):
            return
        for value in self._walk.over([root], depth):
            if isinstance(value, type):
                self._undo += [partial(_rebind, value, *pair) for pair in _class_attributes(value).items()]
            elif isinstance(value, types.FunctionType):
                self._undo.append(partial(value.__globals__.update, _named_globals(value)))
            elif not isinstance(value, np.ndarray):
                self.remember(value)
            elif value.flags.writeable and value.size < _MAX_ITEMS:
                self._undo.append(partial(_rewrite, value, value.copy()))

    def restore(self) -> None:
        for undo in self._undo:
            undo()


def _follow(value: Any, depth: int) -> Iterator[tuple[Any, int]]:
    if isinstance(value, type):
        near = [(item, depth - 1) for item in _class_attributes(value).values()]
    else:
        near = [(item, depth - _STEPS[link]) for link, item in held(value, _STEPS, _MAX_ITEMS)]
    # Of what a global or a class holds, only the top level is remembered: it belongs to more than this model.
    if isinstance(value, types.FunctionType):
        named = _named_globals(value).values()
        near += [(item, 1) for item in named if isinstance(item, (*CONTAINERS, np.ndarray))]
    elif not isinstance(value, (*CONTAINERS, np.ndarray, type)):
        yield from ((kind, min(depth, 2)) for kind in type(value).__mro__ if not is_library(kind.__module__))
    yield from ((item, left) for item, left in near if left > 0 and _is_users(item))


def _is_users(value: Any) -> bool:
    """Whether it may hold Python state that is the user's own."""
    if isinstance(value, (*ATOMS, nn.Module, torch.Tensor)):
        return False
    if isinstance(value, types.FunctionType):
        return not (value.__module__ or "").startswith("torch.")
    return isinstance(value, (*CONTAINERS, types.MethodType)) or not is_shared(value)


def _class_attributes(kind: type) -> dict[str, Any]:
    """A class's own plain values, without its methods and properties."""
    members = vars(kind).items()
    return {
        name: item
        for name, item in members
        if not name.startswith("__") and not hasattr(type(item), "__get__")
    }


def _named_globals(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _rebind(owner: type, name: str, value: Any) -> None:
    if getattr(owner, name, None) is not value:
        setattr(owner, name, value)


def _rewrite(array: np.ndarray, values: np.ndarray) -> None:
    if array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def _flat(container: Any) -> list[Any]:
    """Its items in order. A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [each for pair in list(container.items()) for each in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _flat(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    if isinstance(container, dict):
        before = dict(zip(items[::2], items[1::2], strict=True))
        for key in container.keys() - before.keys():
            del container[key]
        reordered = list(container) != list(before)  # the order of parameters decides that of sums
        for key, value in before.items():
            if reordered and key in container:
                del container[key]
            container[key] = value
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
