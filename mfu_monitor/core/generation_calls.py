"""Takes the calls of `generate()` and of `monitor.phase` to the listener, wherever in a run they come.

One inside a batch is a part of it, and one between two batches is a part of the next. Before a loop's first batch each
is a batch of its own, so that a `Monitor` around nothing but `generate()` has steps to summarise.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch import nn

from mfu_monitor.core.protocols import Batch, Hooks
from mfu_monitor.flops.estimator import Estimator
from mfu_monitor.flops.listening.generate_calls import Made, follow_generate
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat.patching import Patches, weakly

MOST_WAITING = 64  # after so many generations with no batch, the run is taken to have none


class Batches(Protocol):
    """The meter."""

    batch: Batch | None
    batches: list[Batch]

    def start_batch(self, data: Any) -> None: ...

    def end_batch(self) -> None: ...

    def end_step(self, number: int | None = None, *, batch_by_batch: bool = False) -> None: ...


class GenerationCalls:
    def __init__(
        self, model: nn.Module, meter: Batches, estimator: Estimator, hooks: Hooks, *, may_be_steps: bool
    ) -> None:
        self.in_gap = False  # such as validation, whose generation is not this meter's
        self._meter = weakref.proxy(meter)
        self._estimator = estimator
        self._listener = estimator.listener
        self._hooks = hooks
        self._may_be_steps = may_be_steps  # until the loop's first batch
        self._open: list[tuple[bool, bool]] = []  # whether each call is followed, and whether it is a batch
        self._own_batches = 0
        self._is_opening = False
        self._patches = Patches()
        self._patches.remove_with(self)
        self._listener.on_generation = weakly(self._tell_observers)
        follow_generate(
            model,
            self._patches,
            begin=weakly(self.begin),
            end=weakly(self.end),
            around_own=weakly(self._around_own) if self._listener.tables else lambda is_running: None,
        )

    def close(self) -> None:
        self._patches.remove()

    def see_batch(self) -> None:
        self.in_gap = False
        if self._may_be_steps and not self._is_opening:
            self._may_be_steps = False
            for rollout in self._meter.batches:  # which were for this batch, and not the run's steps
                rollout.tokens = rollout.samples = rollout.real_tokens = 0.0

    def flush(self) -> None:
        if self._may_be_steps and self._meter.batches:
            self._meter.end_step(batch_by_batch=True)

    def begin(self, model: nn.Module | None) -> None:
        """`model` is the one whose `generate()` this is, or None for a phase."""
        try:
            if self._enter():
                if model is not None:
                    self._listener.see_generator(model)
                self._listener.generations.enter(is_call=model is not None)
        except ours() as error:
            self._listener.operators.error = error

    def end(self, made: Made | None, *, is_call: bool = True) -> None:
        try:
            is_followed, is_batch = self._open.pop() if self._open else (False, False)
            if is_followed:
                self._listener.generations.leave(is_call=is_call, made=made)
            self._leave(is_batch)
        except ours() as error:
            self._listener.operators.error = error

    def _around_own(self, is_running: bool) -> None:
        try:
            if is_running:
                self._enter()
            elif self._open:
                _, is_batch = self._open.pop()
                self._leave(is_batch)
        except ours() as error:
            self._listener.operators.error = error

    def _enter(self) -> bool:
        is_followed = not (self.in_gap or self._listener.operators.is_paused)
        is_batch = is_followed and self._may_be_steps and self._meter.batch is None
        self._open.append((is_followed, is_batch))
        if is_batch:
            try:
                self._is_opening = True
                self._meter.start_batch(None)
            finally:
                self._is_opening = False
        elif is_followed:
            self._estimator.wake(in_batch=self._meter.batch is not None)
        return is_followed

    def _leave(self, is_batch: bool) -> None:
        if is_batch and self._may_be_steps:
            self._meter.end_batch()
            self._own_batches += 1
            if self._own_batches >= MOST_WAITING:
                self.flush()

    def _tell_observers(self, is_running: bool) -> None:
        for observer in self._hooks.observers:
            if is_running:
                observer.start_generation()
            else:
                observer.end_generation()
