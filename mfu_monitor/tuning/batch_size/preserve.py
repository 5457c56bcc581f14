"""Saves training state to host memory, and puts it back."""

from __future__ import annotations

import copy
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from mfu_monitor.flops.isolation import Snapshot, is_shared, map_leaves, same_randomness

_TRAINING = (torch.optim.Optimizer, LRScheduler)
_DATA = (DataLoader, Dataset, Sampler)
_DEPTH, _MAX_ITEMS = 5, 100_000


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def parts(objects: Iterable[Any]) -> list[Any]:
    """Each object, and every submodule of the modules among them."""
    found = (part for item in objects for part in (item.modules() if isinstance(item, nn.Module) else [item]))
    return list({id(part): part for part in found}.values())


def _reachable(roots: Iterable[Any], *, into_data: bool) -> list[Any]:
    """What the roots hold in containers and in objects of the user's own, such as an EMA helper."""
    level = [
        vars(root) if hasattr(root, "__dict__") and not torch.is_tensor(root) else root for root in roots
    ]
    found: dict[int, Any] = {}
    for _ in range(_DEPTH + 1):
        new = {id(value): value for value in level if id(value) not in found}
        found |= new
        level = []
        for value in new.values():
            if isinstance(value, dict | list | tuple | deque):
                level += (
                    (value.values() if isinstance(value, dict) else value) if len(value) < _MAX_ITEMS else ()
                )
            elif isinstance(value, _DATA):
                level += vars(value).values() if into_data else ()
            elif isinstance(value, _TRAINING) or (
                hasattr(value, "__dict__") and not callable(value) and not is_shared(value)
            ):
                level += vars(value).values()
    return list(found.values())


class Generators:
    """The states of the random generators that some objects hold, in their samplers and datasets too."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._states: list[tuple[Any, Any]] = []
        for item in [*(objects := list(objects)), *_reachable(objects, into_data=True)]:
            if isinstance(item, torch.Generator | np.random.RandomState):
                self._states.append((item.set_state, item.get_state()))
            elif isinstance(item, np.random.Generator):
                self._states.append((partial(setattr, item.bit_generator, "state"), item.bit_generator.state))
            elif type(item) is random.Random:
                self._states.append((item.setstate, item.getstate()))

    def restore(self) -> None:
        for put_back, state in self._states:
            put_back(state)


class Saved:
    """Without `values` it is only good for `tidy`."""

    def __init__(self, objects: Iterable[Any], *, values: bool = True) -> None:
        items = parts(objects)
        held = _reachable(items, into_data=False)
        self._generators = Generators(items)
        self._attributes = Snapshot()
        self._states: list[tuple[Any, Any]] = []
        for item in [*items, *(value for value in held if isinstance(value, _TRAINING))]:
            if isinstance(item, torch.Tensor | torch.Generator):
                continue
            is_torch = isinstance(item, nn.Module | torch.optim.Optimizer)
            if not is_torch and not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(
                    "preserve takes modules, optimizers, tensors, generators and objects with state_dict() and "
                    f"load_state_dict(), not {type(item).__name__}"
                )
            self._attributes.add(vars(item), 6)
            if values and not is_torch:
                self._states.append(
                    (item, copy.deepcopy(map_leaves(item.state_dict(), torch.Tensor, _on_host)))
                )
        tensors = [value for value in held if isinstance(value, torch.Tensor)]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules: run it once first, so that they have their shapes")
        self.devices = {tensor.device for tensor in tensors}
        self._tensors = [(tensor, _on_host(tensor), tensor.requires_grad) for tensor in tensors if values]
        leaves = [tensor for tensor in tensors if tensor.is_leaf]
        self._gradients = [(leaf, None if leaf.grad is None else _on_host(leaf.grad)) for leaf in leaves]

    def tidy(self) -> None:
        """Drop gradients, and whatever a trial has attached, such as an optimizer's half-made state."""
        self._attributes.restore()
        for leaf, _ in self._gradients:
            leaf.grad = None

    def restore(self) -> None:
        for item, state in self._states:
            item.load_state_dict(state)
        self.tidy()
        for tensor, values, requires_grad in self._tensors:
            # An expanded constant cannot be written, and need not be.
            if tensor.layout != torch.strided or 0 not in tensor.stride():
                tensor.data.copy_(values)
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for leaf, gradient in self._gradients:
            leaf.grad = None if gradient is None else gradient.to(leaf.device)
        self._generators.restore()


@contextmanager
def preserved(objects: Iterable[Any], device: torch.device) -> Iterator[Saved]:
    saved = Saved(objects)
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
