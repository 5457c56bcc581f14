"""Counts with thop or fvcore, as a last resort.

Both run a module's forward pass again and count its multiply-adds, though only some of them. So the count is marked
approximate, and what they say they skipped is named as a gap.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from mfu_monitor.flops.count import Entry, Gap, GapKind, Trace
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.watching.draws import find_source
from mfu_monitor.flops.watching.isolation import isolated, unnoticed
from mfu_monitor.flops.watching.objects import map_leaves, tensors_within
from mfu_monitor.schema.records import BACKWARD, FORWARD
from mfu_monitor.torch_compat.autograd import works_for
from mfu_monitor.torch_compat.call_stack import current_phase
from mfu_monitor.torch_compat.dynamo import CompiledCall, called_module, on_compiled_call, unwrap_compiled
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.torch_compat.state import scratch_copy


def source(library: str) -> str:
    return f"approximate: {library}'s multiply-adds x 2, with backward taken as twice the forward"


class _ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    trains: bool
    autocast: dict[str, torch.dtype]


class _Bound(nn.Module):
    """Both libraries pass positional tensors only, and fvcore wants tensors back."""

    def __init__(self, call: _ModuleCall) -> None:
        super().__init__()
        self.inner = unwrap_compiled(call.module)
        self._call = call

    def forward(self, _: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = map_leaves((self._call.args, self._call.kwargs), torch.Tensor, torch.clone)
        return tuple(tensors_within(self.inner(*args, **kwargs)))


def _thop(bound: _Bound) -> tuple[float, set[Gap]]:
    import thop

    rules = importlib.import_module("thop.profile").register_hooks
    skipped = {
        Gap(GapKind.OTHER, type(module).__name__)
        for module in bound.modules()
        if type(module) not in rules
        and not isinstance(module, nn.Embedding)
        and (
            "Attention" in type(module).__name__ or any(p.ndim > 1 for p in module.parameters(recurse=False))
        )
    }
    return thop.profile(bound, (torch.zeros(1),), verbose=False)[0], skipped


def _fvcore(bound: _Bound) -> tuple[float, set[Gap]]:
    from fvcore.nn import FlopCountAnalysis

    analysis = FlopCountAnalysis(bound, (torch.zeros(1),))
    analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
    # Its norms and pools are no model FLOPs.
    products = sum(
        n for name, n in analysis.by_operator().items() if name == "einsum" or registry.sounds_heavy(name)
    )
    skipped = (name for name in analysis.unsupported_ops() if registry.sounds_heavy(name.partition("::")[2]))
    return products, {Gap(GapKind.NO_FORMULA, name) for name in skipped}


_COUNTERS: dict[str, Callable[[_Bound], tuple[float, set[Gap]]]] = {"thop": _thop, "fvcore": _fvcore}


def _entry_points(module: nn.Module, depth: int = 2) -> Iterator[nn.Module]:
    """A training step may call the model or only its parts. Hooks stay outside whatever is compiled."""
    yield module
    if depth and unwrap_compiled(module) is module:
        for child in module.children():
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
            yield from _entry_points(child, depth if is_container else depth - 1)


class ThopFvcoreBatch:
    """Notes the batch's outermost module calls, then has the library repeat them in isolation."""

    def __init__(self, model: nn.Module, library: str) -> None:
        self._model = model
        self._library = library
        self._calls: list[_ModuleCall] = []
        self._hooks: list[RemovableHandle] = []
        self._depth = 0
        self._paused = False
        self._missed_function = False
        self._patches = Patches()
        self._thread = threading.get_ident()

    def start(self) -> None:
        self._patches.on_remove(self._unhook)
        on_compiled_call(self._patches, self._enter_compiled)
        self._hook()

    def _hook(self) -> None:
        for module in set(_entry_points(self._model)):
            self._hooks.append(module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True))
            self._hooks.append(module.register_forward_hook(self._leave, always_call=True))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _enter_compiled(self, call: CompiledCall) -> None:
        """Dynamo would trace a hook into its graph, or else never run it."""
        if not self._hooks or not works_for(self._thread):
            return
        if (module := called_module(call.function)) is not None:
            self._enter(module, call.args, call.kwargs)
            self._leave()
        elif self._depth == 0 and not self._paused and current_phase() == FORWARD:
            self._missed_function = True
        self._unhook()
        call.on_exit(self._hook)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth == 1 and not self._paused and current_phase() == FORWARD:
            trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
            kinds = {p.device.type for p in module.parameters()} - {"meta"}
            autocast = {
                kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
            }
            args, kwargs = map_leaves((args, kwargs), torch.Tensor, torch.Tensor.detach)
            self._calls.append(_ModuleCall(module, args, kwargs, trains, autocast))

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    def pause(self, paused: bool) -> None:
        self._paused = paused

    def stop(self) -> None:
        self._patches.remove()

    def result(self) -> Trace:
        trace = Trace(masks_read=False)
        if drawn := find_source(self._calls):
            raise ValueError(f"it runs the forward pass again, which could draw from {drawn} a second time")
        if self._missed_function and not self._calls:
            raise ValueError("it counts calls of modules, and this step's are inside a compiled function")
        if self._missed_function:
            trace.gaps.add(Gap(GapKind.OTHER, f"a compiled function (skipped by {self._library})"))
        for call in self._calls:
            weight = max(call.module.parameters(), key=torch.Tensor.numel, default=None)
            if weight is None:
                continue
            kind = weight.device.type
            with (
                unnoticed(),
                isolated([call.module], scratch_copy),
                torch.no_grad(),
                torch.autocast(kind, call.autocast.get(kind), kind in call.autocast, cache_enabled=False),
            ):
                multiply_adds, skipped = _COUNTERS[self._library](_Bound(call))
            precision = registry.precision_of("aten::mm", weight.new_empty(0, dtype=call.autocast.get(kind)))
            trace.entries.append(Entry(self._library, FORWARD, precision, 2 * multiply_adds))
            if call.trains:
                trace.entries.append(Entry(self._library, BACKWARD, precision, 4 * multiply_adds))
            trace.gaps |= {Gap(gap.kind, f"{gap.text} (skipped by {self._library})") for gap in skipped}
        return trace
