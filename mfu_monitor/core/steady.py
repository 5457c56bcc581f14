"""A run's steady-state figures, kept in bounded memory."""

from __future__ import annotations

import random
from collections import Counter, defaultdict

import numpy as np

from mfu_monitor.core.mfu import rates
from mfu_monitor.schema.metrics import RATES
from mfu_monitor.schema.records import STEADY, StepRecord, Work

MAX_STEP_TIMES = 8192


class SteadyState:
    def __init__(self) -> None:
        self.kinds: Counter[str] = Counter()
        self._sum: StepRecord | None = None
        self._times: list[float] = []
        self._random = random.Random(0)
        self._late_s: defaultdict[int, float] = defaultdict(float)  # by the rank that came last
        self._compared_s = 0.0
        self._devices = 1

    def add(self, record: StepRecord) -> None:
        self.kinds[record.kind] += 1
        self._devices = max(self._devices, record.devices)
        if record.kind != STEADY:
            return
        if self._sum is None:
            self._sum = record
        elif record.devices == self._sum.devices:
            self._sum = StepRecord(
                record.step, STEADY, self._sum.work.plus(record.work), record.devices, record.whole_job
            )
        if record.straggler:
            self._late_s[record.straggler.rank] += record.straggler.seconds
            self._compared_s += record.work.seconds
        if len(self._times) < MAX_STEP_TIMES:
            self._times.append(record.work.seconds)
        elif (slot := int(self._random.random() * self.kinds[STEADY])) < MAX_STEP_TIMES:  # a uniform sample
            self._times[slot] = record.work.seconds

    def figures(self, attention: str) -> dict[str, object]:
        """The measured fields of a `Summary`."""
        figures: dict[str, object] = {
            "steps": self.kinds.total(),
            "steady_steps": self.kinds[STEADY],
            "left_out": {kind: steps for kind, steps in self.kinds.items() if kind != STEADY},
            "attention": attention,
            "devices": self._devices,
        }
        if self._sum is None:
            return figures
        if self._compared_s > 0:
            figures["straggler_spread"] = sum(self._late_s.values()) / self._compared_s
            figures["slowest_rank"] = max(self._late_s, key=self._late_s.__getitem__)
        work, devices, whole_job = self._sum.work, self._sum.devices, self._sum.whole_job
        own = rates(work, devices, whole_job=whole_job)
        for name in (*RATES, "padding_fraction"):
            figures[name] = own.get(f"perf/{name}")
        other = rates(Work(work.other_flops, work.other_peak_s, seconds=work.seconds), devices)
        both = {attention: own, "masked" if attention == "full" else "full": other}
        for name in ("mfu", "tflops"):
            key = f"perf/{name}"
            figures[f"{name}_by_attention"] = {
                label: found[key] for label, found in both.items() if key in found
            }
        p10, median, p90 = map(float, np.quantile(self._times, [0.1, 0.5, 0.9]))
        return figures | {
            "devices": devices,
            "step_time_p10_s": p10,
            "step_time_median_s": median,
            "step_time_p90_s": p90,
        }
