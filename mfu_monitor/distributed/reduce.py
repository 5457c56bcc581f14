"""A rank's step as a row of numbers, and the job's step from all the rows."""

from __future__ import annotations

from math import nan

import numpy as np

from mfu_monitor.distributed.failures import Position, in_line
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.stragglers import POINTS, widest_spread
from mfu_monitor.schema.records import COMPILE, FAILED, PROFILED, STEADY, WARM_UP, WATCHED, StepRecord, Work

# One slowed rank slows them all, so the highest holds.
_KINDS = (FAILED, STEADY, WATCHED, PROFILED, COMPILE, WARM_UP)
_RANK, _KIND, _ENERGY, _WORK = 0, 2, 3, 4  # columns, behind the mailbox's rank and index
_POSITION = _WORK + len(Work._fields)
_ARRIVALS = _POSITION + len(Position._fields)
WIDTH = _ARRIVALS + POINTS - 2


def row_of(record: StepRecord) -> tuple[float, ...]:
    arrivals = record.arrivals or [nan] * POINTS
    return _KINDS.index(record.kind), record.energy_j, *record.work, *record.position, *arrivals


class OutOfLineError(ValueError):
    """The rows are not those of one step."""


class Reducer:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._devices = layout.data * layout.ranks_per_replica
        # Kept for each rank, since one that has run out of data still has a peak and has used energy.
        self._energy_j = np.full(self._devices, nan)
        self._flops_per_s = np.full((3, self._devices), nan)
        self._collectives = -1.0  # before the last step's last batch

    def add(self, step: int, own: StepRecord | None, theirs: np.ndarray) -> StepRecord:
        rows = theirs[np.argsort(theirs[:, _RANK])]
        if own:
            rows = np.vstack([(0, 0, *row_of(own)), rows])
        positions = rows[:, _POSITION:_ARRIVALS]
        if not in_line(positions, self._collectives):
            raise OutOfLineError(f"an error has left the ranks at different batches in step {step}")
        self._collectives = positions[0, 0]
        ranks = rows[:, _RANK].astype(int)
        self._energy_j[ranks] = rows[:, _ENERGY]
        spread = widest_spread(rows[:, _ARRIVALS:])
        return StepRecord(
            step,
            _KINDS[int(rows[:, _KIND].max())],
            self._work(ranks, rows[:, _WORK:_POSITION]),
            self._devices,
            outside=own.outside if own else (),
            energy_j=float(self._energy_j.sum()),
            straggler=None if spread is None else (spread[0], int(ranks[spread[1]])),
        )

    def _work(self, ranks: np.ndarray, rows: np.ndarray) -> Work:
        each = dict(zip(Work._fields, rows.T, strict=True))
        total = Work._make(rows.sum(axis=0).tolist())
        peak_s = self._ideal_s(0, ranks, each["flops"], each["peak_s"])
        return total._replace(
            peak_s=peak_s,
            mamf_s=self._ideal_s(1, ranks, each["flops"], each["mamf_s"]),
            other_peak_s=self._ideal_s(2, ranks, each["other_flops"], each["other_peak_s"]),
            hardware_s=total.hardware_s * peak_s / total.peak_s if total.peak_s else total.hardware_s,
            seconds=float(each["seconds"][0]),
            wait_s=float(each["seconds"][0] * total.wait_s / total.seconds) if total.seconds else 0.0,
            **{name: self._over_replicas(each[name]) for name in ("samples", "tokens", "real_tokens")},
        )

    def _ideal_s(self, which: int, ranks: np.ndarray, flops: np.ndarray, seconds: np.ndarray) -> float:
        """The job's FLOPs over the sum of its devices' peaks, in device-seconds."""
        busy = seconds > 0
        if np.isnan(seconds).any() or not busy.any():
            return float(seconds.sum())
        peaks = self._flops_per_s[which]
        peaks[ranks[busy]] = flops[busy] / seconds[busy]
        return float(flops.sum() / peaks[peaks > 0].mean())

    def _over_replicas(self, counts: np.ndarray) -> float:
        """Each rank reports its replica's count, except for pipeline stages that never see the batch."""
        known = counts[~np.isnan(counts)]
        if self._layout.pipeline > 1 and len(known):
            return float(known.mean() * self._layout.data)
        return float(counts.sum() / self._layout.ranks_per_replica)
