"""Finds the fastest matmul that a device can do: on average, at best, and for good."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.bandwidth import peak_bandwidth
from mfu_monitor.hardware.devices import find_device, identify, release_cached_memory, selected, software
from mfu_monitor.hardware.mamf.phases import MatmulSearch, MatmulTrial, Phase, Progress
from mfu_monitor.hardware.mamf.shapes import candidates
from mfu_monitor.hardware.matmul import Shape, exact_precision
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.hardware.memory_copy import copy_gb_per_s
from mfu_monitor.hardware.nvml import open_sensors
from mfu_monitor.hardware.peaks import peak_of
from mfu_monitor.options import check_positive
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.precisions import precision_name

ITERATIONS, WARMUP_ITERATIONS = 100, 50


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
    copy_gb_per_s: float | None = None  # the achievable memory bandwidth
    peak_gb_per_s: float | None = None
    peak_gb_per_s_source: str = ""  # or why there is none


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
    """Measure a device's MAMF, burst and sustained matmul rates and memory bandwidth. Ctrl-C returns the best so far.

    Args:
        device: By default the machine's accelerator, or else its CPU.
        dtype: bf16, fp16, tf32, fp32, fp64, fp8 or int8, as a name or a torch dtype.
        shapes: (M, N, K) triples to try instead of our own choice. K is the shared dimension.
        save: Whether the result becomes this device's calibration. By default it does unless the search was
            narrow or interrupted, or other work was using the device.
        progress: Called with each trial and the fraction of the search that is done.
    """
    device = find_device(device)
    precision = precision_name(dtype)
    check_positive("iterations", iterations, whole=True)
    if warmup_iterations:
        check_positive("warmup_iterations", warmup_iterations, whole=True)
    given = None if shapes is None else [Shape.checked(shape) for shape in shapes]
    if given == []:
        raise ValueError("shapes is empty")
    identity = identify(device)
    started = time.monotonic()
    interrupted = shared = False
    copy_rate = None
    notes: list[str] = []
    search = MatmulSearch(device, precision, iterations, warmup_iterations, progress)
    try:
        with selected(device), exact_precision(device, precision):
            shared = _is_shared(device)
            if given:
                search.grid(given)
            else:
                search.automatic(candidates(identity))
            shared = shared or _is_shared(device)
            if search.trials:
                search.release()
                copy_rate = _copy_rate(device, notes)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        search.release()
        release_cached_memory(device)
    if not search.trials and not interrupted:
        raise ValueError(f"no {precision} matmul ran on {identity} ({search.skipped[0]})")

    confirmed = [trial for trial in search.trials if trial.phase == Phase.CONFIRM]
    best = max(confirmed or search.trials, key=lambda trial: trial.mean_tflops, default=None)
    flushed = [trial for trial in search.trials if trial.phase != Phase.SUSTAIN]
    burst = max(flushed, key=lambda trial: trial.max_tflops, default=None)
    measured = saved_to = None
    if best and burst:
        figures = {"mamf_tflops": best.mean_tflops, "burst_tflops": burst.max_tflops, "shape": best.shape}
        measured = calibration.new(
            identity, precision, method=calibration.SEARCH, forced=bool(save), **figures
        )
    if device.type == "cuda" and torch.version.hip:
        notes += _rocm_advice()
    if shared:
        notes.append("another process was using the device, so the figures may be too low")
    elif measured and measured.disturbed:
        notes.append("MAMF is far below the burst, so other work or a CPU quota probably held the runs up")
    if best and not confirmed:
        notes.append("no shape was confirmed yet, so MAMF is from the short scout")
    if measured:
        narrow = given is not None or (iterations, warmup_iterations) != (ITERATIONS, WARMUP_ITERATIONS)
        doubts = {
            "was interrupted": interrupted,
            "was narrowed by its arguments": narrow,
            "shared the device": shared,
            "was held up": measured.disturbed,
        }
        doubt = next((reason for reason, holds in doubts.items() if holds), None)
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
    bandwidth = peak_bandwidth(device, identity)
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
        copy_gb_per_s=copy_rate,
        peak_gb_per_s=bandwidth.gb_per_s,
        peak_gb_per_s_source=bandwidth.source,
    )


def _copy_rate(device: torch.device, notes: list[str]) -> float | None:
    """A copy that fails adds a note, and leaves the search's result standing."""
    try:
        return copy_gb_per_s(device)
    except ours(RuntimeError, MemoryError) as error:
        reason = "too little memory is free" if is_out_of_memory(error) else describe(error)
        notes.append(f"memory bandwidth was not measured ({reason})")
        return None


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
