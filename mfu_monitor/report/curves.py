"""A long series in a few hundred points, with its spikes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mfu_monitor.schema.metrics import RATES
from mfu_monitor.schema.run_log import COUNTERS

_OF_STEADY_STEPS = (*RATES, *COUNTERS, "step_time_s", "straggler_spread")
_LEVELS = ("peak_memory_gib", "power_w", "sm_clock_mhz")
BUCKETS = 600

Points = tuple[np.ndarray, np.ndarray]  # steps and values


class Curve(NamedTuple):
    line: Points  # each step, or in a long run the figure of each bucket of steps
    extremes: Points | None  # the lowest and the highest step of each bucket

    def thinned(self, buckets: int) -> Curve:
        """For a page of many runs. The line keeps some of its points, and the extremes keep the spikes."""
        steps, values = self.line
        if len(steps) <= buckets:
            return self
        every = -(-len(steps) // buckets)
        return Curve((steps[::every], values[::every]), extremes(*(self.extremes or self.line), buckets))


def _starts(count: int, buckets: int) -> np.ndarray:
    return np.arange(buckets) * count // buckets


def extremes(steps: np.ndarray, values: np.ndarray, buckets: int) -> Points:
    if len(steps) <= 2 * buckets:
        return steps, values
    starts = _starts(len(steps), buckets)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    kept = np.unique([(start + part.argmin(), start + part.argmax()) for start, part in parts])
    return steps[kept], values[kept]


def curve(steps: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Curve:
    if len(steps) <= BUCKETS:
        return Curve((steps, values), None)
    starts = _starts(len(steps), min(BUCKETS // 2, len(steps) // 4))
    means = np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)
    middles = steps[(starts + np.append(starts[1:], len(steps)) - 1) // 2]
    return Curve((middles, means), extremes(steps, values, BUCKETS // 2))


def curves(columns: Mapping[str, np.ndarray], steady: np.ndarray) -> dict[str, Curve]:
    """A rate is weighted by time, which makes a bucket's figure its summed work over its summed time."""
    found, seconds = {}, columns["step_time_s"]
    for name in (*_OF_STEADY_STEPS, *_LEVELS):
        known = np.isfinite(columns[name]) & (seconds > 0)
        if name in _OF_STEADY_STEPS:
            known &= steady
        if known.any():
            weights = np.ones(known.sum()) if name == "step_time_s" else seconds[known]
            found[name] = curve(columns["step"][known], columns[name][known], weights)
    return found
