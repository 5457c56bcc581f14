"""Takes finished step records to the loggers and the run log. A sink that fails costs one warning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mfu_monitor.core.mfu import rates
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import StepRecord
from mfu_monitor.sinks.buffered import Outlet, Sink
from mfu_monitor.sinks.run_log import RunLogWriter, header_record


class Publisher:
    def __init__(
        self,
        sinks: Mapping[str, Sink],
        every: int,
        run_log: Path | None,
        header: Callable[[], Mapping[str, Any]],
        warn_once: WarnOnce,
    ) -> None:
        self._outlets = [Outlet(name, sink, every, warn_once) for name, sink in sinks.items()]
        self._path, self._header, self._warn_once = run_log, header, warn_once
        self._writer: RunLogWriter | None = None
        self._early_notes: list[tuple[str, Mapping[str, Any]]] | None = []  # until the first step

    def publish(self, record: StepRecord, levels: Mapping[str, float]) -> dict[str, float]:
        """`levels` are values that are not rates, such as totals and power. Returns the step's metrics."""
        if self._early_notes is not None:
            notes, self._early_notes = self._early_notes, None
            for kind, fields in [("header", header_record(self._header())), *notes]:
                self.note(kind, fields)
        metrics = rates(record.work, record.devices, whole_job=record.whole_job)
        metrics.update(levels)
        for outlet in self._outlets:
            outlet.add(record, metrics, levels)
        if self._path:
            self._write(lambda writer: writer.write_step(record.step, record.kind, metrics))
        return metrics

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._early_notes is not None:
            self._early_notes.append((kind, fields))
            return
        self._write(lambda writer: writer.write(kind, fields))
        for outlet in self._outlets:
            outlet.note(kind, fields)

    def flush(self) -> None:
        for outlet in self._outlets:
            outlet.flush()

    def _write(self, write: Callable[[RunLogWriter], None]) -> None:
        if self._path is None:
            return
        try:
            self._writer = self._writer or RunLogWriter(self._path)
            write(self._writer)
        except ours(OSError, TypeError, ValueError) as error:
            self._warn_once("run log", f"the run log {self._path} is not written ({describe(error)})")
            self._path = None

    def write_out(self) -> None:
        if self._writer:
            self._write(RunLogWriter.flush)

    def close(self) -> None:
        if self._writer:
            self.write_out()
            self._writer.close()
        self._path = self._writer = None
