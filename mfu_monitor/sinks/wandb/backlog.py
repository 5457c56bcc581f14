"""Rows that wait for a place in a wandb run. Where places are too few, neighbours are joined."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from mfu_monitor.schema.metrics import RATES
from mfu_monitor.sinks.wandb.figures import FLAGS

MAX_ROWS = 1024
MAX_LAG_S = 30.0  # of step time


class Row(NamedTuple):
    metrics: dict[str, float]
    step: int  # the last that it covers
    steps: int

    @property
    def seconds(self) -> float:
        return self.metrics.get("perf/step_time_s", 0.0) * self.steps


def _times(key: str) -> Callable[[Row], float]:
    return lambda row: row.metrics.get(key, 0.0) * row.steps


_MEANS = ("step_time_s", "step_flops", "step_tokens", "step_real_tokens")
_COUNTERS = ("perf/ofu", "perf/dram_active")  # the GPU's own readings, which some steps may lack
# Each ratio's denominator, so that a joined row is summed work over summed time. Other keys are levels.
_WEIGHTS: dict[str, Callable[[Row], float]] = {
    **{f"perf/{name}": _times("perf/step_time_s") for name in (*RATES, "straggler_spread")},
    **{f"perf/{name}": lambda row: row.steps for name in _MEANS},
    **dict.fromkeys(_COUNTERS, _times("perf/step_time_s")),
    "perf/padding_fraction": _times("perf/step_tokens"),
    "perf/peak_tflops": lambda row: row.metrics.get("perf/mfu", 0.0) * row.seconds,
}


def join(first: Row, second: Row) -> Row:
    metrics = {key: value for key, value in second.metrics.items() if key not in _WEIGHTS}
    for key, weight in _WEIGHTS.items():
        if key in first.metrics and key in second.metrics and (total := weight(first) + weight(second)):
            metrics[key] = (first.metrics[key] * weight(first) + second.metrics[key] * weight(second)) / total
    for key in (*FLAGS, *_COUNTERS):  # these hold for the joined row if either has them
        if (value := second.metrics.get(key, first.metrics.get(key))) is not None:
            metrics.setdefault(key, value)
    return Row(metrics, second.step, first.steps + second.steps)


class Backlog:
    def __init__(self) -> None:
        self._rows: deque[Row] = deque()
        self._width = 1  # the steps that a row is filled up to
        self.seconds = 0.0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Row) -> None:
        self.seconds += row.seconds
        self._append(row)
        if len(self._rows) > MAX_ROWS:
            rows, self._rows = self._rows, deque()
            self._width = -(-2 * sum(row.steps for row in rows) // MAX_ROWS)
            for row in rows:
                self._append(row)

    def _append(self, row: Row) -> None:
        if self._rows and self._rows[-1].steps < self._width:
            row = join(self._rows.pop(), row)
        self._rows.append(row)

    def take(self, places: int) -> list[Row]:
        """The oldest rows, for at most that many places. They also cover whatever lags too far behind."""
        taken: list[Row] = []
        while self._rows and places > 0 and (len(taken) < places or self.seconds > MAX_LAG_S):
            taken.append(self._rows.popleft())
            self.seconds -= taken[-1].seconds
            self._width = 1
        count, groups = len(taken), min(len(taken), places)
        return [reduce(join, taken[i * count // groups : (i + 1) * count // groups]) for i in range(groups)]
