"""Finds attention that is written out as matmul, mask, softmax, matmul, and gives both matmuls the mask."""

from __future__ import annotations

import math
from typing import Any

import torch

from mfu_monitor.flops import masks
from mfu_monitor.flops.count import Entry
from mfu_monitor.flops.internals import FakeTensor

_ADDS = {"aten::add", "aten::add_"}
_FILLS = {"aten::masked_fill", "aten::masked_fill_"}
_SOFTMAXES = {"aten::_softmax", "aten::_safe_softmax"}
OPERATORS = _ADDS | _FILLS | _SOFTMAXES | {"aten::where"}


class ExplicitAttention:
    def __init__(self, read_masks: bool) -> None:
        self.unread = False
        self._read_masks = read_masks
        self._scores: Entry | None = None
        self._size = (0, 0)  # rows and keys of the latest product
        self._masks: list[tuple[torch.Tensor, bool]] = []  # each with whether True means "blocked"
        self._kept: float | None = None  # set between the softmax and the second product

    def _is_scores(self, value: Any, sinks: int = 0) -> bool:
        rows, keys = self._size
        return (
            isinstance(value, torch.Tensor)
            and value.ndim > 1
            and (math.prod(value.shape[:-1]), value.shape[-1]) == (rows, keys + sinks)
        )

    def see_product(self, entry: Entry, args: tuple[Any, ...], out: Any) -> None:
        """To be called for every counted operator of a forward pass, in order."""
        batched = entry.operator in ("aten::bmm", "aten::baddbmm")
        if batched and self._kept is not None and self._is_scores(args[0]):
            entry.kept = self._kept
        self._kept, self._masks = None, []
        self._scores = entry if batched else None
        if batched:
            self._size = (math.prod(out.shape[:-1]), out.shape[-1])
            if entry.operator == "aten::baddbmm" and args[0].ndim > 1 and args[0].shape[-1] == out.shape[-1]:
                self._masks.append((args[0], False))

    def see(self, name: str, args: tuple[Any, ...], out: Any) -> None:
        has_sink = name in _SOFTMAXES and self._is_scores(out, sinks=1)  # a column that is dropped afterwards
        if self._scores is None or not (has_sink or self._is_scores(out)):
            return
        if name in _ADDS and isinstance(args[1], torch.Tensor):
            self._masks.append((args[0] if args[0].numel() < args[1].numel() else args[1], False))
        elif name in _FILLS:
            self._masks.append((args[1], True))
        elif name == "aten::where" and len(args) == 3:
            self._masks.append((args[0], not self._is_scores(args[1])))
        elif name in _SOFTMAXES:
            self._kept = self._scores.kept = self._share()
            self._scores, self._masks = None, []

    def _share(self) -> float:
        if not self._masks:
            return 1.0
        if self._read_masks and not any(isinstance(m, FakeTensor) or m.is_meta for m, _ in self._masks):
            rules = [~masks.allowed(mask) if blocks else masks.allowed(mask) for mask, blocks in self._masks]
            rules = [rule for rule in rules if not rule.all()]  # position biases, whose layout may differ
            try:
                return masks.share_allowed(rules) if rules else 1.0
            except RuntimeError:  # masks on two views of the scores
                pass
        self.unread = True
        return 1.0
