"""The launcher's part in a process whose training is searched. It stands where an `Attachment` otherwise does.

The search runs in a greenlet: on the script's own thread, since the profiler, the FLOP counter and the current device
all belong to a thread, and yet with a stack of its own, so that it can wait for a step in the middle of a loop.
"""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import register_optimizer_step_post_hook

from mfu_monitor.core.session import Session
from mfu_monitor.launch.loop.trained import find_trained
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.launch.searching import endless, jobs
from mfu_monitor.launch.stopping import end_those_above
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat import autograd
from mfu_monitor.torch_compat.patching import Patches

_MOST_BACKWARDS = 1024  # without a step: then the training is over, or has no optimizer
_PATIENCE = 12  # steps of one optimizer, for the others to have their turn
_MONITOR_IS_OFF = "the script's own monitor is off during a search, so it has no summary"
_SHARED = contextvars.ContextVar[bool]("mfu_monitor")


class Takeover:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._steps: Counter[Optimizer] = Counter()  # until the search begins
        self._pacer: Optimizer | None = None  # whose update ends a step
        self._backwards = 0  # since it last did
        self._trainer: Any = None
        self._search: greenlet | None = None
        self._is_over = False
        self._thread = threading.get_ident()
        self._patches = patches = Patches()
        patches.on_remove(register_optimizer_step_post_hook(torch.compiler.disable(self._see_update)).remove)
        autograd.on_backward(patches, self._see_backward)
        patches.around(Session, "open", lambda *_: None)  # the script's own monitor would log the trials
        patches.around(Session, "summary", lambda *_: Summary(rates_note=_MONITOR_IS_OFF))
        patches.around(OneCycleLR, "step", _short_of_the_end)
        threading._register_atexit(self._before_exit)  # type: ignore[attr-defined]

    def see_optimizer(self, optimizer: Optimizer) -> None:
        if not self._optimizers:
            self._plan.tell(Fact.OPTIMIZER)
        self._optimizers.add(optimizer)

    def see_backward_without_optimizer(self) -> None:
        self._plan.tell(Fact.BACKWARD)

    @contextmanager
    def under(self, trainer: Any) -> Iterator[None]:
        self._plan.tell(Fact.TRAINER)
        self._trainer = trainer
        endless.before_training(trainer)
        yield

    def _see_backward(self, backward: autograd.Backward) -> None:
        self._backwards += 1
        if self._backwards > _MOST_BACKWARDS:
            if not self._pacer:
                message = f"{_MOST_BACKWARDS} backward passes ran without the step of a torch optimizer"
                self._plan.tell(Fact.REFUSED, message)
            self._end_script()

    def _see_update(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() != self._thread or autograd.backward_pass() != -1:
            return
        if self._is_over:  # the script has swallowed its exit
            self._end_script()
        if not self._pacer:
            self._choose_pacer(optimizer)
        if optimizer is self._pacer and self._backwards:
            self._backwards = 0
            self._take_turn()

    def _choose_pacer(self, optimizer: Optimizer) -> None:
        """A step has all optimizers in it, so it ends with the one that comes least often, and last."""
        steps = self._steps
        steps[optimizer] += 1
        if steps.keys() >= set(self._optimizers) or steps[optimizer] >= _PATIENCE:
            self._pacer = min(reversed(steps), key=steps.__getitem__)

    def _take_turn(self) -> None:
        if self._search is None:
            self._plan.tell(Fact.STEP)
            self._search = greenlet(self._run_search)
            _SHARED.set(True)  # so that there is a context to share: the compiler keeps its settings there
            self._search.gr_context = getcurrent().gr_context
        self._search.parent = getcurrent()
        self._search.switch()
        if self._search.dead:
            self._end_script()

    def _run_search(self) -> None:
        def run_step() -> None:
            getcurrent().parent.switch()  # type: ignore[union-attr]

        try:
            trained = find_trained(None, self._optimizers)
            if not trained.optimizers or not trained.roots:
                raise ValueError("the script's optimizer does not hold the weights of an nn.Module")
            endless.in_training(self._trainer)
            jobs.run(
                self._plan, jobs.Script(run_step, trained.roots, list(trained.optimizers), self._trainer)
            )
        except ours() as error:
            is_expected = isinstance(error, ValueError)
            self._plan.tell(
                Fact.REFUSED, str(error) if is_expected else f"the search failed ({describe(error)})"
            )

    def _end_script(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._plan.tell(Fact.STOPPED)
        raise SystemExit(0)

    def _before_exit(self) -> None:
        if self._search and self._patches.links:  # it is waiting for a step, and this is no forked child
            self._search.parent = getcurrent()
            self._search.throw()
        if self._is_over and self._patches.links:
            end_those_above(self._plan)

    def close(self) -> None:
        self._patches.remove()


def _short_of_the_end(original: Any, scheduler: OneCycleLR, /, *args: Any) -> None:
    """It raises beyond the steps that the script has planned."""
    if scheduler.last_epoch + 1 < scheduler.total_steps:
        original(scheduler, *args)
