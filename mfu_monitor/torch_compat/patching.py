"""The one way in which we patch torch, a trainer or any other library.

Patches of one attribute form a chain, from which any of them can be taken out at any time. A pickle or a deep copy
of a patched object is unpatched, and so is everything in a forked process.
"""

from __future__ import annotations

import inspect
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch._dynamo

F = TypeVar("F", bound=Callable[..., Any])

# Not a WeakSet, whose callbacks would swallow the exception of a signal handler that happened to run in one.
_open: dict[int, weakref.ref[Patches]] = {}
_lock = threading.RLock()


def untraced(function: F) -> F:
    """Makes Dynamo skip the frame of a function that compiled code may call, but not the ones that it calls."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def weakly(method: Callable[..., object]) -> Callable[..., None]:
    """Wraps a listener that outlives a step, so that torch does not keep alive a monitor that nobody closed."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if alive := reference():
            alive(*args)

    return call


def caller() -> types.FrameType:
    """From inside a patch: the frame that called what is patched, past any other patches."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("mfu_monitor."):
        frame = frame.f_back
    return frame


class Link:
    """One patch of one attribute. `below` is what the attribute was before: the original, or an older patch."""

    def __init__(self, owner: Any, name: str, call: Callable[..., Any] | None, patches: Patches) -> None:
        self.owner = owner
        self.name = name
        self.call = call
        self.patches: Patches | None = patches  # kept alive, for a fork to find
        self.was_own = name in vars(owner)
        self.below = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
        self.installed: Any = None

    def remove(self) -> None:
        # Whoever still holds the patch, such as a library that has wrapped it in turn, now gets the original.
        self.call = self.patches = None
        with _lock:
            for above in (link for patches in _all_open() for link in patches.links):
                if above.below is self.installed and above.owner is self.owner:
                    above.below, above.was_own = self.below, self.was_own
            if vars(self.owner).get(self.name) is self.installed:
                if self.was_own:
                    setattr(self.owner, self.name, self.below)
                else:
                    delattr(self.owner, self.name)


def _function(link: Link) -> Any:
    """The patch of a module's or a class's function, which must bind as the original did."""
    is_class_method = isinstance(link.below, classmethod | types.ClassMethodDescriptorType)

    @untraced
    def patched(*args: Any, **kwargs: Any) -> Any:
        call, original = link.call, link.below
        if isinstance(original, classmethod):
            original = original.__func__
        return original(*args, **kwargs) if call is None else call(original, *args, **kwargs)

    update_wrapper(patched, link.below)
    return classmethod(patched) if is_class_method else patched


class Method:
    """The patch of one object's method. It is pickled and deep-copied as the method that it hides."""

    def __init__(self, link: Link) -> None:
        update_wrapper(self, link.below, updated=())
        self.link = link

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, original = self.link.call, self.link.below
        return original(*args, **kwargs) if call is None else call(original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self.link.below],)


class _Attribute:
    """The patch of a class attribute that is a plain value."""

    def __init__(self, link: Link) -> None:
        self.link = link

    @untraced
    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        notify, value = self.link.call, self.link.below
        if notify is not None and instance is not None:
            notify(instance)
        return value.__get__(instance, kind) if isinstance(value, _Attribute) else value


class Patches:
    """Patches that are removed together, by `remove` or at the end of a `with` block."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self._undo: list[Callable[[], object]] = []

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def on_remove(self, undo: Callable[[], object]) -> None:
        """Call this before making the change. `undo` must be harmless if it runs twice or comes too early."""
        _open[id(self)] = weakref.ref(self)
        self._undo.append(undo)

    def remove_with(self, owner: object) -> None:
        """Removes these patches once the owner is collected, since a monitor may never be closed."""
        self.on_remove(weakref.finalize(owner, self.remove).detach)

    def remove(self) -> None:
        """If a signal interrupts this, the next call finishes it."""
        while self._undo:
            self._undo[-1]()
            del self._undo[-1:]
        self.links.clear()
        _open.pop(id(self), None)

    def install(
        self, owner: Any, name: str, call: Callable[..., Any] | None, build: Callable[[Link], Any]
    ) -> None:
        """Sets the attribute to what `build` returns. Use it directly where `around` costs a step too many calls.

        The patch must read `link.below` and `link.call` each time, and derive from `Method` if it is one object's.
        """
        with _lock:
            link = Link(owner, name, call, self)
            link.installed = build(link)
            self.on_remove(link.remove)
            self.links.append(link)
            setattr(owner, name, link.installed)

    def around(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        """`call` gets the original, and then the arguments. For a class, these begin with the instance."""
        self.install(owner, name, call, _function if isinstance(owner, type | types.ModuleType) else Method)

    def replace(self, owner: type, name: str, value: Any) -> None:
        """Sets a class attribute whose replacement needs nothing of the patches below it."""
        self.install(owner, name, None, lambda _: value)

    def add(self, owner: type, name: str, value: Any) -> None:
        """Sets an attribute that the class does not have, and that only one patch may give it."""

        def undo() -> None:
            if name in vars(owner):
                delattr(owner, name)

        self.on_remove(undo)
        setattr(owner, name, value)

    def on_read(self, owner: type, name: str, notify: Callable[[Any], None]) -> None:
        """`notify` gets each instance through which this class attribute is read."""
        self.install(owner, name, notify, _Attribute)

    def listen(self, owner: Any, name: str, notify: Callable[..., object]) -> None:
        """`notify` gets the positional arguments before each call. Dynamo does not trace it."""
        self.around(owner, name, partial(_listen, torch.compiler.disable(notify)))

    def before(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        self.around(owner, name, call)

    def before_next(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        """Runs `action` before the next call only, having first removed all of these patches."""

        def act() -> None:
            self.remove()
            action()

        self.before(owner, name, act)

    def after(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        """Runs `action` after each call, whether that returns or raises."""

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                action()

        self.around(owner, name, call)

    def on_error(self, owner: Any, name: str, action: Callable[[], object]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException:
                action()
                raise

        self.around(owner, name, call)


@untraced
def _listen(notify: Callable[..., object], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    notify(*args)
    return original(*args, **kwargs)


def _all_open() -> list[Patches]:
    return [patches for reference in list(_open.values()) if (patches := reference()) is not None]


def _remove_all() -> None:
    global _lock
    _lock = threading.RLock()  # another thread of the parent may have held it
    for patches in _all_open():
        patches.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_all)
