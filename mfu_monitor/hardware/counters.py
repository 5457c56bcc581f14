"""How busy a GPU's arithmetic pipes and memory are, by NVML's performance counters (GPM, Hopper and later)."""

from __future__ import annotations

import math
import threading
from collections import deque
from typing import Any, NamedTuple

import torch

from mfu_monitor.hardware.nvml import Sensors
from mfu_monitor.hardware.sampler import Sampler
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.timing.clock import now

INTERVAL_S = 0.2  # NVML wants 0.1 s between two samples
_SAMPLES_PER_LOOK_AT_PROCESSES = 5
_MOST_WAITING = 10_000  # half an hour's, for a step that long
NO_COUNTERS = "this GPU has no counters that can be read"
SHARED = "another process used the GPU"


class Activity(NamedTuple):
    """Holds the means over an interval. Each pipe's is the share of its peak: its busy share, scaled by the clock."""

    start: float
    end: float
    tensor: float
    fp32: float
    fp16: float  # outside the tensor cores
    dram: float


def peak_clock_mhz(peak_tflops: float, multiprocessors: int, top_clock_mhz: float) -> float:
    """The clock that a datasheet's tensor peak assumes: 1,830 MHz for an H100 SXM, which goes up to 1,980.

    It lies near the top clock, and a multiprocessor does a power of two of FLOPs in a cycle. That settles both.
    """
    per_multiprocessor = peak_tflops * 1e6 / multiprocessors
    return per_multiprocessor / 2 ** round(math.log2(per_multiprocessor / (0.92 * top_clock_mhz)))


class Counters:
    """Samples on a thread of its own. A card without counters gets no thread."""

    def __init__(self, device: torch.device, peak_tflops: float, multiprocessors: int) -> None:
        self.activities: deque[Activity] = deque(maxlen=_MOST_WAITING)  # for the training thread to take
        self.obstacle = NO_COUNTERS  # the latest reason for a lack of samples
        self._sampler: Sampler | None = None
        self._sensors: Sensors | None = None
        self._samples: list[Any] = []
        self._previous: tuple[float, float] | None = None  # the time and the clock of the older sample
        self._ticks = 0
        self._is_shared = False
        self._lock = threading.Lock()
        try:
            self._sensors = sensors = Sensors(device)
            if sensors.has_counters():
                self._peak_clock = peak_clock_mhz(peak_tflops, multiprocessors, sensors.top_clock_mhz())
                self._samples = [sensors.new_counter_sample(), sensors.new_counter_sample()]
                self.obstacle = ""
                self._sampler = Sampler(self._sample, INTERVAL_S, "mfu-monitor-counters")
        except ours():  # no NVML, an old one, or no permission
            self.close()

    def _sample(self) -> bool:
        with self._lock:
            try:
                if self._sensors:
                    self._read(self._sensors)
            except Exception:
                self.obstacle = NO_COUNTERS
                return False
            return self._sensors is not None

    def _read(self, sensors: Sensors) -> None:
        if self._ticks % _SAMPLES_PER_LOOK_AT_PROCESSES == 0:
            self._is_shared = sensors.processes() > 1
        self._ticks += 1
        if self._is_shared:  # the counters are the whole card's
            self.obstacle = SHARED
            self._previous = None
            return
        self._samples.reverse()
        older, newer = self._samples
        clock = sensors.take_counter_sample(newer)
        end = now()
        if self._previous:
            start, clock_before = self._previous
            tensor, fp32, fp16, dram = sensors.busy_shares(older, newer)
            scale = (clock_before + clock) / 2 / self._peak_clock
            self.activities.append(Activity(start, end, tensor * scale, fp32 * scale, fp16 * scale, dram))
        self._previous = (end, clock)

    def close(self) -> None:
        if self._sampler:
            self._sampler.stop()
        if self._lock.acquire(timeout=1):  # or else NVML hangs, and still uses the samples
            sensors, self._sensors = self._sensors, None
            self._lock.release()
            if sensors:
                sensors.close(self._samples)
