"""Takes a run's rows, sources, charts and summary to wandb. It never imports wandb: the user has, or it idles."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.options import Options
from mfu_monitor.sinks.wandb.dashboard_process import save_in_background
from mfu_monitor.sinks.wandb.backlog import MAX_LAG_S
from mfu_monitor.sinks.wandb.backlog import Row
from mfu_monitor.sinks.wandb.figures import AT_LEAST
from mfu_monitor.sinks.wandb.figures import FLAGS
from mfu_monitor.sinks.wandb.figures import INCOMPLETE
from mfu_monitor.sinks.wandb.figures import TOTAL_FLOPS
from mfu_monitor.sinks.wandb.figures import run_summary
from mfu_monitor.sinks.wandb.figures import with_bounds
from mfu_monitor.sinks.wandb.history import History
from mfu_monitor.sinks.wandb.history import history_of

CONFIG_KEY = "mfu_monitor"
WATERFALL, BATCH_SIZES = "perf/waterfall", "perf/batch_sizes"


class WandbSink:
    """
    Args:
        run: By default whichever is active when the first row comes.
        axis: The key that a trainer logs its step under, if one writes to the run.
        prefix: What that trainer puts before each key.
        first_step: The number that it gives to our step 0.
    """

    def __init__(
        self,
        options: Options,
        warn_once: WarnOnce,
        *,
        run: Any = None,
        axis: str | None = None,
        prefix: str = "",
        first_step: int = 0,
    ) -> None:
        self._options, self._warn_once = options, warn_once
        self._run, self._axis, self._prefix, self._first_step = run, axis, prefix, first_step
        self._history: History | None = None
        self._notes: list[tuple[str, Mapping[str, Any]]] = []  # until there is a run
        self._config: dict[str, Any] = {}
        self._last_step: int | None = None
        self._unshown_s = 0.0
        self._wants_dashboard = bool(options.dashboard)
        if run is not None or axis:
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
                self._run, self._history = run, history_of(run)
                self._history.follow(self._axis, self._prefix)
        return self._history

    def __call__(self, metrics: dict[str, float], step: int) -> None:
        steps = self._options.log_every_n_steps if self._last_step is None else step - self._last_step
        self._last_step = step
        if history := self._connect():
            history.flags.update(metrics.keys() & FLAGS)
            if (
                INCOMPLETE in history.flags and TOTAL_FLOPS in metrics
            ):  # one short step leaves it short for good
                metrics = {**metrics, TOTAL_FLOPS + AT_LEAST: metrics[TOTAL_FLOPS]}
            row = Row(metrics, step + self._first_step, max(steps, 1))
            history.add(row)
            self._take_notes(history)
            self._unshown_s = self._unshown_s + row.seconds if history.backlog else 0.0
            if self._unshown_s > MAX_LAG_S:  # the user logs rarely: the runs table, at least, is up to date
                self._unshown_s = 0.0
                self._run.summary.update(with_bounds(metrics, self._prefix))

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._notes.append((kind, fields))
        if history := self._connect():
            self._take_notes(history)
        elif kind == "summary" and self._wants_dashboard:
            self._warn_once("dashboard", "no dashboard was saved, since no wandb run was active")

    def _take_notes(self, history: History) -> None:
        if self._wants_dashboard:
            self._wants_dashboard = False
            save_in_background(self._run, self._options.dashboard, self._warn_once)
        while self._notes:
            kind, fields = self._notes.pop(0)
            if kind == "header":
                history.final_summary = {}
            if kind in ("header", "summary"):
                self._config.update(_config(fields))
                self._run.config.update({CONFIG_KEY: dict(self._config)}, allow_val_change=True)
            if kind == "summary":
                history.final_summary = run_summary(fields, history.flags, self._prefix)
                self._run.summary.update(history.final_summary)
            elif kind == "explain":
                history.attach({WATERFALL: _waterfall(fields)})
            elif kind == "batch_size":
                history.attach({BATCH_SIZES: _batch_sizes(fields)})


def _config(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From a header or a summary, which knows more: a later step can bring a new dtype or source."""
    names = ("device", "world_size", "layout", "attention", "estimator", "flops_source")
    config = {name: fields[name] for name in names if fields.get(name)}
    config["peaks"] = {
        peak["dtype"]: {key: value for key, value in peak.items() if key not in ("device", "dtype")}
        for peak in fields["peaks"]
    }
    if "environment" in fields:
        config["version"] = fields["environment"]["mfu_monitor"]
    return config


def _waterfall(explanation: Mapping[str, Any]) -> Any:
    wandb, total = sys.modules["wandb"], explanation["step_time_s"]
    # Numbered, since the chart sorts its bars by label.
    rows = [
        [f"{index:02} {part['label']}", part["seconds"], part["seconds"] / total]
        for index, part in enumerate(explanation["waterfall"], 1)
    ]
    table = wandb.Table(columns=["part", "seconds", "share"], data=rows)
    title = "Where the step time goes"
    if explanation["flops_incomplete"]:
        title += " (the FLOP count is incomplete, so the first part is a lower bound)"
    return wandb.plot.bar(table, "part", "share", title=title)


def _batch_sizes(search: Mapping[str, Any]) -> Any:
    wandb = sys.modules["wandb"]
    columns = ["batch_size", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_gib"]
    timed = [trial for trial in search["trials"] if trial["samples_per_s"] is not None]
    table = wandb.Table(columns=columns, data=sorted([trial[name] for name in columns] for trial in timed))
    return wandb.plot.line(table, "batch_size", "samples_per_s", title="Throughput by batch size")
