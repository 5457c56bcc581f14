"""Works out the bytes that an operator moves to and from memory, from the inputs that the profiler recorded.

The figure is the least that the call needs: each input read once, and each result written once. A kernel may move more,
as a norm does that passes over its input twice, or find its input in a cache. A trace has no results, so their sizes
come from the rules here. An operator without a rule has no figure.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from mfu_monitor.explain.trace import Operator

_ITEM_BYTES = {
    name: size
    for size, names in {
        1: ("bool", "signed char", "unsigned char", "c10::Float8_e4m3fn", "c10::Float8_e5m2"),
        2: ("c10::Half", "c10::BFloat16", "short int"),
        4: ("float", "int"),
        8: ("double", "long int", "long", "c10::complex<float>"),
    }.items()
    for name in names
}
_COMPARISONS = {
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "isnan",
    "isinf",
    "logical_and",
    "logical_or",
    "logical_not",
}


class _Tensor(NamedTuple):
    shape: Sequence[int]
    item_bytes: int
    stored: int  # the bytes that it takes in memory, where a side that is broadcast takes none

    @property
    def dense(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class _Call(NamedTuple):
    name: str  # without "aten::"
    tensors: list[_Tensor]
    values: list[str]  # of all arguments, as the profiler writes them

    @property
    def read(self) -> int:
        return sum(tensor.stored for tensor in self.tensors)

    def value(self, position: int) -> Any:
        return ast.literal_eval(self.values[position] or "None")


_Rule = Callable[[_Call], float | None]
_RULES: dict[str, _Rule] = {}


def bytes_moved(operator: Operator) -> float | None:
    """Returns the bytes that one call reads and writes, or None if the trace does not tell."""
    rule = _rule_for(operator.name)
    if rule is None or "Input Dims" not in operator.args:
        return None
    if rule is _pointwise and any(_rule_for(child.name) is _pointwise for child in operator.children):
        return 0.0  # it only passes the work on, as `relu` does to `clamp_min`
    try:
        name = operator.name.removeprefix("aten::")
        call = _Call(name, _tensors(operator.args), operator.args.get("Concrete Inputs", []))
        return rule(call) if call.tensors else None
    except (LookupError, TypeError, ValueError, SyntaxError, ZeroDivisionError):
        return None  # another overload, or an argument that was not recorded


def input_bytes(operator: Operator) -> float:
    return sum(tensor.dense for tensor in _tensors(operator.args)) if "Input Dims" in operator.args else 0.0


def _tensors(args: dict[str, Any]) -> list[_Tensor]:
    found = []
    all_strides = args.get("Input Strides") or [[] for _ in args["Input Dims"]]
    for shape, kind, strides in zip(args["Input Dims"], args["Input type"], all_strides, strict=True):
        if size := _ITEM_BYTES.get(kind):
            sides = [side for side, stride in itertools.zip_longest(shape, strides) if stride != 0]
            found.append(_Tensor(shape, size, math.prod(sides) * size))
    return found


@cache
def _rule_for(name: str) -> _Rule | None:
    if name.startswith("triton_"):  # compiled code, whose results are among its arguments
        return None if "embedding" in name or "nll_loss_forward" in name else _read_only
    namespace, _, short = name.partition("::")
    if namespace != "aten":
        return None
    if short in _RULES:
        return _RULES[short]
    if short.startswith("_scaled_dot_product_"):
        return _attention
    packet = getattr(torch.ops.aten, short, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_pointwise = short != "clone" and any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return _pointwise if is_pointwise else None  # `clone` calls `copy_`


def _rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule("masked_fill_ threshold_backward gelu gelu_backward silu_backward")
def _pointwise(call: _Call) -> float:
    if call.name.endswith("_"):
        return call.read + call.tensors[0].dense
    sides = itertools.zip_longest(*(reversed(tensor.shape) for tensor in call.tensors), fillvalue=1)
    # The result has the widest type, on which a single number has no say.
    widest = max(tensor.item_bytes for tensor in [t for t in call.tensors if t.shape] or call.tensors)
    return call.read + math.prod(map(max, sides)) * (1 if call.name in _COMPARISONS else widest)


@_rule("copy_ linalg_vector_norm norm amax amin max min argmax any all topk nonzero")
@_rule("fill_ zero_ bernoulli_ normal_ uniform_")
def _read_only(call: _Call) -> float:
    """The result is among the arguments, or too small to matter."""
    return call.read


@_rule("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum roll flip tril triu")
@_rule(
    "native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _fused_rms_norm"
)
@_rule("native_layer_norm_backward native_group_norm_backward native_batch_norm_backward")
@_rule(
    "cudnn_batch_norm_backward miopen_batch_norm_backward _fused_rms_norm_backward native_dropout_backward"
)
def _like_its_input(call: _Call) -> float:
    return call.read + call.tensors[0].dense


@_rule("native_dropout")
def _dropout(call: _Call) -> float:
    """It also writes a mask, of one byte for each element."""
    return call.read + call.tensors[0].dense + math.prod(call.tensors[0].shape)


@_rule("sum mean")
def _reduction(call: _Call) -> float:
    source = call.tensors[0]
    dims = call.value(1) if len(call.values) > 2 else None
    return source.stored + source.dense / math.prod(
        source.shape[dim] for dim in dims or range(len(source.shape))
    )


@_rule("gather")
def _gather(call: _Call) -> float:
    source, index = call.tensors[:2]
    return index.stored + 2 * math.prod(index.shape) * source.item_bytes


@_rule("index_select")
def _index_select(call: _Call) -> float:
    source, index = call.tensors[:2]
    return index.stored + 2 * math.prod(index.shape) * source.dense / source.shape[call.value(1)]


@_rule("mm bmm addmm addmm_ baddbmm _addmm_activation")
def _product(call: _Call) -> float:
    a, b = call.tensors[1:3] if "add" in call.name else call.tensors[:2]
    bias = call.tensors[0].stored if "add" in call.name else 0
    return bias + a.stored + b.stored + math.prod(a.shape[:-1]) * b.shape[-1] * a.item_bytes


@_rule("_grouped_mm")
def _grouped_product(call: _Call) -> float:
    a, b = call.tensors[:2]
    # Two matrices are cut along the side that they share, and each group then has a result of its own.
    groups = call.tensors[2].shape[0] if len(a.shape) == len(b.shape) == 2 else 1
    rows = math.prod(a.shape[:-1]) if len(b.shape) == 3 else a.shape[-2]
    return call.read + groups * rows * b.shape[-1] * a.item_bytes


@_rule("convolution")
def _convolution(call: _Call) -> float | None:
    source, weight = call.tensors[:2]
    stride, padding, dilation, transposed = map(call.value, (3, 4, 5, 6))
    if transposed:
        return None
    positions = 1
    for axis, (side, kernel) in enumerate(zip(source.shape[2:], weight.shape[2:], strict=True)):
        step, pad, spread = (values[axis % len(values)] for values in (stride, padding, dilation))
        positions *= (side + 2 * pad - spread * (kernel - 1) - 1) // step + 1
    return call.read + source.shape[0] * weight.shape[0] * positions * source.item_bytes


@_rule("convolution_backward")
def _convolution_backward(call: _Call) -> float:
    """The input's gradient reads the weight and is as large as the input. The weight's is the other way round."""
    gradient, source, weight = call.tensors[:3]
    return gradient.stored + sum(call.value(-1)[:2]) * (source.dense + weight.dense)


def _attention(call: _Call) -> float:
    """Forward writes a result like the queries. Backward writes the gradients of queries, keys and values."""
    written = call.tensors[1:4] if call.name.endswith("backward") else call.tensors[:1]
    return call.read + sum(tensor.dense for tensor in written)
