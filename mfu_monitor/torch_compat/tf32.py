"""Reads and sets the TF32 switches, which differ between versions of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def allows_tf32(name: str) -> bool:
    """Whether the operator of this name may multiply fp32 operands in TF32."""
    backend: Any = torch.backends.cuda.matmul
    kind = next((kind for kind in ("conv", "rnn") if kind in name), None)
    if not hasattr(backend, "fp32_precision"):  # where it exists, reading `allow_tf32` can raise
        return (torch.backends.cudnn if kind else backend).allow_tf32
    return (getattr(torch.backends.cudnn, kind) if kind else backend).fp32_precision == "tf32"


@contextmanager
def tf32_matmuls(allowed: bool) -> Iterator[None]:
    """Sets the switch for matmuls, and puts it back afterwards."""
    matmul = torch.backends.cuda.matmul
    write: Callable[[str], None]
    if hasattr(matmul, "fp32_precision"):
        write = partial(setattr, matmul, "fp32_precision")
        before = matmul.fp32_precision
        write("tf32" if allowed else "ieee")
    else:  # `allow_tf32` would put "medium" back as "high"
        write = torch.set_float32_matmul_precision
        before = torch.get_float32_matmul_precision()
        write("high" if allowed else "highest")
    try:
        yield
    finally:
        write(before)


@contextmanager
def tf32_switched(backend: Any, allowed: bool) -> Iterator[None]:
    """Flips `allow_tf32` of `torch.backends.cudnn` or `.cuda.matmul`, as a script would. The compiler reads it."""
    parts = []  # with the finer settings of newer versions
    if hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        parts = [backend.conv, backend.rnn] if backend is torch.backends.cudnn else [backend]
    precisions = [part.fp32_precision for part in parts]
    backend.allow_tf32 = allowed
    try:
        yield
    finally:
        backend.allow_tf32 = not allowed
        for part, precision in zip(parts, precisions, strict=True):
            part.fp32_precision = precision
