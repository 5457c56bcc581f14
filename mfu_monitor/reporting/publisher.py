"""Takes finished step records to the loggers and the run log. A sink that fails costs one warning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mfu_monitor.notices import Notices, describe
from mfu_monitor.records import StepRecord, rates
from mfu_monitor.reporting.run_log import RunLogWriter, header_record

# Called with a step's metrics and its number. A sink that has a method `note(kind, fields)` also gets the
# run log's other records: first the header, last the summary, and between them "batch_size" and "explain".
Sink = Callable[[dict[str, float], int], object]


class Publisher:
    def __init__(
        self,
        sinks: Mapping[str, Sink],
        every: int,
        run_log: Path | None,
        header: Callable[[], Mapping[str, Any]],
        notices: Notices,
    ) -> None:
        self._sinks, self._every, self._notices = dict(sinks), every, notices
        self._path, self._header = run_log, header
        self._writer: RunLogWriter | None = None
        self._window: StepRecord | None = None
        self._window_steps = 0
        self._levels: Mapping[str, float] = {}
        self._early_notes: list[tuple[str, Mapping[str, Any]]] | None = []  # until the first step

    def publish(self, record: StepRecord, levels: Mapping[str, float]) -> dict[str, float]:
        """`levels` are values that are not rates, such as totals and power. Returns the step's metrics."""
        if self._early_notes is not None:
            notes, self._early_notes = self._early_notes, None
            for kind, fields in [("header", header_record(self._header())), *notes]:
                self.note(kind, fields)
        metrics = rates(record.work, record.devices, whole_job=record.whole_job)
        metrics.update(levels)
        if self._every == 1:
            self._send(metrics, record.step)
        else:
            self._add_to_window(record, levels)
        if self._path:
            self._write(lambda writer: writer.write_step(record.step, record.kind, metrics))
        return metrics

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._early_notes is not None:
            self._early_notes.append((kind, fields))
            return
        self._write(lambda writer: writer.write(kind, fields))
        for name, sink in self._sinks.items():
            try:
                if hasattr(sink, "note"):
                    sink.note(kind, fields)
            except Exception as error:
                self._notices.once(f"sink {name}", f"{name} failed to take the {kind} ({describe(error)})")

    def _add_to_window(self, record: StepRecord, levels: Mapping[str, float]) -> None:
        if self._window and self._window.devices != record.devices:
            self.flush()
        work = self._window.work.plus(record.work) if self._window else record.work
        self._window, self._levels = record._replace(work=work), levels
        self._window_steps += 1
        if (record.step + 1) % self._every == 0:  # the steps at which Lightning logs
            self.flush()

    def flush(self) -> None:
        window, steps = self._window, self._window_steps
        self._window, self._window_steps = None, 0
        if window:
            self._send(
                {**rates(window.work, window.devices, steps, whole_job=window.whole_job), **self._levels},
                window.step,
            )

    def _send(self, metrics: dict[str, float], step: int) -> None:
        for name, sink in self._sinks.items():
            try:
                sink(metrics.copy(), step)  # some loggers add to what they are given
            except Exception as error:  # the next call may work: a server can come back
                self._notices.once(f"sink {name}", f"{name} failed at step {step} ({describe(error)})")

    def _write(self, write: Callable[[RunLogWriter], None]) -> None:
        if self._path is None:
            return
        try:
            self._writer = self._writer or RunLogWriter(self._path)
            write(self._writer)
        except (OSError, ValueError) as error:
            self._notices.once("run log", f"the run log {self._path} is not written ({describe(error)})")
            self._path = None

    def write_out(self) -> None:
        if self._writer:
            self._write(RunLogWriter.flush)

    def close(self) -> None:
        if self._writer:
            self.write_out()
            self._writer.close()
        self._path = self._writer = None
