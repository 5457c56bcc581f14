"""The launcher's part in a process that trains.

One monitor measures each training: the script's own, or else a callback that is added to its trainer, or else the
follower of plain loops. Whichever it is, the launcher's run log and its limit of steps are added to it.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from mfu_monitor import monitor
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.protocols import Observer, Sink, Step
from mfu_monitor.core.totals import Totals
from mfu_monitor.launch import trainers
from mfu_monitor.launch.loop.follower import Follower
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.launch.shared_log import SharedLog
from mfu_monitor.launch.stopping import end_those_above
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe, warn
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.patching import Patches, weakly


class Attachment:
    def __init__(self, plan: Plan, started: float | None) -> None:
        """`started` is when start-up began, by `timing.clock.now`."""
        self._plan = plan
        self._told: set[Fact] = set()
        self._trainers = 0  # that are running
        self._has_added_callback = False
        self._opening: _Guest | None = None
        self._guests: weakref.WeakSet[_Guest] = weakref.WeakSet()  # in the meters that are open
        self._logged: weakref.WeakSet[Totals] = weakref.WeakSet()
        self._patches = Patches()
        self._applying = None
        if plan.recipe:
            from mfu_monitor.launch.applying import Applying

            self._applying = Applying(plan, plan.recipe)
        for older in monitor.launchers:  # `attach()` in a script that was launched
            if isinstance(older, Attachment):
                older.follower.close()
        options = Options(**plan.options, run_log=False)
        self.follower: Follower = Follower(options, self._tell_once, started=started, total_steps=plan.steps)
        self._patches.on_remove(self._withdraw)
        monitor.launchers.append(self)
        # This comes before every `atexit` handler, and also in a child of `multiprocessing`, which runs none.
        threading._register_atexit(weakly(self._before_exit))  # type: ignore[attr-defined]
        atexit.register(self._close_meters)

    def _tell_once(self, fact: Fact, detail: str = "") -> None:
        if fact not in self._told:
            self._told.add(fact)
            self._plan.tell(fact, detail)

    def _is_measured_by_another(self) -> bool:
        return self._trainers > 0 or any(not guest.is_followers for guest in self._guests)

    def see_optimizer(self, optimizer: Any) -> None:
        self._tell_once(Fact.OPTIMIZER)
        if self._applying:
            self._applying.see_optimizer(optimizer)
        if not self._is_measured_by_another():
            self.follower.see_optimizer(optimizer)

    def see_backward_without_optimizer(self) -> None:
        self._tell_once(Fact.BACKWARD)
        self.follower.expect_training(is_late=True)

    @contextmanager
    def under(self, trainer: Any) -> Iterator[None]:
        """Wraps the run of a Lightning or Hugging Face trainer, and adds our callback unless it is measured."""
        self.follower.stand_aside()
        self._tell_once(Fact.TRAINER)
        with ExitStack() as stack:
            try:
                if not self._is_measured_by_another():
                    stack.enter_context(trainers.with_callback(trainer, self._new_callback))
            except ours() as error:
                self._tell_once(Fact.FAILED, describe(error))
                warn(f"the callback could not be added, and training goes on without it ({describe(error)})")
            self._trainers += 1
            try:
                yield
            finally:
                self._trainers -= 1
                self._has_added_callback = False

    def _new_callback(self, kind: Any) -> Any:
        callback = kind(**self._plan.options, run_log=False)
        callback._prints_summaries = False
        self._has_added_callback = True
        return callback

    # What `build_meter` calls.

    def additions(self, run_log: Path | None, totals: Totals, warn_once: WarnOnce) -> tuple[Sink, Observer]:
        is_followers = self.follower.is_opening
        if not is_followers:
            self.follower.stand_aside()
        if not (is_followers or self._has_added_callback):
            self._tell_once(Fact.OWN_MONITOR)
        self._opening = _Guest(self, self._plan.steps, totals if is_followers else None)
        log = SharedLog(self._plan, run_log, warn_once, partial(self._see_log, totals))
        return log, self._opening

    def opened(self, meter: Meter) -> None:
        guest, self._opening = self._opening, None
        if guest:
            guest.meter = weakref.ref(meter)
            self._guests.add(guest)
        if self._applying:
            self._applying.see_training()

    def _see_log(self, totals: Totals, path: Path) -> None:
        if totals not in self._logged:  # or else a run goes on
            self._logged.add(totals)
            self._plan.tell(Fact.RUN, os.fspath(path))

    def meters(self) -> list[Meter]:
        return [meter for guest in list(self._guests) if (meter := guest.meter())]

    def see_first_step(self) -> None:
        self._tell_once(Fact.STEP, str(get_rank()))

    def end_script(self) -> None:
        self._tell_once(Fact.STOPPED)
        if self.follower.stop_at_step():
            raise SystemExit(0)

    def see_closed(self, guest: _Guest) -> None:
        self._guests.discard(guest)

    def _before_exit(self) -> None:
        others = {guest.thread for guest in self._guests} - {threading.current_thread()}
        if self not in monitor.launchers or any(thread.is_alive() for thread in others):  # which train on
            return
        try:
            if hasattr(sys, "last_value"):
                raise RuntimeError("the script has crashed")
            self._close_meters()
        except RuntimeError:  # while an error is handled, a meter does not wait for other ranks
            self._close_meters()
        if Fact.STOPPED in self._told:
            end_those_above(self._plan)

    def _close_meters(self) -> None:
        self.follower.close()
        for meter in self.meters():  # of a script that was ended before it could close its own monitor
            with ignored(), suppress(SystemExit):
                meter.abandon_batch()
                meter.close()

    def _withdraw(self) -> None:
        """This also runs in a forked child, which must not close its parent's meters."""
        atexit.unregister(self._close_meters)
        if self in monitor.launchers:
            monitor.launchers.remove(self)

    def close(self) -> None:
        self.follower.close()
        self._patches.remove()


class _Guest(Observer):
    """Counts one meter's steps. `continued` are the totals of a followed loop, which may have had meters before."""

    def __init__(self, attachment: Attachment, limit: int | None, continued: Totals | None) -> None:
        self.is_followers = continued is not None
        self.thread = threading.current_thread()
        self.meter: Any = lambda: None
        self._attachment = attachment
        self._left = limit and limit - (continued.steps if continued else 0)
        self._has_stepped = False

    def end_step(self, step: Step) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._attachment.see_first_step()
        if self._left is not None:
            self._left -= 1
            if self._left <= 0:
                self._attachment.end_script()

    def close(self) -> None:
        self._attachment.see_closed(self)
