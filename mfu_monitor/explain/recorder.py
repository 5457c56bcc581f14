"""Runs torch.profiler, and gives way to any other profiler. Its private APIs are used here alone."""

from __future__ import annotations

import gc
import os
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.autograd import profiler as backend

from mfu_monitor.hardware.devices import selected, synchronize
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat.patching import Patches

MAX_TRACE_BYTES = 512 * 2**20  # reading takes several times this in memory
# Every profiler of torch's calls one of these before it touches the state that all of them share.
_ENTRIES = ("_prepare_profiler", "_run_on_profiler_start")
_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR")


def another_is_active() -> bool:
    if torch.autograd._profiler_enabled() or any(name in os.environ for name in _NSIGHT_VARIABLES):
        return True
    # One that is warming up, or on another thread, sets no flag that we could read.
    return any(
        type(found) is backend.profile and getattr(found, "entered", False) and found.kineto_results is None
        for found in gc.get_referrers(backend.profile)
    )


class Recorder:
    """Records from its construction on. `displaced` tells that it stopped because another profiler began."""

    def __init__(self, device: torch.device) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
        kinds = torch.profiler.ProfilerActivity
        wanted = {kinds.CPU, getattr(kinds, device.type.upper(), kinds.CPU)}
        self.displaced = False
        self._device, self._undo = device, ExitStack()
        self._profile = torch.profiler.profile(
            activities=wanted & torch.profiler.supported_activities(), record_shapes=True
        )
        synchronize(device)  # or kernels of earlier steps would be in the trace
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about schedules, which we do not use
            self._profile.start()
        self._undo.callback(self._stop)
        patches = self._undo.enter_context(Patches())
        for name in _ENTRIES:
            if name in vars(backend):
                patches.before(backend, name, self._give_way)

    def _give_way(self) -> None:
        self.displaced = True
        self.discard()

    def _stop(self) -> None:
        with selected(self._device):  # stopping waits for the current device
            self._profile.stop()

    def mark(self, name: str) -> None:
        """A point in the trace. A range would still be open if we had to stop early."""
        if not self.displaced:
            with torch.profiler.record_function(name):
                pass

    def discard(self) -> None:
        try:
            self._undo.close()
        except ours(
            RuntimeError
        ):  # it is stopped already, or the device has failed, which training will report
            return

    def finish(self) -> str:
        """The trace, in Chrome's JSON format."""
        self._undo.close()
        with tempfile.TemporaryDirectory(prefix="mfu-monitor-") as folder:
            path = Path(folder, "trace.json")
            self._profile.export_chrome_trace(str(path))
            if path.stat().st_size > MAX_TRACE_BYTES:
                raise ValueError(
                    f"the trace is over {MAX_TRACE_BYTES // 2**20} MiB, which is too much to read"
                )
            return path.read_text(encoding="utf-8", errors="replace")
