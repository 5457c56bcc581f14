"""One sink, and the steps that it has not been sent yet. A slow one is called less often."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from mfu_monitor.core.mfu import rates
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import StepRecord

# Called with a step's metrics and its number. A sink that has a method `note(kind, fields)` also gets the
# run log's other records: first the header, last the summary, and between them "batch_size" and "explain".
Sink = Callable[[dict[str, float], int], object]

BUDGET = 0.005  # the share of training time that a slow sink may take
# A sink is slow after this many slow calls in a row that took this long together. One alone may be a start-up.
_SLOW_CALL_S, _SLOW_CALLS, _SLOW_TOTAL_S = 0.005, 3, 0.1


class Outlet:
    def __init__(self, name: str, sink: Sink, every: int, warn_once: WarnOnce) -> None:
        self._name, self._sink, self._every, self._warn_once = name, sink, every, warn_once
        self._window: StepRecord | None = None
        self._window_steps = 0
        self._levels: Mapping[str, float] = {}
        self._slow_calls, self._slow_s = 0, 0.0
        self._spacing_s = 0.0  # of training between two calls

    def add(self, record: StepRecord, metrics: dict[str, float], levels: Mapping[str, float]) -> None:
        """`levels` are those of the `metrics` that are not rates."""
        if self._window and self._window.devices != record.devices:
            self.flush()
        work = self._window.work.plus(record.work) if self._window else record.work
        on_interval = (record.step + 1) % self._every == 0  # the steps at which Lightning logs
        is_due = on_interval and work.seconds >= self._spacing_s
        if is_due and self._window is None:
            self._send(metrics.copy(), record.step)  # some loggers add to what they are given
            return
        self._window, self._levels = replace(record, work=work), levels
        self._window_steps += 1
        if is_due:
            self.flush()
        elif on_interval:
            self._warn_once(
                f"slow {self._name}",
                f"{self._name} takes {self._spacing_s * BUDGET * 1000:.0f} ms a call, so it gets one row for "
                f"about every {self._spacing_s:.0f} s of training. A run log still has every step.",
            )

    def flush(self) -> None:
        window, steps = self._window, self._window_steps
        self._window, self._window_steps = None, 0
        if window:
            metrics = rates(window.work, window.devices, steps, whole_job=window.whole_job)
            self._send({**metrics, **self._levels}, window.step)

    def _send(self, metrics: dict[str, float], step: int) -> None:
        started = time.monotonic()
        try:
            self._sink(metrics, step)
        except ours() as error:  # the next call may work: a server can come back
            self._warn_once(f"sink {self._name}", f"{self._name} failed at step {step} ({describe(error)})")
        seconds = time.monotonic() - started
        if seconds < _SLOW_CALL_S:
            self._slow_calls, self._slow_s, self._spacing_s = 0, 0.0, 0.0
            return
        self._slow_calls += 1
        self._slow_s += seconds
        if self._slow_calls >= _SLOW_CALLS and self._slow_s >= _SLOW_TOTAL_S:
            self._spacing_s = seconds / BUDGET

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        try:
            if hasattr(self._sink, "note"):
                self._sink.note(kind, fields)
        except ours() as error:
            message = f"{self._name} failed to take the {kind} ({describe(error)})"
            self._warn_once(f"sink {self._name}", message)
