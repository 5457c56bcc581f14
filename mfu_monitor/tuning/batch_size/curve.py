"""What the trials so far say of throughput by batch size, and how far that can be trusted.

A step takes about a fixed time plus a time for each sample, so two sizes predict those near them. The noise is read
from the steps within a trial, and from sizes that were timed more than once.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Sequence

from mfu_monitor.schema.batch_sizes import OK, Trial

# Of the best throughput. Far slower sizes wait for the host, which has noise of its own.
_IN_THE_RUNNING = 0.75


class Curve:
    """`trials` has one trial for each size: of several, the one with the middle throughput."""

    def __init__(self) -> None:
        self.trials: dict[int, Trial] = {}
        self._timings: dict[int, list[Trial]] = {}

    def add(self, trial: Trial) -> None:
        timings = self._timings.setdefault(trial.batch_size, [])
        timings.append(trial)
        if trial.status == OK:
            first = timings[0]  # on a CPU, later readings include what larger sizes left behind
            trial = dataclasses.replace(
                sorted(timings, key=_speed)[(len(timings) - 1) // 2],
                peak_memory_gib=first.peak_memory_gib,
                memory_fraction=first.memory_fraction,
                limited_by_validation=first.limited_by_validation,
            )
        self.trials[trial.batch_size] = trial

    def times_tried(self, size: int) -> int:
        return len(self._timings[size])

    def repeats(self, sizes: Sequence[int]) -> int:
        return sum(self.times_tried(size) - 1 for size in sizes)

    def speed(self, size: int) -> float:
        return _speed(self.trials[size])

    def within(self, share: float, sizes: Sequence[int]) -> list[int]:
        """Those of the sizes that reach this share of the best throughput among them."""
        best = max(map(self.speed, sizes))
        return [size for size in sizes if self.speed(size) >= share * best]

    def noise(self, sizes: Sequence[int]) -> float:
        """The relative standard deviation of one trial's throughput."""
        inside = statistics.median_low(
            self.trials[size].noise or 0.0 for size in self.within(_IN_THE_RUNNING, sizes)
        )
        spreads = [
            statistics.stdev(math.log(_speed(trial)) for trial in self._timings[size])
            for size in sizes
            if self.times_tried(size) > 1
        ]
        between = statistics.fmean(spreads or [0.0])
        if self.repeats(sizes) >= 2:  # steps that differ in the same way in every trial are no noise
            inside = min(inside, 3 * between)
        return max(inside, between)

    def gain(self, known: int, start: int, size: float) -> float:
        """The share of the time per sample that going from `start` to `size` is predicted to save."""
        return self._fixed_seconds(known, start) * (1 / start - 1 / size) * self.speed(start)

    def size_for(self, speed: float, known: int, start: int) -> float:
        """The size at which throughput is predicted to rise to `speed`. 0 if it does not rise."""
        fixed = self._fixed_seconds(known, start)
        if fixed <= 0:
            return 0.0
        inverse = 1 / start + (1 / speed - 1 / self.speed(start)) / fixed
        return 1 / inverse if inverse > 0 else math.inf

    def _fixed_seconds(self, one: int, other: int) -> float:
        """Solves 1 / throughput = fixed / size + time for each sample, at both sizes."""
        return (1 / self.speed(one) - 1 / self.speed(other)) / (1 / one - 1 / other)


def _speed(trial: Trial) -> float:
    return trial.samples_per_s or 1e-30  # never zero, as it is divided by
