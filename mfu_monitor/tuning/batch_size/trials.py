"""Runs and measures one batch size.

The first step is watched for its FLOPs. The next ones warm up until the optimizer has its state and nothing compiles.
Then whole steps are timed. A size that runs out of memory is a result, and the next trial starts clean.
"""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from mfu_monitor import batches
from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.mfu import rates
from mfu_monitor.flops.count import Count, count_of
from mfu_monitor.flops.watching.step import UnseenError, WatchedBatch
from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.hardware.devices import release_cached_memory, synchronize
from mfu_monitor.hardware.memory import PeakMemory, is_out_of_memory, resident_bytes
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.batch_sizes import OUT_OF_DATA, OUT_OF_MEMORY, Trial
from mfu_monitor.schema.records import BACKWARD
from mfu_monitor.torch_compat.distributed import get_world_size
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.modes import watching
from mfu_monitor.tuning.batch_size.data_end import DataEnd
from mfu_monitor.tuning.distributed import NoCollectives, no_python_collectives

TIMED_S = 0.25  # each size is timed for about this long
MIN_TIMED, MAX_TIMED = 2, 25  # steps
_MAX_COMPILING_STEPS = 8


class OutOfDataError(Exception):
    """The data does not fill one batch of this size."""


class Steps(NamedTuple):
    """The steps of one size. Each may return its batch, which tells the tokens."""

    usual: Callable[[], Any]
    worst: Callable[[], Any] | None = None


class Runner:
    """Runs the trials of one search. `prepare` gives the steps of a size, and `tidy` cleans up after a failed one.

    Args:
        finds_data_end: Whether the end of the data must be read off the batches, as `prepare` does not tell it.
    """

    def __init__(
        self,
        prepare: Callable[[int], Steps],
        modules: Sequence[nn.Module],
        device: torch.device,
        tidy: Callable[[], None],
        *,
        finds_data_end: bool = False,
    ) -> None:
        self.shapes_varied = False
        self.trained = False
        self.fixed_memory = 0.0  # on a CPU, a fraction that does not grow with the size
        self.first_failure: Exception | None = None  # if the very first size ran out of memory
        self._prepare = prepare
        self._device = device
        self._tidy = tidy
        self._model = nn.ModuleList(modules)
        self._ideal_time = IdealTime(device, Options(), WarnOnce(quiet=True))
        self._data_end = DataEnd(self._samples_at) if finds_data_end else None
        self._stepped: set[int] = set()  # the sizes of which a step has succeeded
        self._cold = True  # the optimizer has no state yet
        self._checked = get_world_size() == 1  # that a step runs no collective

    def run(self, size: int, *, with_fragmentation: bool) -> Trial:
        if self._data_end and size > self._data_end.rows:
            return Trial(batch_size=size, status=OUT_OF_DATA)
        release_cached_memory(self._device)
        first = not self._stepped
        try:
            with no_python_collectives():
                return self._measure(size, with_fragmentation)
        except OutOfDataError:
            return Trial(batch_size=size, status=OUT_OF_DATA)
        except ours() as error:
            if not is_out_of_memory(error):
                if hasattr(error, "add_note"):  # from Python 3.11
                    error.add_note(f"Raised in the search's trial of batch size {size}.{self._hint(size)}")
                raise
            if first:
                traceback.clear_frames(error.__traceback__)
                self.first_failure = error
        # Only here has the traceback let go of the step's tensors.
        self._tidy()
        self._cold = True
        gc.collect()
        release_cached_memory(self._device)
        return Trial(batch_size=size, status=OUT_OF_MEMORY)

    def _hint(self, size: int) -> str:
        if not self._stepped:
            return " If the model needs several samples, pass min_size=." if size == 1 else ""
        return " Smaller sizes ran, and max_size= limits them." if size > max(self._stepped) else ""

    def _samples_at(self, size: int) -> float:
        return batches.info_of(self._prepare(size).usual()).samples

    def _measure(self, size: int, with_fragmentation: bool) -> Trial:
        seen: list[batches.BatchInfo] = []

        def step() -> None:
            batch = steps.usual()
            self._stepped.add(size)
            with ignored():  # it may have returned anything
                seen.append(batches.info_of(batch))

        memory = PeakMemory(self._device)
        resident = resident_bytes()
        with memory.sampling():
            steps = self._prepare(size)
            count, seconds = self._warm_up(step)
            if steps.worst:
                steps.worst()
        for _ in range(_MAX_COMPILING_STEPS):
            graphs = graphs_compiled()
            untimed = len(seen)
            repeats = max(MIN_TIMED, min(MAX_TIMED, math.ceil(TIMED_S / max(seconds, 1e-6))))
            timing = benchmark(step, device=self._device, warmup=0, repeats=repeats, flush_cache=False)
            seconds = timing.median
            # Again if it compiled, or if the warm-up was so much slower that too few steps were timed.
            if graphs == graphs_compiled() and (repeats == MAX_TIMED or repeats * seconds > TIMED_S / 3):
                break
        peak, capacity = memory.read()
        slack = memory.fragmented() if with_fragmentation else 0
        if self._device.type == "cpu" and capacity:
            # What stays beyond gradients and two moments may be freed activations that malloc has kept.
            weights = sum(p.numel() * p.element_size() for p in self._model.parameters() if p.requires_grad)
            self.fixed_memory = min(resident_bytes(), resident + 3 * weights) / capacity
        if self._data_end and self._data_end.passed(size, {info.samples for info in seen}):
            raise OutOfDataError

        varied = len({info.dims for info in seen}) > 1
        self.shapes_varied |= varied and steps.worst is None
        seconds = timing.mean if varied else timing.median
        tokens = statistics.fmean(info.tokens for info in seen[untimed:]) if seen[untimed:] else math.nan
        work = replace(self._ideal_time.work_of(count), samples=size, tokens=tokens, seconds=seconds)
        figures = rates(work)
        # Only the first batch was counted.
        scale = tokens / seen[0].tokens if varied and tokens > 0 and seen[0].tokens > 0 else 1
        return Trial(
            batch_size=size,
            step_time_s=seconds,
            samples_per_s=figures.get("perf/samples_per_s"),
            tokens_per_s=figures.get("perf/tokens_per_s"),
            mfu=figures["perf/mfu"] * scale if "perf/mfu" in figures else None,
            mamfu=figures["perf/mamfu"] * scale if "perf/mamfu" in figures else None,
            peak_memory_gib=None if peak is None else peak / 2**30,
            memory_fraction=(peak + slack) / capacity if peak is not None and capacity else None,
        )

    def _warm_up(self, step: Callable[[], None]) -> tuple[Count | None, float]:
        """Returns the first step's count, unless it is incomplete, and the last step's time."""
        watch = WatchedBatch(self._model, self._device, read_masks=False)
        graphs = graphs_compiled()
        start = time.perf_counter()
        with contextlib.nullcontext() if self._checked else watching(NoCollectives()):
            try:
                watch.start()
                step()
            finally:
                watch.stop()
        synchronize(self._device)
        seconds = time.perf_counter() - start
        count = None
        try:
            trace = watch.result()
            count = count_of(trace, "")
            self.trained |= trace.flops(BACKWARD) > 0
        except ours() as error:  # MFU is an extra here
            self.trained |= isinstance(error, UnseenError) and error.trained
        more_steps = 1 if self._cold else 0
        if graphs != graphs_compiled():
            more_steps = 2  # CUDA graphs are recorded in the second step after a compile
        for _ in range(more_steps):
            start = time.perf_counter()
            step()
            synchronize(self._device)
            seconds = time.perf_counter() - start
        self._cold = False
        self._checked = True
        return count if count and not count.missing else None, seconds
