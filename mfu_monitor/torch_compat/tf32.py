"""Reads the TF32 switches, which differ between versions of torch."""

from __future__ import annotations

from typing import Any

import torch


def allows_tf32(name: str) -> bool:
    """Whether the operator of this name may multiply fp32 operands in TF32."""
    backend: Any = torch.backends.cuda.matmul
    kind = next((kind for kind in ("conv", "rnn") if kind in name), None)
    if not hasattr(backend, "fp32_precision"):  # where it exists, reading `allow_tf32` can raise
        return (torch.backends.cudnn if kind else backend).allow_tf32
    return (getattr(torch.backends.cudnn, kind) if kind else backend).fp32_precision == "tf32"
