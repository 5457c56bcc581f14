"""Counts a compiled call by running its Python again, uncompiled, with fake weights and activations.

Ids and masks stay real, so that code which branches on them runs and their kept pairs can be counted.
"""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops import dynamo, internals
from mfu_monitor.flops.calls import FORMULAS
from mfu_monitor.flops.count import Trace
from mfu_monitor.flops.internals import FakeTensor, FakeTensorMode
from mfu_monitor.flops.isolation import isolated, map_leaves, tensors_within
from mfu_monitor.flops.watcher import Watcher

_SMALL = 1 << 12


class UnsafeReplayError(RuntimeError):
    pass


@dataclass(frozen=True)
class _Argument:
    """What is kept of a tensor argument. Activations are not held on to: that would cost memory."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    values: torch.Tensor | None


def _needs_values(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad:
        return False
    shape = tensor.shape
    additive_mask = tensor.ndim > 1 and shape[-1] == shape[-2] and (tensor.ndim == 2 or shape[-3] == 1)
    return not tensor.is_floating_point() or tensor.numel() <= _SMALL or additive_mask


def _check_plain(tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise UnsafeReplayError(f"it works on a {type(tensor).__name__} that has no fake counterpart")


def _argument(tensor: torch.Tensor) -> _Argument:
    _check_plain(tensor)
    values = tensor.data if _needs_values(tensor) else None  # `.data` has a version counter of its own
    return _Argument(
        tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, values
    )


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


class Recording:
    """A compiled call's function, arguments and ambient settings, taken as the call begins."""

    def __init__(self, call: dynamo.CompiledCall, device: torch.device) -> None:
        self.function = call.function
        self.arguments = map_leaves((call.args, call.kwargs), torch.Tensor, _argument)
        self._with_gradient: dict[tuple[int, int], tuple[tuple[int, ...], int, int]] = {}
        self.grad = torch.is_grad_enabled()
        self.autocast = autocast_dtype(device)

    def note_gradient(self, node: Any, index: int) -> None:
        """The real backward reached this output of a node that was made inside the call."""
        shapes = internals.output_shapes(node)
        edge = internals.node_number(node), index
        self._with_gradient[edge] = (
            shapes[index],
            shapes[:index].count(shapes[index]),
            shapes.count(shapes[index]),
        )

    def used(self, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Those outputs that the loss depends on, matched by shape and order. In doubt, all."""
        if self._with_gradient and not outputs:
            raise UnsafeReplayError("the loss depends on it, but not through what it returns")
        chosen = []
        for shape, position, alike in self._with_gradient.values():
            matching = [t for t in outputs if t.shape == shape]
            if not matching:
                return outputs
            chosen += [matching[position]] if alike == len(matching) else matching
        return list({id(t): t for t in chosen}.values())

    def modules(self) -> list[nn.Module]:
        inner = getattr(self.function, "__wrapped__", None)
        args, kwargs = self.arguments
        near = [self.function, inner, getattr(self.function, "__self__", None), *args, *kwargs.values()]
        near += [cell.cell_contents for cell in getattr(self.function, "__closure__", None) or ()]
        return [value for value in near if isinstance(value, nn.Module)]


class _Shield(internals.PassiveMode):
    """Runs an operator for real only if it is cheap and can change nothing that outlives the replay."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self._fake_mode = fake_mode
        self._ours: set[int] = set()  # addresses of the storages made during the replay

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self._fake_mode.from_tensor(tensor.detach())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = internals.operator_name(func)
        tensors = internals.tensors_in((args, kwargs))
        real = [t for t in tensors if not isinstance(t, FakeTensor)]
        if internals.communicates(name):
            raise UnsafeReplayError("it communicates with other ranks")
        if any(t.requires_grad and _address(t) not in self._ours for t in real):
            raise UnsafeReplayError("it uses trainable tensors from outside its modules and arguments")
        written = internals.written_tensors(func, args, kwargs)
        if (
            len(real) < len(tensors)
            or name in FORMULAS
            or "batch_norm" in name  # writes its statistics without saying so
            or not name.startswith(("aten::", "prim::", "profiler::"))
            or kwargs.get("generator") is not None
            or any(_address(t) not in self._ours for t in written)
        ):
            if written:  # left to itself, the fake mode does scalar arithmetic on the real tensor
                args, kwargs = map_leaves((args, kwargs), torch.Tensor, self._fake)
            with self._fake_mode:
                if name == "aten::_grouped_mm":  # its fake kernel takes bf16 only, unlike the real ones
                    return func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
                return func(*args, **kwargs)
        out = func(*args, **kwargs)
        given = set() if name == "aten::lift_fresh" else {_address(t) for t in tensors}
        self._ours |= {_address(t) for t in internals.tensors_in(out)} - given
        return out


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _without_data_parallel(function: Callable[..., Any]) -> Callable[..., Any]:
    """DDP's own forward talks to the other ranks, and its module's does not."""
    owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", function)
    return owner.module if isinstance(owner, nn.parallel.DistributedDataParallel) else function


@contextlib.contextmanager
def replaying(
    model: nn.Module, recordings: list[Recording], device: torch.device, read_masks: bool
) -> Iterator[Callable[[Recording], Trace]]:
    """Gives a function that replays one recording, forward and backward."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def build(argument: _Argument) -> torch.Tensor:
        if argument.values is not None:
            return argument.values
        with fake_mode:
            blank = torch.empty_strided(
                argument.shape, argument.stride, dtype=argument.dtype, device=argument.device
            )
        return blank.requires_grad_(argument.requires_grad)

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        argument = _argument(tensor)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(build(argument), tensor.requires_grad)
        return build(argument) if tensor.requires_grad else tensor.data

    def activation(argument: _Argument) -> torch.Tensor:
        return build(argument).clone() if argument.requires_grad else build(argument)  # a leaf takes no `+=`

    def replay(recording: Recording) -> Trace:
        watcher = Watcher(device, read_masks=read_masks, fake=True)
        autocast = torch.autocast(
            device.type, recording.autocast, recording.autocast is not None, cache_enabled=False
        )
        with torch.set_grad_enabled(recording.grad), _Shield(fake_mode), watcher:
            args, kwargs = map_leaves(recording.arguments, _Argument, activation)
            with autocast:
                result = _without_data_parallel(recording.function)(*args, **kwargs)
            if outputs := recording.used([t for t in tensors_within(result) if t.requires_grad]):
                torch.autograd.backward(outputs, [torch.ones_like(t) for t in outputs])
        if watcher.error:
            raise watcher.error
        return watcher.trace

    roots = [model, *(module for recording in recordings for module in recording.modules())]
    if any(internals.is_fsdp(module) for root in roots for module in root.modules()):
        raise UnsafeReplayError("its weights are sharded")
    with (
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
        torch.compiler.set_stance("force_eager"),
        isolated(roots, stand_in, [recording.function for recording in recordings], device),
    ):
        warnings.simplefilter("ignore")
        yield replay
