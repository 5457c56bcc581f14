"""Profiles a few steady steps of a monitored run.

It records a window of batches, digests the trace between two steps, waits for enough steady steps to know their
real time, and then delivers the explanation.

A generation launches kernels for every token, which is too much to trace. So the window lies between two generations,
and may open in the middle of a batch. Only a loop that does nothing but short generations is profiled whole.
"""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from mfu_monitor.core.protocols import Batch, Observer, Step
from mfu_monitor.explain import window
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.attribution import Attribution, attribute
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture, Recording, Retimings
from mfu_monitor.explain.loader_workers import suitable_workers
from mfu_monitor.explain.mean_step import busy_s, share_that_generates, trains
from mfu_monitor.explain.profile import Profile, profile_of, time_spent
from mfu_monitor.explain.recorder import Recorder, another_is_active
from mfu_monitor.explain.retiming import retime
from mfu_monitor.explain.stalls import StallMeter, Stalls
from mfu_monitor.explain.trace import Trace
from mfu_monitor.hardware.bandwidth import Bandwidth, peak_bandwidth
from mfu_monitor.hardware.devices import identify
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import COMPILE, PROFILED, STEADY, WATCHED, DevicePeak, StepRecord, Work
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat import cupti
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.patching import Patches

FIRST_STEP = 5  # after the warm-up, and a few steady steps in case the run ends soon
STEADY_STEPS, PATIENCE_S = 50, 60.0  # the explanation comes after either, or at the end of the run
_LONG_PATIENCE_S = 600.0  # the further wait for a steady step that generates, or for one that does not
_SHORT_GENERATION_S = 1.0  # a step's: the trace of a longer one may be too large to read
_CYCLE_STEPS = 1000  # from which the share of steps that generate is taken
_ATTEMPTS = 4
_ANOTHER = "another profiler is active, and only one can run at a time"


@contextmanager
def _collected_afterwards() -> Iterator[None]:
    """A trace is a million objects. Collecting among them is slow, and later it would stall a steady step."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
        gc.collect()


class _Digest(NamedTuple):
    profile: Profile
    attribution: Attribution | None
    recording: Recording
    retimings: Retimings


def _only_generates(work: Work) -> bool:
    if work.generation_flops > 0:
        return not trains(work)
    return work.generation_s > 0.95 * busy_s(work)


class Explainer(Observer):
    """A failure of ours costs one warning and the explanation.

    Only rank 0 profiles. The others go through the same motions, since it holds up the same steps for them.
    `peaks` are by precision, and are read only at the end.
    """

    def __init__(
        self,
        device: torch.device,
        options: Options,
        warn_once: WarnOnce,
        deliver: Callable[[Explanation], None],
        model: nn.Module | None = None,
        peaks: Mapping[str, DevicePeak] | None = None,
    ) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = device
        self._model = model
        self._peaks = {} if peaks is None else peaks
        self._given_gb_per_s = options.peak_gb_per_s
        self._attention = options.attention
        self._warn_once = warn_once
        self._deliver = deliver
        self._is_rank_0 = get_rank() == 0
        self._steps = 0
        self._batches = 0  # of the current step
        self._attempts = 0
        self._last_steady_size = 0  # the batches of the last step, if it was steady
        self._is_steady = True
        self._slowed_until = -1  # the last step that we slow
        self._window: window.Window | None = None
        self._recorder: Recorder | None = None
        self._trace: tuple[str, Recording] | None = None
        self._digested: _Digest | None = None
        self._due = 0.0
        self._steady: deque[Work] = deque(maxlen=STEADY_STEPS)
        self._is_listened = True  # every steady step so far was
        self._batch_began = 0.0
        self._step_host_s = 0.0
        self._host_s: deque[float] = deque(maxlen=STEADY_STEPS)
        self._batch: Batch | None = None  # the one that is running
        self._generation_began = 0.0
        self._generations = 0  # of the current step
        self._last_generations = deque([0], maxlen=2)  # of each of the last steps
        self._generated: deque[bool] = deque(maxlen=_CYCLE_STEPS)  # whether each finished step did
        self._only_generates = True
        self._shortest_generation_s = math.inf
        self._done = False
        self._explanation: Explanation | None = None
        self._patches = Patches()
        self._patches.remove_with(self)
        self._stall_meter: StallMeter | None = None
        self._stalls: deque[Stalls] = deque(maxlen=STEADY_STEPS)
        self._was_paused = False  # since the last batch: stalls in a pause are not the training's

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            if self._recorder and self._recorder.displaced:
                self._give_up(_ANOTHER)
            yield
        except ours() as error:
            self._give_up(describe(error))

    def _finish(self) -> None:
        self._done = True
        self._model = None
        self._patches.remove()

    def _give_up(self, reason: str) -> None:
        recorder = self._recorder
        if self._window:
            self._slowed_until = self._steps
        self._finish()
        self._window = self._recorder = self._trace = self._digested = None
        if recorder:
            recorder.discard()
        if self._is_rank_0:
            self._warn_once("explain", f"there is no explanation: {reason}.")

    def start_batch(self, batch: Batch) -> None:
        if self._done:
            return
        with self._guarded():
            if self._stall_meter is None:
                self._stall_meter = StallMeter(self._device, self._patches)
            elif self._was_paused:
                self._stall_meter.take()
            self._was_paused = False
            if batch.kind != WATCHED and self._batches == self._first_batch_wanted:
                self._start()
            if self._recorder:
                self._recorder.mark(BATCH_START)
        self._batch = batch
        self._batch_began = time.perf_counter()

    @property
    def _first_batch_wanted(self) -> int:
        """Of a step with many batches, the last few are enough."""
        return max(0, self._last_steady_size - window.WANTED - 2)

    def start_generation(self) -> None:
        if self._window and not self._window.with_generation:
            with self._guarded():
                self._stop(cut_by_generation=True)
        self._generation_began = time.perf_counter()

    def end_generation(self) -> None:
        self._generations += 1
        batch = self._batch
        if batch:
            self._step_host_s -= time.perf_counter() - self._generation_began
        if self._done or self._profiles_generation or self._batches < self._first_batch_wanted:
            return
        with self._guarded():
            if batch is None:
                self._start()
            elif batch.kind != WATCHED and self._start() and self._window:
                self._window.began_in_batch = True
                if self._recorder:
                    self._recorder.mark(BATCH_START)

    @property
    def _profiles_generation(self) -> bool:
        return self._only_generates and self._shortest_generation_s <= _SHORT_GENERATION_S

    def _start(self) -> bool:
        """Opens the window if its time has come. Returns whether it tried."""
        busy = self._done or self._window or self._trace or self._digested
        if busy or self._steps < FIRST_STEP or not self._last_steady_size:
            return False
        if self._generations < min(self._last_generations) and not self._profiles_generation:
            return False  # another is likely to come in this step, and to cut the window short
        if self._is_rank_0 and another_is_active():
            self._give_up(_ANOTHER)
            return True
        self._attempts += 1
        self._slowed_until = self._steps
        self._window = window.Window(self._device, self._last_steady_size, self._profiles_generation)
        self._recorder = Recorder(self._device, self._model) if self._is_rank_0 else None
        return True

    def end_batch(self, batch: Batch) -> None:
        self._batch = None
        self._batches += 1
        self._step_host_s += time.perf_counter() - self._batch_began
        self._is_steady &= batch.kind == STEADY
        if self._window:
            self._slowed_until = self._steps
            with self._guarded():
                self._add_batch(batch)
        if batch.kind == STEADY and self._steps <= self._slowed_until:
            batch.kind = PROFILED

    def abandon_batch(self, batch: Batch) -> None:
        self._batch = None

    def _add_batch(self, batch: Batch) -> None:
        if self._recorder:
            self._recorder.mark(BATCH_END)
        if self._window:
            self._window.add(batch.count, steady=batch.kind == STEADY)
            if batch.kind == COMPILE or len(self._window.batches) > window.MOST:
                self._stop()

    def end_step(self, step: Step) -> bool:
        # Our own collections come after this, and count toward a step that we slow anyway.
        stalls = self._stall_meter.take() if self._stall_meter and not self._done else None
        if self._is_steady and self._steps > self._slowed_until:
            self._host_s.append(self._step_host_s)
            if stalls and not self._was_paused:
                self._stalls.append(stalls)
        self._steps += 1
        self._last_steady_size = self._batches if self._is_steady else 0
        self._batches = 0
        self._is_steady = True
        self._step_host_s = 0.0
        self._last_generations.append(self._generations)
        self._generations = 0
        if self._done or self._digested:
            return False
        with self._guarded():
            if self._recorder:
                self._recorder.mark(STEP_END)
            if self._window:
                self._window.end_step()
                if not self._window.is_complete:
                    return False
                self._stop()
            elif not self._trace:
                # Here its start costs no step any time. If something came between, the next try is later.
                if self._attempts or self._last_steady_size > window.WANTED + 2:
                    return False
                return self._start()
            self._digest()
        return True

    def _stop(self, *, cut_by_generation: bool = False) -> None:
        if self._window is None:
            return
        recording = self._window.recording(self._attention, cut_by_generation=cut_by_generation)
        recorder = self._recorder
        self._recorder = self._window = None
        self._slowed_until = self._steps  # it starts with cold caches and an empty queue
        if recording and recorder:
            text = recorder.finish()
            stays = self._device.type == "cuda" and bool(torch.version.cuda) and not cupti.will_detach()
            lines = recorder.sync_lines(recording.weights)
            self._trace = text, replace(recording, sync_lines=lines, stays_attached=stays)
        elif recording:
            self._finish()
        elif self._attempts >= _ATTEMPTS:
            self._recorder = recorder
            met = "a generation" if cut_by_generation else "a pause, a compilation or a new kind of batch"
            self._give_up(f"each try at profiling a step met {met}")
        elif recorder:
            recorder.discard()

    def _digest(self) -> None:
        if self._trace is None:
            return
        text, recording = self._trace
        self._trace = None
        self._slowed_until = self._steps
        profile, attribution, retimings = Profile(), None, {}
        try:
            with _collected_afterwards():
                trace = Trace(text, recording)
                spent = list(time_spent(trace))
                profile = profile_of(trace, spent)
                attribution = attribute(trace, spent)
                del trace, spent
            retimings = retime(profile, recording, self._device)
        except ours() as error:  # the steady steps alone still tell something
            self._warn_once("explain", f"the explanation is incomplete ({describe(error)}).")
        self._digested = _Digest(profile, attribution, recording, retimings)
        self._due = time.monotonic() + PATIENCE_S

    def finish_step(self, step: Step, record: StepRecord) -> None:
        work = record.work
        if self._done or not work.seconds > 0:
            return
        self._generated.append(work.generation_s > 0)
        self._only_generates &= _only_generates(work)
        self._shortest_generation_s = min(self._shortest_generation_s, work.generation_s)
        if record.kind != STEADY:
            return
        if self._is_listened and not any(batch.is_listened for batch in step.batches):
            # The rest of the run has the pace of this step, and not that of the earlier ones.
            self._is_listened = False
            self._steady = deque((each for each in self._steady if each.generation_s > 0), STEADY_STEPS)
        self._steady.append(work)
        if self._digested and self._has_enough_steps():
            with self._guarded():
                self._explain()

    def _has_enough_steps(self) -> bool:
        late_s = time.monotonic() - self._due
        if len(self._steady) < STEADY_STEPS and late_s <= 0:
            return False
        has_each_kind = {work.generation_s > 0 for work in self._steady} == set(self._generated)
        return has_each_kind or late_s > _LONG_PATIENCE_S

    def _explain(self) -> None:
        if self._digested and self._steady:
            profile, attribution, recording, retimings = self._digested
            self._digested = None
            host_s = statistics.median(self._host_s) if self._host_s else None
            stalls = self._stalls or [Stalls(0.0, 0.0)]
            bandwidth = self._bandwidth()
            capture = Capture(
                recording=recording,
                retimings=retimings,
                steady=tuple(self._steady),
                host_s=host_s,
                is_listened=self._is_listened,
                generating_share=share_that_generates(self._generated),
                gc_s=statistics.fmean(each.gc_s for each in stalls),
                allocator_retries=statistics.fmean(each.allocator_retries for each in stalls),
                peaks=tuple(self._peaks.values()),
                peak_gb_per_s=bandwidth.gb_per_s,
                peak_gb_per_s_source=bandwidth.source,
                loader_workers=suitable_workers(),
            )
            self._explanation = analyse(profile, capture, attribution)
            self._deliver(self._explanation)
            self._finish()

    def _bandwidth(self) -> Bandwidth:
        if self._given_gb_per_s:
            return Bandwidth(float(self._given_gb_per_s), "peak_gb_per_s argument")
        return peak_bandwidth(self._device, identify(self._device))

    def summarise(self, summary: Summary) -> Summary:
        return replace(summary, explanation=self._explanation)

    def interrupt(self) -> None:
        self._was_paused = True
        if self._window:
            with self._guarded():
                self._stop()

    def close(self) -> None:
        with self._guarded():
            self._stop()
            self._digest()
            self._explain()
            if not self._done:
                self._give_up(
                    f"the run ended after {self._steps} steps, before a steady one could be profiled "
                    f"(that starts after {FIRST_STEP} steps, once nothing is being compiled or counted)"
                )
