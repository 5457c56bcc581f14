"""A dispatch mode that looks on without changing anything.

An ordinary mode does change things. torch switches off autocast and lazy conjugation for whatever its handler runs,
a profiler records each operator twice, and modes must be left in the reverse order of entering. This one sits below
the user's own modes, and gives each kernel the state that it would have had.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

from mfu_monitor.torch_compat import internals, taps
from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.patching import Patches, untraced

T = TypeVar("T")
_C: Any = torch._C
_Key = _C.DispatchKey


def _keys(*names: str) -> Any:
    known = (_C._dispatch_key_parse(name) for name in names)
    return reduce(or_, map(_C.DispatchKeySet, known), _C.DispatchKeySet(_Key.Undefined))


_AUTOCAST = tuple(f"Autocast{device}" for device in ("CPU", "CUDA", "XPU", "MPS"))
_FUNCTORCH = ("DynamicLayerFrontMode", "DynamicLayerBackMode", "GradWrapper", "Batched", "VmapMode")
_ALWAYS_ON = _keys("PythonTLSSnapshot", "Conjugate", "Negative", "ZeroTensor")
_TRANSFORMS = _keys(*(f"FuncTorch{name}" for name in _FUNCTORCH))
_VIEWS = _keys("ADInplaceOrView")
_BACKENDS = _C._dispatch_keyset_full_after(_Key.BackendSelect)
# Only reached from an operator that may have switched autocast off, which a mode is not told.
_CALLERS = {"aten::_euclidean_dist": "aten::cdist", "aten::_trilinear": "aten::bilinear"}
_unprofiled: set[int] = set()  # threads


class PassiveMode(TorchDispatchMode):
    """torch.compile neither traces it nor falls back to eager for it. It may be left at any time."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if internals.can_watch_compiled() and not hasattr(TorchDispatchMode, "_should_skip_dynamo"):
            cls.__torch_dispatch__ = torch.compiler.disable(cls.__torch_dispatch__)  # type: ignore[method-assign]

    def __init__(self) -> None:
        super().__init__()
        self.is_asleep = False
        self._left_in: set[int] = set()  # backward passes
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # each wants a rule of its own
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table.setdefault(type(self), partial(_dispatch, operator))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    # Unlike torch's own, these two leave its process-wide flags alone, which only nested blocks restore rightly.

    def __enter__(self) -> Any:
        stack = _get_current_dispatch_mode_stack()
        above = stack[sum(map(_stays_below, stack)) :]
        _replace_top(above, [self, *above])
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        """Takes the mode off this thread, if it is on."""
        while self in (stack := _get_current_dispatch_mode_stack()):  # twice, after an ill-timed signal
            self._left_in.add(backward_pass())
            top = stack[stack.index(self) :]
            _replace_top(top, top[1:])

    def set_asleep(self, is_asleep: bool) -> None:
        """Asleep, it keeps its place among the modes, and operators go past it at full speed.

        Unlike leaving, this is safe inside a block that restores the dispatcher's keys, as `inference_mode` does.
        """
        if _get_current_dispatch_mode_stack() == [self]:
            self.is_asleep = is_asleep
            _dispatch_to_modes(not is_asleep)

    def was_left_in_this_backward(self) -> bool:
        return backward_pass() in self._left_in - {-1}

    def is_on(self) -> bool:
        """Whether it is on for this thread. The autograd engine's threads have the modes of backward's caller."""
        return self in _get_current_dispatch_mode_stack()


def _dispatch_to_modes(is_on: bool) -> None:
    for key in (_Key.Python, _Key.PythonTLSSnapshot):
        _C._dispatch_tls_set_dispatch_key_included(key, is_on)


def allow_changes_in_inference_mode(patches: Patches) -> None:
    """Lets a mode be entered or left inside that block, whose end puts back the dispatcher's keys of its start."""

    @untraced
    def leave(original: Any, /, *args: Any) -> Any:
        try:
            return original(*args)
        finally:
            follow_stack()

    @torch.compiler.disable
    def follow_stack() -> None:
        if not any(mode.is_asleep for mode in passive_modes()):
            _dispatch_to_modes(_C._len_torch_dispatch_stack() > 0)

    patches.around(torch.inference_mode, "__exit__", leave)


def _dispatch(operator: Any, mode: PassiveMode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def _stays_below(mode: Any) -> bool:
    return isinstance(mode, PassiveMode) or hasattr(mode, "_mode_key")  # such as the fake mode


def _replace_top(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        _pop_mode()
    for mode in new:
        _push_mode(mode)


def passive_modes() -> list[PassiveMode]:
    return [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, PassiveMode)]


@torch.compiler.disable
def step_aside() -> Callable[[], None]:
    """Takes our modes off this thread, and returns the undo."""
    modes = passive_modes()
    for mode in modes:
        mode.leave()

    @torch.compiler.disable
    def undo() -> None:
        for mode in modes:
            mode.__enter__()

    return undo


@untraced
def without_passive_modes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    undo = step_aside()
    try:
        return original(*args, **kwargs)
    finally:
        undo()


class unprofiled:
    """The user's profiler does not record what runs inside."""

    def __enter__(self) -> None:
        self._is_outermost = torch.autograd._profiler_enabled() and threading.get_ident() not in _unprofiled
        if self._is_outermost:
            _unprofiled.add(threading.get_ident())
            _C._autograd._enable_record_function(False)

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            _C._autograd._enable_record_function(True)
            _unprofiled.discard(threading.get_ident())


def others_set_aside() -> AbstractContextManager[object]:
    """The user's modes do not see what runs inside, which may use modes of its own."""
    return _disable_current_modes()


def quietly(action: Callable[..., T], *args: Any) -> T:
    """Runs operators of our own, such as reading a mask, out of sight of the user's modes and profiler."""
    with unprofiled(), _C._DisableTorchDispatch():
        return action(*args)


class Operator:
    """Runs one operator from inside a mode's handler, as it would have run without the mode."""

    def __init__(self, func: Any, name: str) -> None:
        self._func = func
        self._is_aten = name.startswith("aten::")
        self._is_registered = type(func) is torch._ops.OpOverload and _C._dispatch_has_kernel(func.name())
        if not self._is_registered:
            return
        self._tensor_slots = [
            i for i, a in enumerate(func._schema.arguments) if a.type.kind() == "TensorType"
        ]
        self._has = partial(_C._dispatch_has_kernel_for_dispatch_key, func.name())
        self._has_composite = self._has("CompositeImplicitAutograd") and not (
            self._has("CompositeExplicitAutograd") or self._has("CompositeExplicitAutogradNonFunctional")
        )
        # An operator's own kernel for a key switches that key off. Otherwise it is as the caller had it.
        casts = partial(_C._dispatch_has_kernel_for_dispatch_key, _CALLERS.get(name, func.name()))
        untouched = [key for key in _AUTOCAST if not self._has(key) and not casts(key)]
        self._untouched = _ALWAYS_ON | _keys(*untouched)
        # This key counts a tensor's versions. Autograd switches it off, except around an operator that writes.
        self._untouched_in_inference = self._untouched | (_keys() if self._has("ADInplaceOrView") else _VIEWS)
        if self._is_aten and func._schema.is_mutable:
            self._untouched = self._untouched_in_inference

    def is_composite(self, args: Any, kwargs: Any) -> bool:
        """Whether it only calls others, as `linear` does. Autograd takes such an operator apart, unless it is off."""
        return (
            self._is_registered
            and self._has_composite
            and not self._has(self._backend(args, kwargs))
            and self.can_open(args, kwargs)
        )

    def can_open(self, args: Any, kwargs: Any) -> bool:
        """Whether `run` can go straight to the kernel, and so keep a mode on inside it."""
        return (
            self._is_registered
            and len(passive_modes()) == _C._len_torch_dispatch_stack()  # any other must get it whole
            # Only the usual call takes a number for a tensor, as in `x + 1`.
            and all(isinstance(args[i], torch.Tensor) for i in self._tensor_slots if i < len(args))
            and _has_computed_kernel(self._func.name(), self._backend(args, kwargs))
        )

    def _backend(self, args: Any, kwargs: Any) -> Any:
        if self._has("BackendSelect") and not taps.is_tapped(self._func):
            return _Key.BackendSelect
        keys = reduce(or_, map(_C._dispatch_keys, internals.tensors_in((args, kwargs))), _keys())
        return (keys & _BACKENDS).highestPriorityTypeId()

    def run(self, args: Any, kwargs: Any, inside: PassiveMode | None = None) -> Any:
        """`inside` is a mode that gets the operators which this one calls."""
        if not self._is_registered:
            return self._func(*args, **kwargs)
        if not _C._dispatch_tls_is_dispatch_key_excluded(_Key.PythonTLSSnapshot) or _is_in_another_handler():
            return self._call(args, kwargs, inside)
        included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        with _C._RestorePythonTLSSnapshot():  # the state in which the caller entered the dispatcher
            untouched = self._untouched_in_inference if torch.is_inference_mode_enabled() else self._untouched
            if not _C._dispatch_tls_is_dispatch_key_included(_Key.FuncTorchDynamicLayerFrontMode):
                untouched |= _TRANSFORMS  # none is running, but a custom operator may start one
            excluded -= untouched - _C._dispatch_tls_local_exclude_set()
            with _C._ForceDispatchKeyGuard(included, excluded):
                return self._call(args, kwargs, inside)

    def _call(self, args: Any, kwargs: Any, inside: PassiveMode | None) -> Any:
        if inside is not None:
            with inside:
                return self._kernel(args, kwargs)
        if not torch.autograd._profiler_enabled():
            return self._dispatch(args, kwargs)
        # The profiler has recorded this call on its way to us, and must not do so again.
        is_real = not internals.has_fakes((args, kwargs))
        if is_real and not _C._len_torch_dispatch_stack() and self.can_open(args, kwargs):
            return self._kernel(args, kwargs)
        with unprofiled():
            return self._dispatch(args, kwargs)

    def _kernel(self, args: Any, kwargs: Any) -> Any:
        keys = _C.DispatchKeySet(self._backend(args, kwargs))
        if taps.is_tapped(self._func):
            keys |= _C.DispatchKeySet(taps.KEY)
        return self._func.redispatch(keys, *args, **kwargs)

    def _dispatch(self, args: Any, kwargs: Any) -> Any:
        # The call has been offered to `__torch_function__` already. A custom operator's Python may need that on.
        with _C.DisableTorchFunction() if self._is_aten else nullcontext():
            return self._func(*args, **kwargs)


def _has_computed_kernel(name: str, key: Any) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(name, _C._dispatch_key_name(key))


def _is_in_another_handler() -> bool:
    """Below the user's own mode or tensor subclass, the keys are off without us too."""
    frame: Any = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "__torch_dispatch__" and not _is_ours(frame):
            return True
        frame = frame.f_back
    return False


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("mfu_monitor.")
