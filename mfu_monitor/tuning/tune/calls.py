"""Records the model's outermost calls in one batch, with the gradients that came back to them, and runs them again.

A step may fetch a new batch each time. The recorded calls are the same batch at will, without an update. And an error
in them can be caught, even where the step itself belongs to a script.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mfu_monitor.batches import info_of
from mfu_monitor.flops.listening.inputs import tensors_of
from mfu_monitor.flops.watching.objects import map_leaves, tensors_within
from mfu_monitor.torch_compat import dynamo
from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.internals import autocast_dtype, tensors_in
from mfu_monitor.torch_compat.patching import Patches, caller
from mfu_monitor.tuning.tune.target import Target

_MOST_CALLS = 200  # a recurrent cell's first ones are enough
_SCALE = 2**-4  # keeps gradients that a GradScaler has scaled clear of overflow


class _Stored:
    """A tensor's values on the host, so that trials have all of the device's memory."""

    __slots__ = ("_device", "_requires_grad", "_values")

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.detach().to("cpu", copy=True)
        self._device = tensor.device
        self._requires_grad = tensor.requires_grad

    def load(self) -> Tensor:
        return self._values.to(self._device, copy=True).requires_grad_(self._requires_grad)


@dataclass
class Call:
    module: nn.Module | None  # None for a cross-entropy outside the model
    arguments: tuple[Any, Any]
    autocast: torch.dtype | None
    gradients: dict[int, _Stored] = field(default_factory=dict)  # by the output's place

    def run(self, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
        """Runs forward and backward. Returns the outputs that were trained on, and the inputs' gradients."""
        args, kwargs = _converted(self.arguments, _Stored, _Stored.load)
        leaves = [tensor for tensor in tensors_within((args, kwargs)) if tensor.requires_grad]
        args, kwargs = _converted((args, kwargs), Tensor, _as_activation)
        with torch.enable_grad(), torch.autocast(device.type, self.autocast, self.autocast is not None):
            function = functional.cross_entropy if self.module is None else self.module
            outputs = _outputs(function(*args, **kwargs))
        del args, kwargs
        trained = {place: outputs[place] for place in self.gradients if outputs[place].requires_grad}
        del outputs
        given = [self.gradients[place].load().detach().mul_(_SCALE) for place in trained]
        torch.autograd.backward(list(trained.values()), given)
        return [each.detach() for each in trained.values()], [x.grad for x in leaves if x.grad is not None]


def _converted(arguments: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """What is passed twice, as ids and labels often are, stays one object. Or else it would be compiled anew."""
    done: dict[int, Any] = {}

    def once(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = convert(value)
        return done[id(value)]

    return map_leaves(arguments, kind, once)


def _as_activation(tensor: Tensor) -> Tensor:
    """A leaf may not be changed in place."""
    return tensor.clone() if tensor.requires_grad else tensor


def _outputs(result: Any) -> list[Tensor]:
    # Objects are opened only if need be, since a key-value cache comes and goes.
    return tensors_in(result) or tensors_within(result)


@dataclass
class Recorded:
    calls: list[Call] = field(default_factory=list)
    loss_callers: set[str] = field(default_factory=set)  # the Python modules that call `cross_entropy`
    tokens: float = 0.0  # in all batches of the step


class _Recorder:
    def __init__(self, target: Target) -> None:
        self.recorded = Recorded()
        self._device = target.device
        self._modules = [module for root in target.roots for module in _callable_parts(root)]
        self._routes: dict[nn.Module, Any] = {}
        self._is_inside = False
        self._is_over = False

    def listen(self) -> None:
        for module in dict.fromkeys(self._modules):
            self._routes[module] = dynamo.route_calls(module, partial(self._call, module))

    def stop(self) -> None:
        while self._routes:
            dynamo.route_calls(*self._routes.popitem())

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.stop()  # so that the calls inside go their usual way, and no compiled code meets this
        self._is_inside = True
        try:
            # A compiled wrapper has work of its own in `__call__`, which has been done.
            return self._record(module, partial(nn.Module.__call__, module), args, kwargs)
        finally:
            self._is_inside = False
            self.listen()

    def cross_entropy(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        self.recorded.loss_callers.add(caller().f_globals.get("__name__", ""))
        return original(*args, **kwargs) if self._is_inside else self._record(None, original, args, kwargs)

    def _record(self, module: nn.Module | None, function: Any, args: Any, kwargs: Any) -> Any:
        calls = self.recorded.calls
        trains = torch.is_grad_enabled() and backward_pass() == -1
        if trains and module is not None and (tokens := info_of(tensors_of(args, kwargs)).tokens) > 0:
            self.recorded.tokens += tokens
        if self._is_over or not trains or len(calls) >= _MOST_CALLS:
            return function(*args, **kwargs)
        call = Call(module, _converted((args, kwargs), Tensor, _Stored), autocast_dtype(self._device))
        result = function(*args, **kwargs)
        outputs = _outputs(result)
        has_loss = bool(outputs) and outputs[0].numel() == 1
        for place, output in enumerate(outputs):
            if output.requires_grad and not output.is_leaf:
                output.register_hook(partial(self._see_gradient, call, place, has_loss))
        calls.append(call)
        return result

    def _see_gradient(self, call: Call, place: int, has_loss: bool, gradient: Tensor | None) -> None:
        self._is_over = True
        comes_from_loss = has_loss and 0 in call.gradients  # as that of the logits beside it does
        if gradient is not None and not comes_from_loss:
            call.gradients.setdefault(place, _Stored(gradient))


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """DDP would communicate when it is run again, and what compiled code calls cannot be heard."""
    has_weights = next(module.parameters(), None) is not None
    if has_weights and not any(isinstance(m, nn.parallel.DistributedDataParallel) for m in module.modules()):
        if "_FabricModule" not in str(type(module)):
            yield module
        if dynamo.is_compiled(module):
            return
    for child in module.children():
        yield from _callable_parts(child)


@contextmanager
def recording(target: Target, *, with_loss: bool) -> Iterator[Recorded]:
    """Run a step inside. `with_loss` replaces `cross_entropy`, which compiled code that calls it would notice."""
    recorder = _Recorder(target)
    with ExitStack() as stack:
        stack.callback(recorder.stop)
        recorder.listen()
        if with_loss:
            stack.enter_context(Patches()).around(functional, "cross_entropy", recorder.cross_entropy)
        yield recorder.recorded
    recorder.recorded.calls = [call for call in recorder.recorded.calls if call.gradients]
