"""Power, energy, clock and throttle reasons of one NVIDIA GPU. Everything here only reads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mfu_monitor.hardware.devices import properties

# Idle and application-clock bits are left out: they do not slow a busy card.
THROTTLE_BITS = {"power_cap": 0x4, "thermal": 0x20 | 0x40, "hardware": 0x8 | 0x80}


@dataclass(frozen=True)
class Reading:
    power_w: float | None
    sm_clock_mhz: float | None
    throttle_reasons: tuple[str, ...] | None


class Sensors:
    """Raises on construction where NVML, or this device in it, cannot be reached."""

    def __init__(self, device: torch.device) -> None:
        import pynvml

        self._nvml = pynvml
        pynvml.nvmlInit()
        # By UUID, since CUDA and NVML can number the same cards differently.
        uuid = getattr(properties(device), "uuid", None)
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            mig = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            self._handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig)

    def _ask(self, query: Callable[..., Any], *args: Any) -> Any:
        try:
            return query(self._handle, *args)
        except self._nvml.NVMLError:  # each field is optional on some card
            return None

    def read(self) -> Reading:
        nvml = self._nvml
        milliwatts = self._ask(nvml.nvmlDeviceGetPowerUsage)
        clock = self._ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        bits = self._ask(nvml.nvmlDeviceGetCurrentClocksEventReasons)
        return Reading(
            None if milliwatts is None else milliwatts / 1000,
            None if clock is None else float(clock),
            None if bits is None else tuple(name for name, mask in THROTTLE_BITS.items() if bits & mask),
        )

    def energy_j(self) -> float | None:
        """The whole card's, since the driver was loaded. This takes milliseconds."""
        millijoules = self._ask(self._nvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else millijoules / 1000

    def is_shared(self) -> bool:
        """Whether another process uses the card. Ours must have a context on it, and be idle."""
        # Counted, not compared by id: a container sees the host's process ids, or none at all.
        processes = self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses)
        if processes:
            return len(processes) > 1
        time.sleep(0.3)  # for our own work to leave the utilisation figure
        use = self._ask(self._nvml.nvmlDeviceGetUtilizationRates)
        return use is not None and use.gpu > 20

    def close(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()


def has_nvml(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@contextlib.contextmanager
def open_sensors(device: torch.device) -> Iterator[Sensors | None]:
    """None where there is no NVML."""
    sensors = None
    with contextlib.suppress(Exception):
        sensors = Sensors(device) if has_nvml(device) else None
    try:
        yield sensors
    finally:
        if sensors:
            sensors.close()
