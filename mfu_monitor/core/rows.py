"""Several steps as one row, in the way that schema/metrics.py gives for each key.

A rate is never averaged. The steps' work is added up, and `mfu.rates` divides it by their time.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import nan
from typing import Any

import numpy as np
from msgspec.structs import replace

from mfu_monitor.core.mfu import rates
from mfu_monitor.schema.metrics import FLAG, PER_STEP, RATE, READING, keys_of
from mfu_monitor.schema.records import Row, Work

_FROM_WORK = frozenset(keys_of(RATE, PER_STEP))
_READINGS, _FLAGS = keys_of(READING), keys_of(FLAG)
WEIGHTS = ("prompts", "decode_s", "estimated_fraction")  # the names that `weights_of` can give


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
    """Returns the mean of a gauge, such as power, that had each of these values for so many seconds."""
    return float(np.average(values, weights=seconds))


def weights_of(work: Work) -> dict[str, float]:
    """What a run log stores of a step beside its keys. Without these, `work_of` could not weigh some rates."""
    weights = {}
    if work.generation_s > 0:
        weights["prompts"] = work.prompts
        weights["decode_s"] = work.decode_s
    if work.estimated_flops:
        weights["estimated_fraction"] = work.estimated_flops / (work.flops or nan)
    return weights


def work_of(logged: Mapping[str, Any]) -> Work:
    """The inverse of `rates`, for steps that are read back: the work of one device, and the job's tokens.

    The values may be NumPy arrays with an entry for each step. Then so are the result's.
    """
    seconds = logged["perf/step_time_s"]

    def amount(rate: str) -> Any:
        return logged.get(rate, nan) * seconds

    tokens, flops = amount("perf/tokens_per_s"), amount("perf/tflops") * 1e12
    is_estimated = logged.get("perf/flops_estimated", 0.0) > 0
    work = Work(
        flops=flops,
        estimated_flops=_where(is_estimated, flops * _or(logged.get("estimated_fraction", nan), 1.0), 0.0),
        peak_s=amount("perf/mfu"),
        mamf_s=amount("perf/mamfu"),
        hardware_s=amount("perf/hfu"),
        samples=amount("perf/samples_per_s"),
        tokens=tokens,
        real_tokens=tokens * (1 - logged.get("perf/padding_fraction", nan)),
        seconds=seconds,
        wait_s=amount("perf/data_wait_fraction"),
        between_s=_or(amount("perf/between_batches_fraction"), 0.0),
    )
    generation_s = _or(amount("perf/generation_fraction"), 0.0)
    return _with_generation(work, generation_s, logged) if np.any(generation_s) else work


def _with_generation(work: Work, generation_s: Any, logged: Mapping[str, Any]) -> Work:
    """A step without the keys of generation did none, so it adds nothing to these sums."""
    generates = generation_s > 0
    training_mfu = logged.get("perf/training_mfu", nan)
    training_peak_s = _or(training_mfu, 0.0) * (work.seconds - generation_s)
    first_token_s = logged.get("perf/time_to_first_token_s", nan)
    token_s = logged.get("perf/time_per_token_s", nan)
    # Where the weights are missing, the step is taken to have continued one batch of prompts.
    prompts = _where(np.isnan(first_token_s), 0.0, _or(logged.get("prompts", nan), 1.0))
    all_first_s = prompts * _or(first_token_s, 0.0)
    decodes = token_s > 0
    decode_s = _where(decodes, _or(logged.get("decode_s", nan), generation_s - all_first_s), 0.0)
    training_share = training_peak_s / _where(work.peak_s > 0, work.peak_s, 1.0)
    return replace(
        work,
        generation_s=generation_s,
        generation_flops=_where(generates, work.flops * (1 - training_share), 0.0),
        generation_peak_s=_where(generates, work.peak_s - training_peak_s, 0.0),
        generated_tokens=_or(logged.get("perf/generated_tokens_per_s", nan), 0.0) * generation_s,
        prompts=prompts,
        first_token_s=all_first_s,
        later_tokens=decode_s / _where(decodes, token_s, 1.0),
        decode_s=decode_s,
        decode_bytes=_where(decodes, logged.get("perf/decode_gb_per_s", nan) * 1e9 * decode_s, 0.0),
        decode_peak_s=_where(decodes, logged.get("perf/mbu", nan) * decode_s, 0.0),
    )


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    result = np.where(condition, chosen, otherwise)
    return result if result.ndim else float(result)


def _or(value: Any, default: Any) -> Any:
    return _where(np.isnan(value), default, value)
