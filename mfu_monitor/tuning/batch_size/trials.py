"""Runs and measures one batch size."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.distributed.internals import rank_and_world_size
from mfu_monitor.flops.count import BACKWARD, Count, count_of
from mfu_monitor.flops.internals import graphs_compiled
from mfu_monitor.flops.modes import watching
from mfu_monitor.flops.step import UnseenError, WatchedBatch
from mfu_monitor.hardware.devices import release_cached_memory, synchronize
from mfu_monitor.hardware.memory import PeakMemory, is_out_of_memory
from mfu_monitor.notices import Notices
from mfu_monitor.options import Options
from mfu_monitor.pricing import Pricer
from mfu_monitor.records import rates
from mfu_monitor.tuning.batch_size.plan import OUT_OF_DATA, OUT_OF_MEMORY, Trial
from mfu_monitor.tuning.batch_size.together import NoCollectives, no_python_collectives
from mfu_monitor.tuning.benchmark import benchmark

TIMED_S = 0.25
MIN_TIMED, MAX_TIMED = 2, 25
_MAX_COMPILING_STEPS = 8


class OutOfDataError(Exception):
    """The data does not fill one batch of this size."""


class Steps(NamedTuple):
    """The steps of one size. Each may return its batch, which tells the tokens."""

    usual: Callable[[], Any]
    worst: Callable[[], Any] | None = None


class Runner:
    def __init__(
        self,
        prepare: Callable[[int], Steps],
        modules: Sequence[nn.Module],
        device: torch.device,
        tidy: Callable[[], None],
    ) -> None:
        self.shapes_varied = False
        self._prepare, self._device, self._tidy = prepare, device, tidy
        self._model = nn.ModuleList(modules)
        self._pricer = Pricer(device, Options(), Notices(quiet=True))
        self.trained = False
        self._tells_size: bool | None = None
        self._cold = True  # the optimizer has no state yet
        self._checked = rank_and_world_size()[1] == 1

    def run(self, size: int) -> Trial:
        release_cached_memory(self._device)
        try:
            with no_python_collectives():
                return self._measure(size)
        except OutOfDataError:
            return Trial(batch_size=size, status=OUT_OF_DATA)
        except Exception as error:
            if not is_out_of_memory(error):
                if hasattr(error, "add_note"):  # from Python 3.11
                    error.add_note(
                        f"Raised in the search's trial of batch size {size}. min_size= and max_size= limit it."
                    )
                raise
        # Only here has the traceback let go of the step's tensors.
        self._tidy()
        self._cold = True
        gc.collect()
        release_cached_memory(self._device)
        return Trial(batch_size=size, status=OUT_OF_MEMORY)

    def _measure(self, size: int) -> Trial:
        seen: list[batches.BatchInfo] = []

        def step() -> None:
            batch = steps.usual()
            with contextlib.suppress(Exception):  # it may have returned anything
                seen.append(batches.inspect(batch)[0])

        memory = PeakMemory(self._device)
        with memory.sampling():
            steps = self._prepare(size)
            count, seconds = self._warm_up(step)
            self._check_size(size, seen)
            if steps.worst:
                steps.worst()
        for _ in range(_MAX_COMPILING_STEPS):
            graphs, untimed = graphs_compiled(), len(seen)
            repeats = max(MIN_TIMED, min(MAX_TIMED, math.ceil(TIMED_S / max(seconds, 1e-6))))
            timing = benchmark(step, device=self._device, warmup=0, repeats=repeats, flush_cache=False)
            seconds = timing.median
            # Again if it compiled, or if the warm-up was so much slower that too few steps were timed.
            if graphs == graphs_compiled() and (repeats == MAX_TIMED or repeats * seconds > TIMED_S / 3):
                break
        peak, capacity = memory.read()

        varied = len({info.dims for info in seen}) > 1
        self.shapes_varied |= varied and steps.worst is None
        seconds = timing.mean if varied else timing.median
        tokens = statistics.fmean(info.tokens for info in seen[untimed:]) if seen[untimed:] else math.nan
        work = self._pricer.price(count)._replace(samples=size, tokens=tokens, seconds=seconds)
        figures = rates(work)
        # Only the first batch was counted.
        scale = tokens / seen[0].tokens if varied and tokens > 0 < seen[0].tokens else 1
        return Trial(
            batch_size=size,
            step_time_s=seconds,
            samples_per_s=figures.get("perf/samples_per_s"),
            tokens_per_s=figures.get("perf/tokens_per_s"),
            mfu=figures["perf/mfu"] * scale if "perf/mfu" in figures else None,
            mamfu=figures["perf/mamfu"] * scale if "perf/mamfu" in figures else None,
            peak_memory_gib=None if peak is None else peak / 2**30,
            memory_fraction=peak / capacity if peak is not None and capacity else None,
        )

    def _check_size(self, size: int, seen: list[batches.BatchInfo]) -> None:
        """A step that has always returned a batch of the size asked for, and now a smaller one, is out of data."""
        samples = seen[0].samples if seen else math.nan
        if self._tells_size and 1 < samples < size:
            raise OutOfDataError
        self._tells_size = samples == size and self._tells_size is not False

    def _warm_up(self, step: Callable[[], None]) -> tuple[Count | None, float]:
        """The first step's count, unless it is incomplete, and the last one's time."""
        watch = WatchedBatch(self._model, self._device, read_masks=False)
        graphs, start = graphs_compiled(), time.perf_counter()
        with contextlib.nullcontext() if self._checked else watching(NoCollectives()):
            watch.start()
            try:
                step()
            finally:
                watch.stop()
        synchronize(self._device)
        seconds, count = time.perf_counter() - start, None
        try:
            trace = watch.result()
            count, self.trained = count_of(trace, ""), self.trained or trace.flops(BACKWARD) > 0
        except Exception as error:  # MFU is an extra here
            self.trained |= isinstance(error, UnseenError) and error.trained
        # CUDA graphs are recorded in the second step after a compile.
        for _ in range(2 if graphs != graphs_compiled() else self._cold):
            start = time.perf_counter()
            step()
            synchronize(self._device)
            seconds = time.perf_counter() - start
        self._cold, self._checked = False, True
        return count if count and not count.missing else None, seconds
