"""Sees which optimizers have had their turn."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable

import torch
from torch.optim import Optimizer

from mfu_monitor.core.updates import Updates
from mfu_monitor.launch.loop.trained import Trained, weights_of


class _Hook:
    """Compiled code may run it, and can only set a flag."""

    def __init__(self, optimizer: Optimizer, on_turn: Callable[[], None], on_end: Callable[[], None]) -> None:
        self.name = _name_of(optimizer)
        self.has_run = False
        self.optimizer = weakref.ref(optimizer, lambda _: on_end())
        self.remove = optimizer.register_step_post_hook(self).remove
        self._on_turn = torch.compiler.disable(on_turn)

    def __call__(self, *_: object) -> None:
        self.has_run = True
        if not torch.compiler.is_compiling():
            self._on_turn()


def _name_of(optimizer: Optimizer) -> int:
    """Names it by its first weight, so that an optimizer that wraps it has the same name."""
    return id(next(weights_of(optimizer), None))


class Turns:
    """Where no optimizer holds the weights, as under ZeRO, `by_weights` watches those and their gradients."""

    def __init__(self, trained: Trained, *, on_turn: Callable[[], None], on_end: Callable[[], None]) -> None:
        """`on_end` is called when an optimizer is freed."""
        self.by_weights = None if trained.optimizers else Updates(trained.model)
        self._callbacks = on_turn, on_end
        self._hooks = [_Hook(optimizer, on_turn, on_end) for optimizer in trained.optimizers]

    def add(self, optimizer: Optimizer) -> None:
        self._hooks.append(_Hook(optimizer, *self._callbacks))

    def everyone(self) -> set[Hashable]:
        return {hook.name for hook in self._hooks if hook.optimizer()}

    @property
    def has_several(self) -> bool:
        return len(self._hooks) > 1

    def see_scaler_step(self, optimizer: Optimizer | None) -> None:
        """The optimizer has its turn even if the scaler finds an overflow, and skips it."""
        for hook in self._hooks:
            hook.has_run |= optimizer is None or hook.name == _name_of(optimizer)

    def take(self, *, is_due: bool) -> set[Hashable]:
        """Returns who has stepped since the last call. With `is_due`, a gradient is waiting unless one has."""
        if self.by_weights:
            return {self.by_weights} if is_due and self.by_weights.happened(after_batch=True) else set()
        taken: set[Hashable] = set()
        for hook in self._hooks:
            if hook.has_run:
                hook.has_run = False
                taken.add(hook.name)
        if taken:
            self._hooks = [hook for hook in self._hooks if hook.optimizer()]
        return taken

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self.by_weights:
            self.by_weights.close()
