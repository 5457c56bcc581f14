"""The arithmetic of `mfu-monitor flops`, which runs nothing: tokens/s x FLOPs per token = MFU x peak x devices."""

from __future__ import annotations

from typing import Any


def known_peaks(device: str | None, dtype: str, peak_tflops: float | None) -> dict[str, Any]:
    """Returns one device's peaks and their sources. A figure that is not known is left out."""
    found: dict[str, Any] = {}
    if device is not None:
        from mfu_monitor.hardware.peaks import device_peak  # it imports torch

        peak = device_peak(device, dtype)
        if peak.theoretical_tflops is None and peak_tflops is None:
            raise ValueError(f"{peak.theoretical_source}; see `mfu-monitor devices`, or give --peak-tflops")
        found = {"device": peak.device, "dtype": peak.dtype}
        found |= {"peak_tflops": peak.theoretical_tflops, "peak_source": peak.theoretical_source}
        found |= {"mamf_tflops": peak.mamf_tflops, "mamf_source": peak.mamf_source}
    if peak_tflops is not None:
        found |= {"peak_tflops": peak_tflops, "peak_source": "given by --peak-tflops"}
        found.setdefault("mamf_source", "it needs --device")
    return {key: value for key, value in found.items() if value is not None}


def project(
    known: dict[str, Any],
    devices: int,
    unit: str,
    rate: float | None,
    mfu: float | None,
    budget: float | None,
) -> dict[str, Any]:
    """Solves for the MFU or the throughput, and the time. `known` has the count and `known_peaks`.

    `rate` and `budget` are in the `unit`, which is "token" or "sample".
    """
    per_unit = known[f"flops_per_{unit}"]
    if mfu is not None:
        rate = mfu * known["peak_tflops"] * 1e12 * devices / per_unit
    if rate is None:
        return {}
    result = {f"{unit}s_per_s": rate}
    if "peak_tflops" in known:
        tflops = rate * per_unit / devices / 1e12
        result |= {"device_count": devices, "tflops": tflops, "mfu": mfu or tflops / known["peak_tflops"]}
        if "mamf_tflops" in known:
            result["mamfu"] = tflops / known["mamf_tflops"]
    if budget is not None:
        result |= {f"{unit}s": budget, "total_flops": budget * per_unit, "time_s": budget / rate}
    return result


def priced(projected: dict[str, Any], devices: int, unit: str, price: float) -> dict[str, Any]:
    """Returns what the throughput and the time that `project` found cost."""
    from mfu_monitor.report.cost import HOUR_S, per_million  # it imports NumPy

    result = {"price": price, "device_count": devices}
    result[f"cost_per_million_{unit}s"] = per_million(price, projected[f"{unit}s_per_s"] / devices)
    if "time_s" in projected:
        result["cost"] = price * devices * projected["time_s"] / HOUR_S
    return result
