"""Lets the GPU check our FLOP count: its own counters say how busy its pipes were.

The two never agree exactly. Kernels skip masked attention, pad small matrices and compute scores twice, so a count
gives the least and the most that the pipes can have done. The readings must fall between those.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import torch

from mfu_monitor.flops.count import LEAST, MOST, Count
from mfu_monitor.hardware.counters import Activity, Counters
from mfu_monitor.hardware.devices import Identity
from mfu_monitor.hardware.nvml import has_nvml
from mfu_monitor.hardware.peaks import peak_of
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CONFIRMED, STEADY, TOO_HIGH, TOO_LOW, StepRecord
from mfu_monitor.timing.clock import now

UNCOUNTED = "work that the GPU's counters show"
WINDOW_S, WINDOWS_FOR_AN_ALARM = 1.0, 3
_LEAST_SAMPLED_S = 0.5
_LEAST_ACTIVITY = 0.02  # below this, agreement proves nothing
_CUDA_CORES = 1 / 7  # of the slowest tensor rate, TF32's: depthwise and thin products run there instead
_ELEMENTWISE = 0.1  # of the fp32 pipe, for norms, activations and the optimizer


class _Tolerance(NamedTuple):
    over: float  # how many times the reading the least may be
    under: float  # how many times the most the reading may be
    slack: float  # in shares of the peak


# Hopper's older matmul instruction keeps the pipes busy for 1.6 times the ideal time.
_TO_ALARM, _TO_CONFIRM = _Tolerance(1.25, 2.0, 0.01), _Tolerance(1.1, 1.35, 0.002)


class Claim(NamedTuple):
    """Bounds on the seconds for which a count keeps each pipe busy at its peak. NaN where they are not known."""

    tensor_least: float = nan
    tensor_most: float = nan
    fp32_least: float = nan
    fp32_most: float = nan


@dataclass
class _Sums:
    """Over steady steps, and over the samples that lie within them."""

    step_s: float = 0.0
    claim: Claim = dataclasses.field(default_factory=lambda: Claim(0.0, 0.0, 0.0, 0.0))
    sampled_s: float = 0.0
    tensor_s: float = 0.0
    fp32_s: float = 0.0
    fp16_s: float = 0.0
    dram_s: float = 0.0

    def add_step(self, record: StepRecord, claims: list[Claim]) -> None:
        self.step_s += record.work.seconds
        self.claim = Claim(*map(sum, zip(self.claim, *claims, strict=True)))

    def add_sample(self, sample: Activity) -> None:
        seconds = sample.end - sample.start
        self.sampled_s += seconds
        self.tensor_s += sample.tensor * seconds
        self.fp32_s += sample.fp32 * seconds
        self.fp16_s += sample.fp16 * seconds
        self.dram_s += sample.dram * seconds

    def contradiction(self, tolerance: _Tolerance) -> str:
        claim = Claim(*(seconds / self.step_s for seconds in self.claim))
        tensor, fp32, fp16 = (
            seconds / self.sampled_s for seconds in (self.tensor_s, self.fp32_s, self.fp16_s)
        )
        over, under, slack = tolerance
        if claim.tensor_least > over * (tensor + _CUDA_CORES * (fp32 + fp16)) + slack:
            return TOO_HIGH
        if claim.fp32_least > over * fp32 + slack:
            return TOO_HIGH
        # Fused attention in fp32 runs on the tensor cores, in less time than the fp32 pipe would take.
        if tensor > under * claim.tensor_most + claim.fp32_most - claim.fp32_least + slack:
            return TOO_LOW
        if claim.fp32_most > claim.tensor_most and fp32 > under * claim.fp32_most + _ELEMENTWISE:
            return TOO_LOW
        return ""


class HardwareCheck:
    """Gets this device's steps in order, however late. `gauges` are the values to log with the latest."""

    def __init__(self, device: torch.device, identity: Identity, warn_once: WarnOnce) -> None:
        self.gauges: dict[str, float] = {}
        self.alarm = ""  # the first, which stands for the rest of the run
        self._identity, self._warn_once = identity, warn_once
        self._peaks: dict[str, float] = {}
        self._counters = None
        if has_nvml(device) and identity.units and self._peak("bf16") > 0:
            self._counters = Counters(device, self._peak("bf16") / 1e12, identity.units)
        self._window, self._run = _Sums(), _Sums()
        self._time = self._steady_since = self._shown_at = (
            now()
        )  # at which the device finished the latest step
        self._streak, self._streak_length = "", 0

    def _peak(self, precision: str) -> float:
        """The table's, whatever peak the user gave."""
        if precision not in self._peaks:
            self._peaks[precision] = (
                peak_of(self._identity, precision, None).theoretical_tflops or nan
            ) * 1e12
        return self._peaks[precision]

    def claim(self, count: Count | None) -> Claim:
        if self._counters is None or count is None:
            return Claim()
        least, most = count.by_precision(LEAST), count.by_precision(MOST)
        if not most and count.total("full") + count.total("masked"):  # given, and its dtypes were never seen
            return Claim()

        def seconds(flops: dict[str, float], on_tensor_cores: bool) -> float:
            return sum(n / self._peak(p) for p, n in flops.items() if (p != "fp32") == on_tensor_cores)

        least.pop("fp64", None)  # which has a pipe of its own beside the tensor cores
        return Claim(seconds(least, True), seconds(most, True), seconds(least, False), seconds(most, False))

    def add(self, record: StepRecord, claims: list[Claim], queued_at: float) -> None:
        """`queued_at` is when the host had launched all of the step."""
        if self._counters is None:
            return
        outside_s = sum(seconds for _, seconds in record.outside)
        self._time = min(max(self._time + outside_s + record.work.seconds, queued_at), now())
        samples, waiting = [], self._counters.activities
        while waiting and waiting[0].end <= self._time:
            samples.append(waiting.popleft())
        self._show(samples)
        if record.kind != STEADY or outside_s > 0.02 * record.work.seconds:
            self._window, self._steady_since = _Sums(), self._time
            return
        for sums in (self._window, self._run):
            sums.add_step(record, claims)
            for sample in samples:
                if sample.start >= self._steady_since:
                    sums.add_sample(sample)
        if self._window.step_s >= WINDOW_S and self._window.sampled_s >= _LEAST_SAMPLED_S:
            window, self._window = self._window, _Sums()
            self._judge(window, record.step)

    def _show(self, samples: list[Activity]) -> None:
        if samples:
            sums = _Sums()
            for sample in samples:
                sums.add_sample(sample)
            self._shown_at = self._time
            self.gauges |= {
                "perf/ofu": sums.tensor_s / sums.sampled_s,
                "perf/dram_active": sums.dram_s / sums.sampled_s,
            }
        elif self.gauges and self._time - self._shown_at > WINDOW_S:  # the card is shared now
            self.gauges, self._window, self._steady_since = {}, _Sums(), self._time

    def _judge(self, window: _Sums, step: int) -> None:
        found = window.contradiction(_TO_ALARM)
        self._streak, self._streak_length = found, self._streak_length + 1 if found == self._streak else 1
        self.gauges.pop("perf/flops_contradicted", None)
        self.gauges.pop("perf/flops_incomplete", None)
        if not found or self._streak_length < WINDOWS_FOR_AN_ALARM:
            return
        self.gauges["perf/flops_contradicted"] = 1.0
        if found == TOO_LOW:
            self.gauges["perf/flops_incomplete"] = 1.0
        self.alarm = self.alarm or found
        self._warn_once("hardware check", _warning(window, found, step))

    def figures(self, *, complete: bool) -> dict[str, object]:
        """Fields of a `Summary`."""
        run = self._run
        if self._counters is None:
            return {}
        if run.sampled_s < _LEAST_SAMPLED_S:
            return {"hardware_note": self._counters.obstacle or "the steady steps took under a second"}
        figures: dict[str, object] = {
            "ofu": run.tensor_s / run.sampled_s,
            "dram_active": run.dram_s / run.sampled_s,
        }
        if self.alarm:
            return figures | {"hardware_check": self.alarm}
        if not complete or not run.claim.tensor_most >= 0:
            return figures | {"hardware_note": "there is no whole count with known dtypes to compare"}
        if max(run.claim.tensor_least, run.claim.fp32_least) < _LEAST_ACTIVITY * run.step_s:
            return figures | {"hardware_note": "the pipes had too little to do"}
        if run.contradiction(_TO_CONFIRM):
            return figures | {"hardware_note": "the figures differ, but not enough to rule the count out"}
        return figures | {"hardware_check": CONFIRMED}

    def close(self) -> None:
        if self._counters:
            self._counters.close()


def _warning(window: _Sums, found: str, step: int) -> str:
    claim, seconds = window.claim, window.step_s
    cause = (
        "MFU is too high: check flops_per_batch, if you gave one"
        if found == TOO_HIGH
        else "MFU is a lower bound: flops_per_batch is too low, a kernel is out of our sight, or the optimizer "
        "multiplies large matrices"
    )
    return (
        f"the GPU's counters contradict the FLOP count. Around step {step} its tensor pipes did "
        f"{window.tensor_s / window.sampled_s:.1%} of their peak, where the count gives "
        f"{claim.tensor_least / seconds:.1%} to {claim.tensor_most / seconds:.1%}; its fp32 pipes did "
        f"{window.fp32_s / window.sampled_s:.1%}, where it gives {claim.fp32_most / seconds:.1%}. {cause}."
    )
