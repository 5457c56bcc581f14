"""`Monitor`, for a training loop of your own, and `build_meter`, which wires every run's observers and sinks."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from mfu_monitor.core.aggregator import Aggregator
from mfu_monitor.core.batch_size_curves import recall
from mfu_monitor.core.evaluation import (
    Evaluation,
    EvaluationScope,
    ValidationBeside,
    evaluation_log,
    evaluation_options,
)
from mfu_monitor.core.fetches import time_loaders
from mfu_monitor.core.ideal_time import IdealTime, KnownPeaks
from mfu_monitor.core.job import Job
from mfu_monitor.core.late_work import LateWork
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.origin import find_origin
from mfu_monitor.core.protocols import Hooks, Observer, Sink
from mfu_monitor.core.provenance import Provenance
from mfu_monitor.core.publisher import Publisher
from mfu_monitor.core.session import Session
from mfu_monitor.core.steady import SteadyState
from mfu_monitor.core.totals import Totals
from mfu_monitor.core.updates import Updates
from mfu_monitor.core.wall_time import WallTime
from mfu_monitor.core.workload import workload_of
from mfu_monitor.distributed.job import DistributedJob
from mfu_monitor.distributed.rank_state import RankState
from mfu_monitor.distributed.stragglers import StragglerProbe
from mfu_monitor.flops.estimator import Estimator
from mfu_monitor.flops.watching.sharding import TensorGroup
from mfu_monitor.observers.above_peak import AbovePeak
from mfu_monitor.observers.hardware_check import HardwareCheck
from mfu_monitor.observers.nvtx import NvtxRanges
from mfu_monitor.observers.slowdown import Slowdown
from mfu_monitor.observers.telemetry import Telemetry
from mfu_monitor.options import Options, arguments_of, check_choice, check_positive
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CHECKPOINT, OTHER, STARTUP, TRAINING, VALIDATION
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.buffered import ConsoleSink, LogFunction, LoggerSink
from mfu_monitor.sinks.run_log import RunLogSink
from mfu_monitor.sinks.wandb.sink import WandbSink, WandbTarget
from mfu_monitor.timing.clock import clock_for, now
from mfu_monitor.timing.timeline import Timeline
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size, on_join
from mfu_monitor.torch_compat.patching import Patches, weakly

MAX_ACCUMULATION = 1024  # after this many batches without any update, a loop is taken to have none


class Launcher(Protocol):
    """Takes part in every training of its process, whoever made the monitor. That way none is measured twice."""

    def additions(self, run_log: Path | None, totals: Totals, warn_once: WarnOnce) -> tuple[Sink, Observer]:
        """`run_log` is the one that the monitor writes itself."""

    def opened(self, meter: Meter) -> None: ...


launchers: list[Launcher] = []


def build_meter(
    model: nn.Module,
    device: torch.device,
    options: Options,
    warn_once: WarnOnce,
    *,
    loggers: Mapping[str, LogFunction],
    wandb: WandbTarget | None,
    run_log: Path | None,
    totals: Totals,
    total_steps: int | None,
    started: float | None,
    known_peaks: KnownPeaks | None = None,
    validation: Evaluation | None = None,
    evaluation: Evaluation | None = None,
    console: LogFunction | None = None,
    wrapper: nn.Module | None = None,
    precision: str | None = None,
) -> Meter:
    """
    Args:
        loggers: By their names in a warning.
        total_steps: The number that the step after the last would have.
        started: When start-up began, by `timing.clock.now`.
        known_peaks: Those that the run's other meters have found. This one adds to them.
        validation: The rounds that are summarised beside this training.
        evaluation: What the meter is for, if not for training. See `build_evaluation_meter`.
        console: Shows the latest row, as a progress bar does.
        wrapper: What wraps the model for parallel training, if the model is not the outermost module.
        precision: What the matmuls are expected to run in, if the weights' dtype does not tell.
    """
    started = now() if started is None else started
    clock = clock_for(device)
    ideal_time = IdealTime(device, options, warn_once, known_peaks)
    precision = ideal_time.prepare_for(model, precision)

    job = Job()
    tensor_group = TensorGroup()
    observers: list[Observer] = []
    world_size = 1 if evaluation else get_world_size()
    if world_size > 1:
        rank_state = RankState(model, model if wrapper is None else wrapper, device, options, warn_once)
        job = DistributedJob(rank_state, device, str(ideal_time.identity), warn_once)
        tensor_group = rank_state.tensor_group
        observers.append(rank_state)
        # A pipeline's stages are meant to run at different times.
        if rank_state.layout and rank_state.layout.pipeline == 1:
            observers.append(StragglerProbe(model, device, clock))
    stage = evaluation.stage if evaluation else TRAINING
    provenance = Provenance(options, warn_once, ideal_time, job, stage, partial(workload_of, model, device))

    sinks: list[Sink] = []
    if run_log:
        sinks.append(RunLogSink(run_log, warn_once))
    if wandb:  # before the loggers, one of which may pass the same rows on to wandb
        sinks.append(WandbSink(wandb, options, warn_once))
    if console:
        sinks.append(ConsoleSink("the progress bar", console, options, warn_once))
    sinks += [LoggerSink(name, log, options, warn_once) for name, log in loggers.items()]
    guests = [] if evaluation else [each.additions(run_log, totals, warn_once) for each in launchers]
    sinks += [sink for sink, _ in guests]
    if job.rank == 0 and (run_log or guests):
        provenance.origin = find_origin()  # now, since asking git inside a step would slow it
    publisher = Publisher(sinks if job.rank == 0 else [], provenance.header, warn_once)
    if not evaluation and (search := recall(model)):
        publisher.note(search)

    reads_hardware = not (evaluation and evaluation.in_training)  # or else the training's threads do
    if reads_hardware:
        observers.append(Telemetry(device, warn_once, is_whole_job=world_size == 1))
    observers.append(AbovePeak(options, warn_once, provenance))
    if not evaluation:  # whose loaders may well differ in speed
        observers.append(Slowdown(warn_once, publisher.note))
    if reads_hardware and get_rank() == 0 and HardwareCheck.applies(device, ideal_time.identity):
        observers.append(HardwareCheck(device, ideal_time.identity, warn_once))
    if options.nvtx and device.type == "cuda":
        observers.append(NvtxRanges())
    elif options.nvtx:
        warn_once("nvtx", f"NVTX ranges need a CUDA device, and training is on {device}")
    if options.explain:
        from mfu_monitor.explain.explainer import Explainer  # only for those who ask

        observers.append(Explainer(device, options, warn_once, publisher.note, model, ideal_time.used))
    if validation:
        observers.append(ValidationBeside(validation))
    if evaluation:
        observers.append(EvaluationScope(evaluation, device))
    observers += [observer for _, observer in guests]  # last, as they may end the script

    estimator = Estimator(
        model,
        device,
        options,
        warn_once,
        clock=clock,
        precision=precision,
        group=tensor_group,
        trains=not evaluation,
    )
    wall_time = WallTime(total_steps)
    wall_time.add_outside(((STARTUP, now() - started),))
    timeline = Timeline(clock)
    hooks = Hooks(observers)
    aggregator = Aggregator(
        timeline=timeline,
        hooks=hooks,
        job=job,
        publisher=publisher,
        provenance=provenance,
        late_work=LateWork(
            device, options, warn_once, clock=clock, ideal_time=ideal_time, provenance=provenance
        ),
        totals=totals,
        steady=SteadyState(options.attention),
        wall_time=wall_time,
    )
    meter = Meter(
        model,
        options,
        warn_once,
        timeline=timeline,
        estimator=estimator,
        ideal_time=ideal_time,
        hooks=hooks,
        job=job,
        aggregator=aggregator,
    )
    if not evaluation:
        for launcher in launchers:
            launcher.opened(meter)
    return meter


def build_evaluation_meter(
    evaluation: Evaluation,
    model: nn.Module,
    device: torch.device,
    options: Options,
    *,
    known_peaks: KnownPeaks,
    training_log: Path | None = None,
    precision: str | None = None,
) -> Meter:
    """A meter for this rank's device alone. It logs only to a run log of its own, beside `training_log`."""
    return build_meter(
        model,
        device,
        evaluation_options(options, evaluation),
        evaluation.warn_once,
        loggers={},
        wandb=None,
        run_log=evaluation_log(training_log, evaluation.stage),
        totals=Totals(),
        total_steps=None,
        started=None,
        known_peaks=known_peaks,
        evaluation=evaluation,
        precision=precision,
    )


@dataclass(frozen=True, kw_only=True)
class _LoopOptions(Options):
    """
    Args:
        model: The model that is trained. Its parameters tell which device to follow.
        log: Called as `log(metrics, step)` for each logged step, at the end of that step or a later one.
        total_steps: The run's length in optimizer steps, for the time that is left.
        run_log: Path of the JSON Lines record. A plain loop has no log folder, so by default there is none.
    """

    model: nn.Module = field(kw_only=False)
    log: LogFunction | None = None
    total_steps: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(self.model).__name__}")
        if self.log is not None and not callable(self.log):
            raise TypeError(f"log must be a function of (metrics, step), not {self.log!r}")
        if self.total_steps is not None:
            check_positive("total_steps", self.total_steps, whole=True)
        super().__post_init__()


class Monitor:
    """Measures tokens/s, MFU and MAMFU in any training loop.

        with Monitor(model) as monitor:
            for batch in loader:
                with monitor.step(batch):
                    ...  # forward, backward, optimizer
        print(monitor.summary())

    It also takes the arguments of `MFUCallback`.
    """

    @arguments_of(_LoopOptions)
    def __init__(self, options: _LoopOptions) -> None:
        self._options = options
        self._totals = Totals()
        self._started = now()
        self._session = Session()
        self._validation = Evaluation(VALIDATION, in_training=True)
        self._known_peaks: KnownPeaks = {}
        self._updates: Updates | None = None
        self._rank = 0
        self._thread: int | None = None  # which runs the loop
        self._undo = ExitStack()
        self._latest: dict[str, float] = {}
        self._guessed = False  # whether the batches that wait for a step's end were taken for accumulation
        self._failed = False  # whether the last of them raised an error
        self._in_step = False
        self._in_validation_step = False
        self._stepped = False
        self._closed = False
        self._opened_by_pause = False

    def _build(self, warn_once: WarnOnce) -> Meter:
        options, model = self._options, self._options.model
        self._thread = threading.get_ident()
        self._updates = Updates(model)
        self._undo.callback(self._updates.close)
        self._rank = get_rank()  # kept, as the state may outlive the process group
        patches = self._undo.enter_context(Patches())
        patches.remove_with(self)
        if get_world_size() > 1:
            on_join(patches, weakly(self._join))
        meter = build_meter(
            model,
            _device_of(model),
            options,
            warn_once,
            loggers={"the log function": self._publish},
            wandb=WandbTarget(),
            run_log=options.run_log_path(Path(FILE_NAME) if options.run_log is True else None),
            totals=self._totals,
            total_steps=options.total_steps,
            started=self._started,
            known_peaks=self._known_peaks,
            validation=self._validation,
        )
        time_loaders(patches, meter.fetched)
        return meter

    def _build_validation(self, _: WarnOnce) -> Meter:
        model = self._options.model
        return build_evaluation_meter(
            self._validation, model, _device_of(model), self._options, known_peaks=self._known_peaks
        )

    def _publish(self, metrics: dict[str, float], step: int) -> None:
        self._latest = metrics
        if self._options.log is not None:
            self._options.log(metrics.copy(), step)

    def _settle(self, meter: Meter) -> None:
        """Ends a step whose optimizer ran after its last block, or in one that then raised an error."""
        if self._in_step or not self._updates:
            return
        # After an error there may be no gradients although the step goes on.
        if self._updates.seen() if self._failed else self._guessed and self._updates.happened():
            self._guessed = self._failed = False
            meter.end_step()

    def _join(self, everyone: bool) -> None:
        with self._session as meter:
            if meter and not self._in_step:
                self._settle(meter)
                never_updates = self._guessed and not (self._updates and self._updates.ever)
                if never_updates or not everyone:  # leftover micro-batches go with the others' next step
                    meter.end_step(batch_by_batch=never_updates)
                meter.join(everyone=everyone)

    def _open(self) -> None:
        if self._closed:
            raise RuntimeError("this Monitor is closed: make a new one for a new run")
        if not self._session.opened:
            self._session.open(self._build)

    def __enter__(self) -> Monitor:
        self._open()
        if self._opened_by_pause:  # on this rank only, perhaps, while the others open here
            self._opened_by_pause = False
            self._session.call(Meter.opens_here)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._validation.close()
            self._session.close()  # micro-batches that never reached their update are no step
        self.close()

    @contextmanager
    def step(self, batch: Any = None, *, accumulating: bool | None = None) -> Iterator[None]:
        """Wraps the work on one batch.

        With gradient accumulation, wrap each micro-batch. Those that end without an optimizer step are
        joined to the one that has it; `accumulating` says so outright.
        """
        if self._validation.in_round:
            yield from self._validation_step(batch)
            return
        if self._in_step:
            raise RuntimeError("monitor.step() blocks cannot be nested")
        if self._closed or self._opened_by_pause or not self._stepped:
            self.__enter__()
        try:
            self._start_batch(batch)
            self._in_step = self._stepped = True
            yield
            self._end_batch(accumulating)
        except BaseException:  # also a signal handler's, from our own lines
            with self._session as meter:
                if meter:
                    meter.fail_batch(accumulating)
                    self._failed = True
            raise
        finally:
            self._in_step = False

    def _validation_step(self, batch: Any) -> Iterator[None]:
        if self._in_validation_step:
            raise RuntimeError("monitor.step() blocks cannot be nested")
        try:
            self._in_validation_step = True
            self._validation.start_batch(batch)
            yield
            self._validation.end_batch()
        except BaseException:
            self._validation.call(Meter.abandon_batch)
            raise
        finally:
            self._in_validation_step = False

    def _start_batch(self, batch: Any) -> None:
        try:
            if (meter := self._session.meter) and self._updates:
                if self._guessed or self._failed:
                    self._settle(meter)
                self._in_step = True
                self._failed = False
                self._updates.start_batch()
                meter.start_batch(batch)
        except ours() as error:
            self._session.fail(error)

    def _end_batch(self, accumulating: bool | None) -> None:
        try:
            if (meter := self._session.meter) and self._updates:
                updated = self._updates.happened(after_batch=True)
                meter.end_batch(updated)
                self._guessed = not updated and accumulating is None
                if not (accumulating or self._guessed):
                    meter.end_step()
                elif self._guessed and len(meter.batches) > MAX_ACCUMULATION and not self._updates.ever:
                    meter.end_step(batch_by_batch=True)
        except ours() as error:
            self._session.fail(error)

    @contextmanager
    def paused(self, cause: str = OTHER) -> Iterator[None]:
        """Keeps time out of the steps, and counts it as "validation", "checkpoint" or "other".

        The `step` blocks inside a pause for "validation" are summarised in `summary().validation`.
        """
        check_choice("cause", cause, (VALIDATION, CHECKPOINT, OTHER))
        self._opened_by_pause |= not self._session.opened
        self._open()
        with self._session as meter:
            if meter:
                self._settle(meter)
        with self._session.paused(cause), ExitStack() as stack:
            validation = self._validation
            if validation.in_round:
                if cause != VALIDATION:
                    stack.enter_context(validation.paused(cause))
            elif cause == VALIDATION and self._session.meter:
                stack.callback(validation.end_round)
                validation.start_round(self._build_validation)
                with validation:
                    time_loaders(validation.patches, validation.fetched)
            yield

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Marks time as "generation" where that cannot be seen, as in an inference engine."""
        return (self._validation if self._validation.in_round else self._session).phase(name)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest logged `perf/` values, of a step that the device has finished. It is not waited for."""
        if not self._in_step and threading.get_ident() == self._thread:
            self._session.call(Meter.poll)
        return self._latest

    def summary(self) -> Summary:
        """The steady-state figures so far. Before the end, this waits for the device."""
        return self._session.summary()

    def state_dict(self) -> dict[str, float | None]:
        """The totals and the step count, for a checkpoint. Only rank 0 has them. This waits for the device."""
        totals = self._totals
        with self._session as meter:
            if meter:
                self._settle(meter)
                totals = meter.totals()
        return totals.state(self._rank or get_rank())

    def load_state_dict(self, state: Mapping[str, float | None]) -> None:
        """Go on from a checkpoint's totals and step count. Call it before the first step."""
        if self._stepped:
            raise RuntimeError("load_state_dict must be called before the first step")
        self._totals.load(state, get_rank())
        self._session.call(Meter.skip_gap, STARTUP)  # reading a checkpoint is no wait for data

    def close(self) -> None:
        """Log what is still on its way, and end the run log. Leaving the `with` block does this."""
        self._closed = True
        with self._session as meter:
            if meter and self._updates:
                self._updates.seen()
                meter.generation.flush()
                # A loop that never updates its weights is not accumulating: each batch was a step.
                meter.end_step(batch_by_batch=self._guessed and not self._updates.ever)
        self._validation.close()
        self._session.close()
        self._undo.close()


def _device_of(model: nn.Module) -> torch.device:
    tensor = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device
