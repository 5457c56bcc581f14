"""What an operator's formula is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops.internals import FakeTensor


class Cost(NamedTuple):
    flops: float
    kept: float | None = 1.0  # the share of pairs that an attention mask keeps; None if it was not read


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    out: Any
    may_read: bool  # reading a value waits for the device, which CUDA-graph capture forbids
    read_masks: bool

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of these arguments that was given: back ends name the same thing differently."""
        return next((self.named[name] for name in names if self.named.get(name) is not None), default)

    def can_read(self, tensor: torch.Tensor) -> bool:
        return self.may_read and not isinstance(tensor, FakeTensor) and not tensor.is_meta


Formula = Callable[[Call], float | Cost]

FORMULAS: dict[str, Formula] = {}


def formula(*names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            if qualified in FORMULAS:
                raise ValueError(f"{qualified} has two formulas")
            FORMULAS[qualified] = function
        return function

    return register
