"""Passes what a script does on to its `Training`, from where that is safe. A failure there costs one warning."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils.data import DataLoader

from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.launch.imports import Imports
from mfu_monitor.launch.loop.trained import Trained
from mfu_monitor.launch.loop.training import Training
from mfu_monitor.launch.loop.turns import Turns
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.torch_compat import autograd, dynamo
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size, on_join
from mfu_monitor.torch_compat.loaders import FETCHING_METHODS, skipped_by_dynamo
from mfu_monitor.torch_compat.outermost import OutermostCalls
from mfu_monitor.torch_compat.patching import Link, Patches
from mfu_monitor.torch_compat.saves import SAVING_FUNCTIONS


class Events:
    def __init__(
        self,
        trained: Trained,
        meter: Meter,
        session: Session,
        calls: OutermostCalls,
        *,
        on_failure: Callable[[], None],
        on_last_optimizer_end: Callable[[], None],
    ) -> None:
        self.thread = threading.get_ident()
        self.turns = Turns(trained, on_turn=self._see_turn, on_end=self._see_optimizer_end)
        self.training = Training(trained, meter, self.turns, session.warn_once)
        self.has_seen_backward = False
        self.is_deaf = False  # while our own code runs the model, or a CUDA graph is captured
        self._session = session
        self._calls = calls
        self._on_failure = on_failure
        self._on_last_optimizer_end = on_last_optimizer_end
        self._is_fetching = self._is_capturing = self._has_spoken = False
        self._patches = Patches()

    def listen(self) -> None:
        patches, imports = self._patches, Imports()
        patches.on_remove(self.turns.close)
        patches.on_remove(imports.cancel)
        self._calls.listen(self.thread)
        autograd.on_backward(patches, self._see_backward)
        patches.listen(torch.amp.GradScaler, "step", self._see_scaler_step)
        dynamo.on_cuda_graph(patches, "capture_begin", partial(self._see_capture, True))
        dynamo.on_cuda_graph(patches, "capture_end", partial(self._see_capture, False))
        for owner, name in FETCHING_METHODS:
            patches.install(owner, name, self._fetch, _loader_method)
        for module, name in SAVING_FUNCTIONS.items():
            imports.when_imported(module, partial(self._listen_to_saves, name))
        if get_world_size() > 1:
            on_join(patches, partial(self.pass_on, Training.see_join))

    def _listen_to_saves(self, name: str, module: Any) -> None:
        with ignored(AttributeError):  # a version that saves in another way
            self._patches.listen(module, name, self._see_save)

    def close(self) -> None:
        self._patches.remove()

    def _is_heard_here(self) -> bool:
        return not self.is_deaf and self.thread == threading.get_ident() and autograd.backward_pass() == -1

    def pass_on(self, method: Callable[..., None], *args: Any) -> None:
        """Calls a method of `Training`."""
        if not self._is_heard_here():
            return
        session = self._session
        try:
            self.is_deaf = True
            if session.meter:
                method(self.training, *args)
        except ours() as error:
            session.fail(error)
        finally:
            self.is_deaf = False
        if not session.meter:
            self._on_failure()
        elif not self._has_spoken and self.training.passes.has_trained:  # so its warnings concern a training
            self._has_spoken = True
            if get_rank() == 0:
                session.warn_once.speak_up()

    def _see_backward(self, backward: autograd.Backward) -> None:
        if self._is_heard_here():
            with self._session:
                self.training.see_backward(accumulates=backward.accumulates)
            if backward.accumulates:
                self.has_seen_backward = True
                self._calls.step_inside()

    def _see_turn(self) -> None:
        if self._is_capturing:
            self.training.see_graph_of_step()
        elif not self._calls.is_in_compiled_call:
            self.pass_on(Training.settle)

    def _see_scaler_step(self, scaler: Any, optimizer: Any = None, *_: Any) -> None:
        if self._is_heard_here():
            with self._session:
                self.turns.see_scaler_step(optimizer)

    def _see_capture(self, is_capturing: bool, graph: Any) -> None:
        self.is_deaf = self._is_capturing = is_capturing

    def _see_save(self, *_: Any) -> None:
        if not self._calls.is_in_call:
            self.pass_on(Training.see_save)

    def _fetch(self, original: Callable[[Any], Any], loader: Any) -> Any:
        if self._is_fetching or self._calls.is_in_call or not self._is_heard_here():
            return original(loader)
        self.pass_on(Training.before_fetch)
        is_batch = False
        try:
            self._is_fetching = True
            fetched = self._calls.unheard(original, loader)  # a data set may call modules
            is_batch = not isinstance(loader, DataLoader)
            return fetched
        finally:
            self._is_fetching = False
            self.pass_on(Training.after_fetch, is_batch)

    def _see_optimizer_end(self) -> None:
        if self._is_heard_here() and not self._calls.is_in_call and not self.turns.everyone():
            self._on_last_optimizer_end()


def _loader_method(link: Link) -> Callable[[Any], Any]:
    @wraps(link.below)
    @skipped_by_dynamo
    def followed(loader: Any) -> Any:
        return link.call(link.below, loader) if link.call else link.below(loader)

    return followed
