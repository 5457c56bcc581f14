"""What is kept of a call to compiled code, so that it can be replayed after the step."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.flops.watching.autograd_graph import Source, source_of
from mfu_monitor.flops.watching.objects import map_leaves, with_submodules
from mfu_monitor.torch_compat import autograd, dynamo, internals

_SMALL = 1 << 12  # elements; code may branch on the values of a tensor or a list this small
_PLAIN = {bool, int, float, str, type(None)}


class UnsafeReplayError(RuntimeError):
    pass


@dataclass(frozen=True)
class Argument:
    """What is kept of a tensor argument. Activations are not held on to: that would cost memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    values: torch.Tensor | None
    source: Source


def _needs_values(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad:
        return False
    shape = tensor.shape
    additive_mask = tensor.ndim > 1 and shape[-1] == shape[-2] and (tensor.ndim == 2 or shape[-3] == 1)
    return not tensor.is_floating_point() or tensor.numel() <= _SMALL or additive_mask


def argument_of(tensor: torch.Tensor) -> Argument:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise UnsafeReplayError(f"it works on a {type(tensor).__name__} that has no fake counterpart")
    return Argument(
        shape=tuple(tensor.shape),
        stride=tensor.stride(),
        dtype=tensor.dtype,
        device=tensor.device,
        requires_grad=tensor.requires_grad,
        values=tensor.data if _needs_values(tensor) else None,  # `.data` has a version counter of its own
        source=source_of(tensor),
    )


class _Output(NamedTuple):
    shape: tuple[int, ...]
    position: int  # among the node's outputs of that shape
    alike: int  # how many of those there are


class Pass:
    """A backward pass through the call. `wanted` is what it gives a gradient, if not everything."""

    def __init__(self, wanted: set[Source] | None) -> None:
        self.wanted = wanted
        self._with_gradient: dict[tuple[int, int], _Output] = {}  # by the node's number and the index

    def note_gradient(self, node: Any, index: int) -> None:
        """Notes that the real backward reached this output of a node that was made inside the call."""
        shapes = autograd.output_shapes(node)
        shape = shapes[index]
        output = _Output(shape, position=shapes[:index].count(shape), alike=shapes.count(shape))
        self._with_gradient[autograd.node_number(node), index] = output

    def used(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those outputs that the loss depends on, matched by shape and order. In doubt, all."""
        if not outputs:
            raise UnsafeReplayError("the loss depends on it, but not through what it returns")
        chosen = []
        for shape, position, alike in self._with_gradient.values():
            matching = [t for t in outputs if t.shape == shape]
            if not matching:
                return outputs
            chosen += [matching[position]] if alike == len(matching) else matching
        return list({id(t): t for t in chosen}.values())


def _is_setting(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _SMALL and all(type(item) in _PLAIN for item in value)
    return type(value) in _PLAIN


class ModuleState:
    """What a step may switch between two calls: a frozen weight, a disabled adapter, `training`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.settings = {name: copy.copy(value) for name, value in vars(module).items() if _is_setting(value)}
        self.trained = {name: p.requires_grad for name, p in module.named_parameters(recurse=False)}


class Recording:
    """A compiled call's function, arguments and ambient settings, taken as the call begins."""

    def __init__(self, call: dynamo.CompiledCall, model: nn.Module, device: torch.device) -> None:
        self.function = call.function
        self.arguments = map_leaves((call.args, call.kwargs), torch.Tensor, argument_of)
        self.grad = torch.is_grad_enabled()
        self.autocast = internals.autocast_dtype(device)
        self.passes: list[Pass] = []
        roots = self.modules()
        if dynamo.called_module(call.function) is None:  # a plain function may use any part of the model
            roots.append(model)
        self.states = list(map(ModuleState, with_submodules(roots)))

    def modules(self) -> list[nn.Module]:
        inner = getattr(self.function, "__wrapped__", None)
        args, kwargs = self.arguments
        near = [self.function, inner, getattr(self.function, "__self__", None), *args, *kwargs.values()]
        near.append(dynamo.called_module(self.function))
        near += [cell.cell_contents for cell in getattr(self.function, "__closure__", None) or ()]
        return [value for value in near if isinstance(value, nn.Module)]
