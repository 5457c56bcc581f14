"""Runs and measures one batch size.

The first step is watched for its FLOPs. The next ones warm up until the optimizer has its state and nothing compiles.
Then whole steps are timed, and last a validation step runs, for its memory. A size that runs out of memory is a result,
and the next trial starts clean.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.flops.count import Count
from mfu_monitor.hardware.devices import release_cached_memory
from mfu_monitor.hardware.memory import is_out_of_memory, resident_bytes
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.schema.batch_sizes import OUT_OF_DATA, OUT_OF_MEMORY, Trial
from mfu_monitor.torch_compat.distributed import get_world_size
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.modes import watching
from mfu_monitor.tuning.batch_size.data_end import DataEnd
from mfu_monitor.tuning.distributed import NoCollectives, no_python_collectives
from mfu_monitor.tuning.preserve import Saved
from mfu_monitor.tuning.runner import MOST_COMPILING_STEPS, Memory, Runner, Step

TIMED_S = 0.15  # each size is timed for about this long
MIN_TIMED, MAX_TIMED = 2, 25  # steps


class OutOfDataError(Exception):
    """The data does not fill one batch of this size."""


class Steps(NamedTuple):
    """The steps of one size. Each may return its batch, which tells the tokens."""

    usual: Callable[[], Any]
    worst: Callable[[], Any] | None = None
    validation: Callable[[], Any] | None = None


class Trials:
    """Runs the trials of one search. `prepare` gives the steps of a size, and `tidy` cleans up after a failed one.

    Args:
        finds_data_end: Whether the end of the data must be read off the batches, as `prepare` does not tell it.
        may_communicate: Lets steps run collectives, for a caller that ends all ranks when one of them fails.
    """

    def __init__(
        self,
        prepare: Callable[[int], Steps],
        modules: Sequence[nn.Module],
        device: torch.device,
        tidy: Callable[[], None],
        *,
        finds_data_end: bool = False,
        may_communicate: bool = False,
    ) -> None:
        self.shapes_varied = False
        self.trained = False
        self.fixed_memory = 0.0  # on a CPU, a fraction that does not grow with the size
        self.first_failure: Exception | None = None  # if the very first size ran out of memory
        self._prepare = prepare
        self._device = device
        self._tidy = tidy
        self._model = nn.ModuleList(modules)
        self._runner = Runner(modules, device)
        self._data_end = DataEnd(self._samples_at) if finds_data_end else None
        self._stepped: set[int] = set()  # the sizes of which a step has succeeded
        self._cold = True  # the optimizer has no state yet
        self._validating = False  # so that a failure can be put down to it
        self._may_communicate = may_communicate
        self._checked = may_communicate or get_world_size() == 1  # that a step runs no collective

    def run(self, size: int, *, with_fragmentation: bool) -> Trial:
        if self._data_end and size > self._data_end.rows:
            return Trial(batch_size=size, status=OUT_OF_DATA)
        release_cached_memory(self._device)
        first = not self._stepped
        self._validating = False
        try:
            with contextlib.nullcontext() if self._may_communicate else no_python_collectives():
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
        self._runner.release_memory()
        return Trial(batch_size=size, status=OUT_OF_MEMORY, limited_by_validation=self._validating)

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

        resident = resident_bytes()
        with contextlib.ExitStack() as reading:
            memory = reading.enter_context(self._runner.memory(with_fragmentation=with_fragmentation))
            steps = self._prepare(size)
            count = self._warm_up(step)
            if steps.worst:
                steps.worst()
            if self._device.type == "cpu":  # there a thread reads the memory, which would disturb the timing
                reading.close()
            times = self._time(step)
        if self._device.type == "cpu" and memory.capacity_bytes:
            # What stays beyond gradients and two moments may be freed activations that malloc has kept.
            weights = sum(p.numel() * p.element_size() for p in self._model.parameters() if p.requires_grad)
            self.fixed_memory = min(resident_bytes(), resident + 3 * weights) / memory.capacity_bytes
        if self._data_end and self._data_end.passed(size, {info.samples for info in seen}):
            raise OutOfDataError

        in_validation = self._validate(steps.validation) if steps.validation else Memory()
        # Validation leaves the training's memory in place, so the two may differ by mere rounding.
        limited_by_validation = (in_validation.fraction or 0) > 1.01 * (memory.fraction or 0)
        if limited_by_validation:
            memory = in_validation

        varied = len({info.dims for info in seen}) > 1
        self.shapes_varied |= varied and steps.worst is None
        # Of two equal steps the faster is right: the first starts on an idle device, and either may be held up.
        seconds = statistics.fmean(times) if varied else statistics.median_low(times)
        tokens = statistics.fmean(info.tokens for info in seen[-len(times) :]) if seen else math.nan
        figures = self._runner.figures(count, seconds, samples=size, tokens=tokens)
        # Only the first batch was counted.
        scale = tokens / seen[0].tokens if varied and tokens > 0 and seen[0].tokens > 0 else 1
        return Trial(
            batch_size=size,
            step_time_s=seconds,
            samples_per_s=figures.get("perf/samples_per_s"),
            tokens_per_s=figures.get("perf/tokens_per_s"),
            mfu=figures["perf/mfu"] * scale if "perf/mfu" in figures else None,
            mamfu=figures["perf/mamfu"] * scale if "perf/mamfu" in figures else None,
            peak_memory_gib=memory.peak_gib,
            memory_fraction=memory.fraction,
            noise=_standard_error(times),
            limited_by_validation=limited_by_validation,
        )

    def _warm_up(self, step: Step) -> Count | None:
        """Returns the first step's count, unless it is incomplete."""
        graphs = graphs_compiled()
        with contextlib.nullcontext() if self._checked else watching(NoCollectives()):
            counted = self._runner.count(step)
        self.trained |= counted.trained
        more_steps = 1 if self._cold else 0
        if graphs != graphs_compiled():
            more_steps = 2  # CUDA graphs are recorded in the second step after a compile
        for _ in range(more_steps):
            self._runner.wall_time(step)
        self._cold = False
        self._checked = True
        return counted.flops

    def _time(self, step: Step) -> list[float]:
        """The seconds of the latest steps. The first few tell how many more fit in the time."""
        for _ in range(MOST_COMPILING_STEPS):
            if times := self._runner.time(step, MIN_TIMED):
                more = min(MAX_TIMED, round(TIMED_S / max(min(times), 1e-6))) - MIN_TIMED
                rest = self._runner.time(step, more) if more > 0 else []
                if rest is not None:
                    return times + rest
        # It keeps compiling, and so would the training.
        return [self._runner.wall_time(step) for _ in range(MIN_TIMED)]

    def _validate(self, step: Step) -> Memory:
        """The step may leave the model in eval mode, or keep its outputs for the epoch's end. That is undone."""
        before = Saved([self._model], values=False)
        self._validating = True
        # The cache that training left would read as fragmentation.
        with self._runner.memory(with_fragmentation=False) as memory:
            self._runner.wall_time(step)
        before.tidy()
        return memory


def _standard_error(times: list[float]) -> float | None:
    """Returns the standard error of the mean, as a share of the mean."""
    mean = statistics.fmean(times)
    return statistics.stdev(times) / mean / math.sqrt(len(times)) if mean > 0 else None
