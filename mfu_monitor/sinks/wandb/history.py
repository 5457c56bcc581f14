"""Shares a wandb run's history with its owner. The private wandb APIs that we use are all here.

wandb numbers its rows, and drops one that is logged under an earlier number than the open row's. So a row of our
own could shift the user's next one, or lose it. Ours therefore wait, and join the user's rows or fill the numbers
that the user skips. Only where a trainer plots everything against a step key do they get rows of their own.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn
from mfu_monitor.schema.records import Row
from mfu_monitor.sinks.wandb.backlog import Backlog
from mfu_monitor.sinks.wandb.figures import STEP_KEY, with_bounds
from mfu_monitor.torch_compat.patching import Patches

# By process and run. A forked process has none of its parent's patches, so it needs a history of its own.
_histories: dict[tuple[int, int], History] = {}


def history_of(run: Any) -> History:
    """Returns the run's one history, since rows can outlast the monitor that made them."""
    return _histories.get((os.getpid(), id(run))) or History(run)


class History:
    def __init__(self, run: Any) -> None:
        self._axis: str | None = None  # the trainer's step key
        self._prefix = ""
        self.is_finished = False
        self.backlog = Backlog()
        self.final_summary: dict[str, Any] = {}
        self.flags: set[str] = set()  # those that any row has had
        self.before_finish: Callable[[], None] | None = None
        self._run = run
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._keys: set[str] = set()  # those that our rows have had
        self._defined: set[str] = set()  # those whose axis wandb has been told
        self._user_numbers = False  # they pass `step=`, so we may no longer take row numbers of our own
        self._user_is_writing = False  # the open row holds data of theirs
        self._committed = False  # we have taken a row number
        self._failed = False
        self._user_position: Any = None  # their last value on the axis
        self._used = -1  # the last row number that holds one of our rows
        self._is_hooked = hasattr(type(run), "_log") and hasattr(type(run), "_finish")
        self._log: Callable[..., None] = run._log if self._is_hooked else run.log
        # In shared mode the server numbers the rows: `run.step` raises, and `step=` is ignored.
        self._is_numbered = self._is_hooked and run.settings.mode != "shared"
        self._open: int = run.step if self._is_numbered else 0  # the number of wandb's open row
        self._patches = Patches()
        if self._is_hooked:
            _histories[self._pid, id(run)] = self
            self._patches.around(run, "_log", self._user_logs)
            self._patches.before(run, "_finish", self._finish)
            atexit.register(self._flush)

    @property
    def _has_own_rows(self) -> bool:
        return self._axis is not None and not self._user_numbers

    def follow(self, axis: str | None, prefix: str) -> None:
        with self._lock:
            if axis != self._axis:
                self._defined.clear()
                self._user_position = None
            self._axis, self._prefix = axis, prefix

    def add(self, row: Row) -> None:
        with self._lock:
            if not self._is_hooked:
                self._log(self._data(row), commit=self._axis is not None)
            elif not self._failed:
                self._keys.update(row.metrics)
                self.backlog.add(row)
                if self._has_own_rows and not self._user_is_writing:
                    self._commit_backlog()

    def attach(self, data: dict[str, Any]) -> None:
        """Adds to the open row, which moves nothing."""
        with self._lock:
            self._log(data, commit=False)

    def _data(self, row: Row) -> dict[str, Any]:
        data = with_bounds(row.metrics, self._prefix)
        axis = self._axis if self._axis and not self._user_numbers else STEP_KEY
        if not self._defined:
            self._run.define_metric(STEP_KEY, hidden=True)
        for key in data.keys() - self._defined:  # by name: the trainers define "*", and globs have no order
            self._run.define_metric(key, step_metric=axis)
            self._defined.add(key)
        return {**data, STEP_KEY: row.step, axis: row.step}

    def _commit_backlog(self) -> None:
        for row in self.backlog.take(len(self.backlog)):
            self._log(self._data(row), commit=True)
            self._open += 1
            self._committed = True

    def _fill_up_to(self, number: int) -> None:
        first = max(self._open, self._used + 1)
        for place, row in enumerate(self.backlog.take(number + 1 - first), first):
            self._log(self._data(row), step=place if place > self._open else None, commit=False)
            self._open = self._used = place

    def _user_logs(
        self, log: Callable[..., None], data: Any, step: int | None = None, commit: bool | None = None
    ) -> None:
        if not isinstance(data, Mapping):
            return log(data, step, commit)
        if not self._is_numbered:
            step = None
        with self._lock:
            if 2 * len(self._keys & data.keys()) > len(self._keys) and not self._failed:
                # A `log=` function passes our row on. We have it already, and can place it even if it is late.
                data = {key: value for key, value in data.items() if key not in self._keys}
                if not data and step is not None and step < self._open:
                    return None
            if step is not None and self._committed and step < self._open:
                step, commit = None, True  # too late for that number, which one of our rows may have taken
                self._give_way()
            data = self._safely(self._before_user, data, step) or data
            log(data, step, commit)
            if step is None or step >= self._open:
                commits = step is None if commit is None else commit
                if step is not None:
                    self._open = int(step)
                if commits:
                    self._open += 1
                self._user_is_writing = not commits
            if self._has_own_rows and not self._user_is_writing:
                self._safely(self._commit_backlog)
        return None

    def _give_way(self) -> None:
        if not self._user_numbers:
            self._user_numbers = True
            self._defined.clear()

    def _before_user(self, data: Mapping[str, Any], step: int | None) -> Mapping[str, Any]:
        if step is not None:
            self._give_way()
        if not self._has_own_rows:
            self._fill_up_to(self._open if step is None else int(step))
        if self._axis and self._axis in data:
            self._user_position = data[self._axis]
        elif self._axis and self._user_position is not None:
            return {**data, self._axis: self._user_position}  # wandb would fill in our last step
        return data

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Nothing that fails here may fail the user's own call."""
        try:
            return action(*args)
        except ours() as error:
            self._failed = True
            self.backlog = Backlog()
            warn(f"no more rows go to wandb ({describe(error)})")

    def _flush(self) -> None:
        """The user's last row is in, so the numbers after it are free."""
        if os.getpid() != self._pid:
            return
        waiting = len(self.backlog)
        try:
            with self._lock:
                if self._user_is_writing or self._used == self._open:
                    self._log({}, commit=True)
                self._commit_backlog()
                if self.final_summary:  # each row has overwritten it
                    self._run.summary.update(self.final_summary)
        except ours() as error:
            if waiting:
                warn(f"the last rows did not reach wandb ({describe(error)})")

    def _finish(self) -> None:
        if self.before_finish and os.getpid() == self._pid:
            self.before_finish()
        self._flush()
        self.is_finished = True
        atexit.unregister(self._flush)
        _histories.pop((self._pid, id(self._run)), None)
        self._patches.remove()
