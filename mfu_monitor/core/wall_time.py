"""Where a run's wall time went, and how much is still to come."""

from __future__ import annotations

from collections.abc import Iterable

from mfu_monitor.schema.records import CAUSES, STARTUP, STEADY, StepRecord

_KEYS = {cause: f"perf/{cause}_fraction" for cause in CAUSES}
_RECENT_STEPS = 200


class WallTime:
    def __init__(self, total_steps: int | None) -> None:
        self._total_steps = total_steps
        self._outside = dict.fromkeys(_KEYS, 0.0)
        self._training_s = self._outside_s = self._recent_step_s = 0.0
        self._steps = self._steady_steps = 0

    def add_outside(self, parts: Iterable[tuple[str, float]]) -> None:
        for cause, seconds in parts:
            self._outside[cause] += seconds
            self._outside_s += seconds

    def add(self, record: StepRecord) -> dict[str, float]:
        """Returns the metrics as of the end of this step."""
        if record.outside:
            self.add_outside(record.outside)
        self._steps += 1
        self._training_s += record.work.seconds
        if record.kind == STEADY:
            self._steady_steps += 1
            weight = 1 / min(self._steady_steps, _RECENT_STEPS)
            self._recent_step_s += weight * (record.work.seconds - self._recent_step_s)
        if not self._training_s > 0:
            return {}
        wall_s = self._training_s + self._outside_s
        metrics = {key: self._outside[cause] / wall_s for cause, key in _KEYS.items()}
        metrics["perf/goodput"] = self._training_s / wall_s
        if self._total_steps is not None and self._steady_steps and record.step < self._total_steps:
            # Validation and saves are taken to go on at their pace so far. Start-up does not come again.
            pauses_per_step = (self._outside_s - self._outside[STARTUP]) / self._steps
            steps_left = self._total_steps - record.step - 1
            metrics["perf/time_left_s"] = steps_left * (self._recent_step_s + pauses_per_step)
        return metrics

    def figures(self) -> dict[str, object]:
        """Fields of a `Summary`."""
        if not self._training_s > 0:
            return {}
        wall_s = self._training_s + self._outside_s
        shares = {cause: seconds / wall_s for cause, seconds in self._outside.items() if seconds > 0}
        return {"goodput": self._training_s / wall_s, "time_outside_steps": shares}
