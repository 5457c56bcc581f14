"""Draws a long run in a few hundred points: a line through buckets of neighbouring steps, and each bucket's extremes.

The extremes are kept so that a spike shows at its own step and height.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mfu_monitor.report.steps import Steps
from mfu_monitor.schema.metrics import LATEST, METRICS

BUCKETS = 600  # a run of up to this many steps is drawn step by step
_ESTIMATED_BUCKETS = 50


class Points(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


class Curve(NamedTuple):
    line: Points  # each step, or in a long run the figure of each bucket of steps
    extremes: Points | None  # the lowest and the highest step of each bucket
    estimated: Points | None = None  # the steps whose FLOP count was estimated, or some of them

    def thinned(self, buckets: int) -> Curve:
        """Makes it shorter still, for a page of many runs. The extremes keep the spikes."""
        steps, values = self.line
        if len(steps) <= buckets:
            return self
        every = -(-len(steps) // buckets)
        line = Points(steps[::every], values[::every])
        return Curve(line, extremes(self.extremes or self.line, buckets), self.estimated)


def _buckets(count: int, buckets: int) -> list[slice]:
    return [slice(index * count // buckets, (index + 1) * count // buckets) for index in range(buckets)]


def extremes(points: Points, buckets: int) -> Points:
    steps, values = points
    if len(steps) <= 2 * buckets:
        return points
    parts = [(bucket.start, values[bucket]) for bucket in _buckets(len(steps), buckets)]
    kept = np.unique([(start + part.argmin(), start + part.argmax()) for start, part in parts])
    return Points(steps[kept], values[kept])


def curve(points: Points, places: np.ndarray, figure: Callable[[np.ndarray], float]) -> Curve:
    """`places` are the points' places in the run, and `figure` makes one value of the steps at some of them."""
    if len(places) <= BUCKETS:
        return Curve(points, None)
    buckets = _buckets(len(places), min(BUCKETS // 2, len(places) // 4))
    middles = points.steps[[(bucket.start + bucket.stop - 1) // 2 for bucket in buckets]]
    figures = np.array([figure(places[bucket]) for bucket in buckets])
    return Curve(Points(middles, figures), extremes(points, BUCKETS // 2))


def curves(steps: Steps, steady: np.ndarray) -> dict[str, Curve]:
    """Rates are drawn for steady steps only, and the state of the device, such as its power, for all."""
    by_metric = {}
    for metric in (metric for metric in METRICS.values() if metric.chart):
        known = np.isfinite(steps[metric.name]) & (steps["step_time_s"] > 0)
        places = np.flatnonzero(known if metric.aggregate is LATEST else known & steady)
        if len(places):
            points = Points(steps["step"][places], steps[metric.name][places])
            by_metric[metric.name] = curve(points, places, partial(steps.figure, metric))
            if metric.counted and (marked := steps["flops_estimated"][places] > 0).any():
                estimated = extremes(Points(points.steps[marked], points.values[marked]), _ESTIMATED_BUCKETS)
                by_metric[metric.name] = by_metric[metric.name]._replace(estimated=estimated)
    return by_metric
