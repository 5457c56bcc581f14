"""Applies a formula to a call that was heard, without reading a value on the device.

The formula gets stand-ins that have only shapes, so its result holds for every call with those shapes. Short vectors of
integers, such as `cu_seqlens`, are copied to the host instead, and the formula waits until they have arrived.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops.formulas.calls import Call, Cost, Formula
from mfu_monitor.flops.listening.sums import Sums
from mfu_monitor.safety.interrupts import ours

_MOST_VALUES = 1 << 16
_MOST_KEPT = 1024  # shapes
_RANDOM_STATE = re.compile("philox|rng|seed|unused")
_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device)
_SEQUENCES = (list, tuple, torch.Size)

Add = Callable[[Cost, Sums, float], None]  # puts a call's cost into the sums, so many times


class Signature(NamedTuple):
    """The formula of an operator or an autograd function, with the names of its parameters."""

    formula: Formula
    parameters: Sequence[str]


class _Known(NamedTuple):
    call: Call  # of stand-ins
    read: list[str]  # the arguments whose values may matter
    add: Add
    cost: Cost | None  # if there are none, and the formula needs no others


class Costs:
    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def add(
        self, sums: Sums, key: Hashable, signature: Signature, call: Call, adder: Callable[[Call], Add]
    ) -> None:
        """`key` tells this operator and its phase from others. `adder` is asked once for each set of shapes."""
        shapes = _shapes_of((*call.args, *call.kwargs, *call.kwargs.values()))
        known = self._known.get((key, shapes))
        if known is None:
            known = _first_seen(signature, call, adder(call))
            if len(self._known) == _MOST_KEPT:
                self._known.clear()
            if shapes is not None:
                self._known[key, shapes] = known
        if not known.read:
            _add(known, known.cost, sums, 1)
            return
        named = dict(zip(signature.parameters, call.args, strict=False)) | call.kwargs
        values = {name: sums.host_copy(named[name]) for name in known.read}
        sums.add_late((id(known), *map(id, values.values())), partial(_add_late, signature, known, values))


def _shapes_of(values: Any) -> tuple[Any, ...] | None:
    """Equal for calls that a formula cannot tell apart without reading values. None if that is not known."""
    shapes: list[Any] = []
    for value in values:
        if type(value) in _PLAIN:
            shapes.append(value)
        elif _is_dense(value):
            shapes += value.shape, value.dtype, value.requires_grad
        elif type(value) in _SEQUENCES and (inner := _shapes_of(value)) is not None:
            shapes.append(inner)
        else:
            return None
    return tuple(shapes)


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _stand_in(value: Any) -> Any:
    if type(value) in _SEQUENCES:
        return type(value)(map(_stand_in, value))
    if type(value) is dict:
        return {name: _stand_in(item) for name, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_stand_in, value))
    if not _is_dense(value):
        return value
    return torch.empty(value.shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)


def _may_be_read(name: str, value: Any) -> bool:
    is_index = _is_dense(value) and value.dtype in (torch.int32, torch.int64) and value.ndim <= 1
    return is_index and 0 < value.numel() <= _MOST_VALUES and not _RANDOM_STATE.search(name)


def _call_of(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Call:
    named = dict(zip(signature.parameters, args, strict=False)) | kwargs
    return Call(args, kwargs, named, out, may_read=True, read_masks=False)


def _first_seen(signature: Signature, real: Call, add: Add) -> _Known:
    call = _call_of(signature, _stand_in(real.args), _stand_in(real.kwargs), _stand_in(real.out))
    read = [name for name, value in call.named.items() if _may_be_read(name, value)]
    return _Known(call, read, add, None if read else _cost(signature.formula, call))


def _add_late(
    signature: Signature, known: _Known, values: dict[str, torch.Tensor], sums: Sums, times: float
) -> None:
    call = known.call
    names = (*signature.parameters, *[""] * len(call.args))
    args = tuple(values.get(name, arg) for name, arg in zip(names, call.args, strict=False))
    kwargs = {name: values.get(name, arg) for name, arg in call.kwargs.items()}
    _add(known, _cost(signature.formula, _call_of(signature, args, kwargs, call.out)), sums, times)


def _add(known: _Known, cost: Cost | None, sums: Sums, times: float) -> None:
    if cost is None:  # the watched batches have its work, or name it as missing
        sums.values_read = False
    else:
        known.add(cost, sums, times)


def _cost(formula: Formula, call: Call) -> Cost | None:
    """Applies the formula. Returns None if it fails, as it does when it reads a stand-in."""
    try:
        cost = formula(call)
    except ours():
        return None
    return cost if isinstance(cost, Cost) else Cost(cost)
