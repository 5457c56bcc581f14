"""Where tensors and modules keep their state, for swapping it out and for putting it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mfu_monitor.torch_compat.internals import dispatches_itself


def tensor_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables of a tensor's hooks. One comes into being with the first hook of its kind."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def scratch_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A stand-in for a real pass: weights are shared but get no gradient or hook, and buffers are copied."""
    if not isinstance(tensor, nn.Parameter):
        stand_in = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    elif dispatches_itself(type(tensor)):
        stand_in = nn.Parameter(tensor.data, tensor.requires_grad)
    else:
        stand_in = torch.Tensor._make_subclass(type(tensor), tensor.data, tensor.requires_grad)
    vars(stand_in).update(vars(tensor) | vars(stand_in))  # a quantised weight keeps its scales there
    return stand_in


def tensor_tables(module: nn.Module) -> list[Any]:
    """The mappings that hold a module's parameters, its buffers and its plain attributes."""
    return [module._parameters, module._buffers, vars(module)]


def wrap_parameter_table(module: nn.Module, wrap: Callable[[dict[str, Any]], Any]) -> None:
    if isinstance(module._parameters, dict):  # as a scripted module's is not
        vars(module)["_parameters"] = wrap(module._parameters)


def set_parameter(module: nn.Module, name: str, weight: torch.Tensor) -> None:
    """Unlike an assignment, this runs no registration hooks."""
    module._parameters[name] = weight  # type: ignore[assignment]


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """A scripted module's own parameters, buffers and other values, which live in C++. Containers come as copies."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in found if not isinstance(value, torch._C.ScriptModule)}


def set_script_attributes(module: torch.jit.ScriptModule, values: dict[str, Any]) -> None:
    for name, value in values.items():
        module._c.setattr(name, value)  # type: ignore[union-attr, operator]


def tell_scaler_of_fusion(optimizer: torch.optim.Optimizer, is_fused: bool) -> None:
    """A GradScaler leaves the unscaling to a fused optimizer, and then need not wait for the device."""
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    if is_fused:
        vars(optimizer)["_step_supports_amp_scaling"] = True
