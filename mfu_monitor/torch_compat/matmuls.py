"""The matrix products that torch offers only under private names. Each is bound to its operands, ready to be timed."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def int8_matmul(a: Tensor, b: Tensor, out: Tensor) -> Callable[[], object]:
    return lambda: torch._int_mm(a, b, out=out)


def fp8_matmul(a: Tensor, b: Tensor, out: Tensor) -> Callable[[], object]:
    one = torch.ones((), dtype=torch.float32, device=out.device)
    return lambda: torch._scaled_mm(a, b, one, one, out_dtype=out.dtype, out=out)


def has_grouped_matmul() -> bool:
    return hasattr(torch, "_grouped_mm")


def grouped_matmul(rows: Tensor, weights: Tensor, group_ends: Tensor) -> Callable[[], object]:
    return lambda: torch._grouped_mm(rows, weights, offs=group_ends)
