"""Running out of memory, on any device."""

from __future__ import annotations

import re
from pathlib import Path

import psutil
import torch

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|std::bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|CUDNN_STATUS_NOT_SUPPORTED\. This error may appear if you passed in a non-contiguous"  # cuDNN's disguise
    r"|(GET|FIND) was unable to find an engine|Unable to find a valid cuDNN algorithm",  # no room for a workspace
    re.IGNORECASE,
)
# The limit, the use and the statistics of a container's memory, under cgroup versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def free_host_bytes() -> int:
    """What this process can still take before the kernel kills it. Allocating more does not fail: using it does."""
    free = psutil.virtual_memory().available
    for names in _CGROUP_FILES:
        try:
            limit, used, statistics = (Path("/sys/fs/cgroup", name).read_text() for name in names)
            cache = re.search(r"^(?:total_)?inactive_file (\d+)", statistics, re.MULTILINE)
            free = min(free, int(limit) - int(used) + (int(cache[1]) if cache else 0))
        except (OSError, ValueError):  # no such file, or a limit of "max"
            continue
    return max(free, 0)
