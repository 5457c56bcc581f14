"""Lets the GPU check our FLOP count: its own counters say how busy its pipes were.

The two never agree exactly. Kernels skip masked attention, pad small matrices and compute scores twice, so a count
gives the least and the most that the pipes can have done. The readings must fall between those.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from math import nan
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from mfu_monitor.core.protocols import Batch, Observer, Step
from mfu_monitor.flops.count import LEAST, MOST, Count
from mfu_monitor.hardware.counters import Activity, Counters
from mfu_monitor.hardware.devices import Identity
from mfu_monitor.hardware.nvml import has_nvml
from mfu_monitor.hardware.peaks import peak_of
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CONFIRMED, STEADY, TOO_HIGH, TOO_LOW, StepRecord
from mfu_monitor.schema.summary import Summary
from mfu_monitor.timing.clock import now

UNCOUNTED = "work that the GPU's counters show"
WINDOW_S, WINDOWS_FOR_AN_ALARM = 1.0, 3
_LEAST_SAMPLED_S = 0.5
_MOST_OUTSIDE = 0.02  # of a step's time. After a longer pause the samples no longer describe steps alone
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


_NOTHING = Claim(0.0, 0.0, 0.0, 0.0)


@dataclass
class _Sums:
    """These are sums over steady steps, and over the samples that lie within them."""

    step_s: float = 0.0
    claim: Claim = _NOTHING
    sampled_s: float = 0.0
    tensor_s: float = 0.0
    fp32_s: float = 0.0
    fp16_s: float = 0.0
    dram_s: float = 0.0

    def add_steps(self, seconds: float, claims: list[Claim]) -> None:
        self.step_s += seconds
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


class HardwareCheck(Observer):
    """It gets this device's steps in order, however late, and lays the samples over them by the host's clock."""

    def __init__(self, device: torch.device, identity: Identity, warn_once: WarnOnce) -> None:
        self._identity = identity
        self._warn_once = warn_once
        self._gauges: dict[str, float] = {}
        self._alarm = ""  # the first, which stands for the rest of the run
        self._peaks: dict[str, float] = {}
        self._claims: WeakKeyDictionary[Count, Claim] = WeakKeyDictionary()
        self._counters = Counters(device, self._peak("bf16") / 1e12, identity.units or 0)
        self._window, self._run = _Sums(), _Sums()
        # The steady steps that are not yet in those sums. They are added when a sample comes.
        self._new_s = 0.0
        self._new_batches: list[Batch] = []
        self._time = now()  # at which the device finished the latest step
        self._steady_since = self._shown_at = self._time
        self._streak, self._streak_length = "", 0

    @staticmethod
    def applies(device: torch.device, identity: Identity) -> bool:
        return bool(
            has_nvml(device) and identity.units and peak_of(identity, "bf16", None).theoretical_tflops
        )

    def _peak(self, precision: str) -> float:
        """Returns the device table's FLOP/s, whatever peak the user gave."""
        if precision not in self._peaks:
            self._peaks[precision] = (
                peak_of(self._identity, precision, None).theoretical_tflops or nan
            ) * 1e12
        return self._peaks[precision]

    def _claim(self, count: Count | None) -> Claim:
        if count is not None and count not in self._claims:
            self._claims[count] = self._bounds(count)
        return Claim() if count is None else self._claims[count]

    def _bounds(self, count: Count) -> Claim:
        least, most = count.by_precision(LEAST), count.by_precision(MOST)
        if not most and count.total("full") + count.total("masked"):  # given, and its dtypes were never seen
            return Claim()

        def seconds(flops: dict[str, float], on_tensor_cores: bool) -> float:
            return sum(n / self._peak(p) for p, n in flops.items() if (p != "fp32") == on_tensor_cores)

        least.pop("fp64", None)  # which has a pipe of its own beside the tensor cores
        return Claim(seconds(least, True), seconds(most, True), seconds(least, False), seconds(most, False))

    def finish_step(self, step: Step, record: StepRecord) -> None:
        seconds = record.work.seconds
        outside_s = sum(part for _, part in record.outside) if record.outside else 0.0
        self._time = min(max(self._time + outside_s + seconds, step.launched_at), now())
        samples, waiting = [], self._counters.activities
        while waiting and waiting[0].end <= self._time:
            samples.append(waiting.popleft())
        if samples:
            self._show(samples)
        elif self._gauges and self._time - self._shown_at > WINDOW_S:  # the card is shared now
            self._gauges = {}
            self._new_window()
        if record.kind != STEADY or outside_s > _MOST_OUTSIDE * seconds:
            self._new_window()
        else:
            self._new_s += seconds
            self._new_batches += step.batches
            if samples or self._new_s >= WINDOW_S:
                self._add_up([sample for sample in samples if sample.start >= self._steady_since])
                self._judge(record.step)
        record.gauges |= self._gauges

    def _add_up(self, samples: list[Activity]) -> None:
        counts = Counter(batch.count for batch in self._new_batches if not batch.failed)
        claims = [Claim(*(times * s for s in self._claim(count))) for count, times in counts.items()]
        for sums in (self._window, self._run):
            sums.add_steps(self._new_s, claims)
            for sample in samples:
                sums.add_sample(sample)
        self._new_s = 0.0
        self._new_batches = []

    def _new_window(self) -> None:
        self._add_up([])
        self._window = _Sums()
        self._steady_since = self._time

    def _show(self, samples: list[Activity]) -> None:
        sums = _Sums()
        for sample in samples:
            sums.add_sample(sample)
        self._shown_at = self._time
        self._gauges["perf/ofu"] = sums.tensor_s / sums.sampled_s
        self._gauges["perf/dram_active"] = sums.dram_s / sums.sampled_s

    def _judge(self, step: int) -> None:
        window = self._window
        if window.step_s < WINDOW_S or window.sampled_s < _LEAST_SAMPLED_S:
            return
        self._window = _Sums()
        found = window.contradiction(_TO_ALARM)
        self._streak_length = self._streak_length + 1 if found == self._streak else 1
        self._streak = found
        self._gauges.pop("perf/flops_contradicted", None)
        self._gauges.pop("perf/flops_incomplete", None)
        if not found or self._streak_length < WINDOWS_FOR_AN_ALARM:
            return
        self._gauges["perf/flops_contradicted"] = 1.0
        if found == TOO_LOW:
            self._gauges["perf/flops_incomplete"] = 1.0
        self._alarm = self._alarm or found
        self._warn_once("hardware check", _warning(window, found, step))

    def summarise(self, summary: Summary) -> Summary:
        run = self._run
        if self._alarm == TOO_LOW:
            summary = replace(summary, missing=tuple(sorted({*summary.missing, UNCOUNTED})))
        if run.sampled_s < _LEAST_SAMPLED_S:
            return replace(
                summary, hardware_note=self._counters.obstacle or "the steady steps took under a second"
            )
        summary = replace(summary, ofu=run.tensor_s / run.sampled_s, dram_active=run.dram_s / run.sampled_s)
        if self._alarm:
            return replace(summary, hardware_check=self._alarm)
        if summary.missing or not run.claim.tensor_most >= 0:
            return replace(summary, hardware_note="there is no whole count with known dtypes to compare")
        if max(run.claim.tensor_least, run.claim.fp32_least) < _LEAST_ACTIVITY * run.step_s:
            return replace(summary, hardware_note="the pipes had too little to do")
        if run.contradiction(_TO_CONFIRM):
            return replace(summary, hardware_note="the figures differ, but not enough to rule the count out")
        return replace(summary, hardware_check=CONFIRMED)

    def close(self) -> None:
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
