"""Counts a compiled call by running its Python again, uncompiled, with fake weights and activations.

Ids and masks stay real, so that code which branches on them runs and their kept pairs can be counted.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.count import Trace
from mfu_monitor.flops.formulas.calls import FORMULAS
from mfu_monitor.flops.watching.autograd_graph import Source
from mfu_monitor.flops.watching.draws import find_source
from mfu_monitor.flops.watching.hidden.functions import Functions
from mfu_monitor.flops.watching.hidden.triton import skip_launches
from mfu_monitor.flops.watching.isolation import isolated, unnoticed
from mfu_monitor.flops.watching.objects import map_leaves, tensors_within, with_submodules
from mfu_monitor.flops.watching.recording import (
    Argument,
    ModuleState,
    Recording,
    UnsafeReplayError,
    argument_of,
)
from mfu_monitor.flops.watching.tally import Tally
from mfu_monitor.flops.watching.watcher import CONTROL_FLOW, Watcher
from mfu_monitor.torch_compat import autograd, internals, modes
from mfu_monitor.torch_compat.dispatch import PassiveMode
from mfu_monitor.torch_compat.internals import FakeTensor, FakeTensorMode
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.torch_compat.state import set_parameter


class _Shield(PassiveMode):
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
        if name in CONTROL_FLOW:
            raise UnsafeReplayError("its control flow depends on values")
        if any(t.requires_grad and _address(t) not in self._ours for t in real):
            raise UnsafeReplayError("it uses trainable tensors from outside its modules and arguments")
        written = internals.written_tensors(func, args, kwargs)
        if (
            len(real) < len(tensors)
            or name in FORMULAS
            or "batch_norm" in name  # writes its statistics without saying so
            or not name.startswith(("aten::", "prim::", "profiler::"))
            or any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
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
    return 0 if isinstance(tensor, FakeTensor) else tensor.untyped_storage().data_ptr()


def _without_data_parallel(function: Callable[..., Any]) -> Callable[..., Any]:
    """DDP's own forward talks to the other ranks, and its module's does not."""
    owner = getattr(function, "__self__", None) or getattr(function, "__wrapped__", function)
    return owner.module if isinstance(owner, nn.parallel.DistributedDataParallel) else function


class _StandIns:
    """Makes a replay's tensors, and knows which of them stands for which real one."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        self._fake_mode = fake_mode
        self._leaves: list[tuple[Source, torch.Tensor]] = []
        self._weights: dict[int, Argument] = {}  # by the stand-in's id

    def _build(self, argument: Argument) -> torch.Tensor:
        if argument.values is not None:
            return argument.values
        with self._fake_mode:
            blank = torch.empty_strided(
                argument.shape, argument.stride, dtype=argument.dtype, device=argument.device
            )
        return blank.requires_grad_(argument.requires_grad)

    def _leaf(self, argument: Argument, tensor: torch.Tensor) -> torch.Tensor:
        self._leaves.append((argument.source, tensor))
        return tensor

    def _weight(self, argument: Argument) -> torch.Tensor:
        weight = nn.Parameter(self._build(argument), argument.requires_grad)
        self._weights[id(weight)] = argument
        return self._leaf(argument, weight)

    def attribute(self, tensor: torch.Tensor) -> torch.Tensor:
        argument = argument_of(tensor)
        if isinstance(tensor, nn.Parameter):
            return self._weight(argument)
        return self._leaf(argument, self._build(argument)) if tensor.requires_grad else tensor.data

    def activation(self, argument: Argument) -> torch.Tensor:
        built = self._build(argument)
        # Cloned, since a leaf takes no `+=`.
        return self._leaf(argument, built).clone() if argument.requires_grad else built

    def rewind(self, state: ModuleState) -> None:
        """Sets a module back to how it was at the call. `isolated` puts the present state back."""
        vars(state.module).update(state.settings)
        for name, weight in list(state.module.named_parameters(recurse=False)):
            trained = state.trained.get(name, weight.requires_grad)
            if trained != weight.requires_grad:
                argument = dataclasses.replace(self._weights[id(weight)], requires_grad=trained, values=None)
                set_parameter(state.module, name, self._weight(argument))

    def among(self, wanted: set[Source]) -> list[torch.Tensor]:
        return [leaf for source, leaf in self._leaves if source in wanted and leaf.requires_grad]


class _OthersOutput:
    """A standard output that drops what this thread prints for a second time."""

    def __init__(self) -> None:
        self._real = sys.stdout
        self._dropped = io.StringIO()
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dropped if autograd.works_for(self._thread) else self._real, name)


@contextlib.contextmanager
def replaying(
    model: nn.Module, recordings: list[Recording], device: torch.device, read_masks: bool
) -> Iterator[Callable[[Recording], Trace]]:
    """Gives a function that replays one recording: its forward, and each backward pass that reached it."""
    fake_mode = internals.strict_fake_mode()
    stand_ins = _StandIns(fake_mode)

    def replay(recording: Recording) -> Trace:
        for state in recording.states:
            stand_ins.rewind(state)
        watcher = Watcher(Tally(device, read_masks, fake=True))
        autocast = torch.autocast(
            device.type, recording.autocast, recording.autocast is not None, cache_enabled=False
        )
        with torch.set_grad_enabled(recording.grad), Patches() as patches, _Shield(fake_mode), watcher:
            modes.back_for_recomputation(watcher, patches)
            Functions(watcher, patches)
            skip_launches(watcher, patches)
            args, kwargs = map_leaves(recording.arguments, Argument, stand_ins.activation)
            with autocast:
                result = _without_data_parallel(recording.function)(*args, **kwargs)
            for backward in recording.passes:
                outputs = backward.used([t for t in tensors_within(result) if t.requires_grad])
                inputs = None if backward.wanted is None else stand_ins.among(backward.wanted)
                gradients = [torch.ones_like(t) for t in outputs]
                is_last = backward is recording.passes[-1]
                torch.autograd.backward(outputs, gradients, retain_graph=not is_last, inputs=inputs)
        if watcher.tally.error:
            raise watcher.tally.error
        return watcher.tally.trace

    roots = [model, *(module for recording in recordings for module in recording.modules())]
    functions = [recording.function for recording in recordings]
    if any(map(internals.is_sharded, with_submodules(roots))):
        raise UnsafeReplayError("its weights are sharded")
    if source := find_source([(recording.function, recording.arguments) for recording in recordings]):
        raise UnsafeReplayError(f"it could draw from {source} a second time")
    with (
        unnoticed(),
        torch.inference_mode(False),  # a batch may end inside the blocks around the next one's first call
        torch.autocast(device.type, enabled=False),
        contextlib.redirect_stdout(_OthersOutput()),
        isolated(roots, stand_ins.attribute, functions, device, this_thread_only=True),
    ):
        yield replay
