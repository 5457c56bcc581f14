"""Finds attention that is written out as matmul, mask, softmax, matmul, and gives both matmuls the mask."""

from __future__ import annotations

import math
from typing import Any

import torch

from mfu_monitor.flops.count import Entry
from mfu_monitor.flops.formulas import masks
from mfu_monitor.flops.formulas.calls import has_values
from mfu_monitor.safety.interrupts import ours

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
        # The pairs that all masks so far allow. The masks themselves are not kept: they may be large.
        self._allowed: torch.Tensor | None = None
        self._is_unknown = False  # a mask could not be read
        self._kept: float | None = None  # set between the softmax and the second product

    def _is_scores(self, value: Any, sinks: int = 0) -> bool:
        rows, keys = self._size
        return (
            isinstance(value, torch.Tensor)
            and not value.is_nested
            and value.ndim > 1
            and (math.prod(value.shape[:-1]), value.shape[-1]) == (rows, keys + sinks)
        )

    def see_product(self, entry: Entry, args: tuple[Any, ...], out: Any) -> None:
        """Call this for every counted operator of a forward pass, in order."""
        batched = entry.operator in ("aten::bmm", "aten::baddbmm") and not out.is_nested
        if batched and self._kept is not None and self._is_scores(args[0]):
            entry.kept = self._kept
        self._kept = self._allowed = None
        self._is_unknown = False
        self._scores = entry if batched else None
        if batched:
            self._size = (math.prod(out.shape[:-1]), out.shape[-1])
            if entry.operator == "aten::baddbmm" and args[0].ndim > 1 and args[0].shape[-1] == out.shape[-1]:
                self._add(args[0], additive=True)

    def see(self, name: str, args: tuple[Any, ...], out: Any) -> None:
        has_sink = name in _SOFTMAXES and self._is_scores(out, sinks=1)  # a column that is dropped afterwards
        if self._scores is None or not (has_sink or self._is_scores(out)):
            return
        if name in _ADDS and isinstance(args[1], torch.Tensor):
            self._add(args[0] if args[0].numel() < args[1].numel() else args[1], additive=True)
        elif name in _FILLS:
            self._add(args[1], inverted=True)
        elif name == "aten::where" and len(args) == 3:
            self._add(args[0], inverted=not self._is_scores(args[1]))
        elif name in _SOFTMAXES:
            rule = None if self._is_unknown else self._allowed
            self._kept = self._scores.kept = 1.0 if rule is None else masks.share_allowed(rule)
            self.unread |= self._is_unknown
            self._scores = self._allowed = None

    def _add(self, mask: torch.Tensor, *, additive: bool = False, inverted: bool = False) -> None:
        if not self._read_masks or not has_values(mask):
            self._is_unknown = True
        elif mask.numel() and (not additive or masks.blocks_any(mask)):
            rule = ~masks.allowed(mask) if inverted else masks.allowed(mask)
            try:
                if not rule.all():
                    self._allowed = rule if self._allowed is None else self._allowed & rule
            except ours(RuntimeError):  # masks on two views of the scores
                self._is_unknown = True
