"""The quick MAMF measurement: a figure in about a second, for a device that has none.

It picks the fastest of a few shapes and takes the mean of a round of runs. Runs that other work held up are
left out. If they were the majority, the round says nothing of the device, and another is timed.
"""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence

import torch

from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.calibration import QUICK, UNDISTURBED, Calibration
from mfu_monitor.hardware.devices import Identity, release_cached_memory
from mfu_monitor.hardware.matmul import ALWAYS_AFFORDABLE, Shape, exact_precision, random_matmul
from mfu_monitor.timing.runs import flush_buffer, time_runs

BUDGET_S = 0.6
RETRY_S = 0.6  # more, on a busy device
RETRY_ROUND_S = 0.02
FAST_ENOUGH = 0.85  # of the fastest run of all. A round that never comes so near has too small a shape
LONGEST_RUN_S = 0.02  # leaves enough runs in the budget for a mean


def _ladder(identity: Identity) -> list[Shape]:
    """Returns ever larger shapes. On an accelerator the last ones fill whole waves of 128 x 256 tiles."""
    if identity.type == "cpu":
        return [Shape(side, side, side) for side in (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072)]
    rows = 32 * identity.units // 128 * 128 if identity.units else 4096
    rows = max(rows, 1024)
    squares = [Shape(side, side, side) for side in (256, 1024, 2048)]
    return [*squares, Shape(rows, 1024, 8192), Shape(rows, 2048, 8192), Shape(rows, 4096, 8192)]


def _scout(
    device: torch.device, identity: Identity, precision: str, flush: torch.Tensor | None
) -> dict[Shape, float]:
    """Returns the best FLOP/s of each shape that there is time for."""
    time_runs(random_matmul(Shape(64, 64, 64), device, precision), device, 1)  # loads the BLAS library
    scout_until = time.perf_counter() + BUDGET_S / 2
    # Each size is tried only if the last one's rate says that it is affordable: rates differ a hundredfold.
    rates: dict[Shape, float] = {}
    for shape in _ladder(identity):
        too_slow = shape.flops > max(max(rates.values(), default=0) * LONGEST_RUN_S, ALWAYS_AFFORDABLE)
        if rates and (too_slow or time.perf_counter() > scout_until):
            break
        seconds = min(time_runs(random_matmul(shape, device, precision), device, 4, flush=flush).seconds)
        rates[shape] = shape.flops / seconds
    return rates


def _rounds(rates: dict[Shape, float]) -> Iterator[tuple[Shape, float]]:
    """The shape and the seconds of each round to try: the fastest shape at length, then brief ones."""
    best = max(rates, key=rates.__getitem__)
    yield best, BUDGET_S / 2
    until = time.perf_counter() + RETRY_S
    # Shorter runs fit between the turns that another process takes.
    for shape in itertools.cycle(shape for shape in reversed(rates) if shape.flops <= best.flops):
        if time.perf_counter() > until:
            return
        yield shape, RETRY_ROUND_S


def _measure(device: torch.device, identity: Identity, precision: str) -> Calibration:
    def result(shape: Shape, seconds: Sequence[float]) -> Calibration:
        mean = shape.flops / statistics.fmean(seconds)
        figures = {"mamf_tflops": mean / 1e12, "burst_tflops": burst / 1e12}
        return calibration.new(identity, precision, method=QUICK, shape=str(shape), **figures)

    flush = flush_buffer(device)
    rates = _scout(device, identity, precision, flush)
    burst = 0.0  # over all rounds, or a round that was slow throughout would pass
    held_up = []
    for shape, round_s in _rounds(rates):
        runs = max(3, min(150, int(round_s * rates[shape] / shape.flops)))
        warmup = runs // 3  # at most 50 warm-ups and 100 runs, as in the full search
        seconds = time_runs(
            random_matmul(shape, device, precision), device, runs - warmup, warmup=warmup, flush=flush
        ).seconds
        fastest = shape.flops / min(seconds)
        burst = max(burst, fastest)
        undisturbed = [run for run in seconds if shape.flops / run >= UNDISTURBED * burst]
        if len(undisturbed) > len(seconds) / 2 and fastest >= FAST_ENOUGH * burst:
            return result(shape, undisturbed)
        held_up.append((shape, seconds))
    return result(*held_up[0])


def measure_quickly(device: torch.device, identity: Identity, precision: str) -> Calibration:
    """If every round was held up, the result is the first one's plain mean, and is `disturbed`."""
    try:
        with exact_precision(device, precision):
            return _measure(device, identity, precision)
    finally:
        release_cached_memory(device)
