"""Hears of the outermost calls of modules and of compiled code. The calls inside them cost nothing.

No hook can do this. A global one slows every module, and torch.compile traces it. To set and unset `__call__` on the
class at each step would empty Python's attribute caches, for good from 3.13 on. So `nn.Module.__call__` stays the same
function, and is given other code only while no call is running. Dynamo never meets that code.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.nn import Module

from mfu_monitor.torch_compat import dynamo
from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.patching import Patches, untraced

# Gets the module, or the function that was compiled, and its arguments.
Notify = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_CALL: Any = Module._wrapped_call_impl
_OWN_CODE = _CALL.__code__
_plain_call = types.FunctionType(_OWN_CODE, _CALL.__globals__)


@untraced
def _listening(self: Module, *args: Any, **kwargs: Any) -> Any:
    # This runs with torch's globals, among which `Module` is the only way back here.
    return Module._wrapped_call_impl.outermost(self, args, kwargs)  # type: ignore[attr-defined]


class OutermostCalls:
    """A process can have one at a time. It hears nothing until `listen`."""

    def __init__(self, patches: Patches, notify: Notify) -> None:
        self._notify = notify
        self._thread: int | None = None
        self._is_listening = False
        self._running: list[object] = []  # of any thread. A list, since `append` and `remove` are atomic
        self._own_call: object = None  # the one among them that is a module's
        self._compiled = 0  # how many of them are compiled calls of the thread that is listened to
        _CALL.outermost = self._call
        patches.on_remove(self.stop)
        dynamo.before_compiled_call(patches, self._before_compiled)
        dynamo.on_compiled_call(patches, self._enter_compiled)

    def listen(self, thread: int | None) -> None:
        """Begins to hear that thread's calls, or with None those of all threads."""
        self._thread = thread
        self._is_listening = True
        self._set_code()

    def stop(self) -> None:
        self._is_listening = False
        self._set_code()

    @property
    def is_in_compiled_call(self) -> bool:
        return self._compiled > 0

    @property
    def is_in_call(self) -> bool:
        return self._own_call is not None or self._compiled > 0

    def _set_code(self) -> None:
        _CALL.__code__ = _listening.__code__ if self._is_listening and not self._running else _OWN_CODE

    def _is_heard_here(self) -> bool:
        return self._thread in (None, get_ident()) and backward_pass() == -1

    @untraced
    def _call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_heard_here():
            return _plain_call(module, *args, **kwargs)
        token = self._own_call = object()
        try:
            self._enter(token)
            if not _is_traced():
                self._notify(module, args, kwargs)
            return _plain_call(module, *args, **kwargs)
        finally:
            self._leave(token)

    def unheard(self, function: Callable[..., Any], *args: Any) -> Any:
        token = object()
        try:
            self._enter(token)
            return function(*args)
        finally:
            self._leave(token)

    def step_inside(self) -> None:
        """The module that is running holds the training loop itself, so the calls inside it are the outermost."""
        if self._own_call is not None:
            self._leave(self._own_call)

    def _enter(self, token: object) -> None:
        self._running.append(token)
        _CALL.__code__ = _OWN_CODE

    def _leave(self, token: object) -> None:
        if self._own_call is token:
            self._own_call = None
        if token in self._running:
            self._running.remove(token)
            self._set_code()

    def _before_compiled(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_listening and not self._running and self._is_heard_here() and not _is_traced():
            self._notify(dynamo.called_module(function) or function, args, kwargs)

    def _enter_compiled(self, call: dynamo.CompiledCall) -> None:
        token, is_here = object(), self._is_heard_here()
        call.on_exit(partial(self._leave_compiled, token, is_here))
        self._compiled += is_here
        self._enter(token)

    def _leave_compiled(self, token: object, is_here: bool) -> None:
        self._compiled -= is_here
        self._leave(token)


def _is_traced() -> bool:
    """Whether the call is being exported, traced or transformed, and not simply run."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._functorch.peek_interpreter_stack() is not None
    )
