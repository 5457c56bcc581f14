"""The hot path: a trainer or a loop says where batches and steps begin and end, and the meter records them.

It records little, since each line here runs from cold CPU caches: a mark on the device's timeline, the batch's sizes
and its FLOP count, which is nearly always known already. The aggregator does the rest later, for many steps at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isnan, nan
from typing import Any

from torch import Tensor, nn

from mfu_monitor import batches
from mfu_monitor.core.aggregator import Aggregator
from mfu_monitor.core.generation_calls import GenerationCalls
from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.job import Job
from mfu_monitor.core.protocols import Batch, Hooks, Step
from mfu_monitor.core.totals import Totals
from mfu_monitor.flops.count import Count
from mfu_monitor.flops.estimator import Estimator
from mfu_monitor.flops.tracker import Extras
from mfu_monitor.options import Options, per_batch
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import COMPILE, INFERENCE, OTHER, STARTUP, TRAINING, WATCHED, Work
from mfu_monitor.schema.summary import Summary
from mfu_monitor.timing.clock import now
from mfu_monitor.timing.timeline import Timeline
from mfu_monitor.torch_compat.internals import graphs_compiled

WARM_UP_STEPS = 2
POLL_INTERVAL_S = 0.5
_UNREADABLE = batches.info_of(None)
_NO_WORK = Work(**dict.fromkeys(Work.__struct_fields__, 0.0))


class Meter:
    def __init__(
        self,
        model: nn.Module,
        options: Options,
        warn_once: WarnOnce,
        *,
        timeline: Timeline,
        estimator: Estimator,
        ideal_time: IdealTime,
        hooks: Hooks,
        job: Job,
        aggregator: Aggregator,
    ) -> None:
        self.batch: Batch | None = None  # the one that is running
        self.batches: list[Batch] = []  # those that have ended, until their step does
        self.fetched = timeline.fetched
        self.forget_allocations = estimator.tracker.forget_allocations
        self._tokens_per_batch = options.tokens_per_batch
        self._warn_once = warn_once
        self.timeline = timeline
        self._estimator = estimator
        self._tracker = estimator.tracker
        self._streak = estimator.tracker.streak
        self._ideal_time = ideal_time
        self._hooks = hooks
        self._job = job
        self._aggregator = aggregator
        self._steps = 0
        self._first_step = 0
        self._graphs = graphs_compiled()
        self._info = _UNREADABLE  # of the latest batch
        self._shapes_tell_the_sizes = False
        self._count: Count | None = None  # the latest, which `_work` is made from
        self._work = Work()
        self._next_poll = -POLL_INTERVAL_S
        self._sees_backward = self._is_poll_put_off = False
        self._stage = aggregator.provenance.stage
        self.generation = GenerationCalls(model, self, estimator, hooks, may_be_steps=job.world_size == 1)
        timeline.skip_gap(STARTUP)  # all this was no wait for the first batch

    def start_batch(self, data: Any, *, may_watch: bool = True) -> None:
        """`may_watch` is False for a batch that will probably be abandoned, and is not worth slowing down."""
        if self.batch is not None:
            self.fail_batch()
        self.timeline.start_batch()
        is_repeat = self._streak.continues(data)
        if is_repeat and self._shapes_tell_the_sizes:
            batch = Batch(self._info.tokens, self._info.samples)
        else:
            batch = self._read(data)
        if not is_repeat:
            self.generation.see_batch()
            if self._estimator.begin(data, self._info, may_watch=may_watch):
                batch.kind = WATCHED
            batch.is_listened = self._estimator.listener.operators.is_on
        self.batch = batch
        for hook in self._hooks.start_batch:
            hook(batch)

    def _read(self, data: Any) -> Batch:
        try:
            info, arrays = batches.inspect(data)
            batch = Batch(info.tokens, info.samples)
            if info.has_values_to_count:
                batch.samples, batch.real_tokens = batches.count_values(info, arrays)
        except ours() as error:
            self._warn_once(
                "batch", f"the batch could not be read ({describe(error)}). Pass tokens_per_batch=."
            )
            info, batch = _UNREADABLE, Batch(nan, nan)
        if self._tokens_per_batch is not None:
            batch.tokens = self._given_tokens(data)
            if batch.tokens != info.tokens:
                batch.real_tokens = nan  # the mask describes other tokens than those
        self._info = info
        self._shapes_tell_the_sizes = self._tokens_per_batch is None and not info.has_values_to_count
        return batch

    def _given_tokens(self, data: Any) -> float:
        try:
            return per_batch(self._tokens_per_batch or 0, data)
        except ours() as error:
            self._warn_once("tokens_per_batch", f"tokens_per_batch gave no count ({describe(error)})")
            return nan

    def end_batch(self, updated: bool = True) -> None:
        """`updated` is False for a batch that only added to the gradients."""
        batch = self.batch
        if batch is None:
            return
        self.batch = None
        batch.count = self._estimator.end(updated)
        batch.span = self.timeline.end_batch()
        if self._tracker.extras:
            self._take_extras(batch, self._tracker.extras)
        if (graphs := graphs_compiled()) != self._graphs:
            self._graphs = graphs
            batch.kind = COMPILE
        for hook in self._hooks.end_batch:
            hook(batch)
        if batch.count is not self._count:
            self._take_count(batch.count)
        batch.work = self._work
        self.batches.append(batch)

    def _take_extras(self, batch: Batch, extras: Extras) -> None:
        batch.generations = extras.generations
        batch.late_count = extras.late_count
        if extras.sizes and self._tokens_per_batch is None:
            batch.tokens, batch.samples, batch.real_tokens = extras.sizes
        elif extras.sizes and not isinstance(batch.samples, Tensor) and isnan(batch.samples):
            batch.samples = extras.sizes.samples
        if isnan(batch.tokens) and self._tokens_per_batch is None and not batch.generations:
            self._say_why_no_tokens()
        if self._stage == TRAINING:
            self._aggregator.provenance.stage = (
                INFERENCE if self._estimator.listener.only_infers else TRAINING
            )

    def _say_why_no_tokens(self) -> None:
        """Warns only where there may be text. Images and the like have samples, and need no tokens."""
        listener = self._estimator.listener
        if self._info.opaque or (listener.tables and not self._info.dims):
            model = "the model embedded none" if listener.tables else "the model has no nn.Embedding for them"
            if not listener.operators.is_on:
                model = "the model's inputs are only followed where its operators are counted"
            message = f"tokens are not counted: no token ids were seen in the batch, and {model}."
            self._warn_once("batch", f"{message} Pass tokens_per_batch=.")

    def _take_count(self, count: Count | None) -> None:
        measurements = self._ideal_time.measurements
        self._work = self._ideal_time.work_of(count)
        self._count = count
        self._aggregator.provenance.add(count)
        if self._ideal_time.measurements != measurements:  # the step ran in a dtype that had no MAMF yet
            self.timeline.skip_gap(STARTUP)

    def end_step(self, number: int | None = None, *, batch_by_batch: bool = False) -> None:
        """The batches since the last step are one step, or with `batch_by_batch` one each."""
        ended, self.batches = self.batches, []
        if not self._steps:
            self._first_step = self._aggregator.totals.steps  # a checkpoint's, which may be loaded late
            if ended:
                self._job.meet(self._aggregator.totals)
                self._aggregator.provenance.see_first_step(self._info, 1 if batch_by_batch else len(ended))
        if batch_by_batch:
            self._queue([[batch] for batch in ended], are_old=True)
        elif ended:  # a trainer that numbers its steps sees each one end, also after an error
            self._queue(self._job.cut(ended) if number is None else (ended,), number)

    def _queue(
        self, steps: Sequence[list[Batch]], number: int | None = None, *, are_old: bool = False
    ) -> None:
        time = now()
        launched_at = -inf if are_old else time
        for group in steps:
            counted = self._first_step + self._steps
            step = Step(
                counted if number is None else number, group, self._steps < WARM_UP_STEPS, launched_at
            )
            self._steps += 1
            self._aggregator.queue.append(step)
            for hook in self._hooks.end_step:
                if hook(step):
                    self.timeline.skip_gap(OTHER)
                    self.forget_allocations()
        # A step that has been polled can no longer be marked.
        is_due = time >= self._streak.check_at or (time >= self._next_poll and self._streak.nodes >= 0)
        if is_due and (stale := self._tracker.check_streak(self._steps, time)):
            self._aggregator.doubt(stale)
        if time < self._next_poll:
            return
        if self._sees_backward and self._streak.nodes >= 0 and not self._is_poll_put_off:
            self._is_poll_put_off = True
        else:
            self.poll()

    def see_backward(self) -> None:
        """A poll costs nothing while the device is at the forward pass. At a step's end it is often idle."""
        self._sees_backward = True
        if self._is_poll_put_off and self._streak.nodes >= 0:  # or else the batch's count would hear it
            self.poll()

    def poll(self) -> None:
        """Aggregates the steps that the device has finished, without waiting for any."""
        self._is_poll_put_off = False
        if self._job.world_size == 1:  # or else at every step, since rank 0 waits for every rank's
            self._next_poll = now() + POLL_INTERVAL_S
        self._aggregator.poll()

    # The rest is off the path of a steady step.

    def expect_first_calls(self) -> None:
        """Each batch will be only the arguments of its first call, so other passes may bring more tokens."""
        self._estimator.listener.inputs.counts_every_pass = True
        self.generation.see_batch()

    def abandon_batch(self, cause: str = OTHER) -> None:
        """The batch leaves neither work nor step time behind."""
        self._estimator.abort()  # an interrupt may have come while the batch was being opened or closed
        if self.batch is not None:
            self._stop(self.batch)
            self.timeline.abandon_batch(cause)

    def fail_batch(self, accumulating: bool | None = None) -> None:
        """The batch raised an error, and training goes on. The other ranks did not stop, so it keeps its place."""
        batch = self.batch
        if batch is None or self._job.world_size == 1:
            self.abandon_batch()
            return
        failed = Batch(batch.tokens, batch.samples, batch.real_tokens, work=_NO_WORK, token_scale=0.0)
        failed.failed = True
        failed.accumulating = accumulating
        self._stop(failed)
        failed.span = self.timeline.end_batch()
        self.batches.append(failed)

    def _stop(self, batch: Batch) -> None:
        self.batch = None
        self._estimator.abort()
        self._interrupt()
        for observer in self._hooks.observers:
            observer.abandon_batch(batch)

    def _interrupt(self) -> None:
        for observer in self._hooks.observers:
            observer.interrupt()

    def start_generation(self) -> None:
        """Until `end_generation`, the time is generation's. This may be inside a batch or between two."""
        self.generation.begin(None)

    def end_generation(self) -> None:
        self.generation.end(None, is_call=False)

    def before_gap(self) -> None:
        """Something long, such as validation, is about to begin."""
        self._interrupt()
        self.forget_allocations()
        if self.batch is None:
            self.generation.in_gap = True
            self._estimator.listener.stop()
        self._aggregator.before_gap()

    def skip_gap(self, cause: str) -> None:
        """Leaves out what happened since the last batch, such as validation and anything compiled for it."""
        self._interrupt()
        self.timeline.skip_gap(cause)
        if self.batch is None:
            self._estimator.abort()  # and with it any generation in that time
        self._after_gap()

    def pause(self, cause: str) -> None:
        self.timeline.pause(cause)
        self.before_gap()
        self._estimator.pause(True)

    def resume(self) -> None:
        self.timeline.resume()
        self._estimator.pause(self.timeline.is_paused)
        self._after_gap()

    def _after_gap(self) -> None:
        self.generation.in_gap = False
        if self.batch is None:
            self._graphs = graphs_compiled()
            # A hand-written loop may generate before the next batch.
            if self._estimator.listener.tables and self._streak.nodes < 0 and not self.timeline.is_paused:
                self._estimator.listen()

    def opens_here(self) -> None:
        self._job.opens_here()

    def join(self, *, everyone: bool) -> None:
        """Under DDP's `join()`, this rank is out of batches, or `everyone` is."""
        self._interrupt()
        self._queue_held_back()
        self._aggregator.join(everyone=everyone)
        self._first_step = self._aggregator.totals.steps - self._steps  # past the steps that only others ran
        if everyone:
            self.skip_gap(OTHER)
            self._aggregator.wall_time.add_outside(
                self._job.without_others_steps(self.timeline.read_rest(OTHER))
            )

    def _queue_held_back(self) -> None:
        if steps := self._job.held_back():
            self._queue(steps)

    def _drain(self) -> None:
        self.generation.flush()
        self._queue_held_back()
        self._aggregator.drain()

    def totals(self) -> Totals:
        self._drain()
        return self._aggregator.current_totals()

    def summary(self) -> Summary:
        self._drain()
        return self._aggregator.summary()

    def publish_interim(self) -> None:
        self._aggregator.publisher.interim(self.summary())

    def close(self, *, failed: bool = False) -> Summary:
        """`failed` tells the other ranks that this one trains on, unmonitored."""
        try:
            self.generation.close()
            self._estimator.close()
            self._drain()
            self._aggregator.wall_time.add_outside(self.timeline.read_rest(OTHER))
        finally:
            summary = self._aggregator.close(failed=failed)
        return summary
