"""Tells the work that tensor-parallel ranks split from the work that each of them repeats.

Values that come from a DTensor's shard differ between the ranks until a collective makes them equal again.
An operator that has no such input computes the same on every rank, and the job needs it only once.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from mfu_monitor.flops.count import Gap, GapKind, Trace
from mfu_monitor.schema.records import BACKWARD
from mfu_monitor.torch_compat import internals

_MAKES_EQUAL = re.compile(r"all_?reduce|all_?gather|c10d.*::broadcast")
_MAKES_DIFFERENT = re.compile(r"reduce_scatter|all_?to_?all")


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that DTensors split the weights over, and the sorted shapes of the matrices as each holds them."""

    ranks: int = 1
    whole: frozenset[tuple[int, ...]] = frozenset()
    split: frozenset[tuple[int, ...]] = frozenset()

    def settle(self, trace: Trace) -> None:
        """Compiled code has no DTensors left to follow, so there a matmul goes by its weight's shape."""
        if self.ranks == 1:
            return
        by_sizes: dict[tuple[int, ...], bool] = {}
        latest = True  # attention is split if the projections next to it are
        for entry in (entry for entry in trace.entries if entry.split is None):
            if len(entry.sizes) == 3 and entry.phase != BACKWARD:
                weight = tuple(sorted(entry.sizes[1:]))
                if weight in self.whole & self.split:
                    text = f"a correction for the compiled {weight} matmuls that every rank repeats"
                    trace.gaps.add(Gap(GapKind.OTHER, text))
                by_sizes[tuple(sorted(entry.sizes))] = weight in self.split or weight not in self.whole
            entry.split = latest = by_sizes.get(tuple(sorted(entry.sizes)), latest)


class Shards:
    def __init__(self) -> None:
        self.active = False  # until the first shard, there is nothing to follow
        self._storages = WeakIdKeyDictionary()

    def see_distributed(self, inputs: Any) -> None:
        """Marks the shards among the arguments of an operator that a tensor subclass is about to take apart."""
        for tensor in internals.tensors_in(inputs):
            if (local := internals.local_shard(tensor)) is not None:
                kinds = zip(tensor.placements, tensor.device_mesh.shape, strict=True)  # type: ignore[attr-defined]
                self._mark(local, any(size > 1 and not kind.is_replicate() for kind, size in kinds))

    def follow(self, name: str, inputs: Any, outputs: Any) -> bool:
        """Returns whether the operator's work differs between the ranks."""
        storages = map(internals.storage_of, internals.tensors_in(inputs))
        differs = any(storage in self._storages for storage in storages if storage is not None)
        equal = _MAKES_EQUAL.search(name)
        if equal or differs or _MAKES_DIFFERENT.search(name):
            for tensor in internals.tensors_in(outputs):
                self._mark(tensor, not equal)
        return differs

    def _mark(self, tensor: torch.Tensor, differs: bool) -> None:
        if (storage := internals.storage_of(tensor)) is None:
            return
        if differs:
            self.active = True
            self._storages[storage] = True
        else:
            self._storages.pop(storage, None)
