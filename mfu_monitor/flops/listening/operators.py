"""Hears the heavy operators, and the calls behind which other kernels may run, and adds them to the current sums."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from torch import is_grad_enabled

from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import Call, Cost
from mfu_monitor.flops.listening.costs import Add, Costs, Signature
from mfu_monitor.flops.listening.sums import COMPILED, GRAPH, Site, Sums, Unheard
from mfu_monitor.flops.listening.traffic import GATHERS, Traffic
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.schema.records import BACKWARD, FORWARD, OPTIMIZER
from mfu_monitor.torch_compat import autograd, call_stack, dynamo, internals, taps
from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.dispatch import quietly
from mfu_monitor.torch_compat.internals import FakeTensor
from mfu_monitor.torch_compat.patching import Patches, untraced, weakly
from mfu_monitor.torch_compat.taps import Tap

_LOOKUP = "aten::embedding"
_CHOICES = ("aten::argmax", "aten::max", "aten::topk", "aten::sort", "aten::multinomial")


class Passes(Protocol):
    """Hears where the model's forward passes begin and end."""

    def see_lookup(self, table: torch.Tensor, ids: torch.Tensor) -> None: ...

    def see_compiled(self, call: dynamo.CompiledCall) -> None: ...

    def see_early_product(self) -> None:
        """Hears of each product of a forward pass while `after_backward` is set."""

    def see_choice(self, scores: torch.Tensor) -> None: ...


class Operators:
    """Nothing is heard while `sums` is None. A failure is kept in `error`, and never reaches the step."""

    def __init__(self, device: torch.device, passes: Passes) -> None:
        self.sums: Sums | None = None
        self.traffic: Traffic | None = None
        self.is_on = False
        self.is_paused = False
        self.after_backward = True  # set by each product of a backward pass, for `passes` to clear
        self.error: Exception | None = None
        self.thread = threading.get_ident()
        self._device = device
        self._passes = passes
        self._patches = Patches()
        self._next_forward = Patches()
        self._handlers: dict[Tap, Callable[..., None]] = {}
        self._costs = Costs()
        self._sites: dict[tuple[Any, ...], Site] = {}
        self._functions: dict[type, Signature | None] = {}
        self._is_capturing = False
        self._is_skipping = False
        self._needless: set[Tap] = set()  # which have been called in a stretch that was skipped
        self._muted: set[Tap] = set()  # which are detached for now

    def start(self) -> None:
        self.thread = threading.get_ident()
        patches = self._patches
        safely = weakly(self._safely)
        patches.remove_with(self)
        patches.on_remove(partial(taps.release_unused, self.thread))
        patches.on_remove(weakly(self._detach))
        if not self._handlers:
            self.find_operators()
        self.is_on = True
        for tap in self._handlers:
            tap.attach(self)
        dynamo.around_compiling(patches, taps.unheard)
        dynamo.on_compiled_call(patches, partial(safely, Operators._see_compiled))
        autograd.before_forward_of_functions(patches, partial(safely, Operators._see_function))
        dynamo.on_cuda_graph(patches, "replay", partial(safely, Operators._see_graph))
        dynamo.on_cuda_graph(patches, "capture_begin", partial(weakly(self._see_capture), True))
        dynamo.on_cuda_graph(patches, "capture_end", partial(weakly(self._see_capture), False))

    def find_operators(self) -> None:
        """A library may define its operators as late as in the first step."""
        self._sites.clear()  # the setting of TF32 may have changed too
        for tap in taps.taps_of((*registry.operators_with_formulas(), _LOOKUP, *_CHOICES)):
            if tap not in self._handlers:
                self._handlers[tap] = self._handler_of(tap)
                if self.is_on:
                    tap.attach(self)

    def _handler_of(self, tap: Tap) -> Callable[..., None]:
        if tap.name == _LOOKUP:
            return self._see_lookup
        if tap.name in _CHOICES:
            return self._see_choice
        names = internals.parameter_names(tap.operator)
        signature = Signature(registry.find(tap.operator, tap.name), names)  # type: ignore[arg-type]
        if tap.name in registry.MATRIX_PRODUCTS and not registry.is_users(tap.name):
            return partial(self._see_product, registry.MATRIX_PRODUCTS[tap.name], signature)
        return partial(self._see_operator, signature)

    def stop(self) -> None:
        self._patches.remove()

    def _detach(self) -> None:
        self._next_forward.remove()
        self._needless.clear()
        self._muted.clear()
        self._is_skipping = False
        self.is_on = False
        self.sums = None
        for tap in self._handlers:
            tap.detach(self)

    def skip(self) -> None:
        """Hears no product until `listen`, and makes the ones that such stretches call cost nothing."""
        self.sums = None
        self._is_skipping = True
        for tap in self._needless - self._muted:
            self._muted.add(tap)
            tap.detach(self)

    def hear_choices(self, is_wanted: bool) -> None:
        """Turns the taps of choices on or off, as sampling makes several a token. Do not call it inside a choice."""
        if not self.is_on:
            return
        for tap in self._handlers:
            if tap.name in _CHOICES and is_wanted:
                tap.attach(self)
            elif tap.name in _CHOICES:
                tap.detach(self)

    def listen(self, sums: Sums | None, *, without: Collection[str] = ()) -> None:
        """Adds what is heard from now on to `sums`. `without` are operators whose work they have already."""
        self.sums = sums
        self._is_skipping = False
        while self._muted:
            self._muted.pop().attach(self)
        if not self.is_on:
            return
        if without:
            for tap in self._handlers:
                if tap.name in without:
                    self._muted.add(tap)
                    tap.detach(self)
        if sums and sums.counts_bytes and self.traffic and self.traffic.has_experts:
            for tap in taps.taps_of(GATHERS):
                self._handlers[tap] = self._see_gather
                tap.attach(self)

    def hear(self, tap: Tap, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        if self.is_paused or self._is_capturing or self.error:
            return
        try:
            self._handlers[tap](tap, args, kwargs, out)
        except ours() as error:
            self.error = error

    def _safely(self, method: Callable[..., None], *args: Any) -> None:
        try:
            method(self, *args)
        except ours() as error:
            self.error = error

    def _is_here(self, tensor: torch.Tensor) -> bool:
        return type(tensor) is not FakeTensor and tensor.device == self._device

    def _phase(self, tracks_gradient: bool) -> str:
        if backward_pass() != -1:
            self.after_backward = True
            return call_stack.current_phase(may_create_graph=True) if tracks_gradient else BACKWARD
        is_decoding = self.sums is not None and self.sums.counts_bytes
        phase = FORWARD if tracks_gradient or is_decoding else call_stack.current_phase()
        if self.after_backward and phase == FORWARD:
            self._passes.see_early_product()
        return phase

    def _see_product(
        self, first: int, signature: Signature, tap: Tap, args: Any, kwargs: Any, out: Any
    ) -> None:
        """The usual product, in a fraction of the time that its formula takes."""
        sums = self.sums
        left, right = args[first], args[first + 1]
        is_dense = left.layout is right.layout is torch.strided and not (left.is_nested or right.is_nested)
        if sums is None or not is_dense or not (dtype := left.dtype).is_floating_point:
            self._see_operator(signature, tap, args, kwargs, out)
        elif type(left) is not FakeTensor and left.device == self._device:
            tracks = is_grad_enabled()
            phase = self._phase(tracks)
            if (site := self._sites.get(key := (tap, phase, dtype, tracks))) is None:
                site = self._sites[key] = Site(tap.name, phase, registry.precision_of(tap.name, left), tracks)
            sums.flops[site] += 2 * left.numel() * right.shape[-1]
            if sums.counts_bytes and self.traffic:
                self.traffic.see_product(sums, left, right)

    def _see_operator(self, signature: Signature, tap: Tap, args: Any, kwargs: Any, out: Any) -> None:
        sums = self.sums
        if sums is None:
            if self._is_skipping:
                self._needless.add(tap)
        elif self._is_here(_first_tensor(args, kwargs)):
            tracks = torch.is_grad_enabled()
            phase = self._phase(tracks)
            call = Call(args, kwargs, {}, out, may_read=False, read_masks=False)
            adder = partial(_operator_adder, tap.name, phase, tracks)
            quietly(self._costs.add, sums, (tap, phase, tracks), signature, call, adder)
            if sums.counts_bytes and self.traffic:
                call.named.update(internals.bind(tap.operator, args, kwargs))
                quietly(self.traffic.see_call, sums, tap.name, call)

    def _see_gather(self, tap: Tap, args: Any, kwargs: Any, out: Any) -> None:
        if self._is_skipping:
            self._needless.add(tap)
        elif self.sums and self.sums.counts_bytes and self.traffic and self._is_here(out):
            quietly(self.traffic.see_gather, self.sums, args)

    def _see_lookup(self, tap: Tap, args: Any, kwargs: Any, out: Any) -> None:
        if backward_pass() == -1 and self._is_here(out):
            self._passes.see_lookup(*args[:2])

    def _see_choice(self, tap: Tap, args: Any, kwargs: Any, out: Any) -> None:
        if not args[0].requires_grad and self._is_here(args[0]):
            self._passes.see_choice(args[0])

    def _is_listening(self) -> bool:
        is_ours = autograd.works_for(self.thread) and not autograd.is_compiler_at_work()
        return is_ours and not (self.is_paused or self._is_capturing or self.error)

    def _see_capture(self, is_capturing: bool, graph: Any) -> None:
        self._is_capturing = is_capturing

    def _see_graph(self, graph: Any) -> None:
        if self.sums and self._is_listening():
            self.after_backward |= backward_pass() != -1
            self.sums.unheard[Unheard(GRAPH, id(graph))] += 1

    def _see_compiled(self, call: dynamo.CompiledCall) -> None:
        # One that is given no tensor or module is the optimizer's step, which only some batches take.
        has_inputs = internals.tensors_in((call.args, call.kwargs)) or dynamo.called_module(call.function)
        if has_inputs and self._is_listening() and (phase := call_stack.current_phase()) != OPTIMIZER:
            if phase == FORWARD:
                self._passes.see_compiled(call)
            if self.sums:
                self.sums.unheard[Unheard(COMPILED)] += 1

    def _see_function(self, node: Any) -> None:
        function = autograd.function_of(node)
        if function.__module__.startswith("torch.") or not (self.sums and self._is_listening()):
            return
        if function not in self._functions:
            self._functions[function] = _signature_of(function)
        work = Unheard(registry.dotted_name(function))
        if signature := self._functions[function]:
            see = partial(self._safely, Operators._see_forward, work, signature, node)
            self._next_forward.around(function, "forward", partial(_forward, torch.compiler.disable(see)))
        else:
            self.sums.unheard[work] += 1

    def _see_forward(self, work: Unheard, signature: Signature, node: Any, args: Any, kwargs: Any) -> None:
        self._next_forward.remove()  # before Dynamo or the function itself can meet the patch
        args = autograd.given_to_apply(node, args)
        if self.sums and not internals.has_fakes((args, kwargs)):
            call = Call(args, kwargs, {}, None, may_read=False, read_masks=False)
            quietly(self._costs.add, self.sums, work, signature, call, lambda _: partial(_add_unheard, work))


@untraced
def _forward(see: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    see(args, kwargs)
    return original(*args, **kwargs)


def _signature_of(function: Any) -> Signature | None:
    formulas = registry.find_for_function(function)
    return formulas and Signature(formulas.forward, registry.forward_parameters(function))


def _first_tensor(args: Any, kwargs: Any) -> torch.Tensor:
    return args[0] if args and isinstance(args[0], torch.Tensor) else internals.tensors_in((args, kwargs))[0]


def _add_unheard(work: Unheard, cost: Cost, sums: Sums, times: float) -> None:
    sums.unheard[work] += times * cost.flops


def _operator_adder(name: str, phase: str, tracks_gradient: bool, call: Call) -> Add:
    arithmetic = registry.arithmetic_of(name, call)

    @lru_cache(maxsize=1)
    def sites_of(cost: Cost) -> list[tuple[Site, float]]:
        return [
            (Site(name, each.phase, each.precision, tracks_gradient, each.kept, each.executed), each.flops)
            for each in arithmetic.entries(cost, phase)
        ]

    def add(cost: Cost, sums: Sums, times: float) -> None:
        sums.masks_read &= cost.kept is not None
        for site, flops in sites_of(cost):
            sums.flops[site] += times * flops

    return add
