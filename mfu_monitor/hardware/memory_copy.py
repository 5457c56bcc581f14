"""Measures the memory bandwidth that a device can achieve, by copying a tensor that no cache can hold.

As in STREAM, a copy counts each byte twice: once as it is read, and once as it is written.
"""

from __future__ import annotations

import torch

from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.hardware.devices import release_cached_memory
from mfu_monitor.hardware.memory import free_bytes

# The size of each of the two tensors. A CPU takes longer to touch new memory than to copy it, so it gets less.
_ACCELERATOR_BYTES = 2**30
_CPU_BYTES = 2**29
_LEAST_BYTES = 2**28  # an MI300X's cache is this large, so less would time the cache


def copy_gb_per_s(device: torch.device) -> float:
    """The median rate of a large copy. Raises MemoryError where one would take over half of the free memory."""
    release_cached_memory(device)
    room = free_bytes(device) // 4
    if room < _LEAST_BYTES:
        raise MemoryError
    size = min(room, _CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES)
    # Pages that were never written would all be read from one page of zeros.
    source = torch.ones(size // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    timing = benchmark(lambda: target.copy_(source), device=device, flush_cache=False)
    return 2 * source.nbytes / timing.median / 1e9
