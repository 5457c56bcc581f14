"""A formula is a function from one call of a kernel to its FLOPs. The tables here hold those that we ship."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops.count import Executed
from mfu_monitor.torch_compat.internals import FakeTensor


class Cost(NamedTuple):
    flops: float
    kept: float | None = 1.0  # the share of pairs that an attention mask keeps; None if it was not read
    recomputed: float = 0.0  # further FLOPs that the kernel runs and the model does not need
    precision: str = ""  # if the operands' dtypes do not tell it
    executed: Executed = Executed()


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    out: Any  # an operator's result; a function's formula is applied before the call
    may_read: bool  # reading a value waits for the device, which CUDA-graph capture forbids
    read_masks: bool

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of these arguments that was given: back ends name the same thing differently."""
        return next((self.named[name] for name in names if self.named.get(name) is not None), default)

    def can_read(self, tensor: torch.Tensor) -> bool:
        return self.may_read and has_values(tensor)


Formula = Callable[[Call], float | Cost]


class FunctionFormulas(NamedTuple):
    """An autograd function's formulas. Both get the arguments of its forward, and cover all that runs inside it."""

    forward: Formula
    backward: Formula


class PlainFunction(NamedTuple):
    package: str  # each of its modules that has the name is patched, as they import it from each other
    name: str
    formula: Formula
    parameters: tuple[str, ...] = ()  # of a C++ function, which has no signature


FORMULAS: dict[str, Formula] = {}  # by operator
AUTOGRAD_FORMULAS: dict[str, FunctionFormulas] = {}  # by a glob of the class's dotted name
PLAIN_FUNCTIONS: list[PlainFunction] = []
# Globs of the autograd functions and operators whose kernels are out of sight, but multiply no matrices.
NO_PRODUCTS: list[str] = []


def formula(*names: str) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            if qualified in FORMULAS:
                raise ValueError(f"{qualified} has two formulas")
            FORMULAS[qualified] = function
        return function

    return register


def has_values(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and not tensor.is_meta


def trains(*tensors: torch.Tensor | None) -> bool:
    """Whether any of them needs a gradient."""
    return count_trained(*tensors) > 0


def count_trained(*tensors: torch.Tensor | None) -> int:
    """A product's backward costs its forward once for each operand that needs a gradient."""
    return sum(1 for tensor in tensors if tensor is not None and tensor.requires_grad)
