"""Takes a run's rows, sources, charts and summary to wandb. It never imports wandb: the user has, or it idles."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from mfu_monitor.core.protocols import Note
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import Header, Row, RunWarning
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.buffered import BufferedSink
from mfu_monitor.sinks.wandb.backlog import MAX_LAG_S
from mfu_monitor.sinks.wandb.dashboard_process import save_in_background
from mfu_monitor.sinks.wandb.figures import (
    AT_LEAST,
    FLAGS,
    GENERATES,
    INCOMPLETE,
    TOTAL_FLOPS,
    run_summary,
    with_bounds,
)
from mfu_monitor.sinks.wandb.history import History, history_of

CONFIG_KEY = "mfu_monitor"
WATERFALL, BATCH_SIZES = "perf/waterfall", "perf/batch_sizes"


class WandbTarget(NamedTuple):
    run: Any = None  # by default whichever is active when the first row comes
    axis: str | None = None  # the key that a trainer logs its step under, if one writes to the run
    prefix: str = ""  # what that trainer puts before each key
    first_step: int = 0  # the number that it gives to our step 0
    before_finish: Callable[[], None] | None = None  # for a meter that is still open when the run ends


class WandbSink(BufferedSink):
    def __init__(self, target: WandbTarget, options: Options, warn_once: WarnOnce) -> None:
        super().__init__("wandb", options, warn_once)
        self._target = target
        self._run = target.run
        self._dashboard = options.dashboard  # until nothing more can be added to it
        self._saving: threading.Thread | None = None
        self._history: History | None = None
        self._notes: list[Note] = []  # until there is a run
        self._config: dict[str, Any] = {}
        self._unshown_s = 0.0
        if target.run is not None or target.axis or target.before_finish:
            try:
                self._connect()  # to see the user's rows from the start
            except ours() as error:  # each row tries again, and fails under the same topic
                warn_once("sink wandb", f"wandb could not be set up ({describe(error)})")

    def _connect(self) -> History | None:
        if self._history and self._history.is_finished:
            self._run = self._history = None
            message = "the wandb run finished before the monitor, so it lacks the steady-state summary"
            self._warn_once("wandb", message)
        if self._history is None:
            run = self._run or getattr(sys.modules.get("wandb"), "run", None)
            if run is not None and getattr(run, "disabled", False) is not True:
                self._run = run
                self._history = history_of(run)
                self._history.follow(self._target.axis, self._target.prefix)
                self._history.before_finish = self._target.before_finish
        return self._history

    def write(self, rows: Sequence[Row]) -> None:
        if "wandb" in sys.modules:
            super().write(rows)

    def log(self, row: Row) -> None:
        if history := self._connect():
            metrics = row.metrics
            history.flags.update(metrics.keys() & FLAGS)
            if INCOMPLETE in history.flags and TOTAL_FLOPS in metrics:
                # One step with an incomplete count leaves the total short for good.
                metrics = {**metrics, TOTAL_FLOPS + AT_LEAST: metrics[TOTAL_FLOPS]}
            history.add(replace(row, step=row.step + self._target.first_step, metrics=metrics))
            self._save_dashboard(generates=GENERATES in metrics)
            self._take_notes(history)
            self._unshown_s = self._unshown_s + row.work.seconds if history.backlog else 0.0
            if self._unshown_s > MAX_LAG_S:  # the user logs rarely: the runs table, at least, is up to date
                self._unshown_s = 0.0
                self._run.summary.update(with_bounds(metrics, self._target.prefix))

    def note(self, note: Note) -> None:
        if isinstance(note, RunWarning):  # wandb keeps the console's output
            return
        self._notes.append(note)
        if history := self._connect():
            if isinstance(note, Summary):
                self._save_dashboard(generates=False)
            self._take_notes(history)
        elif isinstance(note, Summary) and self._dashboard and not self._saving:
            self._warn_once("dashboard", "no dashboard was saved, since no wandb run was active")

    def interim(self, summary: Summary) -> None:
        self.flush()
        self.note(summary)
        self._run = self._history = None  # any later rows are for the script's next run

    def _save_dashboard(self, *, generates: bool) -> None:
        """Saves it with the first row, and once more if only a later one generates."""
        name = self._dashboard
        if not name or (self._saving and not generates):
            return
        self._dashboard = False
        self._saving = save_in_background(
            self._run, name, self._warn_once, generates=generates, after=self._saving
        )
        if self._saving and not generates:
            self._dashboard = name

    def _take_notes(self, history: History) -> None:
        while self._notes:
            match note := self._notes.pop(0):
                case Header():
                    history.final_summary = {}
                    self._configure(note)
                case Summary():
                    self._configure(note)
                    history.final_summary = run_summary(
                        dataclasses.asdict(note), history.flags, self._target.prefix
                    )
                    self._run.summary.update(history.final_summary)
                case Explanation():
                    history.attach({WATERFALL: _waterfall(note)})
                case BatchSizes():
                    history.attach({BATCH_SIZES: _batch_sizes(note)})

    def _configure(self, note: Header | Summary) -> None:
        """A summary knows more than the header: a later step can bring a new dtype or source."""
        names = ("device", "world_size", "layout", "attention", "estimator", "flops_source")
        self._config |= {name: value for name in names if (value := getattr(note, name, None))}
        of_a_dtype = ("theoretical_tflops", "theoretical_source", "mamf_tflops", "mamf_source")
        self._config["peaks"] = {
            peak.dtype: {name: getattr(peak, name) for name in of_a_dtype} for peak in note.peaks
        }
        if isinstance(note, Header):
            self._config["version"] = note.environment["mfu_monitor"]
        self._run.config.update({CONFIG_KEY: dict(self._config)}, allow_val_change=True)


def _waterfall(explanation: Explanation) -> Any:
    wandb = sys.modules["wandb"]
    # Numbered, since the chart sorts its bars by label.
    rows = [
        [f"{index:02} {part.label}", part.seconds, part.seconds / explanation.step_time_s]
        for index, part in enumerate(explanation.waterfall, 1)
    ]
    table = wandb.Table(columns=["part", "seconds", "share"], data=rows)
    title = "Where the step time goes"
    if explanation.flops_incomplete:
        title += " (the FLOP count is incomplete, so the first part is a lower bound)"
    return wandb.plot.bar(table, "part", "share", title=title)


def _batch_sizes(search: BatchSizes) -> Any:
    wandb = sys.modules["wandb"]
    columns = ["batch_size", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_gib"]
    rows = [
        [getattr(trial, name) for name in columns]
        for trial in search.trials
        if trial.samples_per_s is not None
    ]
    table = wandb.Table(columns=columns, data=sorted(rows))
    return wandb.plot.line(table, "batch_size", "samples_per_s", title="Throughput by batch size")
