"""Collects what one watched batch is seen to do, by the dispatch mode and by the listeners in `hidden/`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from mfu_monitor.flops.count import Entry, Gap, GapKind, Trace
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import Call, Cost, Formula
from mfu_monitor.flops.watching.provenance import Provenance
from mfu_monitor.flops.watching.repeats import Repeats
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.records import BACKWARD, OPTIMIZER
from mfu_monitor.torch_compat import call_stack, internals
from mfu_monitor.torch_compat.dispatch import quietly

T = TypeVar("T")


@dataclass(eq=False)
class Scope:
    """A running call of a custom operator, or of an autograd function's forward or backward."""

    name: str
    provenance: Provenance | None = None
    repeats: Repeats | None = None
    trace: Trace | None = None  # for what runs inside it, if that is only evidence
    node: Any = None  # of a backward
    has_formula: bool = False  # which covers all inside it, so that the mode is off
    triton_precisions: list[str] = field(default_factory=list)
    casts: list[torch.dtype] | None = None  # of the narrow matrices made inside it, if those are wanted

    def follow(self, func: Any, name: str, args: Any, kwargs: Any, out: Any) -> None:
        if self.provenance:
            self.provenance.follow(func, name, args, kwargs, out)
        if self.repeats:
            self.repeats.follow((args, kwargs), out)
        if self.casts is not None:
            self.casts += [t.dtype for t in internals.tensors_in(out) if t.ndim > 1 and registry.is_narrow(t)]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []


@dataclass(eq=False)
class Tally:
    device: torch.device | None  # work on any other is not this device's work; None counts all
    read_masks: bool = True  # which waits for the device
    fake: bool = False  # whether fake tensors count; in a real step they are only a compiler's
    # Gives the trace of the compiled call that the running operator belongs to, if any.
    compiled_trace: Callable[[], Trace | None] = lambda: None
    module_names: Mapping[int, str] | None = None  # by `id`, for a breakdown by module
    trace: Trace = field(default_factory=Trace)
    paused: bool = False
    error: Exception | None = None
    capture: Trace | None = None  # of the CUDA graph that is being recorded
    _thread: _PerThread = field(default_factory=_PerThread)

    @property
    def is_counting(self) -> bool:
        return self.error is None and not self.paused

    def safely(self, action: Callable[..., T], *args: Any) -> T | None:
        """Runs a part of the counting. A failure in it ends the counting, and never reaches the step."""
        try:
            return action(*args) if self.is_counting else None
        except ours() as error:
            self.error = error
            return None

    @property
    def scope(self) -> Scope | None:
        return self._thread.scopes[-1] if self._thread.scopes else None

    def open(self, scope: Scope) -> None:
        self._thread.scopes.append(scope)

    def close(self, scope: Scope) -> None:
        scopes = self._thread.scopes
        if scope in scopes:
            del scopes[scopes.index(scope) :]

    def running_function(self) -> Any:
        """The node of the innermost autograd function whose backward is running on this thread."""
        return next((scope.node for scope in reversed(self._thread.scopes) if scope.node is not None), None)

    def saw_written(self, tensors: Any) -> None:
        """Notes that these were written by something that is accounted for, though no operator of torch's."""
        if self.scope and self.scope.provenance:
            self.scope.provenance.wrote(tensors)

    def is_unexplained(self, scope: Scope, results: Any) -> bool:
        """Whether code that we did not see has made the scope's results."""
        return scope.provenance is not None and quietly(
            scope.provenance.is_unseen, results, not self.is_diverted()
        )

    def is_diverted(self) -> bool:
        """Whether compiled code is running or a CUDA graph is being recorded, so that no value may be read."""
        return self.capture is not None or self.compiled_trace() is not None

    def target(self) -> Trace:
        """Where the work that runs now belongs."""
        own = (scope.trace for scope in reversed(self._thread.scopes) if scope.trace is not None)
        return next(own, None) or self.capture or self.compiled_trace() or self.trace

    def counts(self, tensors: list[torch.Tensor]) -> bool:
        return self.fake or not internals.has_fakes(tensors)

    def is_here(self, operand: torch.Tensor | None) -> bool:
        """Whether work on this operand is our device's. Another accelerator's is noted as a gap."""
        if self.device is None or operand is None or operand.device == self.device:
            return True
        if operand.device.type != "cpu":
            self.miss(GapKind.OTHER, f"work on {operand.device}, while the monitor follows {self.device}")
        return False

    def miss(self, kind: GapKind, work: str) -> None:
        """Notes work that cannot be counted. An optimizer's is no part of the model FLOPs anyway."""
        if call_stack.current_phase() != OPTIMIZER:
            self.target().gaps.add(Gap(kind, work))

    def apply(self, name: str, formula: Formula, call: Call, phase: str) -> list[Entry]:
        """Applies the formula. Returns an entry for the call's work, and then one for any recomputation in it."""
        operand = registry.multiplied(internals.tensors_in((call.args, call.kwargs)))
        if not self.is_here(operand):
            return []
        try:
            cost = quietly(formula, call)
        except ours() as error:
            self.miss(GapKind.FORMULA_FAILED, f"{name} (its formula failed: {describe(error)})")
            return []
        cost = cost if isinstance(cost, Cost) else Cost(cost)
        if phase != OPTIMIZER:
            self.target().masks_read &= cost.kept is not None
        entries = registry.arithmetic_of(name, call).entries(cost, phase)
        if self.module_names is not None and phase != BACKWARD:
            for entry in entries:
                entry.module = self.module_names.get(id(call_stack.current_module()), "")
        return entries

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            if entry.phase == OPTIMIZER:
                self.trace.optimizer.append(entry)
            else:
                self.target().entries.append(entry)
