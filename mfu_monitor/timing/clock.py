"""Marks on a device's timeline, which can be read late and without waiting."""

from __future__ import annotations

import time
from typing import Any

import torch

from mfu_monitor.safety.interrupts import ignored, ours

_ANCHOR_REFRESH_S, _ANCHOR_LIFE_S, _ANCHOR_PATIENCE_S = 1.0, 10.0, 0.0003


def now() -> float:
    return time.perf_counter()


class Clock:
    """The host's clock, for a device whose work is done when the call returns."""

    def mark(self) -> Any:
        """The moment at which the device finishes everything queued so far."""
        return time.perf_counter()

    def is_ready(self, mark: Any) -> bool:
        return True

    def wait(self, mark: Any) -> None:
        pass

    def seconds(self, start: Any, end: Any) -> float:
        return end - start

    def arrival(self) -> Any:
        """The moment at which new work begins to be queued. It is only good for `read_batch`."""
        return time.perf_counter()

    def read_batch(self, since: Any, arrival: Any, end: Any) -> tuple[float, float]:
        """The seconds from `since` to each of `end` and `arrival`. `since` will not be read again."""
        return end - since, arrival - since


class EventClock(Clock):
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

    def arrival(self) -> Any:
        return self.mark()

    def read_batch(self, since: Any, arrival: Any, end: Any) -> tuple[float, float]:
        return self.seconds(since, end), self.seconds(since, arrival)


class CudaClock(EventClock):
    """An event clock with one driver call a step, since each costs tens of microseconds from cold CPU caches.

    Events are reused, and an arrival is a host time. An anchor, which is an event on an idle stream together
    with the host time of its completion, relates the two clocks.
    """

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", self._index)
        self._spare: list[torch.Event] = []
        self._idle_stream: torch.Stream | None = None
        self._anchor: Any = None
        self._anchored_at = self._tried_at = -float("inf")
        self._last_read: Any = None
        self._last_read_at = 0.0  # by the host's clock

    def mark(self) -> Any:
        if self._spare:
            event = self._spare.pop()
            try:
                event.record()
                return event
            except ours(RuntimeError):  # another device is the current one
                self._spare.clear()
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._index))
        return event

    def arrival(self) -> Any:
        now = time.perf_counter()
        return now if now - self._anchored_at < _ANCHOR_LIFE_S else self.mark()

    def read_batch(self, since: Any, arrival: Any, end: Any) -> tuple[float, float]:
        if time.perf_counter() - self._tried_at > _ANCHOR_REFRESH_S:
            self._last_read = None
            with ignored(RuntimeError):  # without an anchor, arrivals are events too
                self._set_anchor()
        total = since.elapsed_time(end) / 1000
        if isinstance(arrival, float):
            if since is not self._last_read:  # or else the batch before has told when that was
                self._last_read_at = self._anchored_at - self.seconds(since, self._anchor)
            waited = arrival - self._last_read_at
            self._last_read = end
            self._last_read_at += total
        else:
            waited = self.seconds(since, arrival)
            self._last_read = None
        self._spare.append(since)
        return total, waited

    def _set_anchor(self) -> None:
        self._idle_stream = self._idle_stream or torch.Stream(self._device)
        event = torch.Event(self._device, enable_timing=True)
        event.record(self._idle_stream)
        self._tried_at = time.perf_counter()
        while True:  # it takes microseconds, unless the driver has queued it behind the training's work
            done, now = event.query(), time.perf_counter()
            if now - self._tried_at > _ANCHOR_PATIENCE_S:
                return
            if done:
                self._anchor, self._anchored_at = event, now
                return


def clock_for(device: torch.device) -> Clock:
    # How `torch.Event` behaves when reused is in torch's C++, and no attribute tells. `torch.cuda.Event` is settled.
    if device.type == "cuda" and torch.__version__ >= "2.11.dev0":
        return CudaClock(device)
    has_events = device.type != "cpu" and hasattr(getattr(torch, device.type, None), "Event")
    return EventClock(device) if has_events else Clock()
