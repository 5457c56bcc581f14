"""Follows the calls of autograd functions, and of the plain functions that have a formula.

A formula stands for all that its function does. Any other function is counted by the operators inside it, and named
if its result came from none of them.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from mfu_monitor.flops.count import Entry, GapKind, Trace
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import PLAIN_FUNCTIONS, Call, FunctionFormulas, PlainFunction
from mfu_monitor.flops.watching.provenance import Provenance
from mfu_monitor.flops.watching.repeats import Repeats
from mfu_monitor.flops.watching.tally import Scope
from mfu_monitor.flops.watching.watcher import Watcher
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.schema.records import BACKWARD, OPTIMIZER
from mfu_monitor.torch_compat import autograd, call_stack, internals
from mfu_monitor.torch_compat.patching import Patches, untraced

_WIDE = ("fp32", "tf32")


@dataclass
class _Running:
    scope: Scope
    node: Any = None  # in a forward
    entries: list[Entry] = field(default_factory=list)
    for_backward: Repeats | list[Entry] | None = None
    arguments: Any = None  # which a kernel that has a formula may write to


class Functions:
    def __init__(self, watcher: Watcher, patches: Patches) -> None:
        self._watcher = watcher
        self._tally = watcher.tally
        self._formulas: dict[type, FunctionFormulas | None] = {}
        self._key = object()  # under which a node keeps what its forward left for its backward
        self._next_forward = Patches()
        patches.on_remove(self._next_forward.remove)
        autograd.before_forward_of_functions(patches, self._expect_forward)
        autograd.around_backward_of_functions(patches, partial(self._run, self._begin_backward))
        for plain in PLAIN_FUNCTIONS:
            for module in _loaded_modules(plain.package):
                if callable(vars(module).get(plain.name)):
                    begin = partial(self._begin_plain, plain, vars(module)[plain.name])
                    patches.around(module, plain.name, partial(self._run, begin))

    def _expect_forward(self, node: Any) -> None:
        if self._watcher.is_on():
            function = autograd.function_of(node)
            begin = partial(self._begin_forward, node, torch.is_grad_enabled())
            self._tally.safely(self._next_forward.around, function, "forward", partial(self._run, begin))

    @untraced
    def _run(self, begin: Callable[..., _Running], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = self._begin(begin, args, kwargs)
        if running is None:
            return original(*args, **kwargs)
        out = None
        try:
            out = original(*args, **kwargs)
            return out
        finally:
            self._end(running, out)

    @torch.compiler.disable
    def _begin(self, begin: Callable[..., _Running], args: Any, kwargs: Any) -> _Running | None:
        if not self._watcher.is_on():
            return None
        self._next_forward.remove()  # before Dynamo or the function itself can meet the patch
        running = self._tally.safely(begin, args, kwargs)
        if running:
            self._tally.open(running.scope)
            if running.scope.has_formula:
                self._watcher.leave()
        return running

    @torch.compiler.disable
    def _end(self, running: _Running, out: Any) -> None:
        if running.scope.has_formula:
            self._watcher.__enter__()
        self._tally.close(running.scope)
        self._tally.safely(self._settle, running, out)

    def _begin_forward(self, node: Any, grad_enabled: bool, args: Any, kwargs: Any) -> _Running:
        function = autograd.function_of(node)
        args = autograd.given_to_apply(node, args)
        if function not in self._formulas:
            self._formulas[function] = registry.find_for_function(function)
        formulas = self._formulas[function]
        scope = _scope(function, (args, kwargs))
        if formulas is None:
            return _Running(scope, node, for_backward=scope.repeats)
        call = self._call(registry.forward_parameters(function), args, kwargs)
        name = function.__name__
        running = _Running(Scope(scope.name, has_formula=True), node, arguments=(args, kwargs))
        tensors = internals.tensors_in((args, kwargs))
        with torch.set_grad_enabled(grad_enabled):  # as the caller had it
            phase = call_stack.current_phase()
            trains = internals.tracks_gradient(tensors)
        if self._tally.counts(tensors):
            running.entries = self._tally.apply(name, formulas.forward, call, phase)
            running.for_backward = []
            if trains and phase != OPTIMIZER:
                running.for_backward = self._tally.apply(name, formulas.backward, call, BACKWARD)
        if phase != OPTIMIZER and any(entry.precision in _WIDE for entry in running.entries):
            running.scope = Scope(scope.name, trace=Trace(), casts=[])  # watched, to learn what it multiplies
        return running

    def _begin_backward(self, args: Any, kwargs: Any) -> _Running:
        node, *gradients = args
        scope = _scope(autograd.function_of(node), gradients)
        left = node.metadata.get(self._key)
        if isinstance(left, list):
            scope = Scope(scope.name, node=node, has_formula=True)
            return _Running(scope, entries=[dataclasses.replace(entry) for entry in left])
        scope.node = node
        scope.repeats = left if left and left.begin_backward(gradients) else None
        return _Running(scope)

    def _begin_plain(self, plain: PlainFunction, function: Any, args: Any, kwargs: Any) -> _Running:
        call = self._call(plain.parameters or list(inspect.signature(function).parameters), args, kwargs)
        running = _Running(Scope(plain.name, has_formula=True), arguments=(args, kwargs))
        if self._tally.counts(internals.tensors_in((args, kwargs))):
            running.entries = self._tally.apply(plain.name, plain.formula, call, call_stack.current_phase())
        return running

    def _call(self, names: Any, args: Any, kwargs: Any) -> Call:
        named = dict(zip(names, args, strict=False)) | kwargs
        return Call(args, kwargs, named, None, not self._tally.is_diverted(), self._tally.read_masks)

    def _settle(self, running: _Running, out: Any) -> None:
        tally = self._tally
        scope = running.scope
        if tally.is_unexplained(scope, out) and tally.is_here(registry.multiplied(internals.tensors_in(out))):
            tally.miss(GapKind.NO_FORMULA, scope.name)
        tally.saw_written((running.arguments, out))
        if isinstance(running.for_backward, list):
            self._correct_precision([*running.entries, *running.for_backward], running)
        tally.add(running.entries)
        if running.for_backward is not None:
            running.node.metadata[self._key] = running.for_backward

    def _correct_precision(self, entries: list[Entry], running: _Running) -> None:
        """Corrects the entries' precision. A function casts its arguments itself, so fp32 ones do not tell it."""
        scope = running.scope
        operand = registry.multiplied(internals.tensors_in(running.arguments))
        autocast = None if operand is None else internals.autocast_dtype(operand.device)
        products = sorted(scope.trace.entries if scope.trace else [], key=lambda entry: -entry.flops)
        evidence = [  # the best first
            *scope.triton_precisions,
            *(product.precision for product in products),
            *(precision_name(dtype) for dtype in (*(scope.casts or ()), autocast) if dtype),
        ]
        for entry in entries:
            entry.module = entries[0].module
            if evidence and entry.precision in _WIDE:
                entry.precision = evidence[0]


def _scope(function: type, given: Any) -> Scope:
    module = function.__module__
    name = f"autograd function {function.__qualname__} of {module}"
    if module.startswith("torch."):  # torch's own call nothing hidden, but a branch's backward runs it again
        return Scope(name, repeats=Repeats() if internals.is_control_flow(module) else None)
    is_known = registry.has_no_products(registry.dotted_name(function))
    return Scope(name, None if is_known else Provenance(given), Repeats())


def _loaded_modules(package: str) -> list[Any]:
    if package not in sys.modules:
        return []
    inside = (module for name, module in list(sys.modules.items()) if f"{name}.".startswith(f"{package}."))
    return [module for module in inside if module is not None]
