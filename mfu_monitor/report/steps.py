"""The logged steps of one run, and one figure for any number of them, by the same arithmetic as in the live run."""

from __future__ import annotations

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple

from mfu_monitor.core.mfu import rates
from mfu_monitor.core.rows import WEIGHTS, mean_over_time, work_of
from mfu_monitor.report.segments import COLUMNS, Segment, unknown
from mfu_monitor.schema.metrics import FLAG, METRICS, PER_STEP, RATE, Metric
from mfu_monitor.schema.records import Work

_FROM_WORK = [m for m in METRICS.values() if m.aggregate in (RATE, PER_STEP, FLAG) and m.name in COLUMNS]
_STEPS_AT_ONCE = 2**16  # bounds the memory that adding up a long run takes
_MOST_BLOCKS = 256


class Blocks(NamedTuple):
    """A run's steps in their order, for `compare`. In a long run, neighbours are added up."""

    steps: np.ndarray  # how many are in each block
    work: Work  # each of whose fields is an array over the blocks


class Steps:
    """Has a column for each of `COLUMNS`. A place is an index into them."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self._columns = columns
        self._rates: dict[bytes, dict[str, float]] = {}  # by places, since most curves have the same buckets
        # These keys are absent from a step that had none of it, which is not the same as unknown.
        if self._any("between_batches_fraction"):
            columns["between_batches_fraction"] = np.nan_to_num(self["between_batches_fraction"])
        if self._any("generation_fraction"):
            only_trains = np.isnan(self["generation_fraction"])
            columns["generation_fraction"] = np.where(only_trains, 0.0, self["generation_fraction"])
            columns["training_mfu"] = np.where(only_trains, self["mfu"], self["training_mfu"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def _any(self, name: str) -> bool:
        return bool((self[name] > 0).any())

    def _each(self, places: np.ndarray) -> tuple[Any, ...]:
        """Returns the fields of `Work`, each an array over the places or one number for all."""
        logged = {metric.key: self[metric.name][places] for metric in _FROM_WORK}
        return astuple(work_of(logged | {name: self[name][places] for name in WEIGHTS}))

    def _work(self, places: np.ndarray) -> Work:
        return Work(*(float(own.sum()) if isinstance(own, np.ndarray) else own for own in self._each(places)))

    def blocks(self, places: np.ndarray) -> Blocks:
        size = max(-(-len(places) // _MOST_BLOCKS), 1)
        at_once = size * max(_STEPS_AT_ONCE // size, 1)
        sums = []
        for start in range(0, max(len(places), 1), at_once):
            own = places[start : start + at_once]
            columns = (np.broadcast_to(each, len(own)) for each in (1.0, *self._each(own)))
            sums.append([np.add.reduceat(each, np.arange(0, len(own), size)) for each in columns])
        counts, *fields = np.concatenate(sums, axis=1)
        return Blocks(counts, Work(*fields))

    def work(self, places: np.ndarray) -> Work:
        """Takes at least one place."""
        blocks = (places[start : start + _STEPS_AT_ONCE] for start in range(0, len(places), _STEPS_AT_ONCE))
        return reduce(Work.plus, map(self._work, blocks))

    def rates(self, places: np.ndarray) -> dict[str, float]:
        """As in the monitor, one step that lacks a rate leaves that rate out."""
        return rates(self.work(places), steps=len(places)) if len(places) else {}

    def mean(self, metric: Metric, places: np.ndarray) -> float:
        return mean_over_time(self[metric.name][places], self["step_time_s"][places])

    def figure(self, metric: Metric, places: np.ndarray) -> float:
        """Makes one value of steps that all have this metric."""
        if metric.aggregate in (RATE, PER_STEP):
            if (key := places.tobytes()) not in self._rates:
                self._rates[key] = self.rates(places)
            if metric.key in self._rates[key]:
                return self._rates[key][metric.key]
        return self.mean(metric, places)

    def fastest(self, places: np.ndarray) -> int:
        """Returns one of the places, by the best measure of speed that the steps have."""
        speeds = (self[name][places] for name in ("tflops", "tokens_per_s", "samples_per_s"))
        speed = next((own for own in speeds if (own > 0).any()), 1 / self["step_time_s"][places])
        return int(places[np.nanargmax(speed)])

    def slowest_rank(self, places: np.ndarray) -> int | None:
        """Returns the rank that the others waited for longest in all."""
        places = places[np.isfinite(self["straggler_spread"][places] + self["slowest_rank"][places])]
        late_s = self["straggler_spread"][places] * self["step_time_s"][places]
        ranks, which = np.unique(self["slowest_rank"][places], return_inverse=True)
        return int(ranks[np.bincount(which, late_s).argmax()]) if len(places) else None


def take_steps(group: list[Segment], kept: np.ndarray | slice) -> Steps:
    """Joins the segments' steps, and keeps those at the places `kept`. The segments lose their columns."""
    columns = {}
    for name in (*COLUMNS, "kind"):  # "step" comes first, and every segment has it
        if any(name in segment for segment in group):
            columns[name] = np.concatenate([segment.take(name) for segment in group])[kept]
        else:
            columns[name] = unknown(len(columns["step"]))
    return Steps(columns)
