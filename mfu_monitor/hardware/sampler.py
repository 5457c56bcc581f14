"""Calls a method at intervals, on a thread of its own."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable


class Sampler:
    """It ends when the method returns False, on `stop`, or with the method's object, which it does not keep alive."""

    def __init__(self, sample: Callable[[], bool], interval_s: float, name: str) -> None:
        self._sample = weakref.WeakMethod(sample)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(interval_s,), name=name, daemon=True)
        self._thread.start()

    def _run(self, interval_s: float) -> None:
        while not self._stopped.wait(interval_s) and self._once():
            pass

    def _once(self) -> bool:
        sample = self._sample()
        return sample is not None and sample()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(timeout=1)
