"""Opens a meter at the first call of a module after a new optimizer, and closes it when that training is over."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mfu_monitor.core.ideal_time import KnownPeaks
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.launch.loop.events import Events
from mfu_monitor.launch.loop.trained import Trained, find_trained
from mfu_monitor.launch.loop.training import Training
from mfu_monitor.launch.plan import Fact
from mfu_monitor.monitor import build_meter
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import OPTIMIZER
from mfu_monitor.sinks.wandb.sink import WandbTarget
from mfu_monitor.torch_compat import call_stack, dispatch
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.outermost import OutermostCalls
from mfu_monitor.torch_compat.patching import Patches

_NO_DATA = (bool, int, float, str, type(None), nn.Module, Optimizer)
_OUR_TRIALS = ("mfu_monitor.tuning", "mfu_monitor.bench", "mfu_monitor.flops.one_step")


class Follower:
    def __init__(
        self, options: Options, tell: Callable[..., None], *, started: float | None, total_steps: int | None
    ) -> None:
        self.is_opening = False  # a meter is being built for it
        self._options = options
        self._tell = tell
        self._started = started
        self._total_steps = total_steps
        self._patches = Patches()
        self._calls: OutermostCalls | None = None
        self._session = Session()
        self._events: Events | None = None  # of the training that is open
        self._expected_on: int | None = None  # the thread that may be about to train something new
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._known_peaks: KnownPeaks = {}
        self._totals: weakref.WeakKeyDictionary[nn.Module, Totals] = weakref.WeakKeyDictionary()
        self._has_weights: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._is_late = False  # a backward pass came before anything was expected
        self._is_stopped = False
        self._is_finishing = False
        self._is_closed = False

    def see_optimizer(self, optimizer: Optimizer) -> None:
        with self._session:
            self._optimizers.add(optimizer)
            if (events := self._events) and events.training.trained.has_weights_of(optimizer):
                events.turns.add(optimizer)
            else:
                self.expect_training()

    def expect_training(self, *, is_late: bool = False) -> None:
        """The next call of a module looks for what is trained."""
        if self._is_closed:
            return
        self._is_late = is_late
        self._expected_on = threading.get_ident()
        if not self._calls:
            self._calls = OutermostCalls(self._patches, self._see_call)
            dispatch.allow_changes_in_inference_mode(self._patches)
        self._calls.listen(self._events.thread if self._events else None)

    def stand_aside(self) -> None:
        """Closes the meter, and follows nothing until there is a new optimizer."""
        self._expected_on = None
        self.finish()

    def stop_at_step(self) -> bool:
        """No later step is to be logged. Returns whether the script can be ended from here."""
        self._is_stopped = True
        return not self._is_finishing

    def finish(self) -> None:
        """Closes the meter. Should the same model be trained again, its steps and totals go on."""
        events, self._events = self._events, None
        if self._calls and self._expected_on is None:
            self._calls.stop()
        if not (events and self._calls):
            return
        try:
            self._is_finishing = events.is_deaf = True
            with self._session as meter:
                if meter and self._is_stopped:
                    meter.abandon_batch()
                elif meter:
                    self._calls.unheard(events.training.finish)
        finally:
            self._is_finishing = False
            events.close()
            self._session.close()
        if events.has_seen_backward:
            self._started = None
            self._tell(Fact.BACKWARD)

    def close(self) -> None:
        self._is_closed = True
        self.stand_aside()
        self._patches.remove()

    def _see_call(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        events = self._events
        if events and events.is_deaf:
            return
        given = (*enumerate(args), *kwargs.items())
        data = {key: value for key, value in given if not isinstance(value, _NO_DATA)}
        with self._session:
            if not self._may_begin_batch(called, data):
                return
            if self._expected_on is not None or (events and events.training.is_outdated(called)):
                self._open(called, data)
        if self._events:
            self._events.pass_on(Training.see_call, called, data)

    def _may_begin_batch(self, called: Any, data: dict[Any, Any]) -> bool:
        if not isinstance(called, nn.Module):
            is_update = isinstance(getattr(called, "__self__", None), Optimizer)
            has_work = bool(data) or torch.is_grad_enabled()
            return has_work and not is_update and call_stack.current_phase() != OPTIMIZER
        if called not in self._has_weights:  # a loss, a transform and a metric have none
            self._has_weights[called] = next(called.parameters(), None) is not None
        return self._has_weights[called]

    def _open(self, called: Any, data: Any) -> None:
        weights = called.parameters() if isinstance(called, nn.Module) else ()
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if not (trains or threading.get_ident() == self._expected_on) or _is_our_trial():
            return
        self.stand_aside()
        self._session = session = Session(quiet=True)  # as this may yet turn out to be no training
        with session:
            trained = find_trained(called, self._optimizers)
            if trained.roots:
                session.open(partial(self._build, trained, called, trained.device(called, data)))
        if session.warn_once.messages and not session.meter:
            self._give_up()

    def _build(self, trained: Trained, called: Any, device: torch.device, warn_once: WarnOnce) -> Meter:
        assert self._calls
        totals = self._totals_for(trained.roots, called)
        try:
            self.is_opening = True
            meter = build_meter(
                trained.model,
                device,
                self._options,
                warn_once,
                loggers={},
                wandb=WandbTarget(before_finish=self._see_wandb_end),
                run_log=None,
                totals=totals,
                total_steps=self._total_steps,
                started=self._started,
                known_peaks=self._known_peaks,
            )
        finally:
            self.is_opening = False
        # The meter must not keep alive a model that the script is done with. But one that has come back before
        # gets a new optimizer for each epoch or step.
        release = (lambda: None) if totals.steps else self.finish
        self._events = Events(
            trained,
            meter,
            self._session,
            self._calls,
            on_failure=self._give_up,
            on_last_optimizer_end=release,
        )
        self._events.listen()
        self._tell(Fact.MODEL)
        if self._is_late:
            warn_once(
                "late",
                "the first batch is not counted: no new torch optimizer was made, so the training was noticed only "
                "at its first backward pass",
            )
        return meter

    def _totals_for(self, roots: list[nn.Module], called: Any) -> Totals:
        """A run goes on if its model trains again. A new model begins another, even while the old one lives."""
        known = [root for root in roots if root in self._totals]
        in_training = [root for root in known if torch.is_grad_enabled() and called in root.modules()]
        earlier = in_training or (known if len(known) == len(roots) else [])
        totals = self._totals[earlier[-1]] if earlier else Totals()
        self._totals.update({root: totals for root in roots if root not in known})
        return totals

    def _give_up(self) -> None:
        if get_rank() == 0:
            self._session.warn_once.speak_up()
        self._tell(Fact.FAILED, self._session.warn_once.messages[-1])
        self.stand_aside()

    def _see_wandb_end(self) -> None:
        if self._events:
            self._events.pass_on(Training.see_wandb_end, not self._is_stopped)


def _is_our_trial() -> bool:
    """Whether `count_flops` or a search is running the model, which is no training."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_OUR_TRIALS):
        frame = frame.f_back
    return frame is not None
