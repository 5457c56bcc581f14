"""Follows a run log, or the newest one in a folder, and tells how long its run has been silent.

The host that writes a log may have another clock than this one. So once a step has been seen to arrive, silence is
timed on this process's own clock. Only the first look has to go by the times in the log and of the file.
"""

from __future__ import annotations

import os
import stat
import time
from dataclasses import replace
from math import isnan
from pathlib import Path

from mfu_monitor.report.cost import Cost, cost_of
from mfu_monitor.report.lines import LineParser
from mfu_monitor.report.live.folder import Folder
from mfu_monitor.report.live.history import History, LiveStep, Part
from mfu_monitor.report.live.status import State, Status
from mfu_monitor.report.live.tail import Tail
from mfu_monitor.report.live.window import Window, summary_figures
from mfu_monitor.report.runs import run_names

# A run has stalled when it has been silent for several of its slowest recent steps and twice its longest pause.
_STALL_STEPS, _STALL_PAUSES = 5, 2
_LEAST_STALL_S = 30.0
_LEAST_STALL_AT_START_S = 300.0  # until the first steady step, since a model may be compiling
_BUFFER_BYTES = 2**16


class Follower:
    """`stall_after_s` replaces the limit that is worked out from the run's own steps and pauses."""

    def __init__(self, path: Path, stall_after_s: float | None = None, price: float | None = None) -> None:
        self._price = price
        self._path = path
        self._stall_after_s = stall_after_s
        self._folder = Folder(path)
        self._log: _Log | None = None
        self.status = Status(name=str(path))

    def read(self) -> Status:
        """Reads what is new. It raises if the log is missing, cannot be read or is no run log."""
        path: Path | None = self._path
        if self._path.is_dir():
            current = self._log.path if self._log and self._log.path != self._path else None
            path = self._folder.choose(current, is_running=self.status.state is State.RUNNING)
        if path is None:
            self.status = Status(name=str(self._path), problem="The folder has no run log yet.")
            return self.status
        if self._log is None or self._log.path != path:
            self._log = _Log(path)
        try:
            self._log.read()
        finally:
            self.status = self._log.status(self._stall_after_s, self._price)
        return self.status

    def refresh(self) -> Status:
        """Like `read`, but what is wrong is told in the status, since it may pass."""
        try:
            self.read()
        except FileNotFoundError:
            problem = "The log is gone." if self.status.header else "There is no such file or folder yet."
            self.status = replace(self.status, problem=problem)
        except (OSError, ValueError) as error:
            self.status = replace(self.status, problem=str(error))
        return self.status


class _Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        (self._name,) = run_names([path])
        self._start_anew()

    def _start_anew(self) -> None:
        self._tail = Tail()
        self._parser = LineParser(self.path, LiveStep)
        self._history = History()
        self._refusal = ""  # which stands until the file is replaced
        self._window: Window | None = None
        self._steps_timed = 0
        self._last_step_at = self._clock_gap_s = 0.0

    def read(self) -> None:
        if not stat.S_ISREG(self.path.stat().st_mode):  # opening a pipe would wait for its writer
            raise ValueError(f"{self.path} is a pipe or a device, and only a file can be followed")
        # Opened anew each time: that is when a network file system asks its server what has changed.
        with self.path.open("rb", buffering=_BUFFER_BYTES) as file:
            if not self._tail.continues_in(file):
                self._start_anew()
            if self._refusal:
                raise ValueError(self._refusal)
            info = os.fstat(file.fileno())
            try:
                self._history.add(self._parser.records(self._tail.new_lines(file, info.st_size)))
            except ValueError as error:
                self._refusal = str(error)
                raise
            finally:
                self._take_new_steps(info.st_mtime)
        self._parser.refuse_other_files()

    def _take_new_steps(self, changed: float) -> None:
        part = self._history.part
        if not part or not part.steps:
            self._window = None
        elif self._history.step_count > self._steps_timed:
            age_s, self._clock_gap_s = (0.0, 0.0) if self._steps_timed else _first_look(part, changed)
            self._last_step_at = time.monotonic() - age_s
            self._steps_timed = self._history.step_count
            self._window = Window(part)

    def status(self, stall_after_s: float | None, price: float | None) -> Status:
        history, part = self._history, self._history.part
        if part is None:
            return Status(name=self._name)
        return Status(
            name=self._name,
            header=part.header,
            window=self._window,
            summary=part.summary,
            cost=_cost(part, self._window, price) if price and self._window else None,
            resumed_at=part.first_step,
            warnings=tuple(part.warnings),
            warning_count=part.warning_count,
            damaged_lines=history.damaged_lines,
            started=history.started,
            counts=history.counts(),
            last_step_at=self._last_step_at,
            stall_after_s=stall_after_s or self._usual_limit_s(part),
            clock_gap_s=self._clock_gap_s,
        )

    def _usual_limit_s(self, part: Part) -> float:
        step_s = self._window.slowest_step_s if self._window else 0.0
        least_s = _LEAST_STALL_S if part.was_steady else _LEAST_STALL_AT_START_S
        return max(least_s, _STALL_STEPS * step_s + _STALL_PAUSES * self._history.longest_pause_s)


def _cost(part: Part, window: Window, price: float) -> Cost:
    rates = (summary_figures(part.summary) if part.summary else window.mean).values
    return cost_of(
        price,
        part.header.world_size,
        part.spent(),
        rates,
        stage=(part.summary or part.header).stage,
        drop=part.drop,
        explanation=part.explanation,
    )


def _first_look(part: Part, changed: float) -> tuple[float, float]:
    """Returns the age of the last step, and how much later than its last line the file was changed."""
    written = part.steps[-1].time
    if isnan(written):
        return max(time.time() - changed, 0.0), 0.0
    last_line = max([written, *(warning.time for warning in part.warnings)])
    # A step cannot be newer than its file, and the file of an old step may be a fresh copy.
    return max(time.time() - min(written, changed), 0.0), changed - last_line
