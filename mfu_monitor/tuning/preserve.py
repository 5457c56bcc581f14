"""Saves training state to host memory and puts it back, so that a run after trials equals one without them.

Two things are saved of all that the objects hold: what refers to what, which is cheap and is also put back after a
trial that failed, and the values that change in place, such as a tensor's or a random generator's.
"""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim.lr_scheduler import LRScheduler

from mfu_monitor.flops.watching.isolation import same_randomness
from mfu_monitor.flops.watching.objects import CONTAINERS, map_leaves
from mfu_monitor.flops.watching.snapshot import Snapshot
from mfu_monitor.safety.warn_once import warn
from mfu_monitor.torch_compat.internals import dispatches_itself
from mfu_monitor.torch_compat.state import script_attributes, set_script_attributes, tensor_hooks
from mfu_monitor.tuning.holdings import file_position, is_one_shot, is_open, state_and_data

Undo = Callable[[], object]
_DATA_BYTES = 2**28  # of the arrays in datasets and samplers: enough for an order that is shuffled in place


class Saved:
    """The state of some objects, as it was when this was made.

    Args:
        data: Loaders and the like. Their modules and large arrays are left out.
        values: Without them it is only good for `tidy`.
    """

    def __init__(self, objects: Iterable[Any] = (), data: Iterable[Any] = (), *, values: bool = True) -> None:
        objects = list(objects)
        loadable = [item for item in objects if _needs_state_dict(item)]
        roots = [*objects, *(getattr(item, "__dict__", ()) for item in loadable)]
        state, in_data = state_and_data(roots, data)
        tensors = [value for value in state if isinstance(value, torch.Tensor)]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules: run it once first, so that they have their shapes")
        self.devices = {tensor.device for tensor in tensors}
        self.one_shot = [value for value in state if is_one_shot(value)]

        self._leaves = [tensor for tensor in tensors if tensor.is_leaf]
        self._references = Snapshot()
        for value in [*state, *in_data]:
            if isinstance(value, CONTAINERS) or is_open(value):
                self._references.remember(value)
        self._modules = [_module(value) for value in state if isinstance(value, nn.Module)]
        self.schedulers = Snapshot()  # put back before each trial, since one may refuse to pass its last step
        for value in state:
            if isinstance(value, LRScheduler):
                self.schedulers.remember(vars(value))
        self._states: list[Undo] = []
        self._values: list[Undo] = []
        if values:
            self._states = [_state_dict(item) for item in loadable]
            self._values = [undo for value in [*state, *_within_budget(in_data)] if (undo := _value(value))]

    def tidy(self) -> None:
        """Drop gradients, and whatever a trial has attached, such as an optimizer's half-made state."""
        self._references.restore()
        for undo in self._modules:
            undo()
        for leaf in self._leaves:
            leaf.grad = None

    def restore(self) -> None:
        with ExitStack() as stack:  # one that fails must not keep the weights from coming back
            for undo in reversed([*self._states, self.tidy, *self._values]):
                stack.callback(undo)


@contextmanager
def preserved(objects: Iterable[Any], device: torch.device, data: Iterable[Any] = ()) -> Iterator[Saved]:
    saved = Saved(objects, data)
    with same_randomness(saved.devices | {device}):
        try:
            saved.tidy()
            yield saved
        finally:
            try:
                saved.restore()
            except KeyboardInterrupt:  # a second Ctrl-C must not leave half the weights trained
                saved.restore()
                raise


def warn_of_one_shot(saved: Saved) -> None:
    if saved.one_shot:
        kind = type(saved.one_shot[0]).__name__
        warn(
            f"the model holds an iterator ({kind}) that cannot be wound back: what trials took from it is lost"
        )


def _needs_state_dict(item: Any) -> bool:
    if isinstance(item, nn.Module | torch.optim.Optimizer | torch.Tensor | torch.Generator):
        return False
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return True
    raise TypeError(
        "preserve takes modules, optimizers, tensors, generators and objects with state_dict() and "
        f"load_state_dict(), not {type(item).__name__}"
    )


def _state_dict(item: Any) -> Undo:
    return partial(item.load_state_dict, copy.deepcopy(map_leaves(item.state_dict(), torch.Tensor, _on_host)))


def _within_budget(values: list[Any]) -> Iterator[Any]:
    def size(value: Any) -> int:
        if isinstance(value, torch.Tensor):
            return value.numel() * value.element_size()
        return value.nbytes if isinstance(value, np.ndarray) else 0

    left = _DATA_BYTES
    for value in sorted(values, key=size):
        if (left := left - size(value)) >= 0:
            yield value


def _module(module: nn.Module) -> Undo:
    """Saves what a module keeps outside its attributes."""
    if isinstance(module, torch.jit.ScriptModule):
        return partial(set_script_attributes, module, script_attributes(module))
    # A parametrization gives a module a class of its own, with a property for each tensor.
    kind = type(module)
    names = list(module.parametrizations) if is_parametrized(module) else []  # type: ignore[arg-type]
    properties = {name: vars(kind)[name] for name in names if name in vars(kind)}

    def undo() -> None:
        if type(module) is not kind:
            module.__class__ = kind
        if not properties:
            return
        for name, value in list(vars(kind).items()):
            if isinstance(value, property):
                delattr(kind, name)
        for name, value in properties.items():
            setattr(kind, name, value)

    return undo


def _value(value: Any) -> Undo | None:
    """Saves a value that changes in place. None if this is no such value, or cannot be put back."""
    if isinstance(value, torch.Tensor):
        return None if value.is_meta else _SavedTensor(value).restore
    if isinstance(value, np.ndarray):
        in_memory = value.flags.writeable and not isinstance(value, np.memmap)
        return partial(value.__setitem__, ..., value.copy()) if in_memory else None
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    position = file_position(value)
    return None if position is None else partial(value.seek, position)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._values = _on_host(tensor)
        self._requires_grad = tensor.requires_grad
        plain = tensor.layout == torch.strided and not tensor.is_nested
        # An alias keeps the dtype, the shape and the memory shared with others, through casts and resizes.
        self._alias = tensor.data if plain and not dispatches_itself(type(tensor)) else None
        self._gradient = _on_host(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None
        self._hooks = {id(table): dict(table) for table in tensor_hooks(tensor)}

    def restore(self) -> None:
        tensor = self._tensor
        alias = self._alias
        if alias is None:
            tensor.data.copy_(self._values)
        else:
            tensor.data = alias
            # An expanded constant or a file mapped read-only cannot be written, and need not be.
            if 0 not in alias.stride() and not (alias.is_cpu and torch.equal(alias, self._values)):
                with torch.inference_mode(alias.is_inference()):
                    alias.copy_(self._values)
        if not tensor.is_leaf and not self._requires_grad:  # it was updated in place from a trial's graph
            with suppress(RuntimeError):  # a view cannot be
                tensor.detach_()
        if tensor.is_leaf:
            tensor.requires_grad_(self._requires_grad)
            tensor.grad = None if self._gradient is None else self._gradient.to(tensor.device)
        for table in tensor_hooks(tensor):
            table.clear()
            table.update(self._hooks.get(id(table), {}))
