"""Chooses which size to try next, and which to answer. It runs nothing, so equal trials give every rank equal choices.

Sizes grow until memory is predicted to run out, a trial does run out, or throughput levels off. After running out it
bisects. Then it looks on both sides of the fastest size, preferring multiples of 8. The answer has always really run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mfu_monitor.schema.batch_sizes import OK, OUT_OF_DATA, OUT_OF_MEMORY, Trial

MAX_TRIALS = 20
NEAR_BEST = 0.99  # the answer is the smallest size with this share of the best throughput
GOOD_ENOUGH = 0.95  # and the smallest with this share is reported beside it
_SMALL = 32  # up to here, sizes between the multiples of 8 matter
_PLATEAU = 3  # doublings without a gain


class Plan:
    """Ask for `next_size` and `add` its trial until there is none, then take the `answer`.

    Args:
        sizes: Those that may be tried, ascending.
        may_overflow: Whether trying too large a size is survivable. On a CPU it is not.
    """

    def __init__(self, sizes: Sequence[int], objective: str, headroom: float, *, may_overflow: bool) -> None:
        self.trials: dict[int, Trial] = {}
        self.limit: str | None = None  # what ended the growth
        self.fixed_memory = 0.0  # a fraction that is known not to grow with the size
        self._sizes = sizes
        self._may_overflow = may_overflow
        self._exact = objective == "largest"
        self._fullest = 1.0 if self._exact and may_overflow else 1 - headroom
        self._headroom = headroom

    def add(self, trial: Trial) -> None:
        self.trials[trial.batch_size] = trial

    @property
    def ran(self) -> list[int]:
        return sorted(size for size, trial in self.trials.items() if trial.status == OK)

    @property
    def _roomy(self) -> list[int]:
        """The sizes that ran and left the headroom free."""
        return [size for size in self.ran if self._memory(size) <= self._fullest]

    @property
    def _ceiling(self) -> float:
        """A size that really ran out of memory outweighs the readings, so the headroom is kept from it too."""
        failed = (size for size, trial in self.trials.items() if trial.status == OUT_OF_MEMORY)
        return math.inf if self._exact else (1 - self._headroom) * min(failed, default=math.inf)

    @property
    def eligible(self) -> list[int]:
        return [size for size in self._roomy if size <= self._ceiling]

    def _speed(self, size: int) -> float:
        return self.trials[size].samples_per_s or 0.0

    def _memory(self, size: int) -> float:
        return self.trials[size].memory_fraction or 0.0

    def smallest_within(self, share: float) -> int:
        sizes = self.eligible or self.ran[:1]
        best = max(map(self._speed, sizes))
        return next(size for size in sizes if self._speed(size) >= share * best)

    def answer(self) -> int:
        return self.ran[-1] if self._exact else self.smallest_within(NEAR_BEST)

    def next_size(self) -> int | None:
        if not self.trials:
            return self._sizes[0]
        if not self.eligible:
            self.limit = "memory"
            return None
        size = None if self.limit else self._grow()
        if size is None and not self._exact:
            size = self._refine()
        if len(self.trials) >= MAX_TRIALS:
            self.limit = self.limit or "memory"
            return None
        return size

    def _grow(self) -> int | None:
        top = self._roomy[-1]
        too_large = min((size for size in self.trials if size > top), default=None)
        fits = self._predicted_limit()
        if too_large is None:
            if top == self._sizes[-1]:
                self.limit = "max_size"
            elif not self._exact and self._has_levelled_off():
                self.limit = "plateau"
            elif size := self._larger(top, fits):
                return size
            else:
                self.limit = "memory"
            return None
        target = (top + too_large) / 2
        if top < fits < too_large:
            target = fits
        elif too_large <= fits < 1.25 * too_large:  # fragmentation took the rest, so the limit is close by
            target = max(target, 0.92 * too_large)
        # Where throughput has already peaked, the exact limit is of no use.
        wanted = self._exact or (
            too_large > 1.06 * top and self._speed(top) >= GOOD_ENOUGH * self._best_speed()
        )
        if (
            wanted
            and (self._may_overflow or fits > top)
            and (size := self._between(top, too_large, target, any_size=top < 2 * _SMALL))
        ):
            return size
        self.limit = "dataset" if self.trials[too_large].status == OUT_OF_DATA else "memory"
        return None

    def _larger(self, top: int, fits: float) -> int | None:
        wanted = min(top * (4 if self._exact or top < 16 else 2), self._sizes[-1])
        if wanted > fits:
            if self._exact and self._may_overflow:
                return self._between(top, math.inf, max(fits, 1.02 * top))
            if len(self.ran) == 1 and self._may_overflow:  # one point cannot tell weights from activations
                return self._between(top, math.inf, 2 * top)
            return self._between(1.03 * top, math.floor(fits) + 1, fits, any_size=top < 2 * _SMALL)
        return wanted if wanted == self._sizes[-1] else self._between(top, fits + 1, wanted, any_size=True)

    def _predicted_limit(self) -> float:
        """Memory is close to linear in the batch size."""
        *smaller, size = self.ran
        # Neighbouring sizes differ by less than the allocator's rounding, so look further back.
        base = max([each for each in smaller if each <= 0.75 * size] or smaller, default=0)
        used_at_base = self._memory(base) if base else self.fixed_memory
        slope = (self._memory(size) - used_at_base) / (size - base)
        return size + (self._fullest - self._memory(size)) / slope if slope > 0 else math.inf

    def _best_speed(self) -> float:
        return max(map(self._speed, self.eligible))

    def _has_levelled_off(self) -> bool:
        earlier, latest = self.ran[:-_PLATEAU], self.ran[-_PLATEAU:]
        return bool(earlier) and max(map(self._speed, latest)) * NEAR_BEST <= max(map(self._speed, earlier))

    def _refine(self) -> int | None:
        """Look on both sides of the fastest size, then for the smallest that is as good."""
        sizes = self.eligible
        best = self._best_speed()
        top = sizes[-1]
        ceiling = self._ceiling
        if ceiling > 1.03 * top and NEAR_BEST * max(map(self._speed, self._roomy)) > best:
            beyond = min(self._roomy[-1], math.floor(ceiling) + 1)
            if size := self._between(top, beyond, ceiling, any_size=top < 2 * _SMALL):
                return size
        near = [size for size in sizes if self._speed(size) >= NEAR_BEST * best]
        index = sizes.index(max(sizes, key=self._speed))
        gaps = []
        for low, high in itertools.pairwise(sizes[max(index - 1, 0) : index + 2]):
            # Two equal ends with lower ground around them may have a peak between. Three make a plateau.
            flat = low in near and high in near and len(near) > 2
            if high > low * (1.5 if flat else 1.1):
                gaps.append((low, high))
        gaps.sort(key=lambda gap: gap[0] / gap[1])
        for share, closeness in ((NEAR_BEST, 1.15), (GOOD_ENOUGH, 1.5)):
            high = self.smallest_within(share)
            low = max((size for size in sizes if size < high), default=high)
            if high > closeness * low:
                gaps.append((low, high))
        for low, high in gaps:
            if size := self._between(low, high, math.sqrt(low * high)):
                return size
        return None

    def _between(self, low: float, high: float, target: float, *, any_size: bool = False) -> int | None:
        """The untried size nearest to `target`: a multiple of 8, where that is not too coarse."""
        sizes = self._sizes
        free = isinstance(sizes, range)
        if free:  # it may be long
            near = round(min(max(target, low, sizes[0]), high, sizes[-1]))
            sizes = range(max(near - 16, sizes[0]), min(near + 16, sizes[-1]) + 1)
        untried = [size for size in sizes if low < size < high and size not in self.trials]
        if free and not self._exact and (target > 7 or not any_size):
            round_ones = [size for size in untried if size % 8 == 0]
            untried = round_ones or (untried if any_size or high <= _SMALL else [])
        return min(untried, key=lambda size: abs(size - target), default=None)
