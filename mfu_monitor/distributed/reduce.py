"""Turns a rank's step into a row of numbers that can be sent, and all the ranks' rows into the job's step.

FLOPs are summed. Tokens and samples count once for each replica. The ideal time is that of the summed FLOPs on all
the job's devices, so that MFU is the job's work over the sum of its peaks even if the devices differ.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from math import inf, nan

import numpy as np
from msgspec.structs import astuple, replace

from mfu_monitor.distributed.failures import in_line
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.mailbox import ROW_HEADER
from mfu_monitor.distributed.stragglers import POINTS, widest_spread
from mfu_monitor.schema.records import (
    COMPILE,
    FAILED,
    PROFILED,
    STEADY,
    WARM_UP,
    WATCHED,
    Position,
    StepRecord,
    Work,
)

# One slowed rank slows them all, so the latest of these that any rank had is the job's kind of step.
_KINDS = (FAILED, STEADY, WATCHED, PROFILED, COMPILE, WARM_UP)
_NAMES = ("kind", "energy_j", *Work.__struct_fields__, *Position.__struct_fields__)
# Fields of `Work` that are not simply summed.
_PARTS_OF_THE_STEP = ("wait_s", "between_s", "generation_s")
_OF_ONE_DEVICE = ("prompts", "first_token_s", "later_tokens", "decode_s", "decode_bytes", "decode_peak_s")
_OF_A_REPLICA = ("samples", "tokens", "real_tokens", "generated_tokens")
WIDTH = len(_NAMES) + POINTS

Columns = Mapping[str, np.ndarray]  # a value for each rank


def row_of(record: StepRecord) -> tuple[float, ...]:
    arrivals = record.arrivals or [nan] * POINTS
    return (
        _KINDS.index(record.kind),
        record.energy_j,
        *astuple(record.work),
        *astuple(record.position),
        *arrivals,
    )


class OutOfLineError(ValueError):
    """The rows are not those of one step."""


class Reducer:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._devices = layout.world_size
        # Kept for each rank, since one that has run out of data still has a peak and has used energy.
        self._energy_j = np.full(self._devices, nan)
        self._peaks: defaultdict[str, np.ndarray] = defaultdict(lambda: np.full(self._devices, nan))
        self._collectives = -1.0  # before the last step's last batch

    def add(self, step: int, own: StepRecord | None, theirs: np.ndarray) -> StepRecord:
        """Takes rank 0's step, if it ran one, and the other ranks' rows as the mailbox delivers them."""
        rows = theirs[np.argsort(theirs[:, ROW_HEADER.index("rank")])]
        if own:
            rows = np.vstack([(0, 0, *row_of(own)), rows])
        columns = dict(zip((*ROW_HEADER, *_NAMES), rows[:, :-POINTS].T, strict=True))
        columns["rank"] = ranks = columns["rank"].astype(int)
        if not in_line(columns["collectives"], columns["batches"], columns["errors"], self._collectives):
            raise OutOfLineError(f"an error has left the ranks at different batches in step {step}")
        self._collectives = columns["collectives"][0]
        self._energy_j[ranks] = columns["energy_j"]
        return StepRecord(
            step,
            _KINDS[int(columns["kind"].max())],
            self._work(columns),
            devices=self._devices,
            outside=own.outside if own else (),
            gauges=own.gauges if own else {},
            energy_j=float(self._energy_j.sum()),
            straggler=widest_spread(rows[:, -POINTS:], ranks),
        )

    def _work(self, columns: Columns) -> Work:
        total = Work(**{name: float(columns[name].sum()) for name in Work.__struct_fields__})
        peak_s = self._ideal_s(columns, "flops", "peak_s")
        seconds = float(columns["seconds"][0])  # of the first rank that ran the step
        return replace(
            total,
            peak_s=peak_s,
            mamf_s=self._ideal_s(columns, "flops", "mamf_s"),
            other_peak_s=self._ideal_s(columns, "other_flops", "other_peak_s"),
            hardware_s=total.hardware_s * peak_s / total.peak_s if total.peak_s else total.hardware_s,
            seconds=seconds,
            generation_peak_s=total.generation_peak_s * (peak_s / total.peak_s if total.peak_s else 1.0),
            **{name: getattr(total, name) * seconds / (total.seconds or inf) for name in _PARTS_OF_THE_STEP},
            **{name: float(columns[name].mean()) for name in _OF_ONE_DEVICE},
            **{name: self._over_replicas(columns[name]) for name in _OF_A_REPLICA},
        )

    def _ideal_s(self, columns: Columns, flops_name: str, seconds_name: str) -> float:
        """Returns the job's FLOPs over the mean of its devices' peaks, in device-seconds."""
        flops, seconds = columns[flops_name], columns[seconds_name]
        busy = seconds > 0
        if np.isnan(seconds).any() or not busy.any():
            return float(seconds.sum())
        peaks = self._peaks[seconds_name]
        peaks[columns["rank"][busy]] = flops[busy] / seconds[busy]
        return float(flops.sum() / peaks[peaks > 0].mean())

    def _over_replicas(self, counts: np.ndarray) -> float:
        """Each rank reports its replica's count, except for pipeline stages that never see the batch."""
        known = counts[~np.isnan(counts)]
        if self._layout.pipeline > 1 and len(known):
            return float(known.mean() * self._layout.data)
        return float(counts.sum() / self._layout.ranks_per_replica)
