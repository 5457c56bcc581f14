"""Sees the optimizer steps of a loop that does not announce them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from mfu_monitor.distributed.internals import withholds_gradients


class Updates:
    """Tells a batch that only added to the gradients from one that ended in an update."""

    def __init__(self, model: nn.Module) -> None:
        self.ever = False
        self._model = model
        self._stepped = self._withheld = False
        self._probe: tuple[torch.Tensor, int] | None = None
        self._hook: RemovableHandle = register_optimizer_step_post_hook(self._on_step)

    def _on_step(self, *_: Any) -> None:
        self._stepped = True  # a flag, since a compiled optimizer would recompile for each value of a counter

    def happened(self, *, after_batch: bool = False) -> bool:
        """Since the last call: an optimizer stepped, the weights changed, or no gradient is waiting."""
        stepped, self._stepped = self._stepped, False
        if self._probe is not None:
            weight, version = self._probe
            stepped = stepped or weight._version != version
        if not stepped and (self._probe is None or self._probe[0].grad is None):
            waiting = next((p for p in self._model.parameters() if p.grad is not None), None)
            self._probe = None if waiting is None else (waiting, 0)
        if self._probe is not None:
            self._probe = self._probe[0], self._probe[0]._version
        self.ever = self.ever or stepped
        none_waiting = not stepped and self._probe is None
        if after_batch:  # by the next call, the exchange may be on again for the batch to come
            self._withheld = none_waiting and withholds_gradients(self._model)
        return stepped or (none_waiting and not self._withheld)

    def close(self) -> None:
        self._hook.remove()
