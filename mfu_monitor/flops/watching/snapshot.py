"""Remembers the Python state near a model, and puts it back."""

from __future__ import annotations

import contextlib
import operator
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

CONTAINERS = (dict, list, set, deque)
ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType, nn.Module)
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "wandb", "mfu_monitor")
_MAX_ITEMS = 100_000


class Snapshot:
    """The contents of the containers that a forward pass can reach without going far.

    If `thorough`, also of those that hooks and other functions close over or name as globals, and of small arrays,
    slots and the attributes of classes.
    """

    def __init__(self, *, thorough: bool = False) -> None:
        self._is_thorough = thorough
        self._contents: dict[int, tuple[Any, list[Any]]] = {}
        self._seen: set[int] = set()
        self._attributes: list[tuple[Any, str, Any]] = []  # that are kept in no dict of the owner's
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []

    def add(self, value: Any, depth: int) -> None:
        if depth == 0 or id(value) in self._seen or isinstance(value, (*ATOMS, torch.Tensor)):
            return
        if isinstance(value, types.MethodType | types.FunctionType) and not self._is_thorough:
            return
        if isinstance(value, types.MethodType):
            self.add(value.__self__, depth)
            self.add(value.__func__, depth)
        elif isinstance(value, types.FunctionType):
            self._seen.add(id(value))
            self._add_function(value, depth)
        elif isinstance(value, CONTAINERS):
            self._seen.add(id(value))
            self._contents[id(value)] = (value, _flat(value))
            if len(value) < _MAX_ITEMS:
                for item in list(value.values() if isinstance(value, dict) else value):
                    self.add(item, depth - 1)
        elif isinstance(value, np.ndarray):
            if self._is_thorough and value.flags.writeable and value.size < _MAX_ITEMS:
                self._arrays.append((value, value.copy()))
        elif not is_shared(value):
            self.add_attributes(value, depth)

    def add_attributes(self, owner: Any, depth: int) -> None:
        if isinstance(getattr(owner, "__dict__", None), dict):
            self.add(vars(owner), depth)
        self._seen.add(id(owner))
        for kind in type(owner).__mro__ if self._is_thorough else ():
            if is_library(kind.__module__):
                continue
            is_new = id(kind) not in self._seen
            self._seen.add(id(kind))
            for name, member in vars(kind).items() if is_new or "__slots__" in vars(kind) else ():
                if type(member) is types.MemberDescriptorType and "__slots__" in vars(kind):
                    self._add_attribute(owner, name, depth)
                elif is_new and not name.startswith("__") and not hasattr(type(member), "__get__"):
                    self._add_attribute(kind, name, min(depth, 2))

    def _add_attribute(self, owner: Any, name: str, depth: int) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            value = getattr(owner, name)
            self._attributes.append((owner, name, value))
            self.add(value, depth - 1)

    def _add_function(self, function: types.FunctionType, depth: int) -> None:
        if (function.__module__ or "").startswith("torch."):
            return
        for cell in function.__closure__ or ():
            self._add_attribute(cell, "cell_contents", depth)
        for name in function.__code__.co_names:
            if name in function.__globals__:
                value = function.__globals__[name]
                self._globals.append((function.__globals__, name, value))
                if isinstance(value, (*CONTAINERS, np.ndarray)):
                    self.add(value, 1)

    def restore(self) -> None:
        for owner, name, value in self._attributes:
            if getattr(owner, name, None) is not value:
                setattr(owner, name, value)
        for array, values in self._arrays:
            if array.shape == values.shape and array.tobytes() != values.tobytes():
                array[...] = values
        for scope, name, value in self._globals:
            if scope.get(name) is not value:
                scope[name] = value
        for container, before in self._contents.values():
            now = _flat(container)
            if len(now) != len(before) or any(map(operator.is_not, now, before)):
                _refill(container, before)


def is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_shared(value: Any) -> bool:
    """Objects that other threads may be writing to. Rolling those back would lose their updates."""
    return is_library(type(value).__module__) and not isinstance(value, types.SimpleNamespace)


def _flat(container: Any) -> list[Any]:
    return (
        [x for pair in list(container.items()) for x in pair]
        if isinstance(container, dict)
        else list(container)
    )


def _refill(container: Any, items: list[Any]) -> None:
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
