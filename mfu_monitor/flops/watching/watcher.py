"""A dispatch mode that lets every operator run as it would, and applies a formula to the heavy ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mfu_monitor.flops.count import GapKind, Trace
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import Call, Formula
from mfu_monitor.flops.watching import explicit_attention
from mfu_monitor.flops.watching.origins import Origins
from mfu_monitor.flops.watching.provenance import Provenance
from mfu_monitor.flops.watching.sharding import Shards
from mfu_monitor.flops.watching.tally import Scope, Tally
from mfu_monitor.schema.records import BACKWARD, OPTIMIZER, RECOMPUTE
from mfu_monitor.torch_compat import call_stack, internals
from mfu_monitor.torch_compat.dispatch import Operator, PassiveMode, quietly
from mfu_monitor.torch_compat.exemptions import Exemptions

# These run the operator that is their first argument, or their second.
_RUNS_ANOTHER = {
    "higher_order::run_and_save_rng_state": 0,
    "higher_order::graphsafe_run_with_rng_state": 0,
    "higher_order::run_with_rng_state": 1,
}
# These run the functions among their arguments, as often as the data has it.
CONTROL_FLOW = {
    f"higher_order::{name}" for name in ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl")
}
# Where their two matrices begin.
_MATMULS = registry.MATRIX_PRODUCTS | {"aten::_scaled_mm": 0}
_FEW = 8  # tensors in a list that an operator is given; a longer one counts towards `Watcher.joined`
# Whether a custom operator was seen to multiply matrices, by its name. A replay does not run it, and looks it up.
_MULTIPLIES: dict[str, bool] = {}


class _Kind(NamedTuple):
    name: str
    operator: Operator
    formula: Formula | None
    suspect: bool  # it has no formula, and may be heavy


class Watcher(PassiveMode):
    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self.tally = tally
        self.exemptions = Exemptions(self)
        self.joined = 0  # autograd nodes in long lists, as when the steps of a recurrence are stacked
        self._kinds: dict[Any, _Kind] = {}
        self._explicit = explicit_attention.ExplicitAttention(tally.read_masks)
        self._shards = Shards()
        self._origins = Origins()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tally = self.tally
        if types and any(map(internals.dispatches_itself, types)):
            tally.safely(self._shards.see_distributed, (args, kwargs))
            return NotImplemented  # a subclass such as DTensor goes first, and we see its plain operators
        kwargs = kwargs or {}
        kind = self._kinds.get(func) or tally.safely(self._classify, func)
        if kind is None:
            return func(*args, **kwargs)
        if not tally.is_counting or self.exemptions.passes_whole(kind.name):
            return kind.operator.run(args, kwargs)
        if kind.operator.is_composite(args, kwargs):
            return kind.operator.run(args, kwargs, inside=self)
        if kind.name in CONTROL_FLOW:
            return func(*(self._watched(arg) if callable(arg) else arg for arg in args), **kwargs)
        if kind.suspect and tally.safely(self._can_look_inside, kind, args, kwargs):
            return self._look_inside(func, kind, args, kwargs)
        out = kind.operator.run(args, kwargs)
        tally.safely(self._observe, func, kind, args, kwargs, out)
        return out

    def _classify(self, func: Any) -> _Kind:
        name = internals.operator_name(func)
        formula = registry.find(func, name)
        suspect = formula is None and registry.may_be_heavy(name)
        self._kinds[func] = _Kind(name, Operator(func, name), formula, suspect)
        return self._kinds[func]

    def _watched(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return branch(*args, **kwargs)

        return run

    def _can_look_inside(self, kind: _Kind, args: Any, kwargs: Any) -> bool:
        is_real = not internals.has_fakes((args, kwargs))
        is_custom = not kind.name.startswith("aten::")
        return is_custom and is_real and not self.tally.fake and kind.operator.can_open(args, kwargs)

    def _look_inside(self, func: Any, kind: _Kind, args: Any, kwargs: Any) -> Any:
        """What a custom operator calls tells whether it needs a formula, whatever its name."""
        tally = self.tally
        written = internals.written_tensors(func, args, kwargs)
        scope = Scope(kind.name, Provenance((args, kwargs), to_fill=written), trace=Trace())
        try:
            tally.open(scope)
            out = kind.operator.run(args, kwargs, inside=self)
        finally:
            tally.close(scope)
        tally.safely(self._judge, scope, args, kwargs, (out, written))
        return out

    def _judge(self, scope: Scope, args: Any, kwargs: Any, results: Any) -> None:
        tensors = internals.tensors_in((args, kwargs))
        inside = scope.trace or Trace()
        is_opaque = self.tally.is_unexplained(scope, results) and registry.is_heavy(scope.name, tensors)
        _MULTIPLIES[scope.name] = bool(is_opaque or inside.entries or inside.gaps)
        self.tally.saw_written((tensors, results))
        self._name_if_heavy(scope.name, tensors)

    def _observe(self, func: Any, kind: _Kind, args: Any, kwargs: Any, out: Any) -> None:
        scope = self.tally.scope
        self.exemptions.see(kind.name, args, out)
        if not self._shards.active and not (scope and scope.repeats):  # both follow gradients
            self.exemptions.save_memory(kind.name, args, out)
        if args and type(args[0]) is list and len(args[0]) > _FEW and internals.tracks_gradient(args[0]):
            self.joined += len(args[0])
        is_split = self._shards.active and self._shards.follow(kind.name, (args, kwargs), out)
        if kind.name in _RUNS_ANOTHER:
            func, *rest = args[_RUNS_ANOTHER[kind.name] :]
            args = tuple(rest)
            kind = self._kinds.get(func) or self._classify(func)
        if kind.formula or kind.suspect:
            self._count(func, kind, args, kwargs, out, is_split)
        elif kind.name in explicit_attention.OPERATORS and not self.tally.is_diverted():
            quietly(self._explicit.see, kind.name, args, out)
            self.tally.trace.masks_read &= not self._explicit.unread
        if scope:
            scope.follow(func, kind.name, args, kwargs, out)

    def _count(self, func: Any, kind: _Kind, args: Any, kwargs: Any, out: Any, is_split: bool) -> None:
        tally = self.tally
        tensors = internals.tensors_in((args, kwargs))
        if not tensors or not tally.counts(tensors):
            return
        if kind.formula is None:
            self._name_if_heavy(kind.name, tensors)
            return
        phase = call_stack.current_phase()
        is_eager = not tally.is_diverted()
        call = Call(args, kwargs, internals.bind(func, args, kwargs), out, is_eager, tally.read_masks)
        entries = tally.apply(kind.name, kind.formula, call, phase)
        for entry in entries:
            entry.split = is_split if is_eager else None
        tally.add(entries)
        scope = tally.scope
        if not entries or phase == OPTIMIZER or (scope and scope.trace):
            return
        entry = entries[0]
        if kind.name in _MATMULS and _all_dense(args):
            left, right = args[_MATMULS[kind.name] :][:2]
            entry.sizes = (*left.shape, right.shape[-1])
            # The layouts of scaled matmuls are all alike.
            if scope and scope.repeats and kind.name != "aten::_scaled_mm" and scope.repeats.see(left, right):
                entry.phase = RECOMPUTE
        if phase == BACKWARD:
            self._origins.inherit(entry)
        elif is_eager:
            quietly(self._explicit.see_product, entry, args, out)
            self._origins.remember(entry, internals.tracks_gradient(tensors))

    def _name_if_heavy(self, name: str, tensors: list[torch.Tensor]) -> None:
        is_heavy = _MULTIPLIES.get(name, registry.is_heavy(name, tensors))
        if is_heavy and self.tally.is_here(registry.multiplied(tensors)):
            self.tally.miss(GapKind.NO_FORMULA, name)


def _all_dense(args: Any) -> bool:
    return all(t.layout == torch.strided and not t.is_nested for t in internals.tensors_in(args))
