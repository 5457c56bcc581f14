"""Saves training state to host memory, and puts it back."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.internals import tensors_in
from mfu_monitor.flops.isolation import Snapshot, map_leaves, same_randomness


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def parts(objects: Iterable[Any]) -> list[Any]:
    """Each object, and every submodule of the modules among them."""
    found = (part for item in objects for part in (item.modules() if isinstance(item, nn.Module) else [item]))
    return list({id(part): part for part in found}.values())


class Saved:
    """Without `values` it is only good for `tidy`."""

    def __init__(self, objects: Iterable[Any], *, values: bool = True) -> None:
        self._attributes = Snapshot()
        self._states: list[tuple[Any, Any]] = []
        held: list[Any] = []
        for item in parts(objects):
            if isinstance(item, torch.Tensor | torch.Generator):
                held.append(item)
                continue
            is_torch = isinstance(item, nn.Module | torch.optim.Optimizer)
            if not is_torch and not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(
                    "preserve takes modules, optimizers, tensors, generators and objects with state_dict() and "
                    f"load_state_dict(), not {type(item).__name__}"
                )
            self._attributes.add(vars(item), 6)
            held += [*tensors_in(list(vars(item).values())), *vars(item).values()]
            if values and not is_torch:
                self._states.append(
                    (item, copy.deepcopy(map_leaves(item.state_dict(), torch.Tensor, _on_host)))
                )
        tensors = list({id(t): t for t in held if isinstance(t, torch.Tensor)}.values())
        if any(map(nn.parameter.is_lazy, tensors)):
            raise ValueError("the model has lazy modules: run it once first, so that they have their shapes")
        self.devices = {tensor.device for tensor in tensors}
        self._generators = [(item, item.get_state()) for item in held if isinstance(item, torch.Generator)]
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
        for generator, state in self._generators:
            generator.set_state(state)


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
