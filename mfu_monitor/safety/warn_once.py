"""Warnings that can never stop a run."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Callable


class MonitorWarning(UserWarning):
    """A figure is missing or needs care. The message gives the reason."""


def warn(message: str) -> None:
    caller = sys._getframe(1)
    module, seen = caller.f_globals["__name__"], caller.f_globals.setdefault("__warningregistry__", {})
    try:
        # As `warnings.warn` does, but with the module in place of its file, whose line Python would print too.
        warnings.warn_explicit(
            f"mfu-monitor: {message}", MonitorWarning, module, caller.f_lineno, module, seen
        )
    except MonitorWarning:  # `-W error` must not turn our remark into the run's crash
        logging.getLogger("mfu_monitor").warning("mfu-monitor: %s", message)


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:200]}" if lines else type(error).__name__


class WarnOnce:
    """Warns once per topic and keeps the messages for the summary."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._messages: dict[str, str] = {}
        self._listener: Callable[[str], None] | None = None

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._messages:
            self._messages[topic] = message
            if listener := self._listener:
                listener(message)
            if not self._quiet:
                warn(message)

    def speak_up(self) -> None:
        """Stops being quiet, and warns of all so far."""
        if self._quiet:
            self._quiet = False
            for message in self.messages:
                warn(message)

    def listen(self, listener: Callable[[str], None] | None) -> None:
        """It hears the messages so far, and then each new one."""
        self._listener = listener
        if listener:
            for message in self.messages:
                listener(message)

    def items(self) -> list[tuple[str, str]]:
        return list(self._messages.items())

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self._messages.values())
