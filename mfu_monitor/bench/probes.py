"""What the sweeps measure beside `benchmark()`'s own figures: the parts of a call, and memory."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from mfu_monitor.bench.cases import Row, add_note
from mfu_monitor.hardware.benchmark import Timing
from mfu_monitor.timing.clock import clock_for
from mfu_monitor.torch_compat.allocations import cpu_peak_bytes


class PhaseTimer:
    """Marks the parts of the very calls that `benchmark()` times, so that the parts add up to the whole."""

    def __init__(self, device: torch.device, *, nvtx: bool = False) -> None:
        self._clock = clock_for(device)
        self._nvtx = nvtx
        self._marks: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        with _nvtx_range(name) if self._nvtx else nullcontext():
            start = self._clock.mark()
            yield
            self._marks[name].append((start, self._clock.mark()))

    def means(self, timing: Timing) -> Row:
        """Averages each part over the timed calls, which are the last ones."""
        timed = len(timing.samples)
        return {
            f"{name}_s": statistics.fmean(self._clock.seconds(*pair) for pair in marks[-timed:])
            for name, marks in self._marks.items()
        }


@contextmanager
def _nvtx_range(name: str) -> Iterator[None]:
    """Nsight gives a range the kernels of its own thread, so backward is kept on this one."""
    with torch.cuda.nvtx.range(name), torch.autograd.set_multithreading_enabled(False):
        yield


def add_timing(row: Row, timing: Timing) -> None:
    row |= {f"{name}_s": getattr(timing, name) for name in ("mean", "median", "min", "max", "std")}
    row |= {"runs": len(timing.samples), "tflops": timing.tflops}
    add_conditions(row, timing)


def add_conditions(row: Row, timing: Timing) -> None:
    if timing.host_bound:
        add_note(row, "host-bound")
    if timing.throttle_reasons:
        add_note(row, f"throttled ({', '.join(timing.throttle_reasons)})")


def peak_bytes(fn: Callable[[], object], device: torch.device) -> int | None:
    """The most that one call holds in tensors, over what was held before it."""
    if device.type == "cpu":
        return cpu_peak_bytes(fn)
    module = torch.get_device_module(device)
    if not hasattr(module, "reset_peak_memory_stats"):
        return None
    module.reset_peak_memory_stats(device)  # the command owns its process, as the callback does not
    before = module.memory_allocated(device)
    fn()
    return module.max_memory_allocated(device) - before
