"""Wraps methods of one object for the length of a run, where a trainer has no hook."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


class Wrappers:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def around(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        """`call` gets the original method, and then the arguments."""
        original, was_own = getattr(owner, name), name in vars(owner)
        wrapper = update_wrapper(partial(call, original), original)

        def undo() -> None:
            if vars(owner).get(name) is wrapper:
                setattr(owner, name, original) if was_own else delattr(owner, name)

        setattr(owner, name, wrapper)
        self._undo.append(undo)

    def before(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        self.around(owner, name, call)

    def before_next(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        """Once: all wrappers are removed first."""

        def act() -> None:
            self.remove()
            action()

        self.before(owner, name, act)

    def after(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        """Whether the method returns or raises."""

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                action()

        self.around(owner, name, call)

    def on_error(self, owner: Any, name: str, action: Callable[[], None]) -> None:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except BaseException:
                action()
                raise

        self.around(owner, name, call)

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
