"""Published training runs, and the ones that are nearest to a user's run.

Their authors count attention in different ways, which moves an MFU by up to half. So published.json holds each run's
sizes and tokens/s and no MFU, and that is worked out here as the monitor would have counted it. For one token:

    weights     6 x (the matrices of the blocks and the head)     2 forward and 4 backward for each entry
    attention   12 x layers x width x sequence                    every query-key pair, or (sequence + 1) / 2 of them

All are of one kind: a dense decoder with all weights trained, in 16 or 8 bits, on A100s or H100s.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache
from importlib import resources

import msgspec

# Dense TFLOP/s, as in hardware/devices.json.
PEAKS = {("A100", "bf16"): 312.0, ("H100", "bf16"): 989.4, ("H100", "fp8"): 1978.9}
_SAME_CHIP = {"A100": re.compile(r"\bA[18]00\b"), "H100": re.compile(r"\bG?H[128]00\b")}

_SHOWN = 3
_REACH = 8  # the factor by which a comparable run's FLOPs a token may differ
# Distances are in doublings of those FLOPs. Doubling the sequence or the GPUs, and another GPU, count as so many.
_SEQUENCE, _GPUS, _OTHER_GPU = 0.5, 0.1, 2.0


@dataclass(frozen=True, kw_only=True)
class PublishedRun:
    model: str
    trainer: str
    how: str = ""
    gpu: str
    gpus: int
    dtype: str
    layers: int
    width: int
    kv_width: int
    mlp_width: int
    mlp_matrices: int
    vocabulary: int
    sequence: int
    tokens_per_gpu_s: float
    source: str
    note: str = ""

    def _flops(self, attention: str) -> tuple[float, float]:
        """Returns a token's FLOPs in the blocks' matrices, and in attention and the head, which stay in 16 bits."""
        block = self.width * (2 * self.width + 2 * self.kv_width + self.mlp_matrices * self.mlp_width)
        keys = self.sequence if attention == "full" else (self.sequence + 1) / 2
        return (
            6 * self.layers * block,
            12 * self.layers * self.width * keys + 6 * self.width * self.vocabulary,
        )

    def flops_per_token(self, attention: str) -> float:
        return sum(self._flops(attention))

    def mfu(self, attention: str) -> float:
        matrices, rest = self._flops(attention)
        ideal_s = (matrices / PEAKS[self.gpu, self.dtype] + rest / PEAKS[self.gpu, "bf16"]) / 1e12
        return ideal_s * self.tokens_per_gpu_s

    def __str__(self) -> str:
        how = "".join(f", {each}" for each in (self.how, self.dtype) if each not in ("", "bf16"))
        return f"{self.model} by {self.trainer}, {self.gpus:,} x {self.gpu}, {self.sequence:,} tokens{how}"


@cache
def published_runs() -> tuple[PublishedRun, ...]:
    file = resources.files(__package__) / "published.json"
    return msgspec.json.decode(file.read_bytes(), type=tuple[PublishedRun, ...])


def chip_of(device: str) -> str:
    """Returns the published runs' name for the GPUs with this one's chip, or "" if none ran on such."""
    return next((gpu for gpu, pattern in _SAME_CHIP.items() if pattern.search(device)), "")


@dataclass(frozen=True, kw_only=True)
class Training:
    """The user's, as far as it decides which published runs are near."""

    flops_per_token: float
    sequence: float
    device: str
    devices: int
    dtype: str
    attention: str

    def times_as_large(self, run: PublishedRun) -> float:
        return run.flops_per_token(self.attention) / self.flops_per_token

    def _distance(self, run: PublishedRun) -> float:
        ratios = self.times_as_large(run), run.sequence / self.sequence, run.gpus / self.devices
        size, sequence, gpus = (abs(math.log2(ratio)) for ratio in ratios)
        return (
            size
            + _SEQUENCE * sequence
            + _GPUS * gpus
            + (0 if run.gpu == chip_of(self.device) else _OTHER_GPU)
        )

    def nearest(self) -> list[PublishedRun]:
        runs = (run for run in published_runs() if run.dtype == self.dtype)
        comparable = [run for run in runs if 1 / _REACH <= self.times_as_large(run) <= _REACH]
        return sorted(comparable, key=self._distance)[:_SHOWN]
