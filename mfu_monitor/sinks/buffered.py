"""The base of the sinks that log row by row. It keeps to `log_every_n_steps`, and calls a slow one less often."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence

from mfu_monitor.core.protocols import Sink
from mfu_monitor.core.rows import join
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import Row

LogFunction = Callable[[dict[str, float], int], object]  # of the metrics and their step

BUDGET = 0.005  # the share of training time that a slow sink may take
# A sink is slow after this many slow calls in a row that took this long together. One alone may be a start-up.
_SLOW_CALL_S, _SLOW_CALLS, _SLOW_TOTAL_S = 0.005, 3, 0.1


class BufferedSink(Sink):
    def __init__(self, name: str, options: Options, warn_once: WarnOnce) -> None:
        self.name = name
        self._every = options.log_every_n_steps
        self._warn_once = warn_once
        self._waiting: deque[Row] = deque()
        self._joined: Row | None = None  # the steps since the last one that was logged
        self._slow_calls = 0
        self._slow_s = 0.0
        self._spacing_s = 0.0  # of training between two calls

    def log(self, row: Row) -> None:
        """Override this. The row covers all steps since the last one."""
        raise NotImplementedError

    def write(self, rows: Sequence[Row]) -> None:
        self._waiting += rows
        while self._waiting:
            row = self._waiting.popleft()
            if self._joined and self._joined.devices != row.devices:
                self._log_joined()
            self._joined = row = join(self._joined, row) if self._joined else row
            if (row.step + 1) % self._every:  # Lightning logs at the same steps
                continue
            if row.work.seconds >= self._spacing_s:
                self._log_joined()
            else:
                self._warn_once(
                    f"slow {self.name}",
                    f"{self.name} takes {self._spacing_s * BUDGET * 1000:.0f} ms a call, so it gets one row for "
                    f"about every {self._spacing_s:.0f} s of training. A run log still has every step.",
                )

    def flush(self) -> None:
        self.write([])
        self._log_joined()

    def _log_joined(self) -> None:
        row, self._joined = self._joined, None
        if row is None:
            return
        started = time.monotonic()
        try:
            self.log(row)
        except ours() as error:  # the next call may work: a server can come back
            self._warn_once(f"sink {self.name}", f"{self.name} failed at step {row.step} ({describe(error)})")
        seconds = time.monotonic() - started
        if seconds >= _SLOW_CALL_S:
            self._slow_calls += 1
            self._slow_s += seconds
            if self._slow_calls >= _SLOW_CALLS and self._slow_s >= _SLOW_TOTAL_S:
                self._spacing_s = seconds / BUDGET
        elif self._slow_calls:
            self._slow_calls = 0
            self._slow_s = self._spacing_s = 0.0


class LoggerSink(BufferedSink):
    """Passes rows to a trainer's logger, or to the user's own function."""

    def __init__(self, name: str, log: LogFunction, options: Options, warn_once: WarnOnce) -> None:
        super().__init__(name, options, warn_once)
        self._log = log

    def log(self, row: Row) -> None:
        self._log(row.metrics.copy(), row.step)  # some loggers add to what they are given


class ConsoleSink(LoggerSink):
    """Passes rows to a progress bar, which shows only the latest row."""

    def write(self, rows: Sequence[Row]) -> None:
        super().write(rows[-1:] if self._every == 1 else rows)
