"""The private torch APIs that counting relies on, with dynamo.py and modes.py. test_torch_internals.py checks each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mfu_monitor.flops.count import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE

__all__ = ["FakeTensor", "FakeTensorMode"]

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__
# This one release has the feature, but its guards still notice the mode. Only compiling twice would show that.
_RECOMPILES_FOR_A_MODE = torch.__version__.startswith("2.9.")
_creates_graph: list[bool] = []  # of each backward pass that is running under `on_backward`


def can_watch_compiled() -> bool:
    """If not, Dynamo gives up for good on code that it meets under a dispatch mode. See `modes.watching`."""
    return hasattr(TorchDispatchMode, "ignore_compile_internals") and not _RECOMPILES_FOR_A_MODE


class PassiveMode(TorchDispatchMode):
    """A dispatch mode that torch.compile neither traces nor falls back to eager for."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if can_watch_compiled() and not hasattr(TorchDispatchMode, "_should_skip_dynamo"):
            cls.__torch_dispatch__ = torch.compiler.disable(cls.__torch_dispatch__)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # each wants a rule of its own
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table.setdefault(type(self), partial(_dispatch, operator))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """An old Dynamo goes by a flag of the whole process, which any other kind of mode sets."""
        return not can_watch_compiled()


def _dispatch(operator: Any, mode: PassiveMode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def dispatches_itself(kind: Any) -> bool:
    """Whether a tensor type turns operators into others, as DTensor does and Parameter does not."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a DTensor. `to_local` would add a node to the graph."""
    return getattr(tensor, "_local_tensor", None)


def is_fsdp(module: torch.nn.Module) -> bool:
    return "fsdp" in type(module).__module__


def communicates(name: str) -> bool:
    """Whether the operator of this name involves other ranks."""
    return "c10d" in name


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def operator_name(operator: Any) -> str:
    """Such as "aten::mm": no overload, and the same for an operator and its packet."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return f"higher_order::{operator.name()}"
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return operator._qualified_op_name
    return getattr(operator, "_opoverload", operator)._schema.name  # `_opoverload`: a `custom_op` function


def bind(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The given arguments by their names in the schema."""
    schema = getattr(operator, "_schema", None)
    return (
        {**dict(zip((a.name for a in schema.arguments), args, strict=False)), **kwargs} if schema else kwargs
    )


def written_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    named = bind(operator, args, kwargs)
    return tensors_in([named.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])


def is_only_composite(operator: Any) -> bool:
    """Whether it has no kernel but the one that calls other operators, as `linear` and `einsum`."""
    if not isinstance(operator, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(operator.name()):
        return False
    keys = torch._C.DispatchKey
    own = (keys.CPU, keys.CUDA, keys.CompositeExplicitAutograd)
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return has(operator.name(), keys.CompositeImplicitAutograd) and not any(
        has(operator.name(), k) for k in own
    )


def run_composite(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def storage_id(tensor: torch.Tensor) -> int | None:
    """The same for all views of a dense tensor, fake ones too. A tensor under `vmap` has none."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else None


def stored_values(sparse: torch.Tensor) -> int:
    return (sparse._values() if sparse.layout == torch.sparse_coo else sparse.values()).numel()


def next_node_number() -> int:
    """Autograd numbers the nodes of a thread in the order of their making."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return node._sequence_nr()


def output_shapes(node: Any) -> list[tuple[int, ...]]:
    """Of the forward operation that the node belongs to."""
    return [() if meta.is_nested_tensor else tuple(meta.shape) for meta in node._input_metadata]


def running_node() -> Any:
    return torch._C._current_autograd_node()


def is_custom_node(node: Any) -> bool:
    """Whether the node belongs to a `torch.autograd.Function` from outside torch."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith("torch.")


def run_unwatched(node: Any, mode: TorchDispatchMode) -> None:
    """Take the mode off for one backward node. The engine restores its thread's state after each."""

    def step_aside(_: Any) -> None:
        if torch.utils._python_dispatch._get_current_dispatch_mode() is mode:
            torch._C._pop_torch_dispatch_stack(None)

    node.register_prehook(step_aside)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _ENGINE_CALL:
        yield frame
        frame = frame.f_back


def current_phase() -> str:
    """Read off the call stack, since hooks on modules or optimizers would make torch.compile recompile."""
    in_backward = torch._C._current_graph_task_id() != -1
    if not in_backward and torch.is_grad_enabled():
        return FORWARD
    for frame in _frames():
        code = frame.f_code
        if code is _MODULE_CALL or code.co_filename == _CHECKPOINT_FILE:
            return RECOMPUTE if in_backward else FORWARD
        if not in_backward and "closure" in code.co_name:  # the forward that an optimizer calls
            return FORWARD
        if code.co_filename == _OPTIMIZER_FILE:
            return OPTIMIZER
    if not in_backward:
        return FORWARD
    # Gradients are on in backward either to recompute, or for a second derivative.
    return RECOMPUTE if torch.is_grad_enabled() and not any(_creates_graph[-1:]) else BACKWARD


def current_module() -> torch.nn.Module | None:
    return next((frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL), None)


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def is_compiler_at_work() -> bool:
    """It calls backward and compiled functions of its own while it traces."""
    return torch._guards.CompileContext.try_get() is not None or get_proxy_mode() is not None


class Backward(NamedTuple):
    roots: tuple[Any, ...]
    inputs: tuple[Any, ...]  # tensors or gradient edges; if there are any, only their gradients are computed
    creates_graph: bool
    accumulates: bool  # into `.grad`


def on_backward(notify: Callable[[Backward], None]) -> Any:
    """A context in which `notify` hears of each backward pass before it runs."""

    def wrap(original: Any) -> Any:
        def run_backward(roots: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
            tell(roots, args, kwargs)
            _creates_graph.append(len(args) > 2 and args[2])
            try:
                return original(roots, *args, **kwargs)
            finally:
                _creates_graph.pop()

        torch._dynamo.eval_frame.skip_code(run_backward.__code__)  # or a compiled caller would compile it
        return run_backward

    @torch.compiler.disable
    def tell(roots: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_compiler_at_work():
            creates_graph, inputs = args[2:4] if len(args) > 3 else (False, ())
            notify(Backward(roots, inputs or (), creates_graph, kwargs.get("accumulate_grad", False)))

    return replaced(torch.autograd, "_engine_run_backward", wrap)
