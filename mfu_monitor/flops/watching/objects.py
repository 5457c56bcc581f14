"""The one walk over the user's Python objects.

`held` says what an object holds, and a `Walk` visits each object once. How far to go, and which objects to leave
closed, is up to whoever walks: snapshot.py around a replay, draws.py before one, and the batch-size search.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from mfu_monitor.torch_compat.state import script_attributes

ATOMS = (str, bytes, int, float, type(None), type, types.ModuleType)
CONTAINERS = (dict, list, set, deque)  # those that change in place
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "wandb", "mfu_monitor")
_MAX_COPY_DEPTH = 5


class Link(Enum):
    """The ways in which one object holds another."""

    ITEM = auto()  # of a container or a tuple
    DICT = auto()  # the dict of its attributes
    SLOT = auto()  # the value in a slot, or in a cell of a closure
    SCRIPTED = auto()  # what a scripted module keeps in C++
    SELF = auto()  # of a method
    FUNCTION = auto()  # of a method
    PARTIAL = auto()  # the function and the arguments of a `functools.partial`
    WRAPPED = auto()  # what a decorator's function stands for
    DEFAULTS = auto()
    CLOSURE = auto()  # a function's cells


def held(value: Any, links: Collection[Link], max_items: float = math.inf) -> list[tuple[Link, Any]]:
    """What an object holds by any of these links. The items of a container beyond `max_items` are all left out."""
    by_link: dict[Link, Iterable[Any]] = {}
    if isinstance(value, (*CONTAINERS, tuple)) and len(value) <= max_items:
        by_link[Link.ITEM] = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        by_link[Link.PARTIAL] = [value.func, value.args, value.keywords]

    if isinstance(value, types.MethodType):
        by_link = {Link.SELF: [value.__self__], Link.FUNCTION: [value.__func__]}
    elif isinstance(value, types.FunctionType):
        by_link[Link.WRAPPED] = [getattr(value, "__wrapped__", None)]
        by_link[Link.DEFAULTS] = [value.__defaults__]
        by_link[Link.CLOSURE] = value.__closure__ or ()
    elif Link.DICT in links and not isinstance(value, CONTAINERS):  # whose attributes are their own affair
        by_link[Link.DICT] = [getattr(value, "__dict__", None)]
        by_link[Link.SLOT] = slots(value).values()
        if Link.SCRIPTED in links and isinstance(value, torch.jit.ScriptModule):
            by_link[Link.SCRIPTED] = [*value.children(), *script_attributes(value).values()]
    return [(link, item) for link, items in by_link.items() if link in links for item in items]


def slots(value: Any) -> dict[Any, Any]:
    """The values of an object's filled `__slots__`, by descriptor. A cell counts as having one slot."""
    descriptors: list[Any] = [
        member
        for kind in type(value).__mro__
        if vars(kind).get("__slots__")
        for member in vars(kind).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
    if isinstance(value, types.CellType):
        descriptors.append(types.CellType.cell_contents)
    filled = {}
    for descriptor in descriptors:
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            filled[descriptor] = descriptor.__get__(value)
    return filled


class Walk:
    """Visits objects, the nearest first.

    Args:
        follow: Gets an object and the depth that is left there. Gives the objects to go on to, each with its own.
    """

    def __init__(self, follow: Callable[[Any, int], Iterable[tuple[Any, int]]]) -> None:
        self.visited: list[Any] = []  # which also keeps their ids from being reused
        self._follow = follow
        self._depths: dict[int, int] = {}

    def over(self, roots: Iterable[Any], depth: int = 0) -> Iterator[Any]:
        """Each object that this walk has not met before."""
        waiting: deque[tuple[Any, int]] = deque()
        near: Iterable[tuple[Any, int]] = [(root, depth) for root in roots]
        while True:
            for value, left in near:
                if id(value) not in self._depths:
                    self.visited.append(value)
                    yield value
                elif left <= self._depths[id(value)]:  # else this shorter way leads further from there
                    continue
                self._depths[id(value)] = left
                waiting.append((value, left))
            if not waiting:
                return
            near = self._follow(*waiting.popleft())


def is_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_shared(value: Any) -> bool:
    """Whether it is a library's object that other threads may write to. Rolling it back would lose their updates."""
    is_plain_holder = isinstance(value, types.SimpleNamespace | types.CellType)
    return is_library(type(value).__module__) and not is_plain_holder


def with_submodules(objects: Iterable[Any]) -> list[nn.Module]:
    """The modules among the objects and all of their submodules, each once."""
    modules = (part for item in objects if isinstance(item, nn.Module) for part in item.modules())
    return list({id(module): module for module in modules}.values())


def map_leaves(
    value: Any, kind: type | types.UnionType, convert: Callable[[Any], Any], depth: int = _MAX_COPY_DEPTH
) -> Any:
    """A copy of nested containers and plain objects (a key-value cache, say), with each `kind` converted."""
    if isinstance(value, kind):
        return convert(value)
    # An old Dynamo makes Hugging Face's output classes, which are dicts, callable.
    if (
        depth == 0
        or isinstance(value, (*ATOMS, nn.Module))
        or (callable(value) and not isinstance(value, dict))
    ):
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
    """The tensors that `map_leaves` would convert, in its order."""
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    map_leaves(value, torch.Tensor, note)
    return tensors
