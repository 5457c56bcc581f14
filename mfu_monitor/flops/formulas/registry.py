"""Finds the formula of an operator or an autograd function: the user's, then ours, then one registered with torch."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from mfu_monitor.flops.count import Entry
from mfu_monitor.flops.formulas import attention, calls, libraries, products, recurrent  # noqa: F401  (they register)
from mfu_monitor.flops.formulas.calls import Call, Cost, Formula, FunctionFormulas
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.schema.records import RECOMPUTE
from mfu_monitor.torch_compat import internals
from mfu_monitor.torch_compat.tf32 import allows_tf32

_USER_FORMULAS: dict[str, Formula] = {}
_USER_FUNCTIONS: dict[type | str, FunctionFormulas] = {}

# The plain products of two matrices, or of two stacks of them, and the argument at which those begin.
MATRIX_PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}

_OPERATOR = re.compile(r"(?:torch\.ops\.(\w+)\.|(\w+)::)(\w+)(?:\.\w+)?")  # overloads share a formula
_HEAVY = re.compile(
    r"(^|_)(b?mm|addmm|spmm)(_|$)|matmul|gemm|conv(?!ert)|(?<!bi)(?<!tri)(?<!upsample_)linear|attention|attn|flash"
    r"|rnn|lstm|gru(_|$)|scan|expert|(^|_)moe"
)
_HOUSEKEEPING = re.compile(r"_cell|flatten_weight|reorder|pack_|_search|combination|_choice|dropout_state")
_NO_ARITHMETIC = re.compile(r"_?c10d.*|_dtensor|fsdp|profiler|prims?|inductor.*|debugprims|streams|deepspeed")
calls.NO_PRODUCTS += ["torchvision::*roi_*", "torchvision::nms"]


def register_flops(
    operator: Any, formula: Callable[..., float], *, backward: Callable[..., float] | None = None
) -> None:
    """Give an operator or an autograd function a FLOP formula, or replace the one it has.

    Args:
        operator: Such as `torch.ops.mylib.my_op`, a `torch.library.custom_op` function, or "mylib::my_op". Or a
            `torch.autograd.Function`, or its dotted name, such as "mylib.ops.MyFunction", which is not imported.
        formula: Called with the operator's own arguments, or those of the function's `apply`. It returns the FLOPs of
            that call, at 2 per multiply-add. Nothing that runs inside the call is counted beside it.
        backward: The same for an autograd function's backward pass. By default that is twice the forward. With
            several matrices among the arguments, it is once for each that needs a gradient, and twice at most.
    """
    for name, given in (("formula", formula), ("backward", formula if backward is None else backward)):
        if not callable(given):
            raise TypeError(f"{name} must be a function of the operator's arguments, not {given!r}")
    target = _target(operator)
    forward = _applied(formula)
    if isinstance(target, str) and "::" in target:
        if backward is not None:
            raise TypeError(
                "backward= is for an autograd function: give the backward operator a formula of its own"
            )
        _USER_FORMULAS[target] = forward
    else:
        _USER_FUNCTIONS.pop(target, None)  # the latest wins, and a function may go by several names
        _USER_FUNCTIONS[target] = FunctionFormulas(
            forward, _applied(backward) if backward else lambda call: _gradient_passes(call) * forward(call)
        )


def _target(operator: Any) -> type | str:
    function = getattr(operator, "__self__", operator)  # of an alias of its `apply`
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        return function
    if isinstance(operator, str):
        if spelled := _OPERATOR.fullmatch(operator):
            return "::".join(filter(None, spelled.groups()))
        if "::" not in operator and not re.fullmatch(r"[^.\s]+(\.[^.\s]+)+", operator):
            forms = "'namespace::operator' or 'package.module.Function'"
            raise ValueError(f"a name has the form {forms}, not {operator!r}")
        return operator
    try:
        return internals.operator_name(operator)
    except AttributeError:
        remedy = "wrap it with torch.library.custom_op or in a torch.autograd.Function"
        raise TypeError(f"{operator!r} is not a torch operator or an autograd function: {remedy}") from None


def _applied(formula: Callable[..., float]) -> Callable[[Call], float]:
    def apply(call: Call) -> float:
        flops = formula(*call.args, **call.kwargs)
        if flops is None or not 0 <= float(flops) < float("inf"):
            raise ValueError(f"{flops} is not a count")
        return float(flops)

    return apply


def _gradient_passes(call: Call) -> int:
    """A product's backward costs its forward once for each of the two operands that needs a gradient."""
    tensors = internals.tensors_in((call.args, call.kwargs))
    matrices = list(filter(_may_be_multiplied, tensors))
    return min(2, calls.count_trained(*matrices)) if len(matrices) > 1 else 2


def _may_be_multiplied(tensor: torch.Tensor) -> bool:
    """A quantised weight is made of integers, and may be packed flat. Masks and indices are not operands."""
    is_packed = tensor.dtype in (torch.int8, torch.uint8)
    return is_packed or (tensor.ndim > 1 and tensor.dtype not in (torch.bool, torch.int64))


def find(operator: Any, name: str) -> Formula | None:
    if known := _USER_FORMULAS.get(name) or calls.FORMULAS.get(name):
        return known
    theirs = flop_counter.flop_registry.get(getattr(operator, "overloadpacket", operator))
    if theirs is None:
        return None
    return lambda call: float(theirs(*call.args, **call.kwargs, out_val=call.out))


def operators_with_formulas() -> set[str]:
    theirs = (packet for packet in flop_counter.flop_registry if hasattr(packet, "overloads"))
    return {*_USER_FORMULAS, *calls.FORMULAS, *map(internals.operator_name, theirs)}


def is_users(name: str) -> bool:
    return name in _USER_FORMULAS


def forward_parameters(function: Any) -> list[str]:
    """The names of what an autograd function's `apply` is given."""
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    return list(inspect.signature(function.forward).parameters)[1 if takes_context else 0 :]


def dotted_name(function: type) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def find_for_function(function: type) -> FunctionFormulas | None:
    """A subclass has its base's formulas, unless it has a `forward` of its own."""
    for kind in function.__mro__:
        name = dotted_name(kind)
        for target, formulas in reversed(_USER_FUNCTIONS.items()):
            if target in (kind, name) or (isinstance(target, str) and _imported(target) is kind):
                return formulas
        for pattern, formulas in calls.AUTOGRAD_FORMULAS.items():
            if fnmatchcase(name, pattern):
                return formulas
        if "forward" in vars(kind):
            break
    return None


def _imported(dotted: str) -> Any:
    """What a module that is loaded already has under this name, perhaps from one of its submodules."""
    module, _, name = dotted.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def has_no_products(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in calls.NO_PRODUCTS)


def sounds_heavy(name: str) -> bool:
    return bool(_HEAVY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def may_be_heavy(name: str) -> bool:
    """Whether an operator without a formula may hide products. torch's own are named after what they do."""
    namespace, _, short = name.partition("::")
    if namespace == "higher_order":
        return short == "invoke_subgraph"
    if namespace == "aten":
        return sounds_heavy(short) and not _HOUSEKEEPING.search(short)
    return not _NO_ARITHMETIC.fullmatch(namespace) and not has_no_products(name)


def is_heavy(name: str, tensors: list[torch.Tensor]) -> bool:
    """An operator whose work is out of sight is taken for a product if it has two matrices, or its name says so."""
    return (
        name.startswith("higher_order::")
        or sounds_heavy(name.partition("::")[2])
        or sum(t.ndim > 1 for t in tensors) > 1
    )


def multiplied(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """The operand that tells a product's precision. Accumulators and scales are fp32, whatever is multiplied."""
    matrices = [t for t in tensors if t.ndim > 1] or tensors
    return next(filter(is_narrow, matrices), matrices[0] if matrices else None)


def is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() < 4


def precision_of(name: str, operand: torch.Tensor) -> str:
    """The arithmetic in which the operator multiplies this operand."""
    dtype = operand.dtype.to_real() if operand.is_complex() else operand.dtype
    if not dtype.is_floating_point:
        return "int8" if dtype in (torch.int8, torch.uint8) else "fp32"
    if dtype != torch.float32 or operand.device.type != "cuda" or re.search("attention|attn", name):
        return precision_name(dtype)
    return "tf32" if allows_tf32(name) and _has_tf32(operand.device) else "fp32"


class Arithmetic(NamedTuple):
    """What a call's tensors tell of its work, beside the formula's number."""

    name: str
    precision: str
    real_products: int  # in one of its multiply-adds: 4 for complex numbers

    def entries(self, cost: Cost, phase: str) -> list[Entry]:
        """One for the call's work, and then one for any recomputation in it."""
        precision = cost.precision or self.precision
        kept = 1 if cost.kept is None else cost.kept
        executed = cost.executed
        # Winograd's convolution and fused attention take short cuts.
        if precision == "fp32" and "mm" not in self.name:
            executed = executed._replace(least=0.0)
        work = Entry(self.name, phase, precision, self.real_products * cost.flops, kept, executed=executed)
        again = Entry(self.name, RECOMPUTE, precision, cost.recomputed, kept)
        return [entry for entry in (work, again) if entry.flops]


def arithmetic_of(name: str, call: Call) -> Arithmetic:
    operand = multiplied(internals.tensors_in((call.args, call.kwargs)))
    if operand is not None and operand.dtype == torch.float32:  # which a custom operator may cast
        operand = multiplied([operand, *internals.tensors_in(call.out)])
    if operand is None:
        return Arithmetic(name, "fp32", 1)
    return Arithmetic(name, precision_of(name, operand), 4 if operand.is_complex() else 1)


def fp32_matmul_precision(device: torch.device) -> str:
    """Returns "tf32" or "fp32", by the present settings."""
    return precision_of("aten::mm", torch.empty(0, dtype=torch.float32, device=device))


def _has_tf32(device: torch.device) -> bool:
    details = torch.cuda.get_device_properties(device)
    return "gfx94" in details.gcnArchName if torch.version.hip else details.major >= 8
