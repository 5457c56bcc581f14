"""What a step did and how long it took, and the metrics that follow from the two."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan, nan
from operator import add
from typing import Any, NamedTuple

from mfu_monitor.safety.warn_once import warn

STEADY, WARM_UP, WATCHED, COMPILE, PROFILED = "steady", "warm-up", "watched", "compile", "profiled"
FAILED = "failed"  # every batch of the step raised an error; such a step is never logged
VALIDATION, CHECKPOINT, STARTUP, OTHER = "validation", "checkpoint", "startup", "other"  # time outside steps
CONFIRMED, TOO_HIGH, TOO_LOW = "confirmed", "count too high", "count too low"  # by the GPU's own counters
FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER = "forward", "backward", "recompute", "optimizer"
CAUSES = (VALIDATION, CHECKPOINT, STARTUP, OTHER)
# The metrics that are work over time. Over several steps, each is weighted by step time.
RATES = ("mfu", "mamfu", "hfu", "tflops", "tokens_per_s", "samples_per_s", "data_wait_fraction")


class Work(NamedTuple):
    """Everything that adds up over batches, steps and ranks. NaN is "not known", and stays so in a sum."""

    flops: float = nan
    peak_s: float = nan  # the ideal time of the model FLOPs at the theoretical peak
    mamf_s: float = nan  # and at MAMF
    hardware_s: float = nan  # the ideal time of model FLOPs and recomputation at the theoretical peak
    other_peak_s: float = nan  # `peak_s` under the other attention convention
    other_flops: float = nan
    incomplete: float = 0.0  # batches whose count lacks something
    samples: float = nan
    tokens: float = nan
    real_tokens: float = nan
    seconds: float = 0.0
    wait_s: float = 0.0

    def plus(self, other: Work) -> Work:
        return Work._make(map(add, self, other))


class StepRecord(NamedTuple):
    step: int
    kind: str
    work: Work
    devices: int = 1  # whose work is summed in `work`; its times are one device's
    whole_job: bool = True
    outside: tuple[tuple[str, float], ...] = ()  # seconds since the last step that belong to none, by cause
    energy_j: float = nan  # since the run began
    arrivals: tuple[float, ...] = ()  # one rank's, see distributed/stragglers.py
    straggler: tuple[float, int] | None = None  # a job's: seconds from first rank to last, and the last
    position: tuple[int, ...] = (0, 0, 0)  # one rank's, see distributed/failures.py


def rates(work: Work, devices: int = 1, steps: int = 1, *, whole_job: bool = True) -> dict[str, float]:
    """Summed work over summed time. What is not known is left out."""
    seconds = work.seconds if work.seconds > 0 else nan
    device_seconds = seconds * devices if work.flops else nan
    values = {
        "perf/mfu": work.peak_s / device_seconds,
        "perf/mamfu": work.mamf_s / device_seconds,
        "perf/hfu": work.hardware_s / device_seconds,
        "perf/tflops": work.flops / device_seconds / 1e12,
        "perf/peak_tflops": work.flops / (work.peak_s or nan) / 1e12,
        "perf/step_time_s": work.seconds / steps,
        "perf/data_wait_fraction": work.wait_s / seconds,
        "perf/padding_fraction": 1 - work.real_tokens / (work.tokens or nan),
    }
    if whole_job:
        values["perf/tokens_per_s"] = work.tokens / seconds
        values["perf/samples_per_s"] = work.samples / seconds
        values["perf/step_flops"] = (work.flops or nan) / steps
        values["perf/step_tokens"] = work.tokens / steps
        values["perf/step_real_tokens"] = work.real_tokens / steps
    if work.incomplete:
        values["perf/flops_incomplete"] = 1.0
    return {key: value for key, value in values.items() if value == value}


class Totals:
    """Since the start of training, across resumes."""

    VERSION = 1

    def __init__(self) -> None:
        self.tokens = self.samples = self.flops = 0.0
        self.steps = 0

    def load(self, state: Mapping[str, Any], rank: int) -> None:
        if state == {"version": self.VERSION}:
            self.forget()
            if rank == 0:
                warn("the totals are left out: the state is not rank 0's, which alone has them.")
            return
        if not isinstance(state, Mapping) or not {"version", "tokens", "samples", "flops"} <= state.keys():
            raise ValueError(f"this is not a monitor's state: {state!r:.100}")
        if state["version"] != self.VERSION:
            raise ValueError(f"the state's format version, {state['version']}, needs a newer mfu-monitor")
        values = (state[key] for key in ("tokens", "samples", "flops"))
        self.tokens, self.samples, self.flops = (nan if value is None else float(value) for value in values)
        self.steps = int(state.get("steps", 0))

    def add(self, record: StepRecord) -> None:
        work = record.work
        if not record.whole_job:
            self.forget()
        # A batch without tokens has none, but a batch without a FLOP count leaves the total unknown.
        tokens, samples = (0 if isnan(count) else count for count in (work.tokens, work.samples))
        # No call between these, at which a signal handler could save half of a step.
        self.steps += 1
        self.tokens += tokens
        self.samples += samples
        self.flops += work.flops

    def forget(self) -> None:
        self.tokens = self.samples = self.flops = nan

    def metrics(self) -> dict[str, float]:
        values = {
            "perf/total_tokens": self.tokens,
            "perf/total_samples": self.samples,
            "perf/total_flops": self.flops,
        }
        return {key: value for key, value in values.items() if value > 0}

    def state(self, rank: int) -> dict[str, float | None]:
        if rank:  # no key of rank 0's, since torch.distributed.checkpoint keeps any one rank's value for each
            return {"version": self.VERSION}
        values = {"tokens": self.tokens, "samples": self.samples, "flops": self.flops}
        return {
            "version": self.VERSION,
            "steps": self.steps,
            **{key: value if value == value else None for key, value in values.items()},
        }


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """Dense TFLOP/s in one dtype. Where a figure is None, its source says why."""

    device: str
    dtype: str
    theoretical_tflops: float | None
    theoretical_source: str
    mamf_tflops: float | None
    mamf_source: str
