"""Keeps the user's signal handlers working while our code runs.

Python runs a handler between any two lines of the main thread. An exception that it raises, as a job does to stop on
pre-emption, therefore comes up inside our `try` blocks, where it must not be taken for a failure of ours.
"""

from __future__ import annotations

import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType
from typing import Any


def ours(*kinds: type[Exception]) -> tuple[type[Exception], ...]:
    """Write `except ours():` for `except Exception:`. It lets through what a signal handler has raised."""
    return () if is_users(sys.exc_info()[1]) else kinds or (Exception,)


class ignored:
    """Write `with ignored():` for `with contextlib.suppress(Exception):`."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds or (Exception,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        return isinstance(error, self._kinds) and not is_users(error)


def is_users(error: BaseException | None) -> bool:
    """Whether a signal handler raised this, or what caused it."""
    if error is None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    handlers = {getattr(handler, "__code__", None) for handler in _handlers().values()}
    return any(
        callee.f_code in handlers or _was_given(callee, caller) for caller, callee in pairwise(frames)
    ) or (error.__cause__ is not error and is_users(error.__cause__))


def _was_given(callee: FrameType, caller: FrameType) -> bool:
    """A handler gets a number and the interrupted frame. This finds it even if it has uninstalled itself."""
    names, rest, _, values = inspect.getargvalues(callee)
    given = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        given += values[rest]
    return any(type(number) is int and frame is caller for number, frame in pairwise(given))


def _handlers() -> dict[int, Any]:
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {number: handler for number, handler in handlers.items() if callable(handler)}


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """The user's handlers run after the block: one that saves a checkpoint must not find stand-ins for weights."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {n: h for n, h in _handlers().items() if is_main and h is not signal.default_int_handler}
    pending: list[int] = []
    is_over = False

    def defer(number: int, frame: FrameType | None) -> None:
        if is_over:
            handlers[number](number, frame)
        else:
            pending.append(number)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in pending:
            handlers[number](number, sys._getframe())
