"""Turns FLOPs into ideal time: each precision's FLOPs over that precision's peak."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from math import nan

import torch

from mfu_monitor.flops.count import Count
from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.calibration import Calibration
from mfu_monitor.hardware.devices import identify
from mfu_monitor.hardware.peaks import DevicePeak, peak_of
from mfu_monitor.notices import Notices, describe
from mfu_monitor.options import Options
from mfu_monitor.records import Work
from mfu_monitor.tuning.quick import measure_quickly

# A rotary embedding's one fp32 product is not worth a measurement, nor the loss of MFU for want of a peak.
NEGLIGIBLE_SHARE = 1e-4
_LEAST_PLAUSIBLE = 0.03  # of a CPU's estimated peak


class Pricer:
    def __init__(self, device: torch.device, options: Options, notices: Notices) -> None:
        self.identity = identify(device)
        self.used: dict[str, DevicePeak] = {}
        self.measurements = 0
        self._device, self._options, self._notices = device, options, notices
        self._peaks: dict[str, DevicePeak] = {}

    def prepare(self, precision: str) -> DevicePeak:
        if precision not in self._peaks:
            self._peaks[precision] = self._resolve(precision)
        return self._peaks[precision]

    def _resolve(self, precision: str) -> DevicePeak:
        options = self._options
        saved = calibration.load(self.identity, precision)
        peak = peak_of(self.identity, precision, saved)
        bounds_estimate = self.identity.type == "cpu" and options.peak_tflops is None
        if peak.mamf_tflops is None and (options.mamf_tflops is None or bounds_estimate):
            peak = peak_of(self.identity, precision, self._measure(precision, peak))
        if options.peak_tflops is not None:
            peak = dataclasses.replace(
                peak, theoretical_tflops=float(options.peak_tflops), theoretical_source="peak_tflops argument"
            )
        if options.mamf_tflops is not None:
            peak = dataclasses.replace(
                peak, mamf_tflops=float(options.mamf_tflops), mamf_source="mamf_tflops argument"
            )
        return peak

    def _measure(self, precision: str, peak: DevicePeak) -> Calibration | None:
        self.measurements += 1
        try:
            measured = measure_quickly(self._device, self.identity, precision)
            # Threads that share their cores wait for each other, and a matmul then takes a thousand times as long.
            on_cpu = self.identity.type == "cpu" and precision == "fp32"
            if on_cpu and measured.burst_tflops < _LEAST_PLAUSIBLE * (peak.theoretical_tflops or 0):
                raise TimeoutError("other work is holding up the CPU")
        except Exception as error:
            message = f"MAMFU is not logged: a {precision} matmul could not be measured ({describe(error)})."
            self._notices.once("mamf", f"{message} Pass mamf_tflops= to give the figure.")
            return None
        try:
            if measured.mamf_tflops > measured.burst_tflops / 4:  # or else other work held it up, this time
                calibration.save(measured)
        except OSError as error:
            message = f"the measured matmul peak could not be saved ({describe(error)})."
            self._notices.once("save", f"{message} Set MFU_MONITOR_HOME to a folder that can be written.")
        return measured

    def _ideal(self, flops: Mapping[str, float], main: str, total: float) -> tuple[float, float]:
        """Seconds at the theoretical peak and at MAMF."""
        at_peak = at_mamf = 0.0
        for precision, amount in flops.items():
            precision = precision if amount > NEGLIGIBLE_SHARE * total else main
            peak = self.used[precision] = self.prepare(precision)
            if peak.theoretical_tflops is None:
                message = f"MFU is not logged: {peak.theoretical_source}."
                self._notices.once("peak", f"{message} Pass peak_tflops= to give the device's dense peak.")
            at_peak += amount / (peak.theoretical_tflops or nan) / 1e12
            at_mamf += amount / (peak.mamf_tflops or nan) / 1e12
        return at_peak, at_mamf

    def price(self, count: Count | None) -> Work:
        if count is None:
            return Work()
        attention = self._options.attention
        model = count.by_precision(attention)
        total = sum(model.values())
        if not total:
            return Work(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, float(bool(count.missing)))
        main = max(model, key=model.__getitem__)
        peak_s, mamf_s = self._ideal(model, main, total)
        recompute_s, _ = self._ideal(count.by_precision(attention, recomputed=True), main, total)
        other = count.by_precision("masked" if attention == "full" else "full")
        if attention == "masked" and not count.masks_read:
            message = (
                "an attention mask could not be read, so its pairs are counted in full and MFU is too high."
            )
            self._notices.once("masks", message)
        known = bool(other) and (count.masks_read or attention == "masked")
        return Work(
            flops=float(total),
            peak_s=peak_s,
            mamf_s=mamf_s,
            hardware_s=peak_s + recompute_s,
            other_peak_s=self._ideal(other, main, total)[0] if known else nan,
            other_flops=float(sum(other.values())) if known else nan,
            incomplete=float(bool(count.missing) or (attention == "masked" and not count.masks_read)),
        )
