"""A dispatch mode that lets every operator run as it would, and prices the heavy ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops import explicit_attention, internals, registry
from mfu_monitor.flops.calls import Call, Cost, Formula
from mfu_monitor.flops.count import BACKWARD, OPTIMIZER, RECOMPUTE, Entry, Trace
from mfu_monitor.flops.repeats import Repeats
from mfu_monitor.flops.sharding import Shards
from mfu_monitor.notices import describe

# These run the operator that is their first argument, or their second.
_RUNS_ANOTHER = {
    "higher_order::run_and_save_rng_state": 0,
    "higher_order::graphsafe_run_with_rng_state": 0,
    "higher_order::run_with_rng_state": 1,
}
# Where their two matrices begin.
_MATMULS = {"aten::mm": 0, "aten::_scaled_mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}


class _Kind(NamedTuple):
    name: str
    formula: Formula | None
    suspect: bool  # heavy, perhaps, and without a formula
    composite: bool
    matters: bool


class Watcher(internals.PassiveMode):
    """
    Args:
        device: Work on any other device is not this device's work. None counts all.
        read_masks: Whether to read attention masks, which waits for the device.
        fake: Whether fake tensors count. In a real step they are only a compiler's.
        divert: Gives the trace of the compiled call that the running operator belongs to, if any.
        module_names: By `id`, for a breakdown by module.
    """

    def __init__(
        self,
        device: torch.device | None,
        *,
        read_masks: bool = True,
        fake: bool = False,
        divert: Callable[[], Trace | None] = lambda: None,
        module_names: Mapping[int, str] | None = None,
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self.paused = False
        self.error: Exception | None = None
        self.busy_nodes: set[int] = set()  # autograd nodes in whose forward or backward something was priced
        self.repeats = Repeats()
        self._device, self._read_masks, self._fake = device, read_masks, fake
        self._divert, self._module_names = divert, module_names
        self._kinds: dict[Any, _Kind] = {}
        self._explicit = explicit_attention.ExplicitAttention(read_masks)
        self._shards, self._is_split = Shards(), False
        self._origins: dict[int, Entry] = {}  # the forward entry of each autograd node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(map(internals.dispatches_itself, types)):
            try:
                self._shards.see_distributed((args, kwargs))
            except Exception as error:
                self.error = error
            return NotImplemented  # a subclass such as DTensor goes first, and we see its plain operators
        kwargs = kwargs or {}
        kind = self._kinds.get(func) or self._classify(func)
        if kind.composite and (kind.suspect or torch.is_inference_mode_enabled()) and _all_dense(args):
            with self:  # autograd, which is off, is what usually takes `linear` apart
                return internals.run_composite(func, args, kwargs)
        out = func(*args, **kwargs)
        follows = self._shards.active or self.repeats.active
        if (kind.matters or follows) and self.error is None and not self.paused:
            try:
                self._is_split = self._shards.active and self._shards.follow(kind.name, (args, kwargs), out)
                if kind.matters:
                    self._observe(func, kind, args, kwargs, out)
                if self.repeats.active:
                    self.repeats.follow((args, kwargs), out)
            except Exception as error:
                self.error = error
        return out

    def _classify(self, func: Any) -> _Kind:
        try:
            name = internals.operator_name(func)
            formula = registry.find(func, name)
            suspect = formula is None and registry.may_be_heavy(name)
            matters = (
                bool(formula) or suspect or name in explicit_attention.OPERATORS or name in _RUNS_ANOTHER
            )
            kind = _Kind(name, formula, suspect, internals.is_only_composite(func), matters)
        except Exception as error:
            self.error = error
            kind = _Kind("", None, False, False, False)
        self._kinds[func] = kind
        return kind

    def _observe(self, func: Any, kind: _Kind, args: Any, kwargs: Any, out: Any) -> None:
        if kind.name in _RUNS_ANOTHER:
            func, *rest = args[_RUNS_ANOTHER[kind.name] :]
            kind, args = self._classify(func), tuple(rest)
        diverted = self._divert()
        if kind.formula is None and not kind.suspect:
            if diverted is None and kind.name in explicit_attention.OPERATORS:
                self._explicit.see(kind.name, args, out)
                self.trace.masks_read &= not self._explicit.unread
            return

        tensors = internals.tensors_in((args, kwargs))
        if not tensors or (not self._fake and any(isinstance(t, internals.FakeTensor) for t in tensors)):
            return
        phase = internals.current_phase()
        operand = next((t for t in tensors if t.dim() > 1), tensors[0])
        trace = diverted or self.trace
        if phase == OPTIMIZER or not self._is_here(operand.device, trace):
            return
        node = internals.running_node() if phase == BACKWARD else None
        number = internals.node_number(node) if node else internals.next_node_number() - 1
        if kind.formula is None:
            if registry.is_heavy(kind.name, tensors):
                trace.missing.add(kind.name)
                self.busy_nodes.add(number)
            return

        self.busy_nodes.add(number)
        call = Call(args, kwargs, internals.bind(func, args, kwargs), out, diverted is None, self._read_masks)
        try:
            cost = kind.formula(call)
        except Exception as error:
            trace.missing.add(f"{kind.name} (its formula failed: {describe(error)})")
            return
        flops, kept = cost if isinstance(cost, Cost) else (cost, 1.0)
        flops *= 4 if operand.is_complex() else 1  # real multiply-adds in a complex one
        trace.masks_read &= kept is not None
        entry = Entry(
            kind.name, phase, registry.precision_of(kind.name, operand), flops, 1 if kept is None else kept
        )
        entry.split = self._is_split if diverted is None else None
        if kind.name in _MATMULS and _all_dense(args):
            left, right = args[_MATMULS[kind.name] :][:2]
            entry.sizes = (*left.shape, right.shape[1]) if left.ndim == 2 else ()
            if diverted is None and kind.name != "aten::_scaled_mm":  # whose layouts are all alike
                if node is None:
                    self.repeats.see_forward(number, left, right)
                elif self.repeats.is_repeat(number, left, right):
                    entry.phase = RECOMPUTE
        trace.entries.append(entry)
        if phase == BACKWARD:
            self._inherit(entry, number)
        elif diverted is None:
            self._explicit.see_product(entry, args, out)
            self._remember(entry, number, any(t.requires_grad for t in tensors))

    def _is_here(self, where: torch.device, trace: Trace) -> bool:
        if self._device is None or where == self._device:
            return True
        if where.type != "cpu":
            trace.missing.add(f"work on {where}, while the monitor follows {self._device}")
        return False

    def _remember(self, entry: Entry, number: int, differentiable: bool) -> None:
        if self._module_names is not None:
            entry.module = self._module_names.get(id(internals.current_module()), "")
        if (differentiable and torch.is_grad_enabled()) or number not in self._origins:
            self._origins[number] = entry

    def _inherit(self, entry: Entry, number: int) -> None:
        """A gradient belongs to its forward's module, and in explicit attention has its forward's mask."""
        if origin := self._origins.get(number):
            entry.module = origin.module
            if entry.operator == "aten::bmm" and entry.flops == origin.flops:
                entry.kept = origin.kept


def _all_dense(args: Any) -> bool:
    return all(t.layout == torch.strided and not t.is_nested for t in internals.tensors_in(args))
