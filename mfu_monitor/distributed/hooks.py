"""Hooks for a user's model that leave no trace.

An ordinary hook would be traced by torch.compile, and carried into every copy and pickle of the model. These do
nothing in any of the three.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat.dynamo import is_compiled


class QuietHook:
    """Calls `action` with the hook's arguments. It changes nothing, and never raises."""

    def __init__(self, action: Callable[..., object] | None = None) -> None:
        self._action = None if action is None else torch.compiler.disable(partial(_call_quietly, action))

    def __call__(self, *args: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action(*args)

    def __deepcopy__(self, memo: Any) -> QuietHook:
        return QuietHook()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (logging.root.log, logging.NOTSET)  # does nothing, and loads without this package


def _call_quietly(action: Callable[..., object], *args: Any) -> None:
    with ignored():
        action(*args)


def can_hook(module: nn.Module) -> bool:
    # A compiled block would no longer share its neighbours' graph, and an encoder layer would lose its fast path.
    return not (
        is_compiled(module) or isinstance(module, torch.jit.ScriptModule | nn.TransformerEncoderLayer)
    )


def hookable(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the module and those below it, without looking into any that cannot be hooked."""
    if can_hook(module):
        yield module
        for child in module.children():
            yield from hookable(child)
