"""The memory and CPU limits that a container, Slurm or systemd sets through Linux's control groups.

Groups nest, and a limit holds for everything below it: Slurm, for one, limits the job and runs the process
some levels further down. So every group from the process's own up to the root is read.
"""

from __future__ import annotations

import math
from pathlib import Path, PurePosixPath

from mfu_monitor.safety.interrupts import ignored, ours

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")

# The files of the limit and of the use, and the statistic for file cache that the kernel would drop first.
_MEMORY = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),  # past it, the process is all but stopped
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),  # version 1
)


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and its ancestors. A container may show only the outermost."""
    try:
        lines = MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except ours(OSError):
        return []
    folders = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = MOUNT / controller if controllers else MOUNT  # version 2 has one tree, and names no controller
        own = PurePosixPath(path.lstrip("/"))
        folders += [root / group for group in (own, *own.parents)]
    return folders


def free_bytes() -> float:
    """The memory left under the tightest limit, or infinity."""
    free = math.inf
    for group in _groups("memory"):
        for limit, use, cache in _MEMORY:
            with ignored(OSError, ValueError):  # no such file, or a limit of "max"
                left = int((group / limit).read_text()) - int((group / use).read_text())
                statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, left + int(statistics.get(cache, 0)))
    return free


def cpu_quota() -> float:
    """How many cores' worth of time the tightest quota allows, or infinity."""
    cores = math.inf
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with ignored(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:  # version 1 writes -1 for none
                    cores = min(cores, quota / period)
    return cores
