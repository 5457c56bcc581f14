"""The passes of one generation after its first token, of which only a few have to be heard.

With a cache, each pass multiplies the same weights, and attends to one more key than the pass before. So its FLOPs and
bytes lie on a straight line, until a sliding window is full or a sequence leaves the batch. The first two passes are
heard, then one in 16, and the rest are read off the line between those.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import isclose, nan

import torch

from mfu_monitor.flops.listening.sums import COMPILED, GRAPH, Site, Sums
from mfu_monitor.schema.records import FORWARD

HEARD_EVERY = 16


@dataclass
class _Run:
    """Passes in a row whose tokens have one shape."""

    shape: torch.Size
    passes: int = 0
    heard: dict[int, Sums] = field(default_factory=dict)  # by their place in the run

    def weights(self) -> dict[int, float]:
        """How many times each pass that was heard counts in the sum of all."""
        weights = dict.fromkeys(self.heard, 1.0)
        for before, after in pairwise(self.heard):
            weights[before] += (after - before - 1) / 2
            weights[after] += (after - before - 1) / 2
        *earlier, last = self.heard
        if rest := self.passes - 1 - last:  # these go on at the latest slope
            rise = rest * (rest + 1) / 2 / (last - earlier[-1])
            weights[last] += rest + rise
            weights[earlier[-1]] -= rise
        return weights

    def is_straight(self) -> bool:
        totals = {place: sums.total() for place, sums in self.heard.items()}
        slopes = [(totals[b] - totals[a]) / (b - a) for a, b in pairwise(totals)]
        close = 1e-6 * max(totals.values())
        return len(totals) == self.passes or all(isclose(s, slopes[0], abs_tol=close) for s in slopes)


class Decoding:
    def __init__(self, prompt: Sums) -> None:
        self.passes = 0
        self.is_estimated = False
        self.is_hidden = False  # by compiled code, with nothing to estimate it from
        self._prompt = prompt
        self._runs: list[_Run] = []

    def next_pass(self, shape: torch.Size, *, may_skip: bool) -> Sums | None:
        """Where to add its work, or None if it need not be heard."""
        if not self._runs or self._runs[-1].shape != shape:
            self._runs.append(_Run(shape))
        run = self._runs[-1]
        place = run.passes
        run.passes += 1
        self.passes += 1
        if may_skip and place > 1 and place % HEARD_EVERY:
            return None
        run.heard[place] = Sums(counts_bytes=True)
        return run.heard[place]

    def heard(self) -> Iterator[Sums]:
        return (sums for run in self._runs for sums in run.heard.values())

    def add_to(self, total: Sums, vector_bytes: float) -> float:
        """Adds the FLOPs, once the device has finished. Returns the bytes that were read and written."""
        moved = 0.0
        for run in self._runs:
            run.heard = {place: self._seen_through(s.settle(), run.shape) for place, s in run.heard.items()}
            self.is_estimated |= not run.is_straight()
            for place, weight in run.weights().items():
                total.add(run.heard[place], weight)
                moved += weight * run.heard[place].cache_bytes
            # Which experts are read is a matter of chance, with no trend to follow.
            weight_bytes = sum(sums.weight_bytes for sums in run.heard.values()) / len(run.heard)
            last = max(run.heard)
            written = (run.heard[last].cache_bytes - run.heard[0].cache_bytes) / (last or 1)
            moved += run.passes * (weight_bytes + vector_bytes + max(written, 0.0))
        return nan if self.is_hidden else moved

    def _seen_through(self, sums: Sums, shape: torch.Size) -> Sums:
        """Compiled code may multiply with kernels of its own. Then the prompt's pass tells which weights there are."""
        prompt = self._prompt.settle()
        if not (sums.has(COMPILED) or sums.has(GRAPH)) or 2 * sums.weight_bytes > prompt.weight_bytes:
            return sums
        if not prompt.weights:
            self.is_hidden = True
            return sums
        self.is_estimated = True
        main = max(prompt.flops, key=prompt.flops.__getitem__)
        estimate = Sums()
        estimate.flops[Site(main.operator, FORWARD, main.precision)] = 2 * shape.numel() * prompt.weights
        estimate.weight_bytes = prompt.weight_bytes
        estimate.cache_bytes = prompt.cache_bytes
        return estimate
