"""Runs a user's training step for a trial: counts its FLOPs, warms it up, times it and reads its memory.

The batch-size search and `tune` both measure with this. It keeps no state of the training: see preserve.py.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import nn

from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.mfu import rates
from mfu_monitor.flops.count import Count, count_of
from mfu_monitor.flops.watching.step import UnseenError, WatchedBatch
from mfu_monitor.hardware.devices import release_cached_memory, synchronize
from mfu_monitor.hardware.memory import PeakMemory
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import BACKWARD
from mfu_monitor.timing.runs import time_runs
from mfu_monitor.torch_compat.internals import graphs_compiled

Step = Callable[[], object]
MOST_COMPILING_STEPS = 8  # which is also how often torch compiles one function before it gives up


class Counted(NamedTuple):
    flops: Count | None  # None if it is incomplete
    trained: bool  # whether a backward pass ran


@dataclass
class Memory:
    """The peak memory of a step. A figure that is not known is None."""

    peak_gib: float | None = None
    fraction: float | None = None  # of what this process can have
    capacity_bytes: int | None = None


class Runner:
    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.device = device
        self._model = nn.ModuleList(modules)
        self._ideal_time = IdealTime(device, Options(), WarnOnce(quiet=True))

    def wall_time(self, step: Step) -> float:
        """Runs one step to its end on the device."""
        start = time.perf_counter()
        step()
        synchronize(self.device)
        return time.perf_counter() - start

    def count(self, step: Step) -> Counted:
        """Runs one step, watched for its FLOPs."""
        watch = WatchedBatch(self._model, self.device, read_masks=False)

        def watched() -> None:
            try:
                watch.start()
                step()
            finally:
                watch.stop()

        self.wall_time(watched)
        try:
            trace = watch.result()
            count = count_of(trace, "")
            return Counted(None if count.missing else count, trace.flops(BACKWARD) > 0)
        except ours() as error:  # MFU is an extra here
            return Counted(None, isinstance(error, UnseenError) and error.trained)

    def time(self, step: Step, steps: int) -> list[float] | None:
        """The seconds of each of so many steps, which are queued as in training. None if one of them compiled."""
        graphs = graphs_compiled()
        seconds = time_runs(step, self.device, steps).seconds
        return seconds if graphs == graphs_compiled() else None

    @contextmanager
    def memory(self, *, with_fragmentation: bool = True) -> Iterator[Memory]:
        """The peak inside the block. It is filled in at the block's end."""
        memory, watch = Memory(), PeakMemory(self.device)
        with watch.sampling():
            yield memory
        peak, memory.capacity_bytes = watch.read()
        if peak is not None and memory.capacity_bytes:
            slack = watch.fragmented() if with_fragmentation else 0
            memory.peak_gib, memory.fraction = peak / 2**30, (peak + slack) / memory.capacity_bytes

    def figures(self, count: Count | None, seconds: float, **sizes: float) -> dict[str, float]:
        """The metrics of such a step. `sizes` are its `samples` and `tokens`."""
        return rates(replace(self._ideal_time.work_of(count), seconds=seconds, **sizes))

    def release_memory(self) -> None:
        """Frees what a failed step held. Call it once the traceback has let go of the tensors."""
        gc.collect()
        release_cached_memory(self.device)
