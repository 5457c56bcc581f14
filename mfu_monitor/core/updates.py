"""Sees the optimizer steps of a loop that does not announce them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from mfu_monitor.torch_compat.deepspeed import engines_of, updates_made
from mfu_monitor.torch_compat.distributed import withholds_gradients


class _Steps:
    """This is kept apart from `Updates`, so that torch's global hook does not keep the model alive."""

    def __init__(self) -> None:
        self.any = False  # a flag, since a compiled optimizer would recompile for each value of a counter

    def note(self, *_: Any) -> None:
        self.any = True


class Updates:
    """Tells a batch that only added to the gradients from one that ended in an update."""

    def __init__(self, model: nn.Module) -> None:
        self.ever = False
        self._model = model
        self._steps = _Steps()
        self._withheld = False
        self._probe: tuple[torch.Tensor, int] | None = None
        self._engines: list[Any] | None = None
        self._engine_updates = 0
        hook = register_optimizer_step_post_hook(self._steps.note)
        self._remove_hook = weakref.finalize(self, hook.remove)  # also if the monitor is never closed

    def start_batch(self) -> None:
        """Forgets earlier updates, which are not this batch's."""
        if self._engines is None:
            self._engines = engines_of(self._model)
            self._engine_updates = updates_made(self._engines)
        self.seen()

    def seen(self) -> bool:
        """Whether an optimizer stepped or the weights changed since the last call."""
        stepped, self._steps.any = self._steps.any, False
        if self._engines:
            before, self._engine_updates = self._engine_updates, updates_made(self._engines)
            stepped = stepped or self._engine_updates != before
        elif self._probe is not None:
            weight, version = self._probe
            self._probe = weight, weight._version
            stepped = stepped or weight._version != version
        self.ever = self.ever or stepped
        return stepped

    def happened(self, *, after_batch: bool = False) -> bool:
        """Whether an update was seen since the last call, or no gradient is waiting."""
        stepped = self.seen()
        if self._engines:
            return stepped
        if not stepped and (self._probe is None or self._probe[0].grad is None):
            waiting = next((p for p in self._model.parameters() if p.grad is not None), None)
            self._probe = None if waiting is None else (waiting, waiting._version)
        none_waiting = not stepped and self._probe is None
        if after_batch:  # by the next call, the exchange may be on again for the batch to come
            self._withheld = none_waiting and withholds_gradients(self._model)
        return stepped or (none_waiting and not self._withheld)

    def close(self) -> None:
        self._remove_hook()
