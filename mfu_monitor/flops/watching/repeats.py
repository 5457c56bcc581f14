"""Finds the forward matmuls that an autograd function, such as a fused loss, runs again to save memory."""

from __future__ import annotations

from typing import Any

import torch

from mfu_monitor.torch_compat.internals import storage_ids


class Repeats:
    """Follows one call of such a function, forward and backward.

    A repeat is laid out like a matmul of the function's forward, and takes nothing that was made from a gradient.
    """

    def __init__(self) -> None:
        # The storages of the right operands, by the matmul's layout.
        self._forward: dict[tuple[Any, ...], set[int | None]] = {}
        self._gradients: set[int | None] | None = None  # until backward begins

    def begin_backward(self, gradients: Any) -> bool:
        """Returns whether there is anything to look for."""
        self._gradients = storage_ids(gradients)
        return bool(self._forward) and None not in self._gradients

    def follow(self, arguments: Any, out: Any) -> None:
        """Call this for each operator."""
        if self._gradients is None:
            return
        made = storage_ids(out) - {None}
        if self._gradients & storage_ids(arguments):
            self._gradients |= made
        else:
            self._gradients -= made  # a new storage may have a freed one's id

    def see(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        """Call this for each matmul. Returns whether it is a repeat."""
        layout = tuple(left.shape), tuple(right.shape), left.stride(), right.stride()
        if self._gradients is None:
            self._forward.setdefault(layout, set()).update(storage_ids(right))
            return False
        if layout not in self._forward or self._gradients & storage_ids((left, right)):
            return False
        # A loss may apply its incoming gradient last, and a square weight's copy hides that it is transposed.
        return (
            right.ndim > 2 or right.shape[0] != right.shape[1] or storage_ids(right) <= self._forward[layout]
        )
