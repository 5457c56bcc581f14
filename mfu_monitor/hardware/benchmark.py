"""Times a function on a device: warm up, then time each call apart, with the cache flushed in between."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from mfu_monitor.hardware.devices import find_device, selected
from mfu_monitor.hardware.nvml import Reading, open_sensors
from mfu_monitor.options import check_positive
from mfu_monitor.text import duration, number
from mfu_monitor.timing.runs import as_cuda_graph, flush_buffer, time_runs

MIN_REPEATS, MAX_REPEATS = 5, 10_000
_GRAPH_S = 0.001  # enough work in one replay for its own launch not to show


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Times are seconds for one call."""

    samples: tuple[float, ...]
    flops: float | None = None
    host_bound: bool = False
    throttle_reasons: tuple[str, ...] = ()
    power_w: float | None = None
    sm_clock_mhz: float | None = None

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def min(self) -> float:
        return min(self.samples)

    @property
    def max(self) -> float:
        return max(self.samples)

    @property
    def std(self) -> float:
        return float(np.std(self.samples, ddof=1)) if len(self.samples) > 1 else 0.0

    def quantile(self, q: float) -> float:
        return float(np.quantile(self.samples, q))

    @property
    def tflops(self) -> float | None:
        return None if self.flops is None else self.flops / self.mean / 1e12

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self.host_bound:
            notes.append(
                "the host was the bottleneck: the device waited for launches, or the function waits for the device"
            )
        if self.throttle_reasons:
            notes.append(f"the card was throttling ({', '.join(self.throttle_reasons)})")
        return tuple(notes)

    def __str__(self) -> str:
        text = (
            f"median {duration(self.median)}, mean {duration(self.mean)} +- {duration(self.std)}, "
            f"{duration(self.min)} to {duration(self.max)} in {len(self.samples):,} runs"
        )
        if self.tflops:
            text += f"; {number(self.tflops)} TFLOP/s"
        return "; ".join([text, *self.notes])


def benchmark(
    fn: Callable[[], object],
    *,
    device: str | torch.device | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    budget_s: float = 0.1,
    flush_cache: bool = True,
    cuda_graph: bool = False,
    flops: float | None = None,
) -> Timing:
    """Time `fn()` with device events, or on a CPU with the wall clock.

    Args:
        device: Where `fn` runs. By default the machine's accelerator, or else its CPU.
        warmup: Untimed calls. By default as many as fit in a quarter of the budget.
        repeats: Timed calls. By default as many as fit in `budget_s`, from 5 to 10,000.
        flush_cache: Empty an accelerator's L2 before each call, outside the timing.
        cuda_graph: Capture `fn` once and time its replays, which leaves out Python and launch costs.
        flops: The work of one call, for `tflops`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function without arguments, not {fn!r}")
    check_positive("budget_s", budget_s)
    if warmup:
        check_positive("warmup", warmup, whole=True)
    if repeats is not None:
        check_positive("repeats", repeats, whole=True)
    if flops is not None:
        check_positive("flops", flops)
    device = find_device(device)
    if cuda_graph and device.type != "cuda":
        raise ValueError(f"cuda_graph=True needs a CUDA device, not {device}")

    with selected(device):
        flush = flush_buffer(device) if flush_cache else None
        calls = 1  # in one sample
        if cuda_graph:
            work = fn
            fn = as_cuda_graph(work, 1)
            if flush is None:
                calls = max(1, min(1000, int(_GRAPH_S / _pilot(fn, device, None))))
                fn = as_cuda_graph(work, calls)
        if warmup is None or repeats is None:
            fits = int(budget_s / _pilot(fn, device, flush))
            warmup = min(fits // 4, MAX_REPEATS) if warmup is None else warmup
            repeats = repeats or max(MIN_REPEATS, min(fits, MAX_REPEATS))
        readings: list[Reading] = []
        with open_sensors(device) as sensors:
            note = (lambda: readings.append(sensors.read())) if sensors else None
            runs = time_runs(fn, device, repeats, warmup=warmup, flush=flush, while_busy=note)

    return Timing(
        samples=tuple(seconds / calls for seconds in runs.seconds),
        flops=flops,
        host_bound=runs.host_bound,
        throttle_reasons=tuple(sorted({reason for r in readings for reason in r.throttle_reasons or ()})),
        power_w=_median([reading.power_w for reading in readings]),
        sm_clock_mhz=_median([reading.sm_clock_mhz for reading in readings]),
    )


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _pilot(fn: Callable[[], object], device: torch.device, flush: torch.Tensor | None) -> float:
    """Estimates what a call and its flush take of the budget. The very first call may compile, so it is left out."""
    time_runs(fn, device, 1, flush=flush)
    for calls in (1, 5):
        start = time.perf_counter()
        time_runs(fn, device, calls, flush=flush)
        seconds = (time.perf_counter() - start) / calls
        if seconds > 0.005:  # long enough for one call to tell
            break
    return max(seconds, 1e-7)
