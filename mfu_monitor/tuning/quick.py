"""A MAMF figure in under a second, for a device that has none."""

from __future__ import annotations

import datetime
import statistics
import time

import torch

from mfu_monitor.hardware.calibration import Calibration
from mfu_monitor.hardware.devices import Identity, release_cached_memory, software
from mfu_monitor.timing.runs import flush_buffer, time_runs
from mfu_monitor.tuning.matmul import ALWAYS_AFFORDABLE, Shape, exact_precision, random_matmul

BUDGET_S = 0.6
LONGEST_RUN_S = 0.02  # leaves enough runs in the budget for a mean


def _ladder(identity: Identity) -> list[Shape]:
    """Growing shapes. On an accelerator the last ones fill whole waves of 128 x 256 tiles."""
    if identity.type == "cpu":
        return [Shape(side, side, side) for side in (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072)]
    rows = 32 * identity.units // 128 * 128 if identity.units else 4096
    rows = max(rows, 1024)
    squares = [Shape(side, side, side) for side in (256, 1024, 2048)]
    return [*squares, Shape(rows, 1024, 8192), Shape(rows, 2048, 8192), Shape(rows, 4096, 8192)]


def _measure(device: torch.device, identity: Identity, precision: str) -> tuple[Shape, list[float]]:
    flush = flush_buffer(device)
    time_runs(random_matmul(Shape(64, 64, 64), device, precision), device, 1)  # loads the BLAS library
    scout_until = time.perf_counter() + BUDGET_S / 2
    # Each size is tried only if the last one's rate says that it is affordable: rates differ a hundredfold.
    rates: dict[Shape, float] = {}
    for shape in _ladder(identity):
        too_dear = rates and shape.flops > max(max(rates.values()) * LONGEST_RUN_S, ALWAYS_AFFORDABLE)
        if too_dear or (rates and time.perf_counter() > scout_until):
            break
        seconds = min(time_runs(random_matmul(shape, device, precision), device, 4, flush=flush).seconds)
        rates[shape] = shape.flops / seconds
    shape = max(rates, key=rates.__getitem__)
    runs = max(3, min(150, int(BUDGET_S / 2 * rates[shape] / shape.flops)))
    matmul, warmup = random_matmul(shape, device, precision), runs // 3
    return shape, time_runs(matmul, device, runs - warmup, warmup=warmup, flush=flush).seconds


def measure_quickly(device: torch.device, identity: Identity, precision: str) -> Calibration:
    try:
        with exact_precision(device, precision):
            shape, seconds = _measure(device, identity, precision)
    finally:
        release_cached_memory(device)
    return Calibration(
        device=identity.name,
        units=identity.units,
        dtype=precision,
        software=software(),
        method="quick",
        mamf_tflops=shape.flops / statistics.fmean(seconds) / 1e12,
        burst_tflops=shape.flops / min(seconds) / 1e12,
        shape=str(shape),
        date=datetime.date.today().isoformat(),
    )
