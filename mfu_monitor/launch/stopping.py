"""Ends the processes above a training that `--steps` has ended.

To them, its exit looks like success. A parent that spawned it would go on to save barely trained weights, or wait for
ever for a result, and a shell script would run its next line. torchrun and its like just end.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from typing import Any

from mfu_monitor.launch.plan import Fact, Plan

_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "zsh", "fish", "csh", "tcsh"}
_PATIENCE_S = 60  # for the processes that a shell leaves behind, as they close wandb and the like


def exit_when_told(plan: Plan) -> None:
    """Makes this process exit on its child's SIGURG, a signal that is ignored by default and that nothing uses."""

    def end(*_: Any) -> None:
        if Fact.STOPPED in plan.facts():
            # Other ranks must not cut short its `finally` blocks.
            signal.signal(signal.SIGURG, signal.SIG_DFL)
            _tell_parent()
            sys.exit(0)

    if hasattr(signal, "SIGURG"):
        signal.signal(signal.SIGURG, end)


def _tell_parent() -> None:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and (parent := multiprocessing.parent_process()) and hasattr(signal, "SIGURG"):
        with contextlib.suppress(OSError):
            os.kill(parent.pid, signal.SIGURG)


def end_those_above(plan: Plan) -> None:
    """Call this as the process exits, once its figures are written."""
    import psutil

    with contextlib.suppress(psutil.Error):
        line = [psutil.Process(), *psutil.Process().parents()]
        pids = [process.pid for process in line]
        below_launcher = line[: pids.index(plan.launcher)] if plan.launcher in pids else []
        for process in below_launcher:
            plan.tell(Fact.ENDING, str(process.pid))
        for process in reversed(below_launcher):  # the outermost first, so that none sees another end
            if os.path.basename(process.cmdline()[0]) in _SHELLS:
                process.terminate()
    _tell_parent()  # last, since it may end this process


def wait_for_the_rest(plan: Plan, status: int) -> int:
    """If the launcher's child was such a shell, waits for what it left. Returns the status to end with."""
    import psutil

    pids = set(map(int, plan.facts().get(Fact.ENDING, ())))
    if not pids or status != -signal.SIGTERM:
        return status
    rest = [process for process in psutil.process_iter() if process.pid in pids]
    psutil.wait_procs(rest, _PATIENCE_S)
    return 0
