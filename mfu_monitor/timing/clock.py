"""Marks on a device's timeline, which can be read late and without waiting."""

from __future__ import annotations

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any:
        """The moment at which the device finishes everything queued so far."""

    def is_ready(self, mark: Any) -> bool: ...

    def wait(self, mark: Any) -> None: ...

    def seconds(self, start: Any, end: Any) -> float: ...


class HostClock:
    """For a device whose work is done when the call returns."""

    def mark(self) -> float:
        return time.perf_counter()

    def is_ready(self, mark: float) -> bool:
        return True

    def wait(self, mark: float) -> None:
        pass

    def seconds(self, start: float, end: float) -> float:
        return end - start


class EventClock:
    """Timed events on the current stream, through torch's device-module interface."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._device = device
        self._has_streams = hasattr(self._module, "current_stream")  # MPS has one queue

    def mark(self) -> Any:
        event = self._module.Event(enable_timing=True)
        if self._has_streams:
            event.record(self._module.current_stream(self._device))
        else:
            event.record()
        return event

    def is_ready(self, mark: Any) -> bool:
        return mark.query()

    def wait(self, mark: Any) -> None:
        mark.synchronize()

    def seconds(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000


def clock_for(device: torch.device) -> Clock:
    if device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Event"):
        return EventClock(device)
    return HostClock()
