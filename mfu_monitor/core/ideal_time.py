"""Finds the peaks of the dtypes that a step runs in, and with them turns its FLOP count into ideal time.

A peak comes from the arguments, the device table or a saved measurement. A MAMF that is in none of them is measured.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from math import nan

import torch
from torch import nn

from mfu_monitor.core.mfu import ideal_seconds
from mfu_monitor.flops.count import Count
from mfu_monitor.flops.formulas.registry import precision_of
from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.calibration import Calibration
from mfu_monitor.hardware.devices import identify
from mfu_monitor.hardware.peaks import peak_of
from mfu_monitor.options import Options, other_convention
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import DevicePeak, Work

# Shares of a step's FLOPs. A rotary embedding's one fp32 product is not worth a measurement, and an fp32 router
# is not worth the loss of MFU for want of a peak.
NEGLIGIBLE_SHARE = 1e-4
SMALL_SHARE = 0.01
_MOST_WORKS = 512
_LEAST_PLAUSIBLE = 0.03  # of a CPU's estimated peak

KnownPeaks = dict[torch.device, dict[str, DevicePeak]]  # by precision


class IdealTime:
    """A training and its evaluations share `known`, since a measurement that was disturbed is not saved."""

    def __init__(
        self, device: torch.device, options: Options, warn_once: WarnOnce, known: KnownPeaks | None = None
    ) -> None:
        self.identity = identify(device)
        self.used: dict[str, DevicePeak] = {}
        self.measurements = 0
        self._works: dict[Count, Work] = {}  # with dynamic padding, counts come again
        self._device = device
        self._options = options
        self._warn_once = warn_once
        self._peaks = {} if known is None else known.setdefault(device, {})

    def prepare(self, precision: str) -> DevicePeak:
        if precision not in self._peaks:
            self._peaks[precision] = self._resolve(precision)
        return self._peaks[precision]

    def prepare_for(self, model: nn.Module, precision: str | None) -> str:
        """Any measurement is best made before the first step. Returns the precision that the step is expected in."""
        weights = [p for p in model.parameters() if p.is_floating_point() and not nn.parameter.is_lazy(p)]
        of_weights = precision_of("aten::mm", max(weights, key=torch.Tensor.numel)) if weights else "fp32"
        # On an accelerator, fp32 weights say little: autocast may be on inside the step.
        if precision or self._device.type == "cpu" or of_weights not in ("fp32", "tf32"):
            self.prepare(precision or of_weights)
        return precision or of_weights

    def _resolve(self, precision: str) -> DevicePeak:
        options = self._options
        saved = calibration.load(self.identity, precision)
        peak = peak_of(self.identity, precision, saved)
        bounds_estimate = self.identity.type == "cpu" and options.peak_tflops is None
        if peak.mamf_tflops is None and (options.mamf_tflops is None or bounds_estimate):
            peak = self._measure(precision, peak)
        if options.peak_tflops is not None:
            peak = dataclasses.replace(
                peak, theoretical_tflops=float(options.peak_tflops), theoretical_source="peak_tflops argument"
            )
        if options.mamf_tflops is not None:
            peak = dataclasses.replace(
                peak, mamf_tflops=float(options.mamf_tflops), mamf_source="mamf_tflops argument"
            )
        return peak

    def _measure(self, precision: str, peak: DevicePeak) -> DevicePeak:
        """`peak` with a measured MAMF, or with the reason that there is none."""
        from mfu_monitor.hardware.mamf.quick_mamf import measure_quickly  # needed once on each machine

        self.measurements += 1
        try:
            measured = measure_quickly(self._device, self.identity, precision)
            # Threads that share their cores wait for each other, and a matmul then takes a thousand times as long.
            on_cpu = self.identity.type == "cpu" and precision == "fp32"
            if on_cpu and measured.burst_tflops < _LEAST_PLAUSIBLE * (peak.theoretical_tflops or 0):
                raise TimeoutError("other work is holding up the CPU")
        except ours() as error:
            reason = f"no {precision} matmul could be measured ({describe(error)})"
            return dataclasses.replace(peak, mamf_source=reason)
        return peak_of(self.identity, precision, self._save(measured) if measured.trusted else measured)

    def _save(self, measured: Calibration) -> Calibration:
        """Returns the saved figure, which is another rank's if that one was first."""
        try:
            calibration.save(measured)
        except ours(OSError) as error:
            message = f"the measured matmul peak could not be saved ({describe(error)})."
            self._warn_once("save", f"{message} Set MFU_MONITOR_HOME to a folder that can be written.")
            return measured
        return calibration.load(self.identity, measured.dtype) or measured

    def _peak_for(self, precision: str, share: float, main: str) -> DevicePeak:
        """The peaks for work that is `share` of a step. A small share takes any that it lacks from `main`."""
        if share <= NEGLIGIBLE_SHARE:
            precision = main
        peak = self.used[precision] = self.prepare(precision)
        if share > SMALL_SHARE:
            return peak
        stand_in = self.prepare(main)
        if peak.theoretical_tflops is None and stand_in.theoretical_tflops:
            self._note_stand_in("MFU", peak.theoretical_source, precision, share, main)
            peak = dataclasses.replace(peak, theoretical_tflops=stand_in.theoretical_tflops)
        if peak.mamf_tflops is None and stand_in.mamf_tflops:
            self._note_stand_in("MAMFU", peak.mamf_source, precision, share, main)
            peak = dataclasses.replace(peak, mamf_tflops=stand_in.mamf_tflops)
        return peak

    def _note_stand_in(self, metric: str, reason: str, precision: str, share: float, main: str) -> None:
        message = f"{metric} is approximate: the {share:.2%} of FLOPs in {precision} count as {main}, since {reason}."
        self._warn_once(f"{metric} of {precision}", message)

    def _ideal(self, flops: Mapping[str, float], main: str, total: float) -> tuple[float, float]:
        """Returns the ideal seconds at the theoretical peak and at MAMF."""
        peaks = {
            precision: self._peak_for(precision, amount / total, main) for precision, amount in flops.items()
        }
        for peak in peaks.values():
            if peak.theoretical_tflops is None:
                message = f"MFU is not logged: {peak.theoretical_source}."
                self._warn_once("peak", f"{message} Pass peak_tflops= to give the device's dense peak.")
            if peak.mamf_tflops is None:
                message = f"MAMFU is not logged: {peak.mamf_source}."
                self._warn_once("mamf", f"{message} Pass mamf_tflops= to give the figure.")
        return (
            ideal_seconds(flops, {precision: peak.theoretical_tflops for precision, peak in peaks.items()}),
            ideal_seconds(flops, {precision: peak.mamf_tflops for precision, peak in peaks.items()}),
        )

    def work_of(self, count: Count | None) -> Work:
        if count is None:
            return Work()
        if count not in self._works:
            if len(self._works) == _MOST_WORKS:
                self._works.clear()
            self._works[count] = self._work_of(count)
        return self._works[count]

    def _work_of(self, count: Count) -> Work:
        attention = self._options.attention
        model = count.by_precision(attention)
        total = sum(model.values())
        if not total:
            return Work(
                flops=0.0,
                peak_s=0.0,
                mamf_s=0.0,
                hardware_s=0.0,
                other_peak_s=0.0,
                other_flops=0.0,
                incomplete=float(bool(count.missing)),
            )
        main = max(model, key=model.__getitem__)
        peak_s, mamf_s = self._ideal(model, main, total)
        recompute_s, _ = self._ideal(count.by_precision(attention, recomputed=True), main, total)
        other = count.by_precision(other_convention(attention))
        if attention == "masked" and not count.masks_read:
            message = (
                "an attention mask could not be read, so its pairs are counted in full and MFU is too high."
            )
            self._warn_once("masks", message)
        known = bool(other) and (count.masks_read or attention == "masked")
        other_peak_s, _ = self._ideal(other, main, total) if known else (nan, nan)
        return Work(
            flops=float(total),
            peak_s=peak_s,
            mamf_s=mamf_s,
            hardware_s=peak_s + recompute_s,
            other_peak_s=other_peak_s,
            other_flops=float(sum(other.values())) if known else nan,
            estimated_flops=float(total) if count.estimated else 0.0,
            incomplete=float(bool(count.missing) or (attention == "masked" and not count.masks_read)),
        )
