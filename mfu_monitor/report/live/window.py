"""Figures of the latest steps. As in a summary, they are summed work over summed time of the steady ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite, nan

import numpy as np

from mfu_monitor.report.live.history import LiveStep, Part
from mfu_monitor.report.segments import COLUMNS, Segment
from mfu_monitor.report.steps import take_steps
from mfu_monitor.schema.metrics import LATEST, METRICS, RATE, READING, Metric
from mfu_monitor.schema.records import STEADY, TOO_HIGH, TOO_LOW
from mfu_monitor.schema.summary import Summary

# "Now" is the steps of this much step time, which is a usual interval between scrapes, but at least this many.
NOW_S, NOW_STEPS = 15.0, 5

AVERAGED = [m for m in METRICS.values() if m.aggregate in (RATE, READING) or m.name == "step_time_s"]
GAUGES = [m for m in METRICS.values() if m.aggregate is LATEST]


@dataclass(frozen=True, kw_only=True)
class Figures:
    """Values by the name of their metric, and how far they can be trusted. What is not known is left out."""

    values: Mapping[str, float] = field(default_factory=dict)
    is_steady: bool = True  # or else they are of the fastest step, and may be too low
    # These concern the figures that are made from the FLOP count.
    is_incomplete: bool = False
    is_estimated: bool = False
    is_contradicted: bool = False


def summary_figures(summary: Summary) -> Figures:
    values = {metric.name: getattr(summary, metric.summary_field, None) for metric in METRICS.values()}
    values |= {f"{cause}_fraction": share for cause, share in summary.time_outside_steps.items()}
    return Figures(
        values={name: value for name, value in values.items() if value is not None},
        is_steady=summary.steady_steps > 0,
        is_incomplete=bool(summary.missing),
        is_estimated=bool(summary.estimated_fraction),
        is_contradicted=summary.hardware_check in (TOO_HIGH, TOO_LOW),
    )


class Window:
    """The steps that a part has kept, of which there is at least one. It does not change once it is made."""

    def __init__(self, part: Part) -> None:
        self.last_step: LiveStep = part.steps[-1]
        self.first_number: int = part.steps[0].step
        segment, kinds = Segment(part.header), {STEADY: 0}
        segment.add_steps(list(part.steps), kinds)
        self._steps = steps = take_steps([segment], slice(None))
        seconds = steps["step_time_s"]
        self._is_steady = (steps["kind"] == kinds[STEADY]) & (seconds > 0)
        count = max(NOW_STEPS, int(np.cumsum(seconds[::-1]).searchsorted(NOW_S)) + 1)
        places = np.arange(len(seconds))
        self.slowest_step_s = float(seconds[-count:].max())
        gauges = {m.name: value for m in GAUGES if isfinite(value := getattr(self.last_step, m.name))}
        self.now = self._figures(places[-count:], gauges)
        self.mean = self._figures(places, {})

    @np.errstate(all="ignore")  # what is not finite is left out
    def _figures(self, places: np.ndarray, gauges: dict[str, float]) -> Figures:
        steps = self._steps
        steady = places[self._is_steady[places]]
        timed = places[steps["step_time_s"][places] > 0]
        if not len(timed):
            return Figures(values=gauges)
        chosen = steady if len(steady) else np.array([steps.fastest(timed)])
        values = gauges | {metric.name: self._value(metric, chosen) for metric in AVERAGED}
        rank = steps.slowest_rank(chosen)
        values["slowest_rank"] = nan if rank is None else rank
        return Figures(
            values={name: value for name, value in values.items() if isfinite(value)},
            is_steady=len(steady) > 0,
            is_incomplete=bool((steps["flops_incomplete"][chosen] > 0).any()),
            is_estimated=bool((steps["flops_estimated"][chosen] > 0).any()),
            is_contradicted=bool((steps["flops_contradicted"][chosen] > 0).any()),
        )

    def _value(self, metric: Metric, places: np.ndarray) -> float:
        """Takes the steps that have the metric, so that one step without a count does not blank the screen."""
        if metric.name not in COLUMNS:
            return nan
        known = places[np.isfinite(self._steps[metric.name][places])]
        return self._steps.figure(metric, known) if len(known) else nan

    @np.errstate(all="ignore")
    def curve(self, metric: Metric, points: int) -> Sequence[float]:
        """Returns at most so many values, each of the same number of steps, and NaN where none was steady."""
        numbers = self._steps["step"]
        size = -(-len(numbers) // points)
        # By step number, so that a bucket keeps its steps from one frame to the next and the chart does not shimmer.
        edges = np.flatnonzero(np.diff(numbers // size)) + 1
        buckets = np.split(np.arange(len(numbers)), edges)[-points:]
        return [self._value(metric, places[self._is_steady[places]]) for places in buckets]
