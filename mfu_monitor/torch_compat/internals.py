"""Private torch APIs that counting relies on. test_torch_internals.py checks each."""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

from mfu_monitor.schema.records import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE
from mfu_monitor.torch_compat.patching import Patches, untraced

__all__ = ["FakeTensor", "FakeTensorMode"]

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__
_DEEPSPEED_MUON = re.compile(r"[/\\]deepspeed[/\\]runtime[/\\].*muon")
# This one release has the feature, but its guards still notice the mode. Only compiling twice would show that.
_RECOMPILES_FOR_A_MODE = torch.__version__.startswith("2.9.")
# Once Python has held a node, torch frees it by recursion, so a long chain of such nodes overflows the C stack. This
# many fit into 1 MiB.
MOST_NODES = 2000
_creates_graph: list[bool] = []  # of each backward pass that is running under `on_backward`


def can_watch_compiled() -> bool:
    """If not, Dynamo gives up for good on code that it meets under a dispatch mode. See `modes.watching`."""
    return hasattr(TorchDispatchMode, "ignore_compile_internals") and not _RECOMPILES_FOR_A_MODE


def dispatches_itself(kind: Any) -> bool:
    """Whether a tensor type turns operators into others, as DTensor does and Parameter does not."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a DTensor. `to_local` would add a node to the graph."""
    return getattr(tensor, "_local_tensor", None)


def is_sharded(module: torch.nn.Module) -> bool:
    """By FSDP or by DeepSpeed's ZeRO-3, whose hooks gather the weights from the other ranks."""
    return "fsdp" in type(module).__module__ or any(
        hasattr(p, "ds_id") for p in module.parameters(recurse=False)
    )


def is_matrix(weight: torch.Tensor) -> bool:
    """A lazy weight may become one, and ZeRO-3 keeps the shape apart from its piece of the values."""
    return torch.nn.parameter.is_lazy(weight) or len(getattr(weight, "ds_shape", weight.shape)) > 1


def communicates(name: str) -> bool:
    """Whether the operator of this name involves other ranks."""
    return "c10d" in name


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """In nested lists, tuples and dicts."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def tracks_gradient(arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(arguments))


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
    if schema is None or not schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return []
    named = bind(operator, args, kwargs)
    return tensors_in([named.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])


def storage_of(tensor: torch.Tensor) -> Any:
    """The same object for all views of a plain, dense tensor. None for any other."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and not dispatches_itself(type(tensor))
    return tensor.untyped_storage() if is_plain and torch._C._has_storage(tensor) else None


def storage_ids(tree: Any) -> set[int | None]:
    """Of the tensors in it. None stands for those that cannot be followed, such as one under `vmap`."""
    return {None if storage is None else storage._cdata for storage in map(storage_of, tensors_in(tree))}


def nested_shapes(nested: torch.Tensor) -> list[list[int]]:
    return nested._nested_tensor_size().tolist()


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
    """Use it sparingly: see `MOST_NODES`."""
    return torch._C._current_autograd_node()


def backward_pass() -> int:
    """The number of the one that this thread works on, or -1."""
    return torch._C._current_graph_task_id()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _ENGINE_CALL:
        yield frame
        frame = frame.f_back


def current_phase() -> str:
    """Read off the call stack, since hooks on modules or optimizers would make torch.compile recompile."""
    in_backward, tracks = backward_pass() != -1, torch.is_grad_enabled()
    for frame in _frames():
        code = frame.f_code
        if in_backward and code is _MODULE_CALL and not tracks and _is_traced_graph(frame):
            continue  # of gradients, as for `torch.cond`
        if code is _MODULE_CALL or code.co_filename == _CHECKPOINT_FILE:
            return RECOMPUTE if in_backward else FORWARD
        if is_optimizer_code(code):
            return OPTIMIZER
        if not in_backward and "closure" in code.co_name:  # the forward that an optimizer calls
            return FORWARD
        if not tracks and (code.co_filename == _OPTIMIZER_FILE or _is_step(frame)):
            return OPTIMIZER
    if not in_backward:
        return FORWARD
    # Gradients are on in backward either to recompute, or for a second derivative.
    return RECOMPUTE if tracks and not any(_creates_graph[-1:]) else BACKWARD


def _is_traced_graph(module_call: FrameType) -> bool:
    return isinstance(module_call.f_locals["self"], torch.fx.GraphModule)


def is_optimizer_code(code: Any) -> bool:
    """ZeRO calls its Muon from outside the optimizer."""
    return bool(_DEEPSPEED_MUON.search(getattr(code, "co_filename", "")))


def _is_step(frame: FrameType) -> bool:
    """Of an optimizer that does not derive from torch's."""
    return frame.f_code.co_name == "step" and hasattr(frame.f_locals.get("self"), "param_groups")


def current_module() -> torch.nn.Module | None:
    return next((frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL), None)


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def is_compiler_at_work() -> bool:
    """It calls backward and compiled functions of its own while it traces."""
    return torch._guards.CompileContext.try_get() is not None or get_proxy_mode() is not None


class Backward(NamedTuple):
    roots: tuple[Any, ...]
    inputs: tuple[Any, ...]  # tensors or gradient edges; if there are any, only their gradients are computed
    creates_graph: bool
    accumulates: bool  # into `.grad`


def on_backward(patches: Patches, notify: Callable[[Backward], None]) -> None:
    """`notify` hears of each backward pass of this thread's step before it runs."""
    thread = threading.get_ident()

    @untraced
    def run_backward(original: Any, roots: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
        tell(roots, args, kwargs)
        try:
            _creates_graph.append(len(args) > 2 and args[2])
            return original(roots, *args, **kwargs)
        finally:
            del _creates_graph[-1:]

    @torch.compiler.disable
    def tell(roots: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if works_for(thread) and not is_compiler_at_work():
            creates_graph, inputs = args[2:4] if len(args) > 3 else (False, ())
            notify(Backward(roots, inputs or (), creates_graph, kwargs.get("accumulate_grad", False)))

    patches.around(torch.autograd, "_engine_run_backward", run_backward)


def works_for(thread: int) -> bool:
    """Whether this is that thread, or one on which the autograd engine runs a backward pass."""
    return threading.get_ident() == thread or backward_pass() != -1
