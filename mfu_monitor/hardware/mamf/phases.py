"""The MAMF search: time many shapes briefly, then the best of them at length.

Unlike mamf-finder.py it does not heat the card first, so its MAMF is that of a card just below its power cap.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.hardware.calibration import UNDISTURBED
from mfu_monitor.hardware.matmul import ALWAYS_AFFORDABLE, Matmuls, Shape
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe


class Phase(str, Enum):
    SCOUT = "scout"  # a few runs of every shape
    CONFIRM = "confirm"  # the full number of runs of the best dozen, which gives MAMF
    BURST = "burst"  # a few runs after a rest, for the best single one
    SUSTAIN = "sustain"  # back to back, at the power cap

    __str__ = str.__str__


class _Plan(NamedTuple):
    longest_run_s: float  # slower shapes are not tried
    scout_s: float
    confirm_s: float
    rest_s: float  # lets the power limiter recover, so that a result does not depend on the shape before
    burst_s: float
    sustain_s: float


_SHORT_RUN_S = 0.0004  # 150 such runs are over before the power limiter reacts
_ACCELERATOR = _Plan(
    longest_run_s=0.004, scout_s=1.2, confirm_s=1.2, rest_s=0.08, burst_s=0.25, sustain_s=2.7
)
_CPU = _Plan(longest_run_s=0.012, scout_s=2.0, confirm_s=3.0, rest_s=0.0, burst_s=0.0, sustain_s=1.5)


@dataclass(frozen=True, kw_only=True)
class MatmulTrial:
    phase: Phase
    shape: str  # M x N x K
    mean_tflops: float
    median_tflops: float
    max_tflops: float
    power_w: float | None
    sm_clock_mhz: float | None


Progress = Callable[[MatmulTrial, float], None]


class MatmulSearch:
    def __init__(
        self, device: torch.device, precision: str, iterations: int, warmup: int, progress: Progress | None
    ) -> None:
        self.trials: list[MatmulTrial] = []
        self.skipped: list[str] = []
        self.sustained: MatmulTrial | None = None
        self._device = device
        self._iterations = iterations
        self._warmup = warmup
        self._progress = progress
        self._plan = _CPU if device.type == "cpu" else _ACCELERATOR
        self._matmuls = Matmuls(device, precision)
        self._shapes: dict[str, Shape] = {}

    def _time(
        self, phase: Phase, shape: Shape, done: float, repeats: int, warmup: int = 0
    ) -> MatmulTrial | None:
        try:
            matmul = self._matmuls.of(shape)
            flush = phase != Phase.SUSTAIN
            timing = benchmark(matmul, device=self._device, warmup=warmup, repeats=repeats, flush_cache=flush)
        except ours(RuntimeError, MemoryError) as error:
            reason = "does not fit in memory" if is_out_of_memory(error) else describe(error)
            self.skipped.append(f"{shape}: {reason}")
            self._matmuls.release()
            return None
        trial = MatmulTrial(
            phase=phase,
            shape=str(shape),
            mean_tflops=shape.flops / timing.mean / 1e12,
            median_tflops=shape.flops / timing.median / 1e12,
            max_tflops=shape.flops / timing.min / 1e12,
            power_w=timing.power_w,
            sm_clock_mhz=timing.sm_clock_mhz,
        )
        self._shapes[trial.shape] = shape
        self.trials.append(trial)
        if self._progress:
            self._progress(trial, done)
        return trial

    def _confirm(self, shape: Shape, done: float) -> None:
        self._time(Phase.CONFIRM, shape, done, self._iterations, self._warmup)

    def _best_shapes(self, key: Callable[[MatmulTrial], float], among: Iterable[MatmulTrial]) -> list[Shape]:
        return list(dict.fromkeys(self._shapes[t.shape] for t in sorted(among, key=key, reverse=True)))

    def automatic(self, shapes: Sequence[Shape]) -> None:
        plan = self._plan
        rate = 0.0  # the best FLOP/s so far
        self._time(Phase.SCOUT, shapes[0], done=0, repeats=1)  # loads the BLAS library
        self.trials.clear()
        until = time.monotonic() + plan.scout_s
        for index, shape in enumerate(shapes):
            too_slow = shape.flops > max(rate * plan.longest_run_s, ALWAYS_AFFORDABLE)
            if rate and (too_slow or time.monotonic() > until):
                break
            if trial := self._time(Phase.SCOUT, shape, 0.2 * index / len(shapes), repeats=4, warmup=1):
                rate = max(rate, trial.max_tflops * 1e12)
        if not self.trials:
            return
        scouted = list(self.trials)
        until = time.monotonic() + plan.confirm_s
        for index, shape in enumerate(self._worth_confirming(scouted, rate)):
            if index and time.monotonic() > until:
                break
            time.sleep(plan.rest_s)
            self._confirm(shape, 0.2 + 0.02 * index)
        until = time.monotonic() + plan.burst_s
        for shape in self._best_shapes(lambda t: t.max_tflops, self.trials)[:8]:
            if time.monotonic() >= until:
                break
            time.sleep(plan.rest_s)
            self._time(Phase.BURST, shape, done=0.5, repeats=10)
        self._confirm_again()
        largest = self._shapes[scouted[-1].shape]
        heavy = [t for t in scouted if self._shapes[t.shape].flops >= largest.flops / 4]
        self._sustain(self._best_shapes(lambda t: t.median_tflops, heavy)[:3], rate)

    def _confirm_again(self) -> None:
        """Times the fastest shape again while no mean is near its best run, as when other work came between."""
        for _ in range(3):
            fastest = max(self.trials, key=lambda t: t.max_tflops)
            means = [t.mean_tflops for t in self.trials if t.phase == Phase.CONFIRM]
            if max(means, default=0) >= UNDISTURBED * fastest.max_tflops:
                return
            time.sleep(self._plan.rest_s)
            self._confirm(self._shapes[fastest.shape], 0.6)

    def _worth_confirming(self, scouted: list[MatmulTrial], rate: float) -> list[Shape]:
        """Takes the best short shapes and the best of all in turn, since only the long ones meet the power cap."""
        ranked = self._best_shapes(lambda t: t.median_tflops, scouted)
        short = [shape for shape in ranked if shape.flops / rate < _SHORT_RUN_S]
        pairs = zip(short[:8] or ranked, ranked, strict=False)
        return list(dict.fromkeys(shape for pair in pairs for shape in pair))[:12]

    def grid(self, shapes: Sequence[Shape]) -> None:
        for index, shape in enumerate(shapes):
            self._confirm(shape, 0.9 * (index + 1) / len(shapes))
        if self.trials:
            best = self._best_shapes(lambda t: t.mean_tflops, self.trials)[:1]
            self._sustain(best, max(t.mean_tflops for t in self.trials) * 1e12)

    def _sustain(self, shapes: list[Shape], rate: float) -> None:
        """Runs matmuls back to back. The first two thirds bring the card to its power cap and pick the shape."""

        def run(shape: Shape, seconds: float, done: float) -> MatmulTrial | None:
            repeats = max(1, min(int(seconds * rate / shape.flops), 20_000))
            return self._time(Phase.SUSTAIN, shape, done, repeats)

        third = self._plan.sustain_s / 3
        run(shapes[0], third, 0.92 if len(shapes) == 1 else 0.65)
        tried = [trial for shape in shapes if (trial := run(shape, third / len(shapes), 0.95))]
        if tried:
            self.sustained = run(self._best_shapes(lambda t: t.mean_tflops, tried)[0], third, 1.0)

    def release(self) -> None:
        self._matmuls.release()
