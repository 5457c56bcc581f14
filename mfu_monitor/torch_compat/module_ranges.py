"""Puts a profiler range around each call of a module, and of compiled code.

Hooks would make torch.compile recompile. So `nn.Module._call_impl` stays the same function, and is given other code
only while no compiled call is running, as in outermost.py. Dynamo never meets that code, and what is compiled is one
range. The ranges are not those of `record_function`, which is an operator that dispatch modes would see.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat import call_stack, dynamo  # noqa: F401  call_stack must find torch's own code
from mfu_monitor.torch_compat.patching import Patches, untraced

_CALL: Any = Module._call_impl
_OWN_CODE = _CALL.__code__
_plain_call = types.FunctionType(_OWN_CODE, _CALL.__globals__, closure=_CALL.__closure__)
call_module: Callable[..., Any] = _plain_call  # or the method of the instance that is in charge


@untraced
def _in_range(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    import sys  # as this runs with torch's globals

    return sys.modules["mfu_monitor.torch_compat.module_ranges"].call_module(self, *args, **kwargs)


class ModuleRanges:
    """A process can have one at a time. Remove its patches before the profiler stops.

    `name_of` gets a module or a compiled function, and whether a range is open. It returns a name or None.
    """

    def __init__(self, patches: Patches, name_of: Callable[[Any, bool], str | None]) -> None:
        global call_module
        self._name_of = name_of
        self._is_on = True
        self._open: dict[object, Any] = {}
        # The running calls of any thread. A list, since `append` and `remove` are atomic.
        self._compiled: list[object] = []
        # A closure is another library's stand-in, and can take no other code.
        if _CALL.__closure__ or _is_in_compiled_call():
            return
        patches.on_remove(self._stop)
        dynamo.on_compiled_call(patches, self._enter_compiled)
        call_module = self._call
        self._set_code()

    def _set_code(self) -> None:
        _CALL.__code__ = _in_range.__code__ if self._is_on and not self._compiled else _OWN_CODE

    def _stop(self) -> None:
        global call_module
        self._is_on = False
        self._set_code()
        call_module = _plain_call  # for a thread that is just entering the other code
        # A range that ended after the profiler would write to its freed memory.
        for token in reversed(list(self._open)):
            self._end(token)

    def _begin(self, token: object, called: Any) -> None:
        with ignored():
            if name := self._name_of(called, bool(self._open)):
                self._open[token] = torch.autograd._record_function_with_args_enter(name)

    def _end(self, token: object) -> None:
        if (handle := self._open.pop(token, None)) is not None:
            torch.autograd._record_function_with_args_exit(handle)

    @untraced
    def _call(self, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        token = object()
        try:
            self._begin(token, module)
            return _plain_call(module, *args, **kwargs)
        finally:
            self._end(token)

    def _enter_compiled(self, call: dynamo.CompiledCall) -> None:
        token, is_outermost = object(), not self._compiled
        call.on_exit(partial(self._leave_compiled, token))
        self._compiled.append(token)
        self._set_code()
        if is_outermost:
            module = dynamo.called_module(call.function)
            self._begin(token, call.function if module is None else module)

    def _leave_compiled(self, token: object) -> None:
        self._end(token)
        if token in self._compiled:
            self._compiled.remove(token)
        if self._is_on:  # or a newer instance may be in charge
            self._set_code()


def _is_in_compiled_call() -> bool:
    """Whether one has begun on this thread too early to be heard of. Its wrapper has this variable by then."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is vars(torch._dynamo.eval_frame) and "cleanups" in frame.f_locals:
            return True
        frame = frame.f_back
    return False
