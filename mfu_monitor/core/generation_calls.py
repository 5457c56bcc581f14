"""Takes the calls of `generate()` and of `monitor.phase` to the listener, wherever in a run they come.

One inside a batch is a part of it, and one between two batches is a part of the next. Before a loop's first batch each
is a batch of its own, so that a `Monitor` around nothing but `generate()` has steps to summarise.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import nn

from mfu_monitor.core.protocols import Batch, Hooks
from mfu_monitor.flops.estimator import Estimator
from mfu_monitor.flops.listening.generate_calls import Made, follow_generate
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat.patching import Patches, weakly

MOST_WAITING = 64  # after so many generations with no batch, the run is taken to have none


class Batches(Protocol):
    """This is the part of `Meter` that generation uses."""

    batch: Batch | None
    batches: list[Batch]

    def start_batch(self, data: Any) -> None: ...

    def end_batch(self) -> None: ...

    def end_step(self, number: int | None = None, *, batch_by_batch: bool = False) -> None: ...


class _Block(NamedTuple):
    """A call or a phase that is running."""

    is_followed: bool
    is_batch: bool


_NOT_FOLLOWED = _Block(is_followed=False, is_batch=False)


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
        self._open: list[_Block] = []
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
        if self._listener.tables:  # for a hand-written loop before the first batch
            estimator.wake(in_batch=False)

    @property
    def is_running(self) -> bool:
        return bool(self._open)

    def close(self) -> None:
        self._patches.remove()

    def see_batch(self) -> None:
        self.in_gap = False
        if self._may_be_steps and not self._is_opening:
            self._may_be_steps = False
            for rollout in self._meter.batches:  # which were for this batch, and not the run's steps
                rollout.tokens = rollout.samples = rollout.real_tokens = 0.0

    def flush(self) -> None:
        if not self._may_be_steps:
            return
        if self._meter.batch is None and not self._open and self._listener.is_generating:
            self._start_own_batch()  # for hand-written loops, which no batch has come for
            self._meter.end_batch()
        if self._meter.batches:
            self._meter.end_step(batch_by_batch=True)

    def begin(self, model: nn.Module | None) -> None:
        """`model` is the one whose `generate()` this is, or None for a phase."""
        with self._guarded():
            if not self._enter():
                return
            if model is None:
                self._listener.generations.enter_phase()
            else:
                self._listener.see_generator(model)
                self._listener.generations.enter_call()

    def end(self, made: Made | None, *, is_call: bool = True) -> None:
        with self._guarded():
            block = self._open.pop() if self._open else _NOT_FOLLOWED
            if block.is_followed and is_call:
                self._listener.generations.leave_call(made)
            elif block.is_followed:
                self._listener.generations.leave_phase()
            self._leave(block)

    def _around_own(self, is_running: bool) -> None:
        with self._guarded():
            self._listener.generations.in_own_generate = is_running
            if is_running:
                self._enter()
            elif self._open:
                self._leave(self._open.pop())

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except ours() as error:
            self._listener.operators.error = error

    def _enter(self) -> bool:
        is_followed = not (self.in_gap or self._listener.operators.is_paused)
        is_batch = is_followed and self._may_be_steps and self._meter.batch is None
        self._open.append(_Block(is_followed, is_batch))
        if is_batch:
            self._start_own_batch()
        elif is_followed:
            self._estimator.wake(in_batch=self._meter.batch is not None)
        return is_followed

    def _start_own_batch(self) -> None:
        try:
            self._is_opening = True
            self._meter.start_batch(None)
        finally:
            self._is_opening = False

    def _leave(self, block: _Block) -> None:
        if block.is_batch and self._may_be_steps:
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
