"""Confidence intervals for the ratio of two rates, each a sum of work over a sum of time.

Neighbouring steps are alike, since heat, other jobs and the loader all change slowly. So 200 steps say much less than
200 independent ones would, and the usual standard error is several times too small. What makes a run's mean uncertain
is its slowest variation, which we read off its first few cosine coefficients (Lazarus, Lewis, Stock and Watson, "HAR
Inference: Recommendations for Practice", 2018). Each is scaled to frequency zero as for a first-order autoregression.

Repeats of a run differ by more still: each process has its own memory layout and neighbours. That excess is added.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ROUNDING = 1e-9
_COSINES = 12
_LEAST_STEPS = 3
# The 97.5% points of Student's t, by the degrees of freedom. They are nearly linear in the inverse of those.
_T = {1: 12.706, 1.5: 6.017, 2: 4.303, 3: 3.182, 4: 2.776, 6: 2.447, 10: 2.228, 20: 2.086, math.inf: 1.96}


class Estimate(NamedTuple):
    """One run's figure."""

    value: float
    variance: float = 0.0  # of its logarithm. NaN if the run is too short to tell
    freedom: float = math.inf  # the degrees of freedom of that variance


@dataclass(frozen=True)
class Change:
    """A figure of both sides, and NEW over BASE with its 95% interval, which too few steps leave unknown."""

    base: float
    new: float
    ratio: float
    low: float | None
    high: float | None


def is_clear(found: Change, least: float = ROUNDING, margins: float = 1) -> bool:
    """Whether a figure has changed by at least this share, and by more than so many margins of its interval."""
    is_noise = found.high is not None and abs(math.log(found.ratio)) <= margins * math.log(
        found.high / found.ratio
    )
    return abs(found.ratio - 1) >= least and not is_noise


def rate(amounts: np.ndarray, seconds: np.ndarray) -> Estimate | None:
    """Takes a run's steps in their order, or sums of neighbouring ones. Returns None if an amount is not known."""
    value = float(amounts.sum() / seconds.sum())
    if not 0 < value < math.inf:
        return None
    if (count := len(seconds)) < _LEAST_STEPS:
        return Estimate(value, math.nan)
    # What each step adds to the rate's logarithm. One that is long because it has more work adds nothing.
    pulls = amounts / amounts.mean() - seconds / seconds.mean()
    frequencies = np.pi * np.arange(1, min(_COSINES, count - 1) + 1) / count
    coefficients = np.cos(np.outer(frequencies, np.arange(count) + 0.5)) @ pulls * math.sqrt(2 / count)
    rho = _neighbours_correlation(pulls)
    to_zero = (1 + rho**2 - 2 * rho * np.cos(frequencies)) / (1 - rho) ** 2
    return Estimate(value, float(np.mean(coefficients**2 * to_zero)) / count, len(frequencies))


def _neighbours_correlation(pulls: np.ndarray) -> float:
    seen = float(pulls[1:] @ pulls[:-1] / (pulls @ pulls or 1.0))
    unbiased = seen + (1 + 3 * seen) / len(pulls)  # Kendall (1954)
    return max(min(unbiased, 1 - 4 / len(pulls)), 0.0)  # a run cannot show a memory as long as itself


def change(base: Sequence[Estimate], new: Sequence[Estimate]) -> Change:
    """Each side is the geometric mean of its repeats."""
    sides = base, new
    logs = [np.log([run.value for run in side]) for side in sides]
    before, after = (math.exp(own.mean()) for own in logs)
    # The parts of the ratio's variance, each with its degrees of freedom.
    parts = [(run.variance / len(side) ** 2, run.freedom) for side in sides for run in side]
    if freedom := len(base) + len(new) - 2:
        spread = sum(float(own.var()) * len(own) for own in logs) / freedom
        between = spread * (1 / len(base) + 1 / len(new))
        within = sum(part for part, _ in parts)
        parts = [(between, freedom)] if math.isnan(within) else [*parts, (max(between - within, 0), freedom)]
    margin = _margin(parts)
    if math.isnan(margin):
        return Change(before, after, after / before, None, None)
    factor = math.exp(min(margin, 100))
    return Change(before, after, after / before, after / before / factor, after / before * factor)


def _margin(parts: Sequence[tuple[float, float]]) -> float:
    variance = sum(part for part, _ in parts)
    if not variance > 0:
        return variance
    inverse_freedom = sum((part / variance) ** 2 / freedom for part, freedom in parts)  # Satterthwaite (1946)
    t = np.interp(-inverse_freedom, [-1 / freedom for freedom in _T], list(_T.values()))
    return float(t) * math.sqrt(variance)
