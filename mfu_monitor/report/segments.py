"""A run log in memory: one segment for each time that a run started or resumed, with its steps as columns.

Which keys of a step are read, and which are kept for every step, follows from the table of metrics.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import fields
from itertools import chain
from math import nan
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from mfu_monitor.core.rows import WEIGHTS
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.metrics import FLAG, FRACTION, LATEST, METRICS, Metric
from mfu_monitor.schema.records import Amount, Drop, Header, Share
from mfu_monitor.schema.summary import Summary

_IN_SUMMARY = {field.name for field in fields(Summary)}
AVERAGED = [m for m in METRICS.values() if m.name in _IN_SUMMARY and m.aggregate is not LATEST]
_USED_BY_NAME = ("step_flops", "total_flops", "slowest_rank")  # to join resumes, and to find the straggler
# A column takes 8 bytes a step, so a metric has one only if the report needs more than its latest value.
_KEPT = [
    m for m in METRICS.values() if m.chart or m.aggregate is FLAG or m in AVERAGED or m.name in _USED_BY_NAME
]
COLUMNS = ("step", *(metric.name for metric in _KEPT), *WEIGHTS)
# The other keys of a line are skipped, which is much faster than parsing them.
_READ = [m for m in METRICS.values() if m in _KEPT or m.name in _IN_SUMMARY or m.unit in (FRACTION, "s")]


def _step_field(metric: Metric) -> tuple[str, Any, Any]:
    may_be_remainder = metric.is_loss or (metric.unit == FRACTION and metric.aggregate is LATEST)
    default = msgspec.NODEFAULT if metric.name == "step_time_s" else nan
    return metric.name, Share if may_be_remainder else Amount, msgspec.field(default=default, name=metric.key)


def step_type(metrics: Iterable[Metric], *more: tuple[str, Any, Any]) -> Any:
    """Makes the struct that a step's line is decoded to. It has these metrics by name, and NaN for an absent one."""
    fields: list[Any] = [
        ("type", Literal["step"]),
        ("kind", str),
        ("step", Annotated[int, msgspec.Meta(ge=0, le=2**53)]),
        *map(_step_field, metrics),
        *((name, Amount, nan) for name in WEIGHTS),
        *more,
    ]
    return msgspec.defstruct("Step", fields, kw_only=True, gc=False)


Step: Any = step_type(_READ)


def unknown(length: int) -> np.ndarray:
    """The column of a key that no step has. It takes no memory."""
    return np.broadcast_to(nan, length)


class Segment:
    """A header and the records that follow it."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.summary: Summary | None = None
        self.explanation: Explanation | None = None
        self.batch_sizes: BatchSizes | None = None
        self.drop: Drop | None = None
        self.warnings: list[str] = []
        self.last_step: Step | None = None
        self.damaged_lines = self.first_damaged_line = 0
        self._length = 0
        self._columns = {"step": array("d"), "kind": array("d")}  # the others begin with their first value

    def add_steps(self, steps: list[Step], kinds: dict[str, int]) -> None:
        """`kinds` numbers the kinds of step for the column "kind", and gains any that are new."""
        values = np.fromiter(chain.from_iterable(map(attrgetter(*COLUMNS), steps)), float)
        columns = values.reshape(-1, len(COLUMNS)).T
        for name, column, is_empty in zip(COLUMNS, columns, np.isnan(columns).all(axis=1), strict=True):
            if name not in self._columns and not is_empty:
                self._columns[name] = array("d", [nan]) * self._length
            if name in self._columns:
                self._columns[name].frombytes(column.tobytes())
        self._length += len(steps)
        self._columns["kind"].extend([kinds.setdefault(step.kind, len(kinds)) for step in steps])
        self.last_step = steps[-1]
        self.summary = None  # a summary covers only the steps before it

    def __getitem__(self, name: str) -> np.ndarray:
        return np.frombuffer(self._columns[name]) if name in self else unknown(self._length)

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def take(self, name: str) -> np.ndarray:
        """Hands a column over, so that a long run is not in memory twice."""
        return np.frombuffer(self._columns.pop(name)) if name in self else unknown(self._length)
