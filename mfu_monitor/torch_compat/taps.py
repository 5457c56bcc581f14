"""Hears the calls of a few chosen operators. All others run as they would, at no cost.

A dispatch mode slows every operator, and a step has ten light ones for each heavy one.

A tap is a kernel for one operator under `BackendSelect`, the dispatcher's last stop before the device's own kernel.
Autocast, autograd, modes and tensor subclasses have all had their turn by then, so it sees what really runs. It
changes no module, and no state that torch.compile guards on.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.patching import untraced

_C: Any = torch._C
KEY = _C.DispatchKey.BackendSelect
_BELOW = _C._dispatch_keyset_full_after(KEY)
_taps: dict[Any, Tap] = {}


class Hearer(Protocol):
    thread: int  # whose calls it hears, with those of any backward pass

    def hear(self, tap: Tap, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        """Called after the operator has run. It must raise nothing of its own."""


class _PerThread(threading.local):
    # True inside a tapped operator, whose formula covers those that it calls, and inside the compiler.
    is_deaf = False


_this_thread = _PerThread()


class Tap:
    """There is one for each overload of an operator, whoever listens. It keeps no hearer alive."""

    def __init__(self, operator: Any, name: str) -> None:
        self.operator = operator
        self.name = name
        self._hearers: tuple[weakref.ref[Hearer], ...] = ()
        self._library: Any = None
        # torch can add a kernel while another thread calls the operator, but not take one away.
        self._has_other_callers = False
        self._running: list[None] = []  # an item for each call that has not returned, on any thread
        self._kernel = self._make_kernel()

    def _make_kernel(self) -> Any:
        redispatch = self.operator._handle.redispatch_boxed

        @untraced
        def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _this_thread.is_deaf:
                return redispatch(keys & _BELOW, *args, **kwargs)
            try:
                self._running.append(None)
                _this_thread.is_deaf = True
                out = redispatch(keys & _BELOW, *args, **kwargs)
                dynamo = set_eval_frame(None)
                try:
                    for reference in self._hearers:
                        if hearer := reference():
                            if hearer.thread == threading.get_ident() or backward_pass() != -1:
                                hearer.hear(self, args, kwargs, out)
                            else:
                                self._has_other_callers = True
                finally:
                    set_eval_frame(dynamo)
                return out
            finally:
                _this_thread.is_deaf = False
                del self._running[-1:]

        return kernel

    def attach(self, hearer: Hearer) -> None:
        self._hearers = (*self._others(hearer), weakref.ref(hearer))
        if self._library is None:
            library = _C._dispatch_library("IMPL", self.operator.namespace, "", __file__, 0)
            library.impl(self.operator.name(), KEY, self._kernel, True)
            self._library = library

    def detach(self, hearer: Hearer | None) -> None:
        self._hearers = self._others(hearer)
        self._has_other_callers |= bool(self._running)
        if not (self._hearers or self._has_other_callers):
            library, self._library = self._library, None
            if library is not None:
                library.reset()

    def _others(self, hearer: Hearer | None) -> tuple[weakref.ref[Hearer], ...]:
        return tuple(each for each in self._hearers if each() is not None and each() is not hearer)


def release_unused(thread: int) -> None:
    """Removes the kernels of a hearer that was collected. That is safe only on the hearer's own thread."""
    if threading.get_ident() == thread:
        for tap in list(_taps.values()):
            tap.detach(None)


def is_tapped(operator: Any) -> bool:
    return operator in _taps and _taps[operator]._library is not None


def taps_of(names: Iterable[str]) -> Iterator[Tap]:
    """Yields a tap for each overload of operators such as "aten::mm", if it is defined and has its own kernels."""
    for name in names:
        for schema in _C._jit_get_schemas_for_operator(name):
            namespace, _, short = name.partition("::")
            packet = getattr(getattr(torch.ops, namespace), short)
            operator = getattr(packet, schema.overload_name or "default")
            if operator not in _taps and _can_tap(operator.name()):
                _taps[operator] = Tap(operator, name)
            if operator in _taps:
                yield _taps[operator]


def _can_tap(overload: str) -> bool:
    taken = ("BackendSelect", "CompositeImplicitAutograd")
    has = _C._dispatch_has_kernel_for_dispatch_key
    return _C._dispatch_has_kernel(overload) and not any(has(overload, key) for key in taken)


@untraced
def unheard(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    was_deaf = _this_thread.is_deaf
    try:
        _this_thread.is_deaf = True
        return original(*args, **kwargs)
    finally:
        _this_thread.is_deaf = was_deaf
