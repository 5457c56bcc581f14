"""Finds the forward matmuls that an autograd function, such as a fused loss, runs again to save memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from mfu_monitor.flops import internals


class Repeats:
    """A repeat is laid out like a matmul of the function's forward, and takes nothing made from a gradient."""

    def __init__(self) -> None:
        self.active = False  # while such a function's backward runs
        self._layouts: dict[int, set[tuple[Any, ...]]] = {}  # by autograd node
        self._gradients: set[int | None] = set()

    def see_forward(self, number: int, left: torch.Tensor, right: torch.Tensor) -> None:
        self._layouts.setdefault(number, set()).add(_layout(left, right))

    def expect(self, path: Iterable[tuple[Any, Any, int]]) -> None:
        """To be called before a backward pass, with the edges that it will follow."""
        for node in {node for _, node, _ in path}:
            if internals.is_custom_node(node) and internals.node_number(node) in self._layouts:
                node.register_prehook(self._begin)
                node.register_hook(self._end)

    def _begin(self, gradients: Any) -> None:
        self._gradients = _storages(gradients)
        self.active = None not in self._gradients  # or else they cannot be followed

    def _end(self, *_: Any) -> None:
        self.active = False

    def follow(self, arguments: Any, out: Any) -> None:
        """To be called for each operator while `active`."""
        if self._gradients & _storages(arguments):
            self._gradients |= _storages(out)
        else:
            self._gradients -= _storages(out)  # a new storage may have a freed one's id

    def is_repeat(self, number: int, left: torch.Tensor, right: torch.Tensor) -> bool:
        return (
            self.active
            and _layout(left, right) in self._layouts.get(number, ())
            and not self._gradients & _storages((left, right))
            # A loss may apply its incoming gradient last, and a square weight's copy hides that it is transposed.
            and (right.ndim > 2 or right.shape[0] != right.shape[1])
        )


def _layout(left: torch.Tensor, right: torch.Tensor) -> tuple[Any, ...]:
    return tuple(left.shape), tuple(right.shape), left.stride(), right.stride()


def _storages(tree: Any) -> set[int | None]:
    tensors = internals.tensors_in(tree)
    dense = (t for t in tensors if t.layout == torch.strided and not internals.dispatches_itself(type(t)))
    return set(map(internals.storage_id, dense))
