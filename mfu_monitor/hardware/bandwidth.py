"""Finds a device's peak memory bandwidth, which MBU is divided by, and says where the figure comes from.

A memory bus moves one bit on each of its lines at both edges of the clock:

    bytes/s = bus width in bits / 8 x memory clock x 2

GDDR6X and GDDR7 signal in other ways, but NVML gives every kind's clock as half the data rate of a line, so the
formula holds for them as for HBM and GDDR6. Where NVML does not tell, the figure is the device table's.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from mfu_monitor.hardware import table
from mfu_monitor.hardware.devices import Identity, properties
from mfu_monitor.hardware.nvml import MemoryBus, open_sensors
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.text import number

# Datasheets round by 2 or 3%. A driver that is further off is wrong, as were those that gave a B200 8192 bits for 7680.
_TOLERANCE = 0.05

# In "MIG 3g.40gb", 40 is the memory. "MIG 1c.3g.40gb" shares that with other compute instances, so it does not match.
_MIG_PROFILE = re.compile(r"\bMIG \d+g\.(\d+)gb\b", re.IGNORECASE)


class Bandwidth(NamedTuple):
    gb_per_s: float | None
    source: str  # or why there is no figure


def peak_bandwidth(device: torch.device, identity: Identity) -> Bandwidth:
    """NVML's figure, checked against the table, or else the table's. It neither raises nor waits for the device."""
    listed = listed_bandwidth(identity)
    bus = None if table.is_mig_slice(identity.name) else _memory_bus(device)
    if bus is None:
        return listed
    gb_per_s = bus.bits / 8 * bus.top_clock_mhz * 2 / 1000
    if listed.gb_per_s and abs(gb_per_s / listed.gb_per_s - 1) > _TOLERANCE:
        return Bandwidth(listed.gb_per_s, f"{listed.source}, in place of NVML's {number(gb_per_s)} GB/s")
    return Bandwidth(gb_per_s, f"NVML, {bus.bits} bits x {bus.top_clock_mhz} MHz x 2")


def _memory_bus(device: torch.device) -> MemoryBus | None:
    with ignored(), open_sensors(device) as sensors:
        # The formula is not known to hold for memory that a GPU shares with its CPU.
        if sensors and not getattr(properties(device), "is_integrated", False):
            return sensors.memory_bus()
    return None


def listed_bandwidth(identity: Identity) -> Bandwidth:
    """The device table's figure, which needs only a name."""
    if identity.type == "cpu":
        return Bandwidth(None, "a CPU's peak memory bandwidth is not known")
    name = identity.name
    is_slice = table.is_mig_slice(name)
    row = table.card(name) or table.match(name, identity.units).row
    if row is None or not row.memory:
        return Bandwidth(None, f"the device table has no memory bandwidth for {name!r}")
    memory = row.memory_of(name, identity.units)
    if memory is None:
        units = f" with {identity.units} SMs or CUs" if identity.units else ""
        why = f"the memory bandwidth of the {row.name} differs by variant or partition"
        return Bandwidth(None, f"{why}, and the device table has none for {name!r}{units}")
    whole = Bandwidth(float(memory.gb_per_s), f"device table, {row.name}")
    return _of_mig_slice(name, whole, memory) if is_slice else whole


def _of_mig_slice(name: str, whole: Bandwidth, memory: table.Memory) -> Bandwidth:
    """Bandwidth goes with a slice's memory, not its SMs: 3g.40gb has half of an H100's, and 60 of its 132 SMs."""
    profile = _MIG_PROFILE.search(name)
    if profile and (mig := memory.mig):
        slices = round(int(profile[1]) / mig.gb * mig.slices)  # a profile's name gives whole GB
        if 1 <= slices <= mig.slices:
            source = f"{whole.source}, scaled to {slices} of {mig.slices} memory slices"
            return Bandwidth(memory.gb_per_s * slices / mig.slices, source)
    return Bandwidth(None, f"{name!r} is a MIG slice, and its share of the memory bandwidth is not known")
