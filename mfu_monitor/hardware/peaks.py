"""Chooses a device's two peaks, and says where each comes from.

The theoretical peak is the device table's, or an estimate for a CPU. MAMF is the first that exists of a saved search,
the published figure and a quick measurement, which tries only a few shapes.
"""

from __future__ import annotations

import dataclasses
import re

import torch

from mfu_monitor.hardware import calibration, cgroups, cpu, table
from mfu_monitor.hardware.bandwidth import Bandwidth, listed_bandwidth, peak_bandwidth
from mfu_monitor.hardware.calibration import Calibration
from mfu_monitor.hardware.devices import Identity, find_device, identify
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.schema.records import DevicePeak


def device_peak(
    device: str | torch.device | None = None,
    dtype: torch.dtype | str = torch.bfloat16,
    *,
    sm_count: int | None = None,
) -> DevicePeak:
    """Look up a device's peak matmul rates and memory bandwidth. Nothing is measured.

    Args:
        device: A name as the driver reports it, or a device of this machine (by default its accelerator).
            Only the latter has saved calibrations.
        dtype: A torch dtype or its name. `torch.float32` is plain fp32; ask for "tf32" by name.
        sm_count: The visible SMs or CUs, for the name of a MIG slice or a partition.
    """
    precision = precision_name(dtype)
    if isinstance(device, str) and not re.fullmatch(r"(cpu|cuda|xpu|mps|hpu)(:\d+)?", device):
        identity = Identity("accelerator", device, sm_count)
        return _with_bandwidth(peak_of(identity, precision, None), listed_bandwidth(identity))
    if device is not None and not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a name or a torch.device, not {device!r}")
    found = find_device(device)
    identity = identify(found)
    peak = peak_of(identity, precision, calibration.load(identity, precision))
    return _with_bandwidth(peak, peak_bandwidth(found, identity))


def _with_bandwidth(peak: DevicePeak, bandwidth: Bandwidth) -> DevicePeak:
    return dataclasses.replace(peak, peak_gb_per_s=bandwidth.gb_per_s, peak_gb_per_s_source=bandwidth.source)


def peak_of(identity: Identity, dtype: str, measured: Calibration | None) -> DevicePeak:
    match = table.match(identity.name, identity.units)
    if identity.type == "cpu":
        theoretical, theoretical_source = _cpu_peak(identity, dtype, measured)
    else:
        theoretical, theoretical_source = _table_peak(match, dtype)

    # A slice has its own cache and power headroom, so the whole card's measurement does not scale to it.
    whole_card = match.row if match.share == 1 else None
    mamf, mamf_source = _mamf(whole_card.mamf(dtype) if whole_card else None, measured, dtype)
    peak = DevicePeak(
        device=whole_card.name if whole_card else str(identity),
        dtype=dtype,
        theoretical_tflops=theoretical,
        theoretical_source=theoretical_source,
        mamf_tflops=mamf,
        mamf_source=mamf_source,
    )
    return _within_quota(peak, identity.units or 1, measured) if identity.type == "cpu" else peak


def _mamf(
    published: table.Measurement | None, measured: Calibration | None, dtype: str
) -> tuple[float | None, str]:
    if measured and measured.trusted and not (published and measured.method == calibration.QUICK):
        return measured.mamf_tflops, measured.source
    if published:
        note = f" ({published.note})" if published.note else ""
        return published.tflops, f"published mean, {published.source}{note}"
    if measured:
        return None, f"other work held up the {dtype} {measured.source}"
    return None, f"no {dtype} figure is published or saved for this device"


def _table_peak(match: table.Match, dtype: str) -> tuple[float | None, str]:
    row = match.row
    if row is None:
        return None, match.reason
    if dtype not in row.tflops:
        return None, f"the device table has no {dtype} peak for the {row.name}"
    source = f"device table, {row.name}, dense ({row.confidence}: {row.sources[0]})"
    if match.share != 1:
        source += f", scaled to {match.share * (row.sm_count or 0):.0f} of {row.sm_count} SMs"
    return row.tflops[dtype] * match.share, source


def _cpu_peak(identity: Identity, dtype: str, measured: Calibration | None) -> tuple[float | None, str]:
    tflops, source = cpu.estimate(identity.units or 1, dtype)
    if tflops is not None and measured:
        fastest = max(measured.burst_tflops, measured.mamf_tflops)
        if fastest > tflops:  # the reported clock is often the base clock
            return fastest, f"{source}, raised to the fastest matmul measured"
    return tflops, source


def _within_quota(peak: DevicePeak, cores: int, measured: Calibration | None) -> DevicePeak:
    """A CPU quota lets all cores run for a share of the time, so no mean can pass that share of a burst."""
    quota = cgroups.cpu_quota()
    if quota >= cores:
        return peak
    share = quota / cores
    why = f", cut to a CPU quota of {quota:g} of {cores} cores"
    if peak.theoretical_tflops:
        tflops, source = peak.theoretical_tflops * share, peak.theoretical_source + why
        peak = dataclasses.replace(peak, theoretical_tflops=tflops, theoretical_source=source)
    if measured and peak.mamf_tflops and peak.mamf_tflops > measured.burst_tflops * share:
        tflops, source = measured.burst_tflops * share, peak.mamf_source + why
        peak = dataclasses.replace(peak, mamf_tflops=tflops, mamf_source=source)
    return peak
