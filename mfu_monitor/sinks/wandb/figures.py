"""The keys that wandb gets beside a step's own: the run's summary, and the marks of a lower bound.

wandb shows a number under its key and with no remark. So a figure from an incomplete FLOP count is also logged
under a key that ends in "_at_least", which sorts next to its own and shows in a chart's legend.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from mfu_monitor.schema.metrics import FLAG, METRICS, keys_of
from mfu_monitor.schema.records import CONFIRMED, TRAINING
from mfu_monitor.text import percent

STEP_KEY = "perf/step"
INCOMPLETE = "perf/flops_incomplete"
CONTRADICTED = "perf/flops_contradicted"
GENERATES = "perf/generation_fraction"
FLAGS = keys_of(FLAG)
AT_LEAST = "_at_least"
TOTAL_FLOPS = "perf/total_flops"
COUNTED = tuple(key for key, metric in METRICS.items() if metric.counted)


def with_bounds(figures: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Adds the keys of any lower bounds, and puts the trainer's prefix before every key."""
    bounds = {key + AT_LEAST: figures[key] for key in COUNTED if key in figures and INCOMPLETE in figures}
    return {prefix + key: value for key, value in {**figures, **bounds}.items()}


def run_summary(fields: Mapping[str, Any], flags: Collection[str], prefix: str) -> dict[str, Any]:
    """Returns each figure with and without the prefix, so that runs of any trainer share the runs table's columns.

    `fields` are a summary record's, and `flags` those of `FLAGS` that any row had.
    """
    figures = _figures(fields, flags)
    if validation := fields.get("validation"):
        for key, value in _figures(validation, ()).items():
            figures[key.replace("perf/", "perf/validation/")] = value
        figures.pop("perf/validation/stage", None)
    return figures | {prefix + key: value for key, value in figures.items()}


def _figures(fields: Mapping[str, Any], flags: Collection[str]) -> dict[str, Any]:
    figures = {key: fields.get(metric.summary_field) for key, metric in METRICS.items()}
    for name in ("steady_steps", "step_time_p10_s", "step_time_p90_s", "estimated_fraction", "peak_gb_per_s"):
        figures[f"perf/{name}"] = fields.get(name)
    for name in ("rates_note", "peak_gb_per_s_source"):
        figures[f"perf/{name}"] = fields.get(name) or None
    if fields.get("stage", TRAINING) != TRAINING:
        figures["perf/stage"] = fields["stage"]
        figures["perf/training_mfu"] = None
    if check := fields.get("hardware_check"):
        figures["perf/hardware_check"] = check
        if check == CONFIRMED and CONTRADICTED in flags:
            figures[CONTRADICTED] = 0.0  # wandb would keep the 1 of an early row
    if fields["missing"] or INCOMPLETE in flags:
        mfu = "a lower bound" if fields["mfu"] is None else f"at least {percent(fields['mfu'])}"
        figures[INCOMPLETE] = 1.0
        figures["perf/mfu_note"] = f"{mfu}; not counted: {'; '.join(fields['missing']) or 'some operators'}"
    known = {key: value for key, value in figures.items() if value is not None}
    return with_bounds(known, "")
