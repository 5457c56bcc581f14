"""Several steps as one row, in the way that schema/metrics.py gives for each key.

A rate is never averaged. The steps' work is added up, and `mfu.rates` divides it by their time.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import nan
from typing import Any

import numpy as np

from mfu_monitor.core.mfu import rates
from mfu_monitor.schema.metrics import FLAG, PER_STEP, RATE, READING, keys_of
from mfu_monitor.schema.records import Row, Work

_FROM_WORK = frozenset(keys_of(RATE, PER_STEP))
_READINGS, _FLAGS = keys_of(READING), keys_of(FLAG)


def join(first: Row, second: Row) -> Row:
    """The row of two neighbours. A key that is not in the table of metrics keeps its latest value."""
    work, steps = first.work.plus(second.work), first.steps + second.steps
    whole_job = first.whole_job and second.whole_job
    metrics = rates(work, second.devices, steps, whole_job=whole_job)
    metrics |= {key: value for key, value in second.metrics.items() if key not in _FROM_WORK}
    for key in (*_FLAGS, *_READINGS):
        if key in first.metrics:
            metrics.setdefault(key, first.metrics[key])
            if key in _READINGS and work.seconds > 0:
                values = first.metrics[key], metrics[key]
                metrics[key] = mean_over_time(values, (first.work.seconds, second.work.seconds))
    return Row(second.step, metrics, second.kind, steps, work, second.devices, whole_job)


def mean_over_time(values: Any, seconds: Any) -> float:
    """Of a gauge, such as power, that had each of these values for so many seconds."""
    return float(np.average(values, weights=seconds))


def work_of(logged: Mapping[str, Any]) -> Work:
    """The inverse of `rates`, for steps that are read back: the work of one device, and the job's tokens.

    The values may be NumPy arrays with an entry for each step. Then so are the result's.
    """
    seconds = logged["perf/step_time_s"]

    def amount(rate: str) -> Any:
        return logged.get(rate, nan) * seconds

    tokens = amount("perf/tokens_per_s")
    return Work(
        flops=amount("perf/tflops") * 1e12,
        peak_s=amount("perf/mfu"),
        mamf_s=amount("perf/mamfu"),
        hardware_s=amount("perf/hfu"),
        samples=amount("perf/samples_per_s"),
        tokens=tokens,
        real_tokens=tokens * (1 - logged.get("perf/padding_fraction", nan)),
        seconds=seconds,
        wait_s=amount("perf/data_wait_fraction"),
    )
