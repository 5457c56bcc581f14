"""Measures two things that hold up a step and that a few profiled steps would miss, as they come now and then:
Python's garbage collections, and the retries of the device's allocator."""

from __future__ import annotations

import gc
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from mfu_monitor.torch_compat.patching import Patches


class Stalls(NamedTuple):
    gc_s: float
    allocator_retries: float


class StallMeter:
    def __init__(self, device: torch.device, patches: Patches) -> None:
        self._device = device
        self._retries = self._retries_so_far()
        self._starts: deque[float] = deque()
        self._stops: deque[float] = deque()
        callback = _time_stamper(start=self._starts, stop=self._stops)

        def stop_listening() -> None:
            if callback in gc.callbacks:
                gc.callbacks.remove(callback)

        patches.on_remove(stop_listening)
        gc.callbacks.append(callback)

    def _retries_so_far(self) -> int:
        if self._device.type != "cuda":
            return 0
        return torch.cuda.memory_stats_as_nested_dict(self._device).get("num_alloc_retries", 0)

    def take(self) -> Stalls:
        """Returns the stalls since the last call."""
        gc_s = 0.0
        while self._stops:
            stop = self._stops.popleft()
            if self._starts and self._starts[0] <= stop:  # another thread's may have begun before we listened
                gc_s += stop - self._starts.popleft()
        before, self._retries = self._retries, self._retries_so_far()
        return Stalls(gc_s, max(0, self._retries - before))  # the user may have reset the count


def _time_stamper(**times: deque[float]) -> Callable[[str, Any], object]:
    """Returns a callback for the collector, which appends the time to the queue that is named as its phase.

    It is made of built-ins alone. A signal that arrives during a collection is handled in the next Python code, and
    the collector would swallow the handler's exception if that were a callback: Ctrl-C would be lost.
    """
    # `callback(phase, info)` is `getattr(clock, phase, info)`, and reading that property takes a step of its `map`.
    properties = {
        phase: property(partial(next, map(queue.append, iter(time.perf_counter, None))))
        for phase, queue in times.items()
    }
    return partial(getattr, type("Clock", (), properties)())
