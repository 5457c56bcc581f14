"""Power, energy, clocks, throttle reasons, memory bus and counters of one NVIDIA GPU. Everything here only reads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mfu_monitor.hardware.devices import properties
from mfu_monitor.safety.interrupts import ignored

# Idle and application-clock bits are left out: they do not slow a busy card.
THROTTLE_BITS = {"power_cap": 0x4, "thermal": 0x20 | 0x40, "hardware": 0x8 | 0x80}


@dataclass(frozen=True)
class Reading:
    power_w: float | None
    sm_clock_mhz: float | None
    throttle_reasons: tuple[str, ...] | None


@dataclass(frozen=True)
class MemoryBus:
    bits: int
    top_clock_mhz: int


class Sensors:
    """Raises on construction where NVML, or this device in it, cannot be reached."""

    def __init__(self, device: torch.device) -> None:
        import pynvml

        self._nvml = pynvml
        pynvml.nvmlInit()
        # By UUID, since CUDA and NVML can number the same cards differently.
        uuid = getattr(properties(device), "uuid", None)
        self._is_slice = False
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError:
            mig = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
            self._handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(mig)
            self._is_slice = True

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
        """Returns what the whole card has used since the driver was loaded. Asking takes milliseconds."""
        millijoules = self._ask(self._nvml.nvmlDeviceGetTotalEnergyConsumption)
        return None if millijoules is None else millijoules / 1000

    def has_counters(self) -> bool:
        """A MIG slice has none, since its card's counters would show the other slices' work too."""
        support = self._ask(self._nvml.nvmlGpmQueryDeviceSupport)
        return not self._is_slice and support is not None and bool(support.isSupportedDevice)

    def top_clock_mhz(self) -> float:
        return self._nvml.nvmlDeviceGetMaxClockInfo(self._handle, self._nvml.NVML_CLOCK_SM)

    def memory_bus(self) -> MemoryBus | None:
        """Returns None where the card does not tell, and where we have only a part of the card that it tells of."""
        nvml = self._nvml
        mode = self._ask(nvml.nvmlDeviceGetVirtualizationMode)
        if self._is_slice or mode == nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
            return None
        bits = self._ask(nvml.nvmlDeviceGetMemoryBusWidth)
        clock = self._ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_MEM)
        return MemoryBus(bits, clock) if bits and clock else None

    def new_counter_sample(self) -> Any:
        """The caller must give the sample to `close` in the end."""
        return self._nvml.nvmlGpmSampleAlloc()

    def take_counter_sample(self, sample: Any) -> float:
        """Returns the clock that the multiprocessors have now, in MHz."""
        self._nvml.nvmlGpmSampleGet(self._handle, sample)
        return self._nvml.nvmlDeviceGetClockInfo(self._handle, self._nvml.NVML_CLOCK_SM)

    def busy_shares(self, older: Any, newer: Any) -> list[float]:
        """Returns how busy the tensor, fp32 and fp16 pipes and the memory were between two samples."""
        nvml = self._nvml
        names = ("ANY_TENSOR", "FP32", "FP16", "DRAM_BW")
        query = nvml.c_nvmlGpmMetricsGet_t()
        query.version = nvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = len(names)
        query.sample1, query.sample2 = older, newer
        for index, name in enumerate(names):
            query.metrics[index].metricId = getattr(nvml, f"NVML_GPM_METRIC_{name}_UTIL")
        nvml.nvmlGpmMetricsGet(query)
        metrics = query.metrics[: len(names)]
        if any(metric.nvmlReturn != nvml.NVML_SUCCESS or not metric.value >= 0 for metric in metrics):
            raise ValueError("a counter has no value")
        return [metric.value / 100 for metric in metrics]

    def processes(self) -> int:
        """Counts the processes that compute on the card. Their ids would not help: a container sees the host's."""
        return len(self._ask(self._nvml.nvmlDeviceGetComputeRunningProcesses) or ())

    def is_shared(self) -> bool:
        """Whether another process uses the card. Ours must have a context on it, and be idle."""
        if processes := self.processes():
            return processes > 1
        time.sleep(0.3)  # for our own work to leave the utilisation figure
        use = self._ask(self._nvml.nvmlDeviceGetUtilizationRates)
        return use is not None and use.gpu > 20

    def close(self, counter_samples: Sequence[Any] = ()) -> None:
        with contextlib.suppress(self._nvml.NVMLError):
            for sample in counter_samples:
                self._nvml.nvmlGpmSampleFree(sample)
            self._nvml.nvmlShutdown()


def driver_version() -> str | None:
    with ignored():
        import pynvml

        pynvml.nvmlInit()
        try:
            return pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    return None


def has_nvml(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@contextlib.contextmanager
def open_sensors(device: torch.device) -> Iterator[Sensors | None]:
    """Yields None where there is no NVML."""
    sensors = None
    with ignored():
        sensors = Sensors(device) if has_nvml(device) else None
    try:
        yield sensors
    finally:
        if sensors:
            sensors.close()
