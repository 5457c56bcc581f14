"""Hears of each call that makes the host wait for a CUDA device, on the thread and in the Python frame that made it.

torch tells of these only by a warning, in its sync debug mode. Python asks each warning filter whether its pattern
matches, so a filter that ignores the warning can listen too. Nothing is shown, and the user's filters stay as they are.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mfu_monitor.torch_compat.patching import Patches, untraced

SYNC = "called a synchronizing CUDA operation"
_ON_SWITCHING = "Synchronization debug mode is a prototype"
_OFF, _WARN = 0, 1


class _Pattern:
    """Stands in for a compiled regular expression, and is copied as one: some libraries send filters to workers."""

    pattern = f"{SYNC}|{_ON_SWITCHING}"

    def __init__(self, notify: Callable[[], None]) -> None:
        self.notify: Callable[[], None] | None = torch.compiler.disable(notify)

    @untraced
    def match(self, message: str) -> bool:
        if self.notify is not None and message.startswith(SYNC):
            self.notify()
        return self.notify is not None and message.startswith((SYNC, _ON_SWITCHING))

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


def filter_syncs(patches: Patches, notify: Callable[[], None]) -> None:
    """`notify` hears of each warning that `syncs_warned_of` causes."""
    pattern = _Pattern(notify)
    ours: Any = ("ignore", pattern, Warning, None, 0)
    module: Any = warnings
    lists = [module.filters]  # `catch_warnings` swaps in a copy

    @untraced
    def add_filter(original: Any, *args: Any, **kwargs: Any) -> None:
        """Ours stays the first, or a filter that turns warnings into errors would make a wait raise."""
        original(*args, **kwargs)
        if ours in module.filters:
            module.filters.remove(ours)
        module.filters.insert(0, ours)
        lists[1:] = [module.filters]

    def remove() -> None:
        pattern.notify = None  # a copy that comes back later matches nothing
        for filters in (*lists, module.filters):
            if ours in filters:
                filters.remove(ours)

    patches.on_remove(remove)
    module.filters.insert(0, ours)
    patches.around(warnings, "_add_filter", add_filter)


def is_debug_mode_free() -> bool:
    return torch.cuda.get_sync_debug_mode() == _OFF


@contextmanager
def syncs_warned_of() -> Iterator[None]:
    try:
        torch.cuda.set_sync_debug_mode(_WARN)
        yield
    finally:
        if torch.cuda.get_sync_debug_mode() == _WARN:  # or the user has chosen another since
            torch.cuda.set_sync_debug_mode(_OFF)
