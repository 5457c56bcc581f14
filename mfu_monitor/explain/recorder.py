"""Records a trace with torch.profiler, and gives way to any other profiler: only one can run at a time."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

from mfu_monitor.explain.module_names import ModuleNames
from mfu_monitor.explain.sync_lines import SyncLines
from mfu_monitor.hardware.devices import selected, synchronize
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat import cupti, profiler, sync_warnings
from mfu_monitor.torch_compat.module_ranges import ModuleRanges
from mfu_monitor.torch_compat.patching import Patches

MAX_TRACE_BYTES = 512 * 2**20  # reading takes several times this in memory
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


def another_is_active() -> bool:
    return any(name in os.environ for name in _NSIGHT_VARIABLES) or profiler.any_is_active()


class Recorder:
    """Records from its construction on. `displaced` tells that it stopped because another profiler began.

    With a `model`, the trace has a range for each call of a module, and `sync_lines` tells where the host waited.
    """

    def __init__(self, device: torch.device, model: nn.Module | None = None) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
        kinds = torch.profiler.ProfilerActivity
        wanted = {kinds.CPU, getattr(kinds, device.type.upper(), kinds.CPU)}
        self.displaced = False
        self._device = device
        self._undo = ExitStack()
        self._syncs = SyncLines()
        self._last = Patches()  # which outlast the profiler
        self._profile = torch.profiler.profile(
            activities=wanted & torch.profiler.supported_activities(), record_shapes=True
        )
        synchronize(device)  # or kernels of earlier steps would be in the trace
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about schedules, which we do not use
            self._profile.start()
        self._undo.callback(self._stop)
        try:
            patches = self._undo.enter_context(Patches())
            profiler.before_any_starts(patches, self._give_way)
            if model is not None:
                ModuleRanges(patches, ModuleNames(model).of)
                if device.type == "cuda":
                    self._hear_syncs()
        except BaseException:
            self.discard()
            raise

    def _hear_syncs(self) -> None:
        if sync_warnings.is_debug_mode_free():
            # Another thread's warning comes only once its wait is over, so the filter stays a little longer.
            sync_warnings.filter_syncs(self._last, self._syncs.hear)
            self._undo.enter_context(sync_warnings.syncs_warned_of())

    def _give_way(self) -> None:
        self.displaced = True
        self.discard()

    def _stop(self) -> None:
        # A profiler that displaces ours is about to use CUPTI.
        detaches = self._device.type == "cuda" and not self.displaced
        detached = (
            cupti.detached_afterwards(partial(synchronize, self._device)) if detaches else nullcontext()
        )
        with self._last, selected(self._device), detached:  # stopping waits for the current device
            self._profile.stop()

    def mark(self, name: str) -> None:
        """Marks a point in the trace. A range would still be open if we had to stop early."""
        if not self.displaced:
            with torch.profiler.record_function(name):
                pass
            self._syncs.mark(name)

    def sync_lines(self, weights: Sequence[float]) -> tuple[tuple[str, float], ...]:
        """Takes `Recording.weights`, and returns `Recording.sync_lines`."""
        return self._syncs.per_step(weights)

    def discard(self) -> None:
        # It may be stopped already, or the device has failed, which training will report.
        with ignored(RuntimeError):
            self._undo.close()

    def finish(self) -> str:
        """Stops, and returns the trace in Chrome's JSON format."""
        self._undo.close()
        with tempfile.TemporaryDirectory(prefix="mfu-monitor-") as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            if path.stat().st_size > MAX_TRACE_BYTES:
                raise ValueError(
                    f"the trace is over {MAX_TRACE_BYTES // 2**20} MiB, which is too much to read"
                )
            return path.read_text(encoding="utf-8", errors="replace")
