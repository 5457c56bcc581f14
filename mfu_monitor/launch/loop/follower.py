"""Hears what a script does, opens a `Training` once it has something to train, and passes the events on."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from mfu_monitor.core.ideal_time import KnownPeaks
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.launch.imports import Imports
from mfu_monitor.launch.loop.trained import Trained, find_trained
from mfu_monitor.launch.loop.training import Training
from mfu_monitor.launch.plan import Fact
from mfu_monitor.monitor import build_meter
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import OPTIMIZER
from mfu_monitor.sinks.wandb.sink import WandbTarget
from mfu_monitor.torch_compat import autograd, call_stack, dispatch, dynamo
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size, on_join
from mfu_monitor.torch_compat.loaders import FETCHING_METHODS, skipped_by_dynamo
from mfu_monitor.torch_compat.outermost import OutermostCalls
from mfu_monitor.torch_compat.patching import Link, Patches
from mfu_monitor.torch_compat.saves import SAVING_FUNCTIONS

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
        self._patches = Patches()  # for as long as it follows
        self._training_patches = Patches()
        self._calls: OutermostCalls | None = None
        self._session = Session()
        self._training: Training | None = None
        self._expected_on: int | None = None  # the thread that may be about to train something new
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._known_peaks: KnownPeaks = {}
        self._totals: weakref.WeakKeyDictionary[nn.Module, Totals] = weakref.WeakKeyDictionary()
        self._is_continued = False  # an earlier `Training` had this one's model
        self._has_weights: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._is_late = self._is_closed = self._is_busy = self._is_fetching = self._is_capturing = False
        self._is_stopped = self._is_finishing = self._has_spoken = False

    # What the attachment says.

    def see_optimizer(self, optimizer: Optimizer) -> None:
        with self._session:
            self._optimizers.add(optimizer)
            if (training := self._training) and training.trained.has_weights_of(optimizer):
                training.add_optimizer(optimizer)
            else:
                self.expect_training()

    def expect_training(self, *, is_late: bool = False) -> None:
        """The next call of a module looks for what is trained."""
        if not self._is_closed:
            self._is_late = is_late
            self._expected_on = threading.get_ident()
            if not self._calls:
                self._calls = OutermostCalls(self._patches, self._see_call)
                dispatch.allow_changes_in_inference_mode(self._patches)
            self._calls.listen(self._training.thread if self._training else None)

    def stand_aside(self) -> None:
        """Until there is a new optimizer."""
        self._expected_on = None
        self.finish()

    def stop_at_step(self) -> bool:
        """No later step is to be logged. Returns whether the script can be ended from here."""
        self._is_stopped = True
        return not self._is_finishing

    def finish(self) -> None:
        """Closes the meter. Should the same model be trained again, its steps and totals go on."""
        training, self._training = self._training, None
        if self._calls and self._expected_on is None:
            self._calls.stop()
        if training:
            try:
                self._is_finishing = True
                with self._session as meter:
                    if meter and self._is_stopped:
                        meter.abandon_batch()
                    elif meter and self._calls:
                        self._calls.unheard(training.finish)
            finally:
                self._is_finishing = False
                self._started = None if training.passes.has_trained else self._started
                self._training_patches.remove()
                self._session.close()

    def close(self) -> None:
        self._is_closed = True
        self.stand_aside()
        self._patches.remove()

    # Opening.

    def _open(self, called: Any, data: Any) -> None:
        thread = threading.get_ident()
        weights = called.parameters() if isinstance(called, nn.Module) else ()
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if not (trains or thread == self._expected_on) or _is_our_trial():
            return
        self.stand_aside()
        self._has_spoken = False
        self._session = Session(quiet=True)  # as this may yet turn out to be no training
        with self._session:
            trained = find_trained(called, self._optimizers)
            if trained.roots:
                self._session.open(partial(self._build, trained, called, trained.device(called, data)))
        if not self._training and self._session.warn_once.messages:
            self._give_up()

    def _totals_for(self, roots: list[nn.Module], called: Any) -> Totals:
        """A run goes on if its model trains again. A new model begins another, even while the old one lives."""
        known = [root for root in roots if root in self._totals]
        in_training = [root for root in known if torch.is_grad_enabled() and called in root.modules()]
        earlier = in_training or (known if len(known) == len(roots) else [])
        totals = self._totals[earlier[-1]] if earlier else Totals()
        self._totals.update({root: totals for root in roots if root not in known})
        return totals

    def _build(self, trained: Trained, called: Any, device: torch.device, warn_once: WarnOnce) -> Meter:
        totals = self._totals_for(trained.roots, called)
        self._is_continued = totals.steps > 0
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
        self._training = Training(
            trained, meter, warn_once, on_update=self._see_update, on_optimizer_end=self._see_optimizer_end
        )
        self._training_patches.on_remove(self._training.close)
        self._listen(self._training, self._training_patches)
        self._tell(Fact.MODEL)
        if self._is_late:
            warn_once(
                "late", "the first batch is not counted: with no new optimizer, only its backward pass told"
            )
        return meter

    def _listen(self, training: Training, patches: Patches) -> None:
        assert self._calls
        self._calls.listen(training.thread)
        imports = Imports()
        patches.on_remove(imports.cancel)
        autograd.on_backward(patches, self._see_backward)
        patches.listen(torch.amp.GradScaler, "step", self._see_scaler_step)
        dynamo.on_cuda_graph(patches, "capture_begin", lambda _: setattr(self, "_is_capturing", True))
        dynamo.on_cuda_graph(patches, "capture_end", lambda _: setattr(self, "_is_capturing", False))
        for owner, name in FETCHING_METHODS:
            patches.install(owner, name, self._fetch, _loader_method)
        for module, name in SAVING_FUNCTIONS.items():
            imports.when_imported(module, partial(_listen_to, patches, name, self._see_save))
        if get_world_size() > 1:
            on_join(patches, lambda everyone: self._pass_on(Training.see_join, everyone))

    # Events.

    def _pass_on(self, method: Callable[..., None], *args: Any) -> None:
        training = self._training
        if not training or self._is_busy or self._is_capturing:
            return
        if training.thread != threading.get_ident() or autograd.backward_pass() != -1:
            return
        try:
            self._is_busy = True
            if self._session.meter:
                method(training, *args)
        except ours() as error:
            self._session.fail(error)
        finally:
            self._is_busy = False
        if not self._session.meter:
            self._give_up()
        elif training.passes.has_trained and not self._has_spoken:
            self._has_spoken = True
            self._speak_up()

    def _speak_up(self) -> None:
        if get_rank() == 0:
            self._session.warn_once.speak_up()

    def _give_up(self) -> None:
        self._speak_up()
        self._tell(Fact.FAILED, self._session.warn_once.messages[-1])
        self.stand_aside()

    def _see_call(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_busy or self._is_capturing:
            return
        data = {
            key: value
            for key, value in (*enumerate(args), *kwargs.items())
            if not isinstance(value, _NO_DATA)
        }
        with self._session:
            if not self._may_begin_batch(called, data):
                return
            training = self._training
            is_new = training and not training.passes.has_trained and training.trained.is_outdated(called)
            if is_new or self._expected_on is not None:
                self._open(called, data)
        self._pass_on(Training.see_call, called, data)

    def _may_begin_batch(self, called: Any, data: dict[Any, Any]) -> bool:
        """A loss, a transform and a metric have no weights."""
        if not isinstance(called, nn.Module):
            if call_stack.current_phase() == OPTIMIZER or _is_optimizers(called):
                return False
            return bool(data) or torch.is_grad_enabled()
        if called not in self._has_weights:
            self._has_weights[called] = next(called.parameters(), None) is not None
        return self._has_weights[called]

    def _see_backward(self, backward: autograd.Backward) -> None:
        training = self._training
        if not training or self._is_busy or self._is_capturing or autograd.backward_pass() != -1:
            return
        with self._session:
            training.see_backward(accumulates=backward.accumulates)
        if backward.accumulates and self._calls:
            self._tell(Fact.BACKWARD)
            self._calls.step_inside()

    def _see_update(self) -> None:
        if self._is_capturing and self._training:
            self._training.see_graph_of_step()
        elif self._calls and not self._calls.is_in_compiled_call:
            self._pass_on(Training.settle)

    def _see_scaler_step(self, scaler: Any, optimizer: Any = None, *_: Any) -> None:
        with self._session:
            if self._training and not self._is_capturing:
                self._training.see_scaler_step(optimizer)

    def _see_save(self, *_: Any) -> None:
        if self._calls and not self._calls.is_in_call:
            self._pass_on(Training.see_save)

    def _fetch(self, original: Callable[[Any], Any], loader: Any) -> Any:
        training, calls = self._training, self._calls
        if not (training and calls) or training.thread != threading.get_ident():
            return original(loader)
        if self._is_fetching or self._is_capturing or calls.is_in_call:
            return original(loader)
        self._pass_on(Training.before_fetch)
        is_batch = False
        try:
            self._is_fetching = True
            fetched = calls.unheard(original, loader)  # a data set may call modules
            is_batch = not isinstance(loader, DataLoader)
            return fetched
        finally:
            self._is_fetching = False
            self._pass_on(Training.after_fetch, is_batch)

    def _see_optimizer_end(self) -> None:
        """The meter must not keep alive a model that the script is done with.

        One that has come back before gets a new optimizer for each epoch or step.
        """
        training, calls = self._training, self._calls
        if training and calls and training.thread == threading.get_ident() and not self._is_continued:
            is_idle = not (self._is_busy or calls.is_in_call) and autograd.backward_pass() == -1
            if is_idle and not training.has_optimizers:
                self.finish()

    def _see_wandb_end(self) -> None:
        self._pass_on(Training.see_wandb_end, not self._is_stopped)


def _loader_method(link: Link) -> Callable[[Any], Any]:
    @wraps(link.below)
    @skipped_by_dynamo
    def followed(loader: Any) -> Any:
        return link.call(link.below, loader) if link.call else link.below(loader)

    return followed


def _listen_to(patches: Patches, name: str, notify: Callable[..., None], owner: Any) -> None:
    with ignored(AttributeError):
        patches.listen(owner, name, notify)


def _is_optimizers(function: Any) -> bool:
    return isinstance(getattr(function, "__self__", None), Optimizer)


def _is_our_trial() -> bool:
    """Whether `count_flops` or a search is running the model, which is no training."""
    frame: Any = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_OUR_TRIALS):
        frame = frame.f_back
    return frame is not None
