"""Where a run's wall time went, and how much is still to come."""

from __future__ import annotations

from dataclasses import replace

from mfu_monitor.schema.records import (
    CAUSES,
    CHECKPOINT,
    OTHER,
    STARTUP,
    STEADY,
    VALIDATION,
    Outside,
    StepRecord,
)
from mfu_monitor.schema.summary import Summary

_RECENT_STEPS = 200  # whose mean time predicts that of the steps to come


class WallTime:
    """`total_steps` is the number that the step after the last would have."""

    def __init__(self, total_steps: int | None) -> None:
        self._total_steps = total_steps
        self._outside = dict.fromkeys(CAUSES, 0.0)
        self._training_s = self._outside_s = self._recent_step_s = 0.0
        self._steps = self._recent_steps = 0

    def add_outside(self, parts: Outside) -> None:
        for cause, seconds in parts:
            self._outside[cause] += seconds
            self._outside_s += seconds

    def add(self, record: StepRecord, metrics: dict[str, float]) -> None:
        """Also puts the figures as of the end of this step into `metrics`."""
        seconds, outside = record.work.seconds, self._outside
        if record.outside:
            self.add_outside(record.outside)
        self._steps += 1
        self._training_s += seconds
        if record.kind == STEADY:
            if self._recent_steps < _RECENT_STEPS:
                self._recent_steps += 1
            self._recent_step_s += (seconds - self._recent_step_s) / self._recent_steps
        if not self._training_s > 0:
            return
        wall_s = self._training_s + self._outside_s
        metrics["perf/validation_fraction"] = outside[VALIDATION] / wall_s
        metrics["perf/checkpoint_fraction"] = outside[CHECKPOINT] / wall_s
        metrics["perf/startup_fraction"] = outside[STARTUP] / wall_s
        metrics["perf/other_fraction"] = outside[OTHER] / wall_s
        metrics["perf/goodput"] = self._training_s / wall_s
        if self._total_steps is not None and self._recent_steps and record.step < self._total_steps:
            # Validation and saves are taken to go on at their pace so far. Start-up does not come again.
            pauses_per_step = (self._outside_s - outside[STARTUP]) / self._steps
            steps_left = self._total_steps - record.step - 1
            metrics["perf/time_left_s"] = steps_left * (self._recent_step_s + pauses_per_step)

    def summarise(self, summary: Summary) -> Summary:
        if not self._training_s > 0:
            return summary
        wall_s = self._training_s + self._outside_s
        shares = {cause: seconds / wall_s for cause, seconds in self._outside.items() if seconds > 0}
        return replace(summary, goodput=self._training_s / wall_s, time_outside_steps=shares)
