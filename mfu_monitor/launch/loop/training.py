"""Follows the training of one set of models, and tells its meter where batches and steps begin and end."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import nullcontext
from math import isnan
from typing import Any

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.core.meter import Meter
from mfu_monitor.launch.loop.passes import Callee, Passes, Verdict, first_tensor
from mfu_monitor.launch.loop.steps import Origin, Steps
from mfu_monitor.launch.loop.trained import Trained
from mfu_monitor.launch.loop.turns import Turns
from mfu_monitor.monitor import MAX_ACCUMULATION
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CHECKPOINT, OTHER, STARTUP, VALIDATION, WATCHED
from mfu_monitor.timing.clock import now

# Samples for a log are generated rarely. What is generated so many times within so many steps may be trained on.
_OFTEN, _WITHIN = 4, 64
_USE_MONITOR = "Wrap each batch in `monitor.step(batch)` of a `Monitor` instead."


class Training:
    """Only `see_backward` may be called inside compiled code."""

    def __init__(self, trained: Trained, meter: Meter, turns: Turns, warn_once: WarnOnce) -> None:
        self.trained = trained
        self.meter = meter
        self.passes = Passes()
        self._turns = turns
        self._warn_once = warn_once
        self._steps = Steps(meter, has_one_model=len(trained.roots) == 1)
        self._callees: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._origin: Origin | None = None  # of the open batch, until it is known to be training
        self._backward_modes: tuple[bool, ...] | None = None  # at the open batch's backward pass
        self._has_fetched = False  # since the latest batch began
        self._inputs = batches.SeenRows()  # of this step's first calls, where there are several optimizers
        self._generated_at: deque[int] = deque(maxlen=_OFTEN)  # in evaluation, by the updates before it
        self._fetch_began: Any = None
        self._update_count = 0
        self._gap: str | None = STARTUP  # what the time since the last batch went to, if not to the next
        meter.expect_first_calls()

    def is_outdated(self, called: Any) -> bool:
        return not self.passes.has_trained and self.trained.is_outdated(called)

    def _is_trained(self, callee: Any) -> bool:
        """A compiled function may use any model."""
        if not isinstance(callee, nn.Module):
            return True
        if callee not in self._callees:
            self._callees[callee] = self.trained.is_in(callee)
        return self._callees[callee]

    def see_call(self, called: Any, data: dict[Any, Any]) -> None:
        meter, passes = self.meter, self.passes
        is_module = isinstance(called, nn.Module)
        identity = id(called if is_module else getattr(called, "__code__", called))
        callee = Callee(identity, self._is_trained(called), torch.is_grad_enabled())
        modes = self.trained.modes()
        if not is_module:
            self.settle()
            if self._backward_modes is not None and passes.is_helper(callee, data, modes):
                return
        self._end_trained_batch()
        has_trained, follows_fetch = passes.trains, passes.has_fetched
        generates = meter.generation.is_running
        verdict = passes.see_call(callee, data, modes, generates=generates)
        if verdict is Verdict.CONTINUES:
            if callee.trains and (follows_fetch or not has_trained):
                self._take_samples(data, adds=has_trained)
            return
        if generates and (meter.batch or verdict is Verdict.EVALUATES):
            self._see_generation_left_out()
        if meter.batch:
            meter.abandon_batch(VALIDATION)
            meter.poll()
        if verdict is Verdict.EVALUATES:
            self._begin_gap(VALIDATION)
        else:
            self._start_batch(callee, data)

    def _start_batch(self, opener: Callee, data: dict[Any, Any]) -> None:
        self._end_gap()
        tensor = first_tensor(data)
        if tensor is not None and self._turns.has_several:
            is_new = self._steps.has_update and not self._inputs.has(tensor)
            if is_new and batches.token_ids(data) is not None:
                self._end_step()  # an optimizer has sat this one out
            self._inputs.add(tensor)
        weights = self.trained.version(), self._update_count
        self._origin = Origin(opener, self._has_fetched, weights, tensor is not None and tensor.requires_grad)
        self._has_fetched = False
        if self._turns.by_weights:
            self._turns.by_weights.start_batch()
        self.meter.start_batch(data, may_watch=self.passes.is_promising)

    def _take_samples(self, data: dict[Any, Any], *, adds: bool) -> None:
        """They are the rows of the first training pass, and of any that follows another fetch.

        What came before may have had other rows, as an agent's single observation. Text is followed anyway.
        """
        batch = self.meter.batch
        if batch and isnan(batch.tokens) and not isnan(samples := batches.info_of(data).samples):
            batch.samples = samples + (batch.samples if adds else 0)

    def _see_generation_left_out(self) -> None:
        times = self._generated_at
        if self._update_count not in times:
            times.append(self._update_count)
        if len(times) == _OFTEN and times[-1] - times[0] <= _WITHIN:
            message = "generation that does not come before every step is left out as validation."
            self._warn_once("rollouts", f"{message} If it makes the training's rollouts: {_USE_MONITOR}")

    def see_backward(self, *, accumulates: bool) -> None:
        if not accumulates:
            self.passes.see_gradient()
        elif self.meter.batch:
            self._backward_modes = self.trained.modes()
            if not self.passes.has_trained:  # ranks may have evaluated alone, but here they are in step
                self.meter.opens_here()
            self.meter.see_backward()
        elif self._gap == VALIDATION:
            message = (
                "a backward pass came after calls that were taken for evaluation, and is left out with them."
            )
            self._warn_once("backward", f"{message} If that was training: {_USE_MONITOR}")

    def before_fetch(self) -> None:
        self._end_trained_batch()
        self._has_fetched = True
        self.passes.see_fetch()
        if self._gap == CHECKPOINT:
            self._end_gap()
        self._fetch_began = self.meter.timeline.clock.mark() if self.meter.batch else now()

    def after_fetch(self, is_batch: bool) -> None:
        if not is_batch:  # at an epoch's ends, a prefetcher allocates for two batches or for none
            self.meter.forget_allocations()
        if self.meter.batch:  # the next batch is fetched between this one's forward and backward passes
            self.meter.timeline.fetched_in_batch(self._fetch_began)
        else:
            self.meter.fetched(now() - self._fetch_began)

    def see_join(self, everyone: bool) -> None:
        """Under DDP's `join()`, this rank is out of batches, or `everyone` is."""
        self._end_trained_batch()
        if not everyone:  # leftover micro-batches go with the others' next step
            self._steps.assume_update()
        self._end_step()
        self.meter.join(everyone=everyone)

    def see_save(self) -> None:
        self._end_trained_batch()
        if not self.passes.see_save():
            self.meter.abandon_batch(VALIDATION)
            self._begin_gap(CHECKPOINT)

    def see_wandb_end(self, may_end_step: bool) -> None:
        """To close the meter here would have rank 0 wait for the others, which have no wandb run to end."""
        if may_end_step:
            self._end_trained_batch()
        self._begin_gap(OTHER)
        self.meter.publish_interim()

    def see_graph_of_step(self) -> None:
        self._warn_once("graph", f"steps that are replayed from a CUDA graph are not seen. {_USE_MONITOR}")

    def settle(self) -> None:
        """Takes in the updates since the last call."""
        meter = self.meter
        is_due = self._backward_modes is not None or (meter.batch is None and bool(meter.batches))
        if not (updated := self._turns.take(is_due=is_due)):
            return
        self._update_count += 1
        self._keep_batch()  # also without a backward pass of its own, as after `autograd.grad`
        if self._steps.repeats(updated):
            self._end_batch(updated=True)
            self._end_step()
        if self._steps.update(updated, self._turns.everyone()):
            self._end_batch(updated=True)
            self._end_step()

    def _end_trained_batch(self) -> None:
        self.settle()
        if self._backward_modes is not None:
            self._keep_batch()
            self._end_batch(updated=False)
            if len(self.meter.batches) > MAX_ACCUMULATION and not self._update_count:
                raise RuntimeError(f"{MAX_ACCUMULATION} backward passes have changed no weight")

    def _keep_batch(self) -> None:
        origin, self._origin = self._origin, None
        if origin and self.meter.batch:
            self._backward_modes = self._backward_modes or self.trained.modes()
            self._steps.add(origin)
            self.passes.see_backward(self._backward_modes)

    def _end_batch(self, *, updated: bool) -> None:
        batch, self._backward_modes = self.meter.batch, None
        if batch is None or batch.kind != WATCHED:
            self.meter.end_batch(updated)
            return
        # Its replay must not reach the hooks of a checkpoint around the next batch's first call.
        with nullcontext() if updated else torch.autograd.graph.saved_tensors_hooks(_same, _same):
            self.meter.end_batch(updated)
        self._turns.take(is_due=False)  # which a compiled update has had once more in that replay

    def _end_step(self) -> None:
        if self._steps.has_update:
            self._inputs.clear()
            self._steps.end()
            self.passes.see_step()

    def _begin_gap(self, cause: str) -> None:
        if self._gap == cause:
            self.meter.poll()  # for the steps that the device had not finished when it began
            return
        self._end_gap()
        self._gap = cause
        self.meter.before_gap()

    def _end_gap(self) -> None:
        cause, self._gap = self._gap, None
        if cause:
            self.meter.skip_gap(cause)

    def finish(self) -> None:
        """Ends the last step, if that has been waiting for another optimizer. Batches with no update are no step."""
        self._end_trained_batch()
        self.meter.abandon_batch(VALIDATION)
        # An update through `.data` only shows when the next step clears the gradients.
        if self._turns.by_weights and len(self.meter.batches) == self._steps.latest_length:
            self._steps.assume_update()
        self._end_step()
        self._end_gap()


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
