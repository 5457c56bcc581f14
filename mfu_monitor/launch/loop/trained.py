"""Finds what is being trained: the modules whose weights an optimizer holds, with all that wraps them.

Nothing leads from a weight to its module, or from a module to its DDP wrapper, so all objects are looked through once.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mfu_monitor.safety.instances import instances_of
from mfu_monitor.torch_compat.distributed import get_world_size
from mfu_monitor.torch_compat.internals import is_hookable, tensors_in


class Trained:
    """`roots` are the outermost of those modules. A GAN has two."""

    def __init__(self, weight_ids: set[int], modules: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self.optimizers = weakref.WeakSet(optimizers)
        self._weight_ids = weight_ids if optimizers else set()
        owners = {id(each) for each in modules if not weight_ids.isdisjoint(map(id, each.parameters(False)))}
        holders = [module for module in modules if not owners.isdisjoint(map(id, module.modules()))]
        self._holder_ids = set(map(id, holders))
        inner = {id(child) for module in holders for child in module.children()}
        self.roots = [module for module in holders if id(module) not in inner]
        # A wrapper's own flag may never change, so the mode is read far inside.
        self._witnesses = [[m for m in root.modules() if id(m) in owners][-1] for root in self.roots]
        self._weights = [next(each.parameters(recurse=False)) for each in self._witnesses]
        self._setting = self._current_setting()

    @property
    def model(self) -> nn.Module:
        return self.roots[0] if len(self.roots) == 1 else nn.ModuleList(self.roots)

    def device(self, called: Any, data: Any) -> torch.device:
        """Where the work is done. Weights may be kept on the host, and a notebook may hold older models."""
        own = called.parameters() if isinstance(called, nn.Module) else ()
        devices = (tensor.device for tensor in (*own, *tensors_in(data), *self._weights))
        return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))

    def _current_setting(self) -> tuple[Any, ...]:
        return get_world_size(), *(weight.device for weight in self._weights)

    def is_outdated(self, called: Any) -> bool:
        """After a first evaluation, a script may still move its model or wrap it."""
        is_new = isinstance(called, nn.Module) and id(called) not in self._holder_ids
        return (is_new and self.is_in(called)) or self._setting != self._current_setting()

    def is_in(self, module: nn.Module) -> bool:
        """Whether any of it is in this module."""
        return not self._holder_ids.isdisjoint(map(id, module.modules()))

    def has_weights_of(self, optimizer: Optimizer) -> bool:
        return _ids(optimizer) <= self._weight_ids

    def modes(self) -> tuple[bool, ...]:
        """Whether each model is in training mode."""
        return tuple([module.training for module in self._witnesses])

    def version(self) -> int:
        """It changes when the weights do, unless a fused kernel changes them."""
        return self._weights[0]._version


def find_trained(called: Any, known: Iterable[Optimizer]) -> Trained:
    """`called` is about to run. The `known` optimizers were seen being made."""
    gc.collect()  # the model of an earlier training must not come back to life
    parts = list(called.modules()) if isinstance(called, nn.Module) else []
    modules = _modules(parts)
    # The wrappers of Accelerate and Lightning take no hooks, and step the optimizer that they hold.
    optimizers = list(filter(is_hookable, _distinct([*known, *instances_of(Optimizer)])))
    if trained := _held_by(optimizers, modules):
        return trained
    if optimizers and gc.get_freeze_count() and (trained := _held_by(optimizers, _frozen_modules())):
        return trained
    weights = _weights_in(modules)
    # Optimizers hold copies, as with master weights or ZeRO, or there is none.
    if unfrozen := {key for key, weight in weights.items() if weight.requires_grad}:
        return Trained(unfrozen, modules, [])
    # A frozen model's input is trained, such as a soft prompt.
    return Trained(set(_weights_in(parts)) if optimizers else set(), modules, optimizers)


def _held_by(optimizers: list[Optimizer], modules: list[nn.Module]) -> Trained | None:
    weights = _weights_in(modules)
    own = [each for each in optimizers if not _ids(each).isdisjoint(weights)]
    return Trained(set().union(*map(_ids, own)), modules, own) if own else None


def _weights_in(modules: list[nn.Module]) -> dict[int, torch.Tensor]:
    return {id(weight): weight for module in modules for weight in module.parameters(recurse=False)}


def _frozen_modules() -> list[nn.Module]:
    """A script's `gc.freeze()` hides all that it has made so far."""
    gc.unfreeze()
    try:
        return _modules([])
    finally:
        gc.freeze()


def _modules(known: list[nn.Module]) -> list[nn.Module]:
    return [each for each in _distinct([*known, *instances_of(nn.Module)]) if "_modules" in vars(each)]


def _distinct(objects: list[Any]) -> list[Any]:
    return list({id(each): each for each in objects}.values())


def weights_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, weights_of(optimizer)))
