"""Recognises a batch that is like the one before. It has the same count, so nothing else needs to be asked."""

from __future__ import annotations

from typing import Any

from torch import is_grad_enabled, nn

from mfu_monitor.batches import signature_of
from mfu_monitor.torch_compat import freezing
from mfu_monitor.torch_compat.autograd import next_node_number


class Streak:
    def __init__(self, model: nn.Module) -> None:
        self.first_node = 0  # the number of the latest batch's first autograd node
        self.nodes = -1  # in the graph of each batch, while there is a streak
        self._model = model
        self._model_dict = vars(model)
        self._signature: list[Any] | None = None
        self._length = 0
        self._limit = 0

    def continues(self, batch: Any) -> bool:
        """Call this as each batch begins."""
        signature = signature_of(batch)
        if signature is not None:  # with all else that changes a batch's count
            has_own_count = self._model_dict.get("flops_per_batch") is not None
            signature += freezing.changes, self._model.training, is_grad_enabled(), has_own_count
        self.first_node = next_node_number()
        if self._length < self._limit and signature == self._signature:
            self._length += 1
            return True
        self._limit = 0
        self._signature = signature
        return False

    def start(self, nodes: int, limit: int) -> None:
        """Up to `limit` batches may repeat the latest one, whose graph had so many nodes."""
        if self._signature is not None:
            self.nodes = nodes
            self._limit = limit

    def end(self) -> int:
        """Returns how many repeats there were."""
        length = self._length
        self._length = self._limit = 0
        self.nodes = -1
        return length
