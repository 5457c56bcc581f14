"""Builds a matmul to time: on random data, in any precision, and without touching the process's random state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from mfu_monitor.hardware.memory import free_host_bytes
from mfu_monitor.options import check_positive
from mfu_monitor.torch_compat.matmuls import fp8_matmul, int8_matmul
from mfu_monitor.torch_compat.tf32 import allows_tf32, tf32_matmuls

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}
_WIDER_RESULTS = {"fp8": torch.bfloat16, "int8": torch.int32}

ALWAYS_AFFORDABLE = 2 * 256**3  # FLOPs. The time of anything smaller is mostly latency, and predicts nothing


class Shape(NamedTuple):
    """(M x K) @ (K x N)."""

    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @classmethod
    def checked(cls, sizes: Sequence[int]) -> Shape:
        if len(sizes) != 3:
            raise ValueError(f"a shape is (M, N, K), not {sizes!r}")
        for name, size in zip("MNK", sizes, strict=True):
            check_positive(name, size, whole=True)
        return cls(*map(int, sizes))

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@contextmanager
def exact_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Turns autocast off, and TF32 on only if it is what was asked for."""
    wanted = precision == "tf32"
    change = device.type == "cuda" and precision in ("tf32", "fp32") and allows_tf32("mm") != wanted
    with tf32_matmuls(wanted) if change else nullcontext(), torch.autocast(device.type, enabled=False):
        yield


class Matmuls:
    """Matmuls of any shape over one pool of random numbers. Zeros would draw less power, and so run too fast."""

    def __init__(self, device: torch.device, precision: str) -> None:
        if precision not in DTYPES or (precision == "tf32" and device.type != "cuda"):
            raise ValueError(f"no {precision} matmul can be measured on {device.type}")
        self._device = device
        self._precision = precision
        self._dtype = DTYPES[precision]
        is_amd_fp8 = precision == "fp8" and torch.version.hip
        if is_amd_fp8 and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName:
            self._dtype = torch.float8_e4m3fnuz
        self._wide = _WIDER_RESULTS.get(precision, self._dtype)
        self._pool: torch.Tensor | None = None

    def release(self) -> None:
        self._pool = None

    def _draw(self, size: int) -> torch.Tensor:
        device = self._device
        generator = torch.Generator(device).manual_seed(0)
        if self._precision == "int8":
            return torch.randint(-127, 128, (size,), dtype=self._dtype, device=device, generator=generator)
        return torch.randn(size, dtype=self._wide, device=device, generator=generator).to(self._dtype)

    def of(self, shape: Shape) -> Callable[[], object]:
        m, n, k = shape
        second = -(-m * k // 256) * 256  # aligned as a tensor of its own would be
        size = second + n * k
        need = (3 * size + m * n) * self._wide.itemsize
        if need >= 2**62 or (self._device.type == "cpu" and need > free_host_bytes()):
            raise MemoryError
        if self._pool is None or len(self._pool) < size:
            self.release()
            self._pool = self._draw(size)
        # The layout of a Linear layer, and the only one that FP8 takes.
        a, b = self._pool[: m * k].view(m, k), self._pool[second:size].view(n, k).t()
        out = torch.empty(m, n, dtype=self._wide, device=self._device)
        if self._precision == "int8":
            return int8_matmul(a, b, out)
        if self._precision == "fp8":
            return fp8_matmul(a, b, out)
        return lambda: torch.mm(a, b, out=out)


def random_matmul(shape: Shape, device: torch.device, precision: str) -> Callable[[], object]:
    return Matmuls(device, precision).of(shape)
