"""The launcher's run log. Trainings that follow each other share it, and those that overlap get one each."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from mfu_monitor.core.protocols import Note, Sink
from mfu_monitor.launch.plan import Plan
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row
from mfu_monitor.sinks.run_log import RunLogSink


class SharedLog(Sink):
    """Only rank 0 is ever sent anything, so the file is chosen then."""

    name = "the launcher's run log"

    def __init__(
        self, plan: Plan, own_log: Path | None, warn_once: WarnOnce, on_chosen: Callable[[Path], None]
    ) -> None:
        """`own_log` is one that the monitor writes anyway."""
        self._plan = plan
        self._own_log = own_log
        self._warn_once = warn_once
        self._on_chosen = on_chosen
        self._lock: filelock.BaseFileLock | None = None
        self._sink: Sink | None = None

    def _chosen(self) -> Sink:
        if self._sink is None:
            path = Path(self._plan.run_log)
            if self._own_log and os.path.realpath(self._own_log) == os.path.realpath(path):
                self._sink = Sink()
            else:
                if (number := self._take_lock()) > 1:
                    path = path.with_stem(f"{path.stem}_{number}")
                self._sink = RunLogSink(path, self._warn_once)
            self._on_chosen(path)
        return self._sink

    def _take_lock(self) -> int:
        for number in itertools.count(1):
            self._lock = filelock.FileLock(Path(self._plan.folder, f"{number}.lock"), thread_local=False)
            try:
                self._lock.acquire(blocking=False)
                break
            except filelock.Timeout:
                continue
        return number

    def write(self, rows: Sequence[Row]) -> None:
        self._chosen().write(rows)

    def note(self, note: Note) -> None:
        self._chosen().note(note)

    def close(self) -> None:
        if self._sink:
            self._sink.close()
        if self._lock:
            self._lock.release()
