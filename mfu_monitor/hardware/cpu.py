"""A CPU's peak, estimated from its cores, clock and vector width."""

from __future__ import annotations

import platform
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from mfu_monitor.safety.interrupts import ours


@dataclass(frozen=True, kw_only=True)
class Processor:
    name: str
    cores: int  # physical ones that this process may use
    ghz: float | None
    flags: frozenset[str]
    half_rate_avx512: bool = False  # Zen 4 runs 512-bit vectors on 256-bit units

    def flops_per_cycle(self, dtype: str) -> int | None:
        """A core does 2 FLOPs in each vector lane of two fused multiply-add units, or of four on Arm."""
        if "avx512f" in self.flags and not self.half_rate_avx512:
            fp32 = 64
        elif self.flags & {"avx2", "asimd"}:
            fp32 = 32
        else:
            fp32 = 16 if "avx" in self.flags else 8
        if dtype in ("bf16", "fp16") and f"amx_{dtype}" in self.flags:
            return 1024
        # Without units of their own, 16-bit operands are widened to fp32.
        return {
            "fp64": fp32 // 2,
            "fp32": fp32,
            "bf16": fp32 * 2 if self.flags & {"avx512_bf16", "bf16"} else fp32,
            "fp16": fp32 * 2 if self.flags & {"avx512_fp16", "asimdhp"} else fp32,
        }.get(dtype)


def _cpuinfo() -> dict[str, str]:
    try:
        if sys.platform == "darwin":  # where `platform.processor` says only "arm"
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return {"model name": subprocess.run(command, capture_output=True, text=True).stdout.strip()}
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except ours(OSError):
        return {}
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _ghz() -> float | None:
    try:
        clock = psutil.cpu_freq()
    except ours(OSError, RuntimeError, NotImplementedError, AttributeError):
        return None
    mhz = max(clock.max, clock.current) if clock else 0
    return round(mhz / 1000, 1) if mhz > 100 else None


def _widest_vectors() -> str:
    """The one flag that can be told outside Linux."""
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "asimd"
    return {"AVX512": "avx512f", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "")


@cache
def processor() -> Processor:
    info = _cpuinfo()
    flags = (info.get("flags") or info.get("Features") or "").split() or [_widest_vectors()]
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(psutil.Process, "cpu_affinity"):
        cores = min(cores, len(psutil.Process().cpu_affinity() or range(cores)))
    return Processor(
        name=info.get("model name") or platform.processor() or platform.machine() or "CPU",
        cores=cores,
        ghz=_ghz(),
        flags=frozenset(flags),
        half_rate_avx512=info.get("vendor_id") == "AuthenticAMD" and info.get("cpu family") == "25",
    )


def estimate(cores: int, dtype: str) -> tuple[float | None, str]:
    """TFLOP/s on `cores` cores, and how it was worked out or why it cannot be."""
    cpu = processor()
    per_cycle = cpu.flops_per_cycle(dtype)
    if per_cycle is None:
        return None, f"there is no estimate of a CPU's {dtype} peak"
    if cpu.ghz is None:
        return None, "this CPU does not report its clock"
    source = (
        f"estimate: {cores} core{'' if cores == 1 else 's'} x {cpu.ghz} GHz x {per_cycle} FLOPs per cycle"
    )
    return cores * cpu.ghz * per_cycle / 1000, source
