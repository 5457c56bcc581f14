"""Finds the fastest matmul that a device can do: on average, at best, and for good."""

from __future__ import annotations

import datetime
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.devices import find_device, identify, release_cached_memory, selected, software
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.hardware.nvml import open_sensors
from mfu_monitor.hardware.peaks import peak_of
from mfu_monitor.notices import describe
from mfu_monitor.options import check_positive
from mfu_monitor.precisions import precision_name
from mfu_monitor.tuning.benchmark import Timing, benchmark
from mfu_monitor.tuning.matmul import ALWAYS_AFFORDABLE, Matmuls, Shape, exact_precision
from mfu_monitor.tuning.shapes import candidates

ITERATIONS, WARMUP_ITERATIONS = 100, 50


class _Plan(NamedTuple):
    longest_run_s: float  # dearer shapes are not tried
    scout_s: float
    confirm_s: float
    rest_s: float  # lets the power limiter recover, so that a result does not depend on the shape before
    burst_s: float
    sustain_s: float


_ACCELERATOR = _Plan(
    longest_run_s=0.004, scout_s=1.2, confirm_s=1.2, rest_s=0.08, burst_s=0.25, sustain_s=2.7
)
_CPU = _Plan(longest_run_s=0.012, scout_s=2.0, confirm_s=3.0, rest_s=0.0, burst_s=0.0, sustain_s=1.5)


@dataclass(frozen=True, kw_only=True)
class MatmulTrial:
    phase: str  # "scout", "confirm", "burst" or "sustain"
    shape: str  # M x N x K
    mean_tflops: float
    median_tflops: float
    max_tflops: float
    power_w: float | None
    sm_clock_mhz: float | None


@dataclass(frozen=True, kw_only=True)
class MamfResult:
    """A figure is None if the search ended before it was measured."""

    device: str
    dtype: str
    software: str
    mamf_tflops: float | None
    mamf_shape: str | None
    burst_tflops: float | None
    burst_shape: str | None
    sustained_tflops: float | None
    sustained_shape: str | None
    power_w: float | None  # while sustained
    sm_clock_mhz: float | None
    theoretical_tflops: float | None
    published_mamf_tflops: float | None
    seconds: float
    interrupted: bool
    saved_to: str | None
    skipped: tuple[str, ...]
    notes: tuple[str, ...]
    trials: tuple[MatmulTrial, ...]


Progress = Callable[[MatmulTrial, float], None]


class _Search:
    def __init__(
        self, device: torch.device, precision: str, iterations: int, warmup: int, progress: Progress | None
    ) -> None:
        self.trials: list[MatmulTrial] = []
        self.skipped: list[str] = []
        self.sustained: MatmulTrial | None = None
        self._device, self._iterations, self._warmup, self._progress = device, iterations, warmup, progress
        self._plan = _CPU if device.type == "cpu" else _ACCELERATOR
        self._matmuls = Matmuls(device, precision)
        self._shapes: dict[str, Shape] = {}

    def _time(
        self, phase: str, shape: Shape, done: float, repeats: int, warmup: int = 0
    ) -> MatmulTrial | None:
        try:
            matmul = self._matmuls.of(shape)
            timing = benchmark(
                matmul, device=self._device, warmup=warmup, repeats=repeats, flush_cache=phase != "sustain"
            )
        except (RuntimeError, MemoryError) as error:
            self.skipped.append(
                f"{shape}: {'does not fit in memory' if is_out_of_memory(error) else describe(error)}"
            )
            self._matmuls.release()
            return None
        trial = _trial(phase, shape, timing)
        self._shapes[trial.shape] = shape
        self.trials.append(trial)
        if self._progress:
            self._progress(trial, done)
        return trial

    def _best_shapes(self, key: Callable[[MatmulTrial], float], among: Iterable[MatmulTrial]) -> list[Shape]:
        return list(dict.fromkeys(self._shapes[t.shape] for t in sorted(among, key=key, reverse=True)))

    def clever(self, shapes: Sequence[Shape]) -> None:
        plan, rate = self._plan, 0.0
        self._time("scout", shapes[0], 0, 1)  # loads the BLAS library
        self.trials.clear()
        until = time.monotonic() + plan.scout_s
        for index, shape in enumerate(shapes):
            too_dear = rate and shape.flops > max(rate * plan.longest_run_s, ALWAYS_AFFORDABLE)
            if too_dear or (rate and time.monotonic() > until):
                break
            if trial := self._time("scout", shape, 0.2 * index / len(shapes), 4, 1):
                rate = max(rate, trial.max_tflops * 1e12)
        if not self.trials:
            return
        scouted = list(self.trials)
        until = time.monotonic() + plan.confirm_s
        for index, shape in enumerate(self._worth_confirming(scouted, rate)):
            if index and time.monotonic() > until:
                break
            time.sleep(plan.rest_s)
            self._time("confirm", shape, 0.2 + 0.02 * index, self._iterations, self._warmup)
        until = time.monotonic() + plan.burst_s
        for shape in self._best_shapes(lambda t: t.max_tflops, self.trials)[:8]:
            if time.monotonic() >= until:
                break
            time.sleep(plan.rest_s)
            self._time("burst", shape, 0.5, 10)
        heavy = [
            t for t in scouted if self._shapes[t.shape].flops >= self._shapes[scouted[-1].shape].flops / 4
        ]
        self._sustain(self._best_shapes(lambda t: t.median_tflops, heavy)[:3], rate)

    def _worth_confirming(self, scouted: list[MatmulTrial], rate: float) -> list[Shape]:
        """The best short shapes and the best long ones, in turn: only the long ones meet the power cap in 150 runs."""
        ranked = self._best_shapes(lambda t: t.median_tflops, scouted)
        short = [shape for shape in ranked if shape.flops / rate < 0.0004]
        pairs = zip(short[:8] or ranked, ranked, strict=False)
        return list(dict.fromkeys(shape for pair in pairs for shape in pair))[:12]

    def grid(self, shapes: Sequence[Shape]) -> None:
        for index, shape in enumerate(shapes):
            self._time("confirm", shape, 0.9 * (index + 1) / len(shapes), self._iterations, self._warmup)
        if self.trials:
            best = self._best_shapes(lambda t: t.mean_tflops, self.trials)[:1]
            self._sustain(best, max(t.mean_tflops for t in self.trials) * 1e12)

    def _sustain(self, shapes: list[Shape], rate: float) -> None:
        """Back to back. The first two thirds bring the card to its power cap and pick the shape."""

        def run(shape: Shape, seconds: float, done: float) -> MatmulTrial | None:
            return self._time("sustain", shape, done, max(1, min(int(seconds * rate / shape.flops), 20_000)))

        third = self._plan.sustain_s / 3
        run(shapes[0], third, 0.92 if len(shapes) == 1 else 0.65)
        tried = [trial for shape in shapes if (trial := run(shape, third / len(shapes), 0.95))]
        if tried:
            self.sustained = run(self._best_shapes(lambda t: t.mean_tflops, tried)[0], third, 1.0)

    def release(self) -> None:
        self._matmuls.release()


def _trial(phase: str, shape: Shape, timing: Timing) -> MatmulTrial:
    return MatmulTrial(
        phase=phase,
        shape=str(shape),
        mean_tflops=shape.flops / timing.mean / 1e12,
        median_tflops=shape.flops / timing.median / 1e12,
        max_tflops=shape.flops / timing.min / 1e12,
        power_w=timing.power_w,
        sm_clock_mhz=timing.sm_clock_mhz,
    )


def find_mamf(
    device: str | torch.device | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    *,
    shapes: Iterable[Sequence[int]] | None = None,
    iterations: int = ITERATIONS,
    warmup_iterations: int = WARMUP_ITERATIONS,
    save: bool | None = None,
    progress: Progress | None = None,
) -> MamfResult:
    """Measure a device's MAMF, burst and sustained matmul rates. Ctrl-C returns the best so far.

    Args:
        device: By default the machine's accelerator, or else its CPU.
        dtype: bf16, fp16, tf32, fp32, fp64 or fp8, as a name or a torch dtype.
        shapes: (M, N, K) triples to try instead of our own choice. K is the shared dimension.
        save: Whether the result becomes this device's calibration. By default it does unless the search was
            narrow or interrupted, or another process was using the GPU.
        progress: Called with each trial and the fraction of the search that is done.
    """
    found, precision = find_device(device), precision_name(dtype)
    check_positive("iterations", iterations, whole=True)
    if warmup_iterations:
        check_positive("warmup_iterations", warmup_iterations, whole=True)
    given = None if shapes is None else [Shape.checked(shape) for shape in shapes]
    if given == []:
        raise ValueError("shapes is empty")
    identity, started, interrupted, shared = identify(found), time.monotonic(), False, False
    search = _Search(found, precision, iterations, warmup_iterations, progress)
    try:
        with selected(found), exact_precision(found, precision):
            shared = _is_shared(found)
            search.grid(given) if given else search.clever(candidates(identity))
            shared = shared or _is_shared(found)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        search.release()
        release_cached_memory(found)
    if not search.trials and not interrupted:
        raise ValueError(f"no {precision} matmul ran on {identity} ({search.skipped[0]})")

    confirmed = [trial for trial in search.trials if trial.phase == "confirm"]
    best = max(confirmed or search.trials, key=lambda trial: trial.mean_tflops, default=None)
    flushed = [trial for trial in search.trials if trial.phase != "sustain"]
    burst = max(flushed, key=lambda trial: trial.max_tflops, default=None)
    shared = shared or bool(best and best.mean_tflops < best.max_tflops / 4)  # runs were held up
    notes = _rocm_advice() if found.type == "cuda" and torch.version.hip else []
    notes += ["another process was using the device, so the figures may be too low"] * shared
    notes += ["no shape was confirmed yet, so MAMF is from the short scout"] * bool(best and not confirmed)
    narrow = given is not None or (iterations, warmup_iterations) != (ITERATIONS, WARMUP_ITERATIONS)
    doubts = {
        "was interrupted": interrupted,
        "was narrowed by its arguments": narrow,
        "shared the device": shared,
    }
    doubt = next((reason for reason, holds in doubts.items() if holds), None)
    measured = saved_to = None
    if best and burst:
        measured = calibration.Calibration(
            device=identity.name,
            units=identity.units,
            dtype=precision,
            software=software(),
            method="search",
            mamf_tflops=best.mean_tflops,
            burst_tflops=burst.max_tflops,
            shape=best.shape,
            date=datetime.date.today().isoformat(),
        )
        if save is None and doubt:
            notes.append(
                f"not saved as the calibration, since the search {doubt} (--save or save=True overrides this)"
            )
        elif save is not False:
            try:
                saved_to = str(calibration.save(measured))
            except OSError as error:
                notes.append(f"the calibration could not be saved ({describe(error)})")
    sustained = search.sustained
    return MamfResult(
        device=str(identity),
        dtype=precision,
        software=software(),
        mamf_tflops=best.mean_tflops if best else None,
        mamf_shape=best.shape if best else None,
        burst_tflops=burst.max_tflops if burst else None,
        burst_shape=burst.shape if burst else None,
        sustained_tflops=sustained.mean_tflops if sustained else None,
        sustained_shape=sustained.shape if sustained else None,
        power_w=sustained.power_w if sustained else None,
        sm_clock_mhz=sustained.sm_clock_mhz if sustained else None,
        theoretical_tflops=peak_of(identity, precision, measured).theoretical_tflops,
        published_mamf_tflops=peak_of(identity, precision, None).mamf_tflops,
        seconds=time.monotonic() - started,
        interrupted=interrupted,
        saved_to=saved_to,
        skipped=tuple(dict.fromkeys(search.skipped)),
        notes=tuple(notes),
        trials=tuple(search.trials),
    )


def _is_shared(device: torch.device) -> bool:
    with open_sensors(device) as sensors:
        if sensors is None:
            return False
        torch.zeros(1, device=device).item()  # gives us a context, and leaves us idle
        return sensors.is_shared()


def _rocm_advice() -> list[str]:
    advice = []
    if os.environ.get("PYTORCH_TUNABLEOP_ENABLED") != "1":
        advice.append("AMD GPUs usually need PYTORCH_TUNABLEOP_ENABLED=1 for their best matmul kernels")
    balancing = Path("/proc/sys/kernel/numa_balancing")
    if not balancing.exists() or balancing.read_text().strip() != "0":
        advice.append("NUMA balancing can slow AMD GPUs: check that `sysctl kernel.numa_balancing` is 0")
    return advice
