"""Finds the iterators and random generators that code could draw from if it ran a second time.

It follows what the code can reach: the attributes of its objects, its closures, and the globals, methods and module
attributes that it names. The globals of installed packages are their own affair. The global generators of `random`,
NumPy and torch are put back after a replay instead.
"""

from __future__ import annotations

import functools
import gc
import io
import queue
import random
import re
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from mfu_monitor.flops.watching.objects import Link, Walk, held, is_library

_MOST_OBJECTS = 500_000
_ATOMS = (str, bytes, int, float, complex, type(None), torch.Tensor, np.ndarray, np.generic)
_SOURCES = (
    *(random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(torch.quasirandom.SobolEngine, queue.Queue, queue.SimpleQueue),
)
_GLOBAL = (random.random.__self__, np.random.random.__self__)  # type: ignore[attr-defined]
_TRANSPARENT = (
    *(dict, list, tuple, set, frozenset, deque, types.SimpleNamespace, nn.Module, functools.partial),
    *(types.MethodType, types.CellType, staticmethod, classmethod, property, functools.cached_property),
)
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_MUTED = {"_trainer", "_fabric"}  # a replay cuts a LightningModule off from these


def find_source(roots: Iterable[Any]) -> str | None:
    """What kind of thing there is to draw from, or None if there is nothing."""
    walk = Walk(_Reachable().follow)
    for value in walk.over(roots):
        if _is_source(value):
            return f"a {type(value).__name__}"
        if type(value) is types.MethodType and isinstance(value.__self__, LRScheduler):
            return "a learning-rate schedule"
        if len(walk.visited) > _MOST_OBJECTS:
            return "more objects than can be checked"
    return None


def _is_source(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    is_iterator = hasattr(type(value), "__next__")
    return (is_iterator or isinstance(value, _SOURCES)) and not any(value is each for each in _GLOBAL)


def _is_theirs(module_name: Any) -> bool:
    """Whether this is a library's module, which keeps no generator of the user's."""
    return isinstance(module_name, str) and (is_library(module_name) or module_name.startswith("numpy"))


class _Reachable:
    """Follows a member of a class or a Python module only once some code that was reached has named it."""

    def __init__(self) -> None:
        self._names = {"forward"}  # that the code reached so far mentions
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)  # members that nothing has named yet

    def follow(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        """There is no limit of depth, since one source that is missed would harm the run."""
        return [(item, depth) for item in self._reached_from(value) if not issubclass(type(item), _ATOMS)]

    def _reached_from(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._from_function(value)
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            yield value.__self__
        elif issubclass(kind, types.ModuleType):
            if not _is_theirs(value.__name__):
                yield from self._members(vars(value))
        elif issubclass(kind, type):
            for base in value.__mro__:
                if not _is_theirs(base.__module__):
                    yield from self._members(vars(base))
        elif issubclass(kind, nn.Module):
            yield from (kind, *(item for name, item in vars(value).items() if name not in _MUTED))
        elif issubclass(kind, LRScheduler):  # a module may hold one without stepping it
            yield from self._members({"step": value.step})
        elif issubclass(kind, _TRANSPARENT) or not _is_theirs(kind.__module__):
            yield from gc.get_referents(value)  # unlike `held`, this also sees into extension types
        else:  # a wrapper of a library's, such as `lru_cache`
            yield getattr(value, "__dict__", {}).get("__wrapped__")

    def _from_function(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (item for _, item in held(function, set(Link)))
        yield from (function.__kwdefaults__, vars(function))
        if _is_theirs(function.__globals__.get("__name__")):
            return
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
            if not _INSTALLED.search(code.co_filename):
                for name in code.co_names:
                    yield from (function.__globals__.get(name), sys.modules.get(name))  # it may import inside
            for name in (*code.co_names, *(text for text in code.co_consts if isinstance(text, str))):
                self._names.add(name)
                yield from self._waiting.pop(name, ())

    def _members(self, members: Mapping[str, Any]) -> Iterator[Any]:
        for name, member in list(members.items()):
            if name in self._names or name in ("__call__", "__getitem__", "__iter__", "__getattr__"):
                yield member
            else:
                self._waiting[name].append(member)
