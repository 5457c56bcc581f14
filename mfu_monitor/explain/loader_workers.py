"""How many workers suit a DataLoader in this process. The advice names this number, and `tune` tries it."""

from __future__ import annotations

import os

from mfu_monitor.hardware import cgroups, cpu

_FEWEST, _MOST = 4, 16  # even few cores gain from several, as workers also wait for disks


def suitable_workers() -> int:
    """Gives one to each core of this rank's share, apart from the core that trains."""
    cores = min(cpu.processor().cores, cgroups.cpu_quota()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(min(max(cores - 1, _FEWEST), _MOST))
