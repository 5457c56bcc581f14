"""`attach`, which does in the running process what `mfu-monitor run` does for a script."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
import tempfile
from typing import Any

from mfu_monitor.launch.outcome import outcome, runs_of
from mfu_monitor.launch.plan import Fact, Plan, new_run_log
from mfu_monitor.launch.startup import Sentry
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.schema.summary import Summary
from mfu_monitor.text import printable

_attached: list[Attached] = []


def attach(**options: Any) -> Attached:
    """Measures every training that follows in this process, under a trainer or in any loop.

    In a notebook, each cell that trains ends with the summary and the report's path. Elsewhere they are printed on
    `close()`, at the end of a `with` block, or at exit. It takes the arguments of `MFUCallback`, and a second call
    replaces the first.
    """
    if unknown := options.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise TypeError(f"attach() got an unexpected keyword argument {min(unknown)!r}")
    checked = Options(**options)
    if checked.run_log is False:
        raise ValueError("attach() makes its summary from the run log, so run_log cannot be False")
    while _attached:
        _attached[-1].close()
    return Attached(checked)


class Attached:
    def __init__(self, options: Options, /) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="mfu-monitor-")
        fields = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        del fields["run_log"]
        run_log = os.path.abspath(options.run_log_path(None) or new_run_log())
        self._plan = Plan(self._folder.name, run_log, fields)
        self._plan.tell(Fact.PYTHON)
        self._sentry = Sentry(self._plan)
        attachment = self._sentry.attachment()
        if attachment is None:
            self._sentry.close()
            raise RuntimeError(outcome(self._plan))
        self._attachment = attachment
        self._attachment.follower.expect_training()  # the optimizer may be from an earlier cell
        self._printed = self._log_size()
        self._has_printed = False
        self._final: Summary | None = None
        self._pid = os.getpid()
        self._shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if self._shell:
            self._shell.events.register("post_run_cell", self._end_cell)
        atexit.register(self.close)
        _attached.append(self)

    def __repr__(self) -> str:
        return f"<mfu-monitor is {'attached' if self in _attached else 'closed'}: {self._plan.run_log}>"

    def __enter__(self) -> Attached:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _log_size(self) -> int:
        return os.path.getsize(self._plan.run_log) if os.path.isfile(self._plan.run_log) else 0

    def _end_cell(self, *_: Any) -> None:
        """The time until the next cell is no part of any step."""
        self._attachment.follower.finish()
        self._attachment.follower.expect_training()
        if self._log_size() != self._printed:
            self._print()

    def _print(self) -> None:
        self._printed, self._has_printed = self._log_size(), True
        with ignored(OSError, ValueError):  # a closed pipe, or a console that lacks a character
            print(printable(outcome(self._plan), keep="\n"), flush=True)

    def summary(self) -> Summary:
        """The figures of the current or last training."""
        if self._final:
            return self._final
        for meter in self._attachment.meters():
            meter.totals()  # which logs the steps that are still on their way
        runs = runs_of(self._plan)
        return runs[-1].summary if runs else Summary()

    def close(self) -> None:
        """Stops measuring, and takes every hook out again."""
        if self not in _attached or os.getpid() != self._pid:
            return
        _attached.remove(self)
        atexit.unregister(self.close)
        if self._shell:
            self._shell.events.unregister("post_run_cell", self._end_cell)
        self._sentry.close()
        with self._folder, ignored(OSError, ValueError):
            if self._log_size() != self._printed or not (self._has_printed or self._shell):
                self._print()
            self._final = Summary()
            self._final = next((run.summary for run in reversed(runs_of(self._plan))), self._final)
