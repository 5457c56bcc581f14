"""Finds, names and drives a device of any type, through whatever its module in torch offers."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from mfu_monitor.hardware import cpu
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe


@dataclass(frozen=True)
class Identity:
    type: str
    name: str
    units: int | None = None  # SMs, CUs, Xe or Apple GPU cores, or the CPU cores that torch uses

    def __str__(self) -> str:
        cores = "1 core" if self.units == 1 else f"{self.units} cores"
        return f"{self.name} ({cores})" if self.type == "cpu" else self.name or self.type


def find_device(device: str | torch.device | None) -> torch.device:
    """The given device of this machine, or else its accelerator, or else its CPU."""
    if device is None:
        device = (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or "cpu"
    try:
        found = torch.device(device)
        if found.type != "cpu" and found.index is None:  # tensors always name their index
            module = torch.get_device_module(found)
            index = module.current_device() if hasattr(module, "current_device") else 0
            found = torch.device(found.type, index)
        identify(found)
    except ours(AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"this machine has no device {str(device)!r} ({describe(error)})") from None
    return found


def _offered(device: torch.device, name: str) -> Any:
    """A function of the device's module, such as `torch.cuda`, or None."""
    return getattr(getattr(torch, device.type, None), name, None)


def properties(device: torch.device) -> object | None:
    read = _offered(device, "get_device_properties")
    try:
        return read(device) if read else None
    except ours(AssertionError, RuntimeError):  # they only refine what the name says
        return None


def identify(device: torch.device) -> Identity:
    if device.type == "cpu":
        chip = cpu.processor()
        return Identity("cpu", chip.name, min(chip.cores, torch.get_num_threads()))
    if device.type == "mps":
        return _apple_gpu()
    read_name = _offered(device, "get_device_name")
    details = properties(device)
    units = getattr(details, "multi_processor_count", None)
    if units is None and (execution_units := getattr(details, "gpu_eu_count", None)):
        units = execution_units // 8  # per Xe core
    return Identity(device.type, read_name(device) if read_name else device.type, units)


def _apple_gpu() -> Identity:
    """Named after its chip, with "GPU" to keep its calibrations apart from those of the chip's CPU."""
    mps = torch.backends.mps
    if not mps.is_available():
        raise RuntimeError("MPS is not available")
    if not hasattr(mps, "get_name"):  # older versions of torch
        return Identity("mps", f"{cpu.processor().name} GPU")
    return Identity("mps", f"{mps.get_name()} GPU", mps.get_core_count() or None)


def peak_memory_bytes(device: torch.device) -> int | None:
    """The allocator's high-water mark, or the process's on a CPU. It is read, never reset."""
    if device.type != "cpu":
        read = _offered(device, "max_memory_allocated")
        return int(read(device)) if read else None
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes it the current device, on whose stream work is launched and captured."""
    select = _offered(device, "device")
    return select(device) if select and device.index is not None else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        with selected(device):
            torch.get_device_module(device).synchronize()


def release_cached_memory(device: torch.device) -> None:
    if empty_cache := _offered(device, "empty_cache"):
        empty_cache()


def software() -> str:
    """What a measured matmul rate depends on, beside the device."""
    toolkit = torch.version.cuda or torch.version.hip
    if toolkit and "+" not in torch.__version__:
        return f"torch {torch.__version__}+{toolkit}"
    return f"torch {torch.__version__}"
