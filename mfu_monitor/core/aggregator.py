"""Turns the steps that the meter has recorded into rows, totals and the summary, once the device has finished them."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, reduce
from math import nan
from typing import Any

from msgspec.structs import replace

from mfu_monitor.core.job import Job
from mfu_monitor.core.late_work import LateWork
from mfu_monitor.core.mfu import rates
from mfu_monitor.core.protocols import Batch, Hooks, Step
from mfu_monitor.core.provenance import Provenance
from mfu_monitor.core.publisher import Publisher
from mfu_monitor.core.steady import SteadyState
from mfu_monitor.core.totals import Totals
from mfu_monitor.core.wall_time import WallTime
from mfu_monitor.schema.metrics import JOULES_PER_KWH
from mfu_monitor.schema.records import FAILED, OTHER, STEADY, WARM_UP, Row, StepRecord, Work
from mfu_monitor.schema.summary import Summary
from mfu_monitor.timing.timeline import Timeline


class Aggregator:
    def __init__(
        self,
        *,
        timeline: Timeline,
        hooks: Hooks,
        job: Job,
        publisher: Publisher,
        provenance: Provenance,
        late_work: LateWork,
        totals: Totals,
        steady: SteadyState,
        wall_time: WallTime,
    ) -> None:
        self.queue: deque[Step] = deque()  # which the meter fills
        self.provenance = provenance
        self.totals = totals
        self.wall_time = wall_time
        self._late_work = late_work
        self._timeline = timeline
        self._hooks = hooks
        self._job = job
        self.publisher = publisher
        self._steady = steady
        self._rows: list[Row] = []  # until they are published
        self._energy_j = nan
        self._saw_loader = False  # in the latest step
        self._is_busy = False
        self._in_hand: tuple[Step, int] | None = None  # the step being read, and the total of steps before it

    def poll(self) -> None:
        self._update(partial(self._job.collect, wait=False), wait=False)

    def doubt(self, steps: int) -> None:
        """The counts of the latest steps are only estimates, as far as those steps are still waiting."""
        for step in list(self.queue)[-steps:]:
            for batch in step.batches:
                batch.work = replace(batch.work, estimated_flops=batch.work.flops)

    def before_gap(self) -> None:
        self._update(self._job.before_gap, wait=False)

    def drain(self) -> None:
        self._update(partial(self._job.collect, wait=True), wait=True)

    def join(self, *, everyone: bool) -> None:
        self._job.meet(self.totals)
        # This costs no wait, since `join()` has just read a result of the device's.
        self._update(partial(self._job.join, everyone=everyone), wait=True)

    def _update(self, collect: Callable[[], Iterable[StepRecord]], *, wait: bool) -> None:
        """Reads this rank's finished steps, takes those that `collect` has of the whole job, and publishes."""
        if self._is_busy:  # a signal handler or a logger has asked for the totals or the summary
            return
        try:
            self._is_busy = True
            for _ in range(self._finished_steps(wait=wait)):
                self._in_hand = self.queue[0], self.totals.steps
                for record in self._job.add(self._read(self.queue.popleft())):
                    self._add(record)
            self._publish(collect())
        finally:
            self._is_busy = False
            self._in_hand = None

    def _finished_steps(self, *, wait: bool) -> int:
        """The device works in order, so only the latest steps have to be asked about."""
        count = len(self.queue)
        if count and wait:
            self._timeline.clock.wait(_end_of(self.queue[-1]))
        while count and not (wait or self._timeline.clock.is_ready(_end_of(self.queue[count - 1]))):
            count -= 1
        return count

    def _read(self, step: Step) -> StepRecord:
        record = StepRecord(step.number, WARM_UP if step.is_warm_up else STEADY, _UNKNOWN)
        all_failed = True
        # One fetch may serve a whole step, or the last step too. Without any, all time between batches is a wait.
        sees_loader, self._saw_loader = self._saw_loader, False
        for batch in step.batches:
            seconds, idle_s, outside = self._timeline.read(batch.span)
            if batch.late_count or batch.generations:
                self._late_work.finish(batch)
                idle_s = max(idle_s - batch.generated_before_s, 0.0)
            fetch_s = batch.span.fetch_s
            if fetch_s is not None or batch.span.waits:
                sees_loader = self._saw_loader = True
            wait_s = min(idle_s, fetch_s or 0.0) if sees_loader else idle_s
            between_s = idle_s - wait_s
            for marks in batch.span.waits:
                wait_s += self._timeline.clock.seconds(*marks)
            work = _work_of(batch, seconds, wait_s, between_s)
            record.work = work if record.work is _UNKNOWN else record.work.plus(work)
            record.outside += outside
            record.position = batch.position
            all_failed = all_failed and batch.failed
            if record.kind == STEADY:
                record.kind = batch.kind
        if all_failed:
            record.kind = FAILED
        for hook in self._hooks.finish_step:
            hook(step, record)
        return record

    def _add(self, record: StepRecord) -> None:
        work = record.work
        self.totals.add(record)
        if record.kind == FAILED:
            self.wall_time.add_outside((*record.outside, (OTHER, work.seconds)))
            return
        self._steady.add(record)
        metrics = rates(work, record.devices, whole_job=record.whole_job)
        self.wall_time.add(record, metrics)
        if self._job.rank:  # rank 0 speaks for the job
            return
        self.totals.put_into(metrics)
        metrics |= record.gauges
        self._energy_j = record.energy_j if record.whole_job else nan
        if self._energy_j > 0:
            metrics["perf/energy_kwh"] = self._energy_j / JOULES_PER_KWH
        if record.straggler and work.seconds > 0:
            metrics["perf/straggler_spread"] = record.straggler.seconds / work.seconds
            metrics["perf/slowest_rank"] = float(record.straggler.rank)
        self._rows.append(Row(record.step, metrics, record.kind, 1, work, record.devices, record.whole_job))

    def _publish(self, records: Iterable[StepRecord]) -> None:
        for record in records:
            self._add(record)
        rows, self._rows = self._rows, []
        if rows:
            self.publisher.write(rows)
            for observer in self._hooks.observers:
                observer.see_rows(rows)

    def current_totals(self) -> Totals:
        """Call it after `drain`, which has done nothing if this call interrupted another."""
        self._job.check_totals()
        if not self._is_busy or self._job.world_size > 1:
            return self.totals
        totals = copy.copy(self.totals)
        waiting = list(self.queue)
        if self._in_hand:
            step, steps_before = self._in_hand
            if totals.steps == steps_before and not (waiting and waiting[0] is step):
                waiting.insert(0, step)
        for step in waiting:
            self._timeline.clock.wait(_end_of(step))
            for batch in step.batches:
                self._late_work.finish(batch)
            totals.add(StepRecord(step.number, STEADY, reduce(Work.plus, map(_work_of, step.batches))))
        return totals

    def summary(self) -> Summary:
        summary = Summary(energy_kwh=self._energy_j / JOULES_PER_KWH if self._energy_j > 0 else None)
        summary = self.provenance.summarise(self.wall_time.summarise(self._steady.summarise(summary)))
        summary = self._late_work.summarise(summary)
        for observer in self._hooks.observers:
            summary = observer.summarise(summary)
        return summary

    def close(self, *, failed: bool) -> Summary:
        with ExitStack() as at_the_end:
            at_the_end.callback(self._job.close, failed=failed)
            at_the_end.callback(self.publisher.close)
            if failed:  # training goes on uncounted
                at_the_end.callback(self.totals.forget)
            with ExitStack() as each_even_if_one_raises:
                for observer in self._hooks.observers:
                    each_even_if_one_raises.callback(observer.close)
            self._publish(self._job.finish())
            self.publisher.flush()
            summary = self.summary()
            self.publisher.note(summary)
            return summary


_UNKNOWN = Work()


def _end_of(step: Step) -> Any:
    return step.batches[-1].span.end


def _work_of(batch: Batch, seconds: float = 0.0, wait_s: float = 0.0, between_s: float = 0.0) -> Work:
    """The device must have finished the batch. What is not known of a failed one stays NaN."""
    return replace(
        batch.work,
        samples=float(batch.samples) * (0 if batch.failed else 1),
        tokens=batch.tokens * batch.token_scale,
        real_tokens=float(batch.real_tokens) * batch.token_scale,
        seconds=seconds,
        wait_s=wait_s,
        between_s=between_s,
    )
