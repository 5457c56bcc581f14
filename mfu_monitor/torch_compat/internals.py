"""What counting must know of tensors, operators and the compiler, and only torch's private APIs tell.

tests/torch_compat checks that each of them still does what we take it to do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "FakeTensorMode"]

# This one release has the feature, but its guards still notice the mode. Only compiling twice would show that.
_RECOMPILES_FOR_A_MODE = torch.__version__.startswith("2.9.")


def can_watch_compiled() -> bool:
    """Whether a dispatch mode may stay on in compiled code. An older Dynamo gives up on such code for good."""
    return hasattr(TorchDispatchMode, "ignore_compile_internals") and not _RECOMPILES_FOR_A_MODE


def dispatches_itself(kind: Any) -> bool:
    """Whether a tensor type turns operators into others, as DTensor does and Parameter does not."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of a DTensor, or None for another tensor. `to_local` would add a node to the graph."""
    return getattr(tensor, "_local_tensor", None)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a subclass such as torchao's quantised weight is stored as. Nothing for a plain tensor."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return tensors_in([getattr(tensor, name) for name in flatten()[0]]) if flatten else []


def parameter_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP or DeepSpeed's ZeRO-3 gathers the module's weights from the other ranks."""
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
    """The tensors among an operator's arguments or results. It runs for every operator, so it opens no objects."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        return [tensor for item in items for tensor in tensors_in(item)]
    return []


def has_fakes(tree: Any) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_in(tree))


def strict_fake_mode() -> FakeTensorMode:
    """A fake mode in which a C++ extension gets an error, and not a null pointer to launch its kernel on."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def tracks_gradient(arguments: Any) -> bool:
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(arguments))


def operator_name(operator: Any) -> str:
    """A name such as "aten::mm", which is the same for all overloads of an operator and for their packet."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return f"higher_order::{operator.name()}"
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return operator._qualified_op_name
    return getattr(operator, "_opoverload", operator)._schema.name  # `_opoverload`: a `custom_op` function


def is_control_flow(module_name: str) -> bool:
    """Whether this module of torch's implements `torch.cond` or another operator that runs functions."""
    return "_higher_order_ops" in module_name


def bind(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The given arguments by their names in the schema."""
    if getattr(operator, "_schema", None) is None:
        return kwargs
    return dict(zip(parameter_names(operator), args, strict=False)) | kwargs


def written_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return []
    named = bind(operator, args, kwargs)
    return tensors_in([named.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write])


def version_of(tensor: torch.Tensor) -> int:
    """Returns a number that rises with each change in place, or -1 for an inference tensor, which has none."""
    return -1 if tensor.is_inference() else tensor._version


def storage_of(tensor: torch.Tensor) -> Any:
    """The same object for all views of a plain, dense tensor. None for any other."""
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and not dispatches_itself(type(tensor))
    return tensor.untyped_storage() if is_plain and torch._C._has_storage(tensor) else None


def storage_ids(tree: Any) -> set[int | None]:
    """Identifies the memory of these tensors. None stands for what cannot be followed, as under `vmap`."""
    return {None if storage is None else storage._cdata for storage in map(storage_of, tensors_in(tree))}


def nested_shapes(nested: torch.Tensor) -> list[list[int]]:
    return nested._nested_tensor_size().tolist()


def stored_values(sparse: torch.Tensor) -> int:
    return (sparse._values() if sparse.layout == torch.sparse_coo else sparse.values()).numel()


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"] if "stats" in counters else 0


def is_hookable(optimizer: torch.optim.Optimizer) -> bool:
    return "_optimizer_step_post_hooks" in vars(optimizer) and hasattr(optimizer, "param_groups")
