"""How much memory there is and how much is used, and running out of it, on any device."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from mfu_monitor.hardware import cgroups
from mfu_monitor.hardware.sampler import Sampler
from mfu_monitor.safety import out_of_memory


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(out_of_memory.MESSAGES.search(str(error)))


def free_host_bytes() -> int:
    """What this process can still take before the kernel kills it. Allocating more does not fail: using it does."""
    return int(max(min(psutil.virtual_memory().available, cgroups.free_bytes()), 0))


def free_bytes(device: torch.device) -> int:
    """A device that does not tell, such as an Apple GPU, is taken to share the host's memory."""
    read = getattr(getattr(torch, device.type, None), "mem_get_info", None)
    return read(device)[0] if read else free_host_bytes()


def require_room(device: torch.device, needed_bytes: int) -> None:
    """An accelerator raises when it is full. A CPU's kernel kills the process, so ask first."""
    if device.type != "cpu" or needed_bytes <= free_host_bytes():
        return
    gc.collect()
    if needed_bytes > (free := free_host_bytes()):
        raise MemoryError(f"needs about {needed_bytes / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB is free")


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


class PeakMemory:
    """The most memory in use from now on. On an accelerator this resets torch's peak statistics."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._process = psutil.Process()
        self._resident = 0
        if hasattr(self._module, "reset_peak_memory_stats"):
            self._module.reset_peak_memory_stats(device)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """A CPU keeps no statistic that can be reset, so its use is sampled, and only inside this block."""
        if self._device.type != "cpu":
            yield
            return
        self._sample()
        sampler = Sampler(self._sample, 0.001, "mfu-monitor-memory")
        try:
            yield
        finally:
            sampler.stop()

    def _sample(self) -> bool:
        self._resident = max(self._resident, self._process.memory_info().rss)
        return True

    def fragmented(self) -> int:
        """Bytes beside the peak that the allocator could neither use nor give back, at the most."""
        stats = self._module.memory_stats(self._device) if hasattr(self._module, "memory_stats") else {}
        allocated, reserved, split = (
            stats.get(f"{name}_bytes.all.peak", 0) for name in ("allocated", "reserved", "inactive_split")
        )
        return max(min(split, reserved - allocated), 0)

    def read(self) -> tuple[int | None, int | None]:
        """The peak, and the most that this process could have, in bytes."""
        device, module = self._device, self._module
        if device.type == "cpu":
            now = resident_bytes()
            ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            return max(self._resident, now), now + free_host_bytes() // ranks_here
        if not hasattr(module, "mem_get_info"):
            return None, None
        free, total = module.mem_get_info(device)
        share = getattr(module, "get_per_process_memory_fraction", lambda device: 1)(device)
        capacity = min(free + module.memory_reserved(device), int(share * total))
        return module.max_memory_allocated(device), capacity
