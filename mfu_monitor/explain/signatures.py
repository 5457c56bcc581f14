"""Works out an operator's shape, precision and FLOPs from the inputs that the profiler recorded.

The inputs are made again as meta tensors, so the formulas that count a step's FLOPs serve here too.
"""

from __future__ import annotations

import ast
import math
from typing import Any, NamedTuple

import torch

from mfu_monitor.explain.capture import Recording
from mfu_monitor.explain.trace import Operator
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import FORMULAS, Call, Cost
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat import internals

_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "c10::Float8_e4m3fn": torch.float8_e4m3fn,
    "c10::Float8_e5m2": torch.float8_e5m2,
    "signed char": torch.int8,
    "int": torch.int32,
    "long int": torch.int64,
    "bool": torch.bool,
}
# The position of the first factor.
_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::_scaled_mm": 0, "aten::_int_mm": 0}
_PRODUCTS |= dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::_addmm_activation"), 1)


class Product(NamedTuple):
    """`batch` times (M x K) @ (K x N)."""

    batch: int
    m: int
    n: int
    k: int
    precision: str
    transposed: tuple[bool, bool]  # of each factor: it decides which side must be aligned

    @property
    def sides(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    def __str__(self) -> str:
        sides = f"{self.m} x {self.n} x {self.k}"
        return f"{self.batch} of {sides}" if self.batch > 1 else sides


class Signature(NamedTuple):
    shape: str = ""
    precision: str = ""
    flops: float = 0.0  # 0 if they are not known
    product: Product | None = None


def has_formula(name: str) -> bool:
    return name in FORMULAS and name not in ("aten::linear", "aten::matmul")  # which call another product


def shapes_of(operator: Operator) -> list[list[int]]:
    """Returns the shapes of the inputs that are single tensors."""
    return [dims for dims in operator.args.get("Input Dims", ()) if dims and isinstance(dims[0], int)]


def element_bytes(operator: Operator) -> int:
    """Returns the size of an element of the first input, or 0 if it is not known."""
    dtype = _DTYPES.get((operator.args.get("Input type") or [""])[0])
    return dtype.itemsize if dtype else 0


class Signatures:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[str, Signature] = {}

    def of(self, operator: Operator) -> Signature:
        inputs = [
            operator.args.get(k) for k in ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
        ]
        key = f"{operator.name}{inputs}"
        if key not in self._known:
            try:
                self._known[key] = self._read(operator.name, _arguments(*inputs))
            except ours():  # a trace does not record all that every formula needs; the time still counts
                self._known[key] = Signature()
        return self._known[key]

    def _read(self, name: str, args: tuple[Any, ...]) -> Signature:
        first = _PRODUCTS.get(name, 0)
        a, b = [value for value in args[first:] if isinstance(value, torch.Tensor)][:2]
        precision = registry.precision_of(name, a)
        if name in _PRODUCTS and precision == "fp32" and self._recording.tf32:
            precision = "tf32"
        namespace, _, short = name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), short)
        forward_convolution = "convolution" in name and "backward" not in name
        out = packet(*args) if forward_convolution else None
        named = internals.bind(packet.default, args, {})
        cost = FORMULAS[name](Call(args, {}, named, out, may_read=False, read_masks=False))
        flops, kept = (cost.flops, cost.kept) if isinstance(cost, Cost) else (cost, None)
        if kept is not None and self._recording.attention == "masked":
            flops *= kept
        if name not in _PRODUCTS:
            factors = args[1:3] if short.startswith("convolution_backward") else (a, b)
            sides = ["x".join(map(str, factor.shape)) for factor in factors]
            return Signature(
                f"{short.replace('convolution', 'conv')} {sides[0]}, {sides[1]}", precision, flops
            )
        transposed = a.stride(-1) != 1, b.stride(-1) != 1
        product = Product(
            math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1], precision, transposed
        )
        return Signature(str(product), precision, flops, product)


def _arguments(dims: Any, types: Any, strides: Any, values: Any) -> tuple[Any, ...]:
    """Makes the inputs again, with tensors that hold no memory."""
    args: list[Any] = []
    for index, (shape, kind) in enumerate(zip(dims, types, strict=True)):
        if kind not in _DTYPES:
            args.append(_literal(values[index]) if values else None)
        elif strides and len(strides[index]) == len(shape):
            args.append(torch.empty_strided(shape, strides[index], dtype=_DTYPES[kind], device="meta"))
        else:
            args.append(torch.empty(shape, dtype=_DTYPES[kind], device="meta"))
    return tuple(args)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return None
