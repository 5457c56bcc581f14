"""Chooses which size to try next, and which to answer. It runs nothing, so equal trials give every rank equal choices.

Sizes grow until memory is predicted to run out, a trial does run out, or throughput levels off. After running out it
bisects. Then one size is timed again, which shows how steady the machine is. On a steady one, the plan closes in on the
smallest size that is as good as the best. On a noisy one it times the contenders again, and takes the smallest that
cannot be told from the best. The answer has always really run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mfu_monitor.schema.batch_sizes import OK, OUT_OF_DATA, OUT_OF_MEMORY
from mfu_monitor.tuning.batch_size.curve import Curve

MAX_SIZES = 20  # unless the exact limit is asked for
NEAR_BEST = 0.99  # the answer is the smallest size with this share of the best throughput
GOOD_ENOUGH = 0.95  # and the smallest with this share is reported beside it
_WORTH_A_TRIAL = 0.005  # a predicted gain
_SMALL = 32  # up to here, sizes between the multiples of 8 matter
_PLATEAU = 8  # times the size without a gain
_STEADY = 0.02  # the most noise. A GPU's clock alone moves by about half of this
_TIMINGS = 3  # of each contender, on a noisy machine
# In standard deviations of one timing. The best of several equal sizes, each timed thrice, seldom leads by more.
_CHANCE_LEAD = 3


class Plan:
    """Ask for `next_size` and `add` its trial until there is none, then take the `answer`. A size may come again.

    Args:
        sizes: Those that may be tried, ascending.
        may_overflow: Whether trying too large a size is survivable. On a CPU it is not.
    """

    def __init__(self, sizes: Sequence[int], objective: str, headroom: float, *, may_overflow: bool) -> None:
        self._curve = Curve()
        self.trials = self._curve.trials
        self.add = self._curve.add
        self.fixed_memory = 0.0  # a fraction that is known not to grow with the size
        self._sizes = sizes
        self._may_overflow = may_overflow
        self._exact = objective == "largest"
        self._fullest = 1.0 if self._exact and may_overflow else 1 - headroom
        self._headroom = headroom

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
        ceiling = self._ceiling
        return [size for size in self._roomy if size <= ceiling]

    def _memory(self, size: int) -> float:
        return self.trials[size].memory_fraction or 0.0

    def within(self, share: float) -> list[int]:
        """The eligible sizes that reach this share of the best throughput, ascending."""
        return self._curve.within(share, self.eligible or self.ran[:1])

    @property
    def noise(self) -> float:
        return self._curve.noise(self.eligible or self.ran[:1])

    @property
    def _as_good(self) -> float:
        """The share of the best throughput that counts as equal to it."""
        return math.exp(-_CHANCE_LEAD * self.noise) if self.noise > _STEADY else NEAR_BEST

    @property
    def indistinguishable(self) -> list[int]:
        """The sizes among which only noise kept the plan from choosing."""
        sizes = self.within(self._as_good)
        return sizes if self.noise > _STEADY and len(sizes) > 1 and not self._exact else []

    @property
    def limit(self) -> str:
        """What ended the growth."""
        outcome = self._grow()
        return outcome if isinstance(outcome, str) else "memory"

    @property
    def limited_by_validation(self) -> bool:
        top = max(self._roomy, default=0)
        at_limit = min((size for size in self.trials if size > top), default=top)
        return self.limit == "memory" and self.trials[at_limit].limited_by_validation

    def answer(self) -> int:
        return self.ran[-1] if self._exact else self.within(self._as_good)[0]

    def next_size(self) -> int | None:
        if not self.trials:
            return self._sizes[0]
        if not self.eligible or (len(self.trials) >= MAX_SIZES and not self._exact):
            return None
        if not isinstance(outcome := self._grow(), str):
            return outcome
        if self._exact:
            return None
        if size := self._under_ceiling():
            return size
        if self.noise > _STEADY:
            return self._contender()
        repeats = 2 if self.noise > _STEADY / 4 else 1  # two timings may be fairly close by chance
        return self._again(1) or self._near_peak() or self._smaller() or self._again(repeats)

    def _grow(self) -> int | str:
        """The next size on the way to the limit, or the name of the limit that has been reached."""
        if not self.eligible:
            return "memory"
        top = self._roomy[-1]
        too_large = min((size for size in self.trials if size > top), default=None)
        if too_large is not None:
            limit = "dataset" if self.trials[too_large].status == OUT_OF_DATA else "memory"
            return self._towards(top, too_large) or limit
        if top == self._sizes[-1]:
            return "max_size"
        if not self._exact and self.within(self._as_good)[0] * _PLATEAU <= top:
            return "plateau"
        return self._larger(top) or "memory"

    def _larger(self, top: int) -> int | None:
        fits = self._predicted_limit()
        long_strides = self._exact or self._may_overflow or top < 16
        wanted = min(top * (4 if long_strides else 2), self._sizes[-1])
        if self._exact and self._may_overflow:
            if wanted > fits:
                return self._between(top, math.inf, max(fits, 1.02 * top))
        elif self._may_overflow and len(self.ran) == 1:  # one point cannot tell weights from activations
            return self._between(top, math.inf, wanted if wanted <= fits else 2 * top, any_size=True)
        elif wanted > fits or (self._may_overflow and fits < min(2 * wanted, self._sizes[-1])):
            # Large trials cost the most, so none is spent just short of the limit.
            return self._fullest_size(top, fits)
        return wanted if wanted == self._sizes[-1] else self._between(top, fits + 1, wanted, any_size=True)

    def _fullest_size(self, top: int, fits: float) -> int | None:
        """The largest size that is predicted to fit, unless `top` is close to it and about as fast."""
        if fits <= top:
            return None
        smaller = [size for size in self.ran if size <= 0.75 * top]
        close = smaller and fits < 1.5 * top and not self._exact
        if close and self._curve.gain(smaller[-1], top, fits) < _WORTH_A_TRIAL:
            return None
        # A long way ahead, the prediction is less sure, and a trial that leaves too little free is wasted.
        target = fits - 0.08 * (fits - top)
        return self._between(1.03 * top, math.floor(fits) + 1, target, any_size=top < 2 * _SMALL)

    def _towards(self, top: int, too_large: int) -> int | None:
        """Closes in on the limit, which lies between these two."""
        fits = self._predicted_limit()
        if not self._exact:
            if self._curve.speed(top) < GOOD_ENOUGH * max(map(self._curve.speed, self.eligible)):
                return None  # throughput has already peaked, so the exact limit is of no use
            if self.trials[too_large].status == OK:
                return self._fullest_size(top, min(fits, too_large - 1))
            if too_large <= 1.06 * top:
                return None
        if fits <= top and not self._may_overflow:
            return None
        target = (top + too_large) / 2
        if top < fits < too_large:
            target = fits
        elif too_large <= fits < 1.25 * too_large:  # fragmentation took the rest, so the limit is close by
            target = max(target, 0.92 * too_large)
        return self._between(top, too_large, target, any_size=top < 2 * _SMALL)

    def _predicted_limit(self) -> float:
        """Memory is close to linear in the batch size."""
        *smaller, size = self.ran
        # Neighbouring sizes differ by less than the allocator's rounding, so look further back.
        base = max([each for each in smaller if each <= 0.75 * size] or smaller, default=0)
        used_at_base = self._memory(base) if base else self.fixed_memory
        slope = (self._memory(size) - used_at_base) / (size - base)
        return size + (self._fullest - self._memory(size)) / slope if slope > 0 else math.inf

    def _under_ceiling(self) -> int | None:
        """If the fastest sizes lie too near one that ran out of memory, the largest that does not."""
        top, ceiling = self.eligible[-1], self._ceiling
        if ceiling <= 1.03 * top or self._curve.within(NEAR_BEST, self._roomy)[0] <= top:
            return None
        beyond = min(self._roomy[-1], math.floor(ceiling) + 1)
        return self._between(top, beyond, ceiling, any_size=top < 2 * _SMALL)

    def _again(self, repeats: int) -> int | None:
        """Picks a size to time again, up to so many repeats: the cheapest that works the device as the best does."""
        sizes = self.eligible
        if len(sizes) == 1 or self._curve.repeats(sizes) >= repeats:
            return None
        runner_up = sorted(sizes, key=self._curve.speed)[-2]
        return min(self.within(0.9)[0], runner_up)

    def _contender(self) -> int | None:
        """They are timed in turns, so that a slow spell falls on them all."""
        contenders = self.within(self._as_good**1.5)
        size = min(contenders, key=self._curve.times_tried)
        return size if len(self.eligible) > 1 and self._curve.times_tried(size) < _TIMINGS else None

    def _near_peak(self) -> int | None:
        """Where throughput falls again, as when a cache overflows, its peak may lie beside the fastest size."""
        sizes, near = self.eligible, self.within(NEAR_BEST)
        index = sizes.index(self.within(1)[0])
        around = sizes[max(index - 1, 0) : index + 2]
        gaps = []
        if sizes[-1] not in self.within(0.97) and not set(around) <= set(self.within(0.98)):
            gaps = [(low, high) for low, high in itertools.pairwise(around) if high > 1.1 * low]
        elif len(near) < 3:  # or between two distant sizes that are about equal. Three would make a plateau
            gaps = [
                (low, high) for low, high in itertools.pairwise(sizes) if low == near[0] and high > 3 * low
            ]
        gaps.sort(key=lambda gap: gap[0] / gap[1])
        middles = (self._between(low, high, math.sqrt(low * high)) for low, high in gaps)
        return next(filter(None, middles), None)

    def _smaller(self) -> int | None:
        """A size that is predicted to be as good as the answer and clearly smaller. Then the same for 95%."""
        sizes = self.eligible
        best = max(map(self._curve.speed, sizes))
        for share, clearly in ((NEAR_BEST, 1.3), (GOOD_ENOUGH, 1.7)):
            high = self.within(share)[0]
            if high == sizes[0]:
                continue
            low = sizes[sizes.index(high) - 1]
            # `low` may still wait for the host, so a larger size says more of the curve.
            known = next((size for size in sizes if size > high), low)
            target = self._curve.size_for((share + _WORTH_A_TRIAL) * best, known, high)
            target = max(target, math.sqrt(low * high))
            if known == low and high > 3 * low:
                target = min(target, high / 1.5)
            if target * clearly < high and (size := self._between(low, high, target)):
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
