"""Runs `mfu-monitor dashboard` beside a training run.

A thread would do the imports under the training's GIL, and would be cut off or waited for at the end of a short run.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe

THREAD_NAME = "mfu-monitor dashboard"
# Tells the command that the run generates, which wandb's server may not have heard yet.
GENERATES_VARIABLE = "MFU_MONITOR_RUN_GENERATES"


def save_in_background(
    run: Any, name: bool | str, warn_once: WarnOnce, *, generates: bool, after: threading.Thread | None
) -> threading.Thread | None:
    """`after` is an earlier call's result. That save ends first, so that it cannot undo this one."""
    if run.offline:
        later = f"After `wandb sync`, run `mfu-monitor dashboard {run.entity or 'ENTITY'}/{run.project or 'PROJECT'}`."
        warn_once("dashboard", f"no dashboard was saved, since the wandb run is offline. {later}")
        return None
    command = [sys.executable, "-m", "mfu_monitor", "dashboard", f"{run.entity}/{run.project}"]
    if isinstance(name, str):
        command.append(f"--name={name}")
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
    given = {
        "WANDB_BASE_URL": run.settings.base_url,
        "WANDB_API_KEY": run.settings.api_key,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        GENERATES_VARIABLE: "1" if generates else "",
    }
    environment = {**os.environ, **{key: value for key, value in given.items() if value}}
    environment.pop("WANDB_SERVICE", None)  # the run's service ends with the run
    thread = threading.Thread(
        target=_run, args=(command, environment, warn_once, after), name=THREAD_NAME, daemon=True
    )
    thread.start()
    return thread


def _run(
    command: list[str], environment: dict[str, str], warn_once: WarnOnce, after: threading.Thread | None
) -> None:
    if after:
        after.join()
    try:
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except ours(OSError, ValueError) as error:
        warn_once("dashboard", f"no dashboard was saved ({describe(error)})")
        return
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2].removeprefix("mfu-monitor: ")
        warn_once("dashboard", f"no dashboard was saved: {reason}")
    else:
        with ignored(OSError, ValueError):
            print(f"mfu-monitor: the dashboard is at {done.stdout.strip()}", file=sys.stderr, flush=True)
