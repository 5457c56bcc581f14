"""Samples memory and NVML on a thread of its own, so that a step only has to pick up the latest values."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from mfu_monitor.core.protocols import Observer, Step
from mfu_monitor.hardware.devices import peak_memory_bytes
from mfu_monitor.hardware.nvml import THROTTLE_BITS, Sensors, has_nvml
from mfu_monitor.hardware.sampler import Sampler
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.metrics import JOULES_PER_KWH
from mfu_monitor.schema.records import StepRecord
from mfu_monitor.schema.summary import Summary

INTERVAL_S = 0.5
_SAMPLES_PER_ENERGY_READING = 4


class Telemetry(Observer):
    def __init__(self, device: torch.device, warn_once: WarnOnce, *, is_whole_job: bool = True) -> None:
        self._is_whole_job = is_whole_job
        self.latest: dict[str, float] = {}  # replaced whole, never changed in place
        self.energy_j = math.nan  # since construction
        self._energy_before: float | None = None
        self._samples = 0
        self._device = device
        self._warn_once = warn_once
        self._sensors: Sensors | None = None
        self._sampler: Sampler | None = None
        if device.type == "cpu":
            return
        if has_nvml(device):
            try:
                self._sensors = Sensors(device)
            except ours() as error:
                warn_once(
                    "nvml", f"power, energy, clock and throttling are not logged: NVML gave {describe(error)}"
                )
        if self._sample():
            self._sampler = Sampler(self._sample, INTERVAL_S, "mfu-monitor-telemetry")

    def _sample(self) -> bool:
        try:
            self.latest = self._read()
        except ours() as error:
            self.latest = {}
            self._warn_once("telemetry", f"memory and power are no longer logged: {describe(error)}")
            return False
        return True

    def _read(self) -> dict[str, float]:
        memory = peak_memory_bytes(self._device)
        values = {"perf/peak_memory_gib": None if memory is None else memory / 2**30}
        if self._sensors:
            if self._samples % _SAMPLES_PER_ENERGY_READING == 0:
                self._read_energy(self._sensors)
            self._samples += 1
            reading = self._sensors.read()
            values["perf/power_w"] = reading.power_w
            values["perf/sm_clock_mhz"] = reading.sm_clock_mhz
            if reading.throttle_reasons is not None:
                for reason in THROTTLE_BITS:
                    values[f"perf/throttle_{reason}"] = float(reason in reading.throttle_reasons)
        return {key: value for key, value in values.items() if value is not None}

    def _read_energy(self, sensors: Sensors) -> None:
        if (counter := sensors.energy_j()) is not None:
            self._energy_before = counter if self._energy_before is None else self._energy_before
            self.energy_j = counter - self._energy_before

    def finish_step(self, step: Step, record: StepRecord) -> None:
        record.energy_j = self.energy_j
        record.gauges |= self.latest

    def summarise(self, summary: Summary) -> Summary:
        if self._is_whole_job and self.energy_j > 0:  # which is later than the last step's
            summary = replace(summary, energy_kwh=self.energy_j / JOULES_PER_KWH)
        memory = peak_memory_bytes(self._device)
        return replace(summary, peak_memory_gib=None if memory is None else memory / 2**30)

    def close(self) -> None:
        if self._sampler:
            self._sampler.stop()
        if self._sensors:
            with ignored():
                self._read_energy(self._sensors)
            self._sensors.close()
            self._sensors = None
