"""Records a trace with torch.profiler, and gives way to any other profiler: only one can run at a time."""

from __future__ import annotations

import os
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch

from mfu_monitor.hardware.devices import selected, synchronize
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat import profiler
from mfu_monitor.torch_compat.patching import Patches

MAX_TRACE_BYTES = 512 * 2**20  # reading takes several times this in memory
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


def another_is_active() -> bool:
    return any(name in os.environ for name in _NSIGHT_VARIABLES) or profiler.any_is_active()


class Recorder:
    """Records from its construction on. `displaced` tells that it stopped because another profiler began."""

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
        kinds = torch.profiler.ProfilerActivity
        wanted = {kinds.CPU, getattr(kinds, device.type.upper(), kinds.CPU)}
        self.displaced = False
        self._device = device
        self._undo = ExitStack()
        self._profile = torch.profiler.profile(
            activities=wanted & torch.profiler.supported_activities(), record_shapes=True
        )
        synchronize(device)  # or kernels of earlier steps would be in the trace
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about schedules, which we do not use
            self._profile.start()
        self._undo.callback(self._stop)
        profiler.before_any_starts(self._undo.enter_context(Patches()), self._give_way)

    def _give_way(self) -> None:
        self.displaced = True
        self.discard()

    def _stop(self) -> None:
        with selected(self._device):  # stopping waits for the current device
            self._profile.stop()

    def mark(self, name: str) -> None:
        """Marks a point in the trace. A range would still be open if we had to stop early."""
        if not self.displaced:
            with torch.profiler.record_function(name):
                pass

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
