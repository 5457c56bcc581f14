"""A run's steady-state figures, kept in bounded memory."""

from __future__ import annotations

import random
from collections import defaultdict
from dataclasses import fields, replace
from typing import Any

import numpy as np

from mfu_monitor.core.mfu import rates
from mfu_monitor.options import other_convention
from mfu_monitor.schema.records import STEADY, StepRecord, Work
from mfu_monitor.schema.summary import Summary, fastest_step_note

FEW_STEPS = 3
MAX_STEP_TIMES = 8192  # beyond this, the percentiles come from a uniform sample


class SteadyState:
    def __init__(self, attention: str) -> None:
        self._attention = attention
        self._steady_steps = 0
        self._left_out: defaultdict[str, int] = defaultdict(int)
        self._devices = 1
        self._sum: StepRecord | None = None
        self._times: list[float] = []
        self._random = random.Random(0)  # never the user's generator
        self._late_s: defaultdict[int, float] = defaultdict(float)  # by the rank that came last
        self._compared_s = 0.0
        self._fastest: StepRecord | None = None  # of the steps that were left out
        self._flops = self._estimated_flops = 0.0  # of all steps

    def add(self, record: StepRecord) -> None:
        work = record.work
        if work.flops > 0:
            self._flops += work.flops
            self._estimated_flops += work.estimated_flops
        if record.kind != STEADY:
            if work.seconds > 0 and (self._fastest is None or _pace(work) > _pace(self._fastest.work)):
                self._fastest = record
            self._left_out[record.kind] += 1
            self._devices = max(self._devices, record.devices)
            return
        self._steady_steps += 1
        if self._sum is None:
            self._sum = StepRecord(record.step, STEADY, work, record.devices, record.whole_job)
        elif record.devices == self._sum.devices:
            self._sum.work = self._sum.work.plus(work)
        if record.straggler:
            self._late_s[record.straggler.rank] += record.straggler.seconds
            self._compared_s += work.seconds
        if self._steady_steps <= MAX_STEP_TIMES:
            self._times.append(work.seconds)
        elif (slot := int(self._random.random() * self._steady_steps)) < len(self._times):
            self._times[slot] = work.seconds

    def summarise(self, summary: Summary) -> Summary:
        figures: dict[str, Any] = {}
        if self._sum:
            figures = self._figures(self._sum, self._times)
            if self._steady_steps < FEW_STEPS:
                figures["rates_note"] = "few steps were steady, so a longer run may give other figures"
        elif fastest := self._fastest:
            figures = self._figures(fastest, [fastest.work.seconds])
            figures["rates_note"] = fastest_step_note(fastest.kind)
        return replace(
            summary,
            steps=self._steady_steps + sum(self._left_out.values()),
            steady_steps=self._steady_steps,
            left_out=dict(self._left_out),
            attention=self._attention,
            devices=self._sum.devices if self._sum else self._devices,
            estimated_fraction=self._estimated_flops / self._flops if self._flops else None,
            **figures,
        )

    def _figures(self, total: StepRecord, times: list[float]) -> dict[str, Any]:
        work = total.work
        own = rates(work, total.devices, whole_job=total.whole_job)
        figures: dict[str, Any] = {
            f.name: own[key] for f in fields(Summary) if (key := f"perf/{f.name}") in own
        }
        other = rates(
            Work(flops=work.other_flops, peak_s=work.other_peak_s, seconds=work.seconds), total.devices
        )
        both = {self._attention: own, other_convention(self._attention): other}
        for name, key in (("mfu_by_attention", "perf/mfu"), ("tflops_by_attention", "perf/tflops")):
            figures[name] = {attention: each[key] for attention, each in both.items() if key in each}
        for name, share in (("p10", 0.1), ("median", 0.5), ("p90", 0.9)):
            figures[f"step_time_{name}_s"] = float(np.quantile(times, share))
        if self._compared_s > 0:
            figures["straggler_spread"] = sum(self._late_s.values()) / self._compared_s
            figures["slowest_rank"] = max(self._late_s, key=self._late_s.__getitem__)
        return figures


def _pace(work: Work) -> float:
    return next((n for n in (work.flops, work.tokens, work.samples) if n > 0), 1.0) / work.seconds
