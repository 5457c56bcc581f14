"""The private torch APIs that putting state back relies on. test_batch_size_state.py uses each."""

from __future__ import annotations

from typing import Any

import torch


def tensor_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables of its hooks. One comes into being with the first hook of its kind."""
    tables = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    return [table for table in tables if table is not None]


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Its own parameters, buffers and other values, which live in C++. Containers come as copies."""
    found = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in found if not isinstance(value, torch._C.ScriptModule)}


def set_script_attributes(module: torch.jit.ScriptModule, values: dict[str, Any]) -> None:
    for name, value in values.items():
        module._c.setattr(name, value)  # type: ignore[union-attr, operator]
