"""One matmul on random data, in any precision, that disturbs nothing else in the process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "fp8": torch.float8_e4m3fn,
}


class Shape(NamedTuple):
    """(M x K) @ (K x N)."""

    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@contextmanager
def exact_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Autocast off, and TF32 on only if it is what was asked for."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    change = (
        device.type == "cuda"
        and precision in ("tf32", "fp32")
        and (before == "tf32") != (precision == "tf32")
    )
    try:
        if change:
            matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if change:
            matmul.fp32_precision = before


def random_matmul(shape: Shape, device: torch.device, precision: str) -> Callable[[], object]:
    """Zeros would draw less power and run faster than training data does."""
    if precision not in DTYPES:
        raise ValueError(f"a matmul in {precision} cannot be measured")
    dtype = DTYPES[precision]
    if (
        precision == "fp8"
        and torch.version.hip
        and "gfx94" in torch.cuda.get_device_properties(device).gcnArchName
    ):
        dtype = torch.float8_e4m3fnuz
    wide = torch.bfloat16 if precision == "fp8" else dtype
    generator = torch.Generator(device).manual_seed(0)

    def draw(rows: int) -> torch.Tensor:
        return torch.randn(rows, shape.k, dtype=wide, device=device, generator=generator).to(dtype)

    a, b = draw(shape.m), draw(shape.n).t()  # the layout of a Linear layer, and the only one that FP8 takes
    out = torch.empty(shape.m, shape.n, dtype=wide, device=device)
    if precision == "fp8":
        one = torch.ones((), dtype=torch.float32, device=device)
        return lambda: torch._scaled_mm(a, b, one, one, out_dtype=wide, out=out)
    return lambda: torch.mm(a, b, out=out)
