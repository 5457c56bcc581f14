"""What was heard in a stretch of work: a batch, or one pass of a generation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops.count import Entry, Executed, Trace
from mfu_monitor.schema.records import OPTIMIZER
from mfu_monitor.torch_compat.internals import version_of

COMPILED, GRAPH = "a compiled call", "a CUDA graph"


class Site(NamedTuple):
    """Calls that count alike. The fields are those of an `Entry`."""

    operator: str
    phase: str
    precision: str
    tracks_gradient: bool = True  # which tells a teacher's or a fused loss's products from the model's
    kept: float = 1.0
    executed: Executed = Executed()


class Unheard(NamedTuple):
    """Work that runs kernels of its own: `COMPILED`, `GRAPH`, or an autograd function by its name."""

    name: str
    which: int = 0  # of several graphs


class Sums:
    def __init__(self, *, counts_bytes: bool = False) -> None:
        self.flops: defaultdict[Site, float] = defaultdict(float)
        self.unheard: defaultdict[Unheard, float] = defaultdict(float)  # FLOPs by a formula, or else calls
        self.masks_read = True
        self.values_read = True  # all that the formulas asked for
        self.counts_bytes = counts_bytes
        self.weights = self.weight_bytes = self.cache_bytes = 0.0
        # Work that depends on values, such as the lengths of packed documents, with how often it ran.
        self.late: dict[Hashable, tuple[Callable[[Sums, float], None], float]] = {}
        self._copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def host_copy(self, values: torch.Tensor) -> torch.Tensor:
        """Starts a copy, which can be read once the device has passed its next mark. Layers share a tensor's copy."""
        key = id(values), version_of(values)
        if key not in self._copies:
            self._copies[key] = values, values.to("cpu", non_blocking=True, copy=True)
        return self._copies[key][1]

    def add_late(self, key: Hashable, add: Callable[[Sums, float], None], times: float = 1.0) -> None:
        _, before = self.late.get(key, (None, 0.0))
        self.late[key] = add, before + times

    def close(self) -> None:
        """Lets go of the device's tensors."""
        self._copies.clear()

    def settle(self) -> Sums:
        """Adds the late work. Call it once the device has finished."""
        while self.late:
            _, (add, times) = self.late.popitem()
            add(self, times)
        return self

    def add(self, other: Sums, times: float = 1.0) -> None:
        """Adds the FLOPs of another stretch, but not its bytes."""
        for site, flops in other.flops.items():
            self.flops[site] += times * flops
        for work, amount in other.unheard.items():
            self.unheard[work] += times * amount
        for key, (add, often) in other.late.items():
            self.add_late(key, add, times * often)
        self.masks_read &= other.masks_read
        self.values_read &= other.values_read

    def total(self) -> float:
        return sum(self.flops.values())

    def has(self, name: str) -> bool:
        return any(work.name == name for work in self.unheard)

    def trace(self) -> Trace:
        trace = Trace(masks_read=self.masks_read)
        for site, flops in self.flops.items():
            entry = Entry(site.operator, site.phase, site.precision, flops, site.kept, executed=site.executed)
            (trace.optimizer if site.phase == OPTIMIZER else trace.entries).append(entry)
        return trace

    def features(self) -> dict[Any, float]:
        """The amounts that the rest of a batch's work may depend on."""
        features: defaultdict[Any, float] = defaultdict(float, self.unheard)
        for site, flops in self.flops.items():
            if site.phase != OPTIMIZER:
                features[Site(site.operator, site.phase, site.precision, site.tracks_gradient)] += flops
        return features
