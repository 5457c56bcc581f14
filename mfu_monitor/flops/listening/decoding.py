"""The passes of one generation after its first token: how to know them, and how to add them up.

With a cache, each pass multiplies the same weights, and attends to one more key than the pass before. So its FLOPs and
bytes lie on a straight line, until a sliding window is full or a sequence leaves the batch. To hear a pass makes it
much slower. So the first two are heard, then as few as one in 64, and the rest are read off the line between those.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from math import isclose, nan, sqrt
from typing import Any

import torch

from mfu_monitor.flops.listening.sums import COMPILED, GRAPH, Site, Sums
from mfu_monitor.flops.watching.step import Place
from mfu_monitor.schema.records import FORWARD

HEARD_EVERY = 64
WEIGHT_PRODUCTS = ("aten::mm", "aten::addmm")
_MOST_ERROR = 0.009  # of a completion's FLOPs, should the line go flat after the last pass that was heard


@dataclass
class Pass:
    """A forward pass with gradients off. `start` and `choice` are marks on the device's timeline."""

    shape: torch.Size  # of its token ids
    start: Any
    watched_from: Place
    sums: Sums
    is_heard: bool = True
    choice: Any = None
    watched_to: Place = field(default=Place(0, 0))  # at the choice
    after_choice: Sums = field(default_factory=Sums)

    def move_to(self, total: Sums | None) -> None:
        for sums in (self.sums, self.after_choice):
            sums.close()
            if total:
                total.add(sums)


def is_one_token(shape: torch.Size) -> bool:
    """Whether token ids of this shape hold one token for each sequence."""
    return shape[1:] in ((), (1,))


def may_follow(before: torch.Size, shape: torch.Size, is_likely: bool) -> bool:
    """With a cache, a pass takes the new token. Without, it takes all again, cropped to the longest context."""
    return is_one_token(shape) or _is_one_longer(before, shape) or (is_likely and shape == before)


def shows_decoding(passes: list[Pass], is_likely: bool) -> bool:
    """Each pass may follow the one before, and the last has just begun.

    Shapes alone are weak evidence: a recommender looks up one id a row, and an evaluation's lengths may rise by one.
    """
    *ended, latest = passes
    has_prompt = not is_one_token(passes[0].shape)
    if ended[-1].choice is not None and (is_likely or (has_prompt and is_one_token(latest.shape))):
        return True
    if len(ended) < 2:
        return False
    first, second = ended[-2:]
    if not is_one_token(latest.shape):
        return _is_one_longer(first.shape, second.shape) and _is_one_longer(second.shape, latest.shape)
    have_run = all(each.sums.flops or each.sums.unheard for each in (first, second))
    cache_grows = second.sums.total() > first.sums.total()
    return first.shape == second.shape and have_run and (is_likely or has_prompt or cache_grows)


def _is_one_longer(before: torch.Size, shape: torch.Size) -> bool:
    return len(shape) == len(before) == 2 and shape[0] <= before[0] and shape[1] == before[1] + 1


@dataclass
class _Run:
    """Passes in a row whose tokens have one shape."""

    shape: torch.Size
    passes: int = 0
    heard: dict[int, Sums] = field(default_factory=dict)  # by their place in the run
    due: int = 0  # the place of the next pass to hear, once that is known

    def is_due(self, earlier_flops: float) -> bool:
        """Whether the next pass has to be heard."""
        if self.passes < 2 or not is_one_token(self.shape):
            return True
        if self.due < self.passes:
            self.due = self.passes - 1 + self._gap(earlier_flops)
        return self.passes == self.due

    def _gap(self, earlier_flops: float) -> int:
        """Going on at a slope for n passes adds slope x n(n + 1) / 2, all of which is wrong if a window is full."""
        *_, before, last = self.heard
        first, latest = self.heard[0].total(), self.heard[last].total()
        slope = abs(latest - self.heard[before].total()) / (last - before)
        allowed = _MOST_ERROR * (earlier_flops + self.passes * (first + latest) / 2)
        return max(min(int(sqrt(2 * allowed / slope) + 0.5), HEARD_EVERY), 1) if slope else HEARD_EVERY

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
        self.was_watched = False  # in one of its passes
        self.is_estimated = False
        self.is_hidden = False  # by compiled code, with nothing to estimate it from
        self.prompt_weights = prompt.weights  # which differ if another model runs, or an adapter is off
        self._prompt = prompt
        self._prompt_flops = prompt.total()
        self._runs: list[_Run] = []

    def is_due(self, shape: torch.Size) -> bool:
        """Whether the next pass has to be heard."""
        run = self._runs[-1] if self._runs else None
        return run is None or run.shape != shape or run.is_due(self._prompt_flops)

    def add_pass(self, shape: torch.Size, sums: Sums | None) -> None:
        """`sums` is None for one that is not heard."""
        if not self._runs or self._runs[-1].shape != shape:
            self._runs.append(_Run(shape))
        run = self._runs[-1]
        if sums:
            run.heard[run.passes] = sums
        run.passes += 1

    def weight_products(self) -> tuple[torch.Size, Sums] | None:
        """What each pass of this shape does beside attention, if that is the same whatever the prompt."""
        run = self._runs[0] if self._runs else None
        if run is None or len(run.heard) < 2 or not self.prompt_weights:
            return None
        products = Sums()
        for sums in run.heard.values():
            products.flops.update({s: n for s, n in sums.flops.items() if s.operator in WEIGHT_PRODUCTS})
            products.weights, products.weight_bytes = sums.weights, sums.weight_bytes
            others = {site.operator for site in sums.flops} - {*WEIGHT_PRODUCTS, "aten::bmm"}
            # Each token meets each weight once, which rules out experts.
            is_dense = products.total() == 2 * run.shape.numel() * run.heard[0].weights
            if not is_dense or sums.late or sums.unheard or any("attention" not in name for name in others):
                return None
        return run.shape, products

    def ends_with_other_work(self) -> bool:
        """Whether the last pass that was heard is clearly larger than its run's line."""
        *earlier, last = (sums.total() for sums in self._runs[-1].heard.values())
        return len(earlier) < 2 or last > 1.001 * (2 * earlier[-1] - earlier[-2])

    def close(self) -> None:
        for run in self._runs:
            for sums in run.heard.values():
                sums.close()

    def add_to(self, total: Sums, vector_bytes: float) -> float:
        """Adds the FLOPs, once the device has finished. Returns the bytes that were read and written."""
        moved = 0.0
        for run in self._runs:
            run.heard = {place: self._seen_through(s.settle(), run.shape) for place, s in run.heard.items()}
            is_compiled = any(sums.has(COMPILED) or sums.has(GRAPH) for sums in run.heard.values())
            self.is_estimated |= is_compiled or not run.is_straight()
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
