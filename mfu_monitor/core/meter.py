"""Batch and step boundaries in, one immutable record per step out. It knows no framework."""

from __future__ import annotations

import copy
import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from mfu_monitor import batches
from mfu_monitor.core.aggregator import Ledger
from mfu_monitor.core.cached_search import recall
from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.totals import Totals
from mfu_monitor.distributed.failures import StepCutter
from mfu_monitor.distributed.rank_state import RankState
from mfu_monitor.explain.explainer import Explainer
from mfu_monitor.flops.count import Count
from mfu_monitor.flops.estimator import Estimator
from mfu_monitor.flops.formulas.registry import precision_of
from mfu_monitor.flops.watching.sharding import TensorGroup
from mfu_monitor.observers.hardware_check import Claim
from mfu_monitor.options import Options, per_batch
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import (
    COMPILE,
    FAILED,
    OTHER,
    STARTUP,
    STEADY,
    WARM_UP,
    WATCHED,
    Outside,
    Position,
    StepRecord,
    Work,
)
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.buffered import Sink
from mfu_monitor.timing.clock import clock_for, now
from mfu_monitor.timing.timeline import Span, Timeline
from mfu_monitor.torch_compat.distributed import rank_and_world_size
from mfu_monitor.torch_compat.internals import graphs_compiled

WARM_UP_STEPS = 2
# Steps are booked several at once, since the first pays for the cold CPU caches.
_POLL_INTERVAL_S, _CPU_POLL_INTERVAL_S = 0.5, 0.05
_PROMPT_CPU_STEPS = 100  # a short run is not worth any delay
_UNREADABLE = batches.inspect(None)[0]
_NO_WORK = Work(**dict.fromkeys(Work.__struct_fields__, 0.0))
_NO_CLAIM = Claim(0.0, 0.0, 0.0, 0.0)
_ALONE = Position()


class _Batch(NamedTuple):
    span: Span
    kind: str
    priced: Work
    claim: Claim
    samples: float
    tokens: float
    unpadded: Any  # readable once the span has ended
    scale: float  # from the batch's tokens to its replica's
    position: Position
    failed: bool = False
    accumulating: bool | None = None  # what the loop said of a batch that failed


class _Step(NamedTuple):
    number: int
    batches: list[_Batch]
    warming_up: bool
    arrivals: Any
    queued_at: float


class Meter:
    """
    Args:
        wrapper: What wraps the model for parallel training, if the model is not the outermost module.
        total_steps: The number that the step after the last would have.
        started: When start-up began, by `timing.clock.now`.
        precision: What the matmuls are expected to run in, if the weights' dtype does not tell.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        options: Options,
        warn_once: WarnOnce,
        *,
        sinks: Mapping[str, Sink],
        run_log: Path | None,
        totals: Totals,
        wrapper: nn.Module | None = None,
        total_steps: int | None = None,
        started: float | None = None,
        precision: str | None = None,
    ) -> None:
        started = now() if started is None else started
        self._options, self._warn_once = options, warn_once
        self._ideal_time = IdealTime(device, options, warn_once)
        expected = precision or _weight_precision(model)
        # On an accelerator, fp32 weights say little: autocast may be on inside the step.
        if precision or device.type == "cpu" or expected not in ("fp32", "tf32"):
            self._ideal_time.prepare(expected)
        self._nvtx = options.nvtx and device.type == "cuda"
        self._range = 0
        if options.nvtx and not self._nvtx:
            warn_once("nvtx", f"NVTX ranges need a CUDA device, and training is on {device}")
        self._steps = self._first_step = 0
        self._count: Count | None = None
        self._priced, self._claim = Work(), Claim()
        self._is_booking = False
        self._unbooked: tuple[_Step, int] | None = None  # the step being booked, and the steps before it
        self._on_cpu, self._next_poll = device.type == "cpu", 0.0
        self._graphs = graphs_compiled()
        self._open: tuple[bool, float, float, Any] | None = None
        self._batches: list[_Batch] = []
        self._cutter: StepCutter[_Batch] = StepCutter()
        self._queue: deque[_Step] = deque()  # which the device may not have finished
        clock = clock_for(device)
        self._member = self._arrivals = None
        if rank_and_world_size()[1] > 1:
            self._member = RankState(
                model, model if wrapper is None else wrapper, device, clock, options, warn_once
            )
            self._arrivals = self._member.arrivals
        group = self._member.tensor_group if self._member else TensorGroup()
        self._estimator = Estimator(model, device, options, warn_once, expected, group)
        self._ledger = Ledger(
            device,
            self._ideal_time,
            options,
            warn_once,
            sinks=sinks,
            run_log=run_log,
            totals=totals,
            layout=self._member.layout if self._member else None,
            total_steps=total_steps,
        )
        if search := recall(model):
            self._ledger.note("batch_size", dataclasses.asdict(search))
        self._explainer = (
            Explainer(device, options, warn_once, self._ledger.note_explanation) if options.explain else None
        )
        self._ledger.add_outside([(STARTUP, now() - started)])
        self._timeline = Timeline(clock)

    @property
    def batches_in_step(self) -> int:
        return len(self._batches)

    @property
    def in_batch(self) -> bool:
        return self._open is not None

    def opens_here(self) -> None:
        self._ledger.opens_here()

    def start_batch(self, batch: Any) -> None:
        if self._open is not None:
            self.fail_batch()
        self._timeline.start_batch()
        if self._member:
            self._member.start_batch()
        if self._nvtx:
            self._range = torch.cuda.nvtx.range_start(f"step {self._steps} batch {len(self._batches)}")
        try:
            info, masks = batches.inspect(batch)
            unpadded = batches.count_unpadded(masks) if masks else math.nan
            samples = batches.count_samples(batch, info)
        except ours() as error:
            self._warn_once(
                "batch", f"the batch could not be read ({describe(error)}). Pass tokens_per_batch=."
            )
            info, unpadded, samples = _UNREADABLE, math.nan, math.nan
        tokens = info.tokens
        if self._options.tokens_per_batch is not None:
            tokens = self._given_tokens(batch)
            if tokens != info.tokens:
                unpadded = math.nan  # the mask describes other tokens than those
        self._open = self._estimator.begin(batch, info), samples, tokens, unpadded
        if self._explainer:
            self._explainer.start_batch(watched=self._open[0])

    def _given_tokens(self, batch: Any) -> float:
        try:
            return per_batch(self._options.tokens_per_batch or 0, batch)
        except ours() as error:
            self._warn_once("tokens_per_batch", f"tokens_per_batch gave no count ({describe(error)})")
            return math.nan

    def end_batch(self) -> None:
        if self._open is None:
            return
        (watched, samples, tokens, unpadded), self._open = self._open, None
        count = self._estimator.end()
        span = self._timeline.end_batch()
        if self._nvtx:
            torch.cuda.nvtx.range_end(self._range)
        graphs = graphs_compiled()
        kind = COMPILE if graphs != self._graphs else WATCHED if watched else STEADY
        self._graphs = graphs
        scale, position = 1.0, _ALONE
        if self._member:
            scale, position = self._member.end_batch(tokens), self._member.position
            count = self._member.share(count)
        if count is not self._count:
            self._price(count)
        if self._explainer:
            kind = self._explainer.end_batch(kind, count)
        self._batches.append(
            _Batch(span, kind, self._priced, self._claim, samples, tokens, unpadded, scale, position)
        )

    def _price(self, count: Count | None) -> None:
        measurements = self._ideal_time.measurements
        self._count, self._priced = count, self._ideal_time.work_of(count)
        self._claim = self._ledger.check.claim(count)
        self._ledger.note_count(count)
        if self._ideal_time.measurements != measurements:  # the step ran in a precision that had no MAMF yet
            self._timeline.skip_gap(STARTUP)

    def abandon_batch(self) -> None:
        self._estimator.abort()  # an interrupt may have come while the batch was being opened or closed
        if self._open is not None:
            self._stop_batch()
            self._timeline.abandon_batch(OTHER)

    def fail_batch(self, accumulating: bool | None = None) -> None:
        """The batch raised an error, and training goes on. The other ranks did not stop, so it keeps its place."""
        if self._member is None or self._open is None:
            self.abandon_batch()
            return
        _, samples, tokens, unpadded = self._open
        self._stop_batch()
        span, position = self._timeline.end_batch(), self._member.fail_batch()
        self._batches.append(
            _Batch(
                span,
                STEADY,
                _NO_WORK,
                _NO_CLAIM,
                samples,
                tokens,
                unpadded,
                0.0,
                position,
                True,
                accumulating,
            )
        )

    def _stop_batch(self) -> None:
        self._open = None
        self._estimator.abort()
        self._interrupt()
        if self._nvtx:
            torch.cuda.nvtx.range_end(self._range)

    def _interrupt(self) -> None:
        if self._explainer:
            self._explainer.interrupt()
        if self._arrivals:
            self._arrivals.interrupt()

    def skip_gap(self, cause: str) -> None:
        """Leave out what happened since the last batch, such as validation and anything compiled for it."""
        self._interrupt()
        self._timeline.skip_gap(cause)
        if self._open is None:
            self._graphs = graphs_compiled()

    def before_gap(self) -> None:
        """Something long, such as validation, is about to begin."""
        self._interrupt()
        self.poll()
        self._ledger.before_gap()

    def join(self, *, everyone: bool) -> None:
        """Under DDP's `join()`, this rank is out of batches, or `everyone` is."""
        self._interrupt()
        self._exclusively(
            self._book_queue
        )  # which costs no wait: `join()` has just read a result of the device's
        self._ledger.join(everyone=everyone)
        self._first_step = self._ledger.totals.steps - self._steps  # past the steps that only others ran
        if everyone:
            self.skip_gap(OTHER)
            self._ledger.add_idle(self._timeline.read_rest(OTHER))

    def pause(self, cause: str) -> None:
        self._timeline.pause(cause)
        self.before_gap()
        self._estimator.pause(True)

    def resume(self) -> None:
        self._timeline.resume()
        self._estimator.pause(self._timeline.is_paused)
        if self._open is None:
            self._graphs = graphs_compiled()

    def end_step(self, step: int | None = None, *, batch_by_batch: bool = False) -> None:
        """The batches since the last step are one step, or with `batch_by_batch` one each."""
        ended, self._batches = self._batches, []
        if not self._steps:
            self._first_step = self._ledger.totals.steps  # a checkpoint's, which may be loaded late
            if ended:
                self._ledger.meet_ranks()
        if batch_by_batch:
            self._enqueue([[batch] for batch in ended])
        elif ended and self._member and step is None:  # a trainer that numbers its steps sees each one end
            self._enqueue(self._cutter.add(ended, self._member.collectives()))
        elif ended:
            self._enqueue([ended], step)
        if ended and self._explainer and self._explainer.end_step():
            self._timeline.skip_gap(OTHER)
        prompt = self._on_cpu and self._steps <= _PROMPT_CPU_STEPS
        # In a job of several ranks, rank 0 waits for every rank's steps.
        if prompt or self._member or time.monotonic() >= self._next_poll:
            self.poll()

    def _enqueue(self, steps: list[list[_Batch]], step: int | None = None) -> None:
        for group in steps:
            number = self._first_step + self._steps if step is None else step
            arrivals = self._arrivals.end_step() if self._arrivals else None
            self._queue.append(_Step(number, group, self._steps < WARM_UP_STEPS, arrivals, now()))
            self._steps += 1

    def poll(self) -> None:
        """Book the steps that the device has finished, without waiting for any."""
        self._next_poll = time.monotonic() + (_CPU_POLL_INTERVAL_S if self._on_cpu else _POLL_INTERVAL_S)
        self._exclusively(self._book_finished)

    def _exclusively(self, book: Callable[[], None]) -> None:
        """A signal handler or a logger may ask for the totals or the summary while steps are being booked."""
        if not self._is_booking:
            try:
                self._is_booking = True
                book()
            finally:
                self._is_booking, self._unbooked = False, None

    def _book_finished(self) -> None:
        is_ready = self._timeline.clock.is_ready
        while self._queue and is_ready(self._queue[0].batches[-1].span.end):
            self._book_next()
        self._ledger.collect(wait=False)

    def _book_next(self) -> None:
        step = self._queue[0]
        self._unbooked = step, self._ledger.totals.steps
        self._queue.popleft()
        record = self._record(step)
        if self._explainer:
            self._explainer.see_record(record)
        self._ledger.check.add(record, [batch.claim for batch in step.batches], step.queued_at)
        self._ledger.add(record)

    def _record(self, step: _Step) -> StepRecord:
        total, kind = None, WARM_UP if step.warming_up else STEADY
        outside: Outside = ()
        for batch in step.batches:
            outside += self._timeline.read_outside(batch.span)
            seconds, waited = self._timeline.read(batch.span)
            work = _work_of(batch, seconds, waited)
            total = work if total is None else total.plus(work)
            kind = batch.kind if kind == STEADY else kind
        if all(batch.failed for batch in step.batches):
            kind = FAILED
        arrivals = self._arrivals.read(step.arrivals) if self._arrivals else ()
        position = step.batches[-1].position
        return StepRecord(
            step.number, kind, total or Work(), outside=outside, arrivals=arrivals, position=position
        )

    def drain(self) -> None:
        """Wait for the device, and book every finished step."""
        self._exclusively(self._book_queue)
        self._exclusively(partial(self._ledger.collect, wait=True))

    def _book_queue(self) -> None:
        self._enqueue(self._cutter.flush())
        if self._queue:
            self._timeline.clock.wait(self._queue[-1].batches[-1].span.end)
        while self._queue:
            self._book_next()

    def totals(self) -> Totals:
        self.drain()
        self._ledger.check_totals()
        totals = self._ledger.totals
        if not self._is_booking or self._member:
            return totals
        # The booking that this call has interrupted is left alone, and the steps that wait for it are added to a copy.
        waiting, totals = list(self._queue), copy.copy(totals)
        if (
            self._unbooked
            and self._unbooked[1] == totals.steps
            and not any(s is self._unbooked[0] for s in waiting)
        ):
            waiting.insert(0, self._unbooked[0])
        for step in waiting:
            self._timeline.clock.wait(step.batches[-1].span.end)
            totals.add(StepRecord(step.number, STEADY, reduce(Work.plus, map(_work_of, step.batches))))
        return totals

    def summary(self) -> Summary:
        self.drain()
        return self._ledger.summary()

    def close(self, *, failed: bool = False) -> Summary:
        """`failed` tells the other ranks that this one trains on, unmonitored."""
        try:
            if self._member:
                self._member.close()
            self._estimator.close()
            self.drain()
            self._ledger.add_outside(self._timeline.read_rest(OTHER))
        finally:
            if self._explainer:
                self._explainer.close()
            summary = self._ledger.close(failed=failed)
        return summary


def _work_of(batch: _Batch, seconds: float = 0.0, waited: float = 0.0) -> Work:
    """Once the device has finished it."""
    tokens, unpadded = batch.tokens * batch.scale, float(batch.unpadded) * batch.scale
    samples = float(batch.samples) * (0 if batch.failed else 1)  # what is not known stays NaN
    return replace(
        batch.priced, samples=samples, tokens=tokens, real_tokens=unpadded, seconds=seconds, wait_s=waited
    )


def _weight_precision(model: nn.Module) -> str:
    weights = [p for p in model.parameters() if p.is_floating_point() and not nn.parameter.is_lazy(p)]
    return precision_of("aten::mm", max(weights, key=torch.Tensor.numel)) if weights else "fp32"
