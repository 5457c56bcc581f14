"""Finds an operator's formula: the user's, then ours, then one registered with torch."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import flop_counter

from mfu_monitor.flops import attention, internals, products, recurrent  # noqa: F401  (they register formulas)
from mfu_monitor.flops.calls import FORMULAS, Call, Formula
from mfu_monitor.precisions import allows_tf32, precision_name

_USER_FORMULAS: dict[str, Formula] = {}

_HEAVY = re.compile(
    r"(^|_)(b?mm|addmm|spmm)(_|$)|matmul|gemm|conv(?!ert)|(?<!bi)(?<!tri)(?<!upsample_)linear|attention|attn|flash"
    r"|rnn|lstm|gru(_|$)|scan|expert|(^|_)moe"
)
_LIGHT = re.compile(
    r"norm|rope|rotary|dropout|softmax|entropy|loss|[gs]elu|relu|silu|glu|embed|quant|cast|permute|scatter|gather"
    r"|reduce|roi_|nms|adam|copy|view"
)
_HOUSEKEEPING = re.compile(r"_cell|flatten_weight|reorder|pack_|_search|combination|_choice|dropout_state")
_NO_ARITHMETIC = re.compile(r"_?c10d.*|_dtensor|fsdp|profiler|prims?|inductor.*|debugprims|streams")
_SUBGRAPHS = {"cond", "while_loop", "while_loop_stack_output", "scan", "map_impl", "invoke_subgraph"}


def register_flops(operator: Any, formula: Callable[..., float]) -> None:
    """Give an operator a FLOP formula, or replace the one it has.

    Args:
        operator: Such as `torch.ops.mylib.my_op`, a `torch.library.custom_op` function, or "mylib::my_op".
        formula: Called with the operator's own arguments; returns its FLOPs, at 2 per multiply-add.
    """
    if not callable(formula):
        raise TypeError(f"formula must be a function of the operator's arguments, not {formula!r}")
    try:
        name = operator if isinstance(operator, str) else internals.operator_name(operator)
    except AttributeError:
        raise TypeError(
            f"{operator!r} is not a torch operator: wrap it with torch.library.custom_op"
        ) from None
    if "::" not in name:
        raise ValueError(f"an operator's name has the form 'namespace::name', not {name!r}")
    _USER_FORMULAS[name] = lambda call: float(formula(*call.args, **call.kwargs))


def find(operator: Any, name: str) -> Formula | None:
    if known := _USER_FORMULAS.get(name) or FORMULAS.get(name):
        return known
    theirs = flop_counter.flop_registry.get(getattr(operator, "overloadpacket", operator))
    if theirs is None:
        return None

    def apply(call: Call) -> float:
        return float(theirs(*call.args, **call.kwargs, out_val=call.out))

    return apply


def sounds_heavy(name: str) -> bool:
    return bool(_HEAVY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def sounds_light(name: str) -> bool:
    return bool(_LIGHT.search(name.lower()))


def may_be_heavy(name: str) -> bool:
    """For an operator without a formula, by its name alone."""
    namespace, _, short = name.partition("::")
    if namespace == "higher_order":
        return short in _SUBGRAPHS
    if namespace == "aten":
        return sounds_heavy(short) and not _HOUSEKEEPING.search(short)
    return not _NO_ARITHMETIC.fullmatch(namespace) and (sounds_heavy(short) or not sounds_light(short))


def is_heavy(name: str, tensors: list[torch.Tensor]) -> bool:
    """An unknown kernel is taken for a product if its name says so or it is given two matrices."""
    return (
        name.startswith("higher_order::")
        or sounds_heavy(name.partition("::")[2])
        or sum(t.ndim > 1 for t in tensors) > 1
    )


def precision_of(name: str, operand: torch.Tensor) -> str:
    """The arithmetic that the operator ran in, from its first matrix operand."""
    dtype = operand.dtype.to_real() if operand.is_complex() else operand.dtype
    if not dtype.is_floating_point:
        return "int8" if dtype in (torch.int8, torch.uint8) else "fp32"
    if dtype != torch.float32 or operand.device.type != "cuda" or re.search("attention|attn", name):
        return precision_name(dtype)
    return "tf32" if allows_tf32(name) and _has_tf32(operand.device) else "fp32"


def fp32_matmul_precision(device: torch.device) -> str:
    """Either "tf32" or "fp32", by the present settings."""
    return precision_of("aten::mm", torch.empty(0, dtype=torch.float32, device=device))


def _has_tf32(device: torch.device) -> bool:
    details = torch.cuda.get_device_properties(device)
    return "gfx94" in details.gcnArchName if torch.version.hip else details.major >= 8
