"""Puts a dispatch mode around a user's step, and keeps it out of compiled code where torch needs that."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mfu_monitor.torch_compat import dynamo, internals
from mfu_monitor.torch_compat.autograd import around_backward_of_functions
from mfu_monitor.torch_compat.dispatch import PassiveMode, step_aside, without_passive_modes
from mfu_monitor.torch_compat.patching import Patches, untraced


def attach(mode: PassiveMode, patches: Patches) -> None:
    """Enters the mode until the patches are removed. Use it for `with mode` wherever code may be compiled."""
    # Dynamo takes all modes off while it compiles, except inside DDP, where its backends then fail.
    dynamo.around_compiling(patches, without_passive_modes)
    if not internals.can_watch_compiled():
        dynamo.on_compiled_call(patches, lambda call: call.on_exit(step_aside()))
        around_backward_of_functions(patches, _unwatched_if_compiled)
    back_for_recomputation(mode, patches)
    patches.on_remove(mode.leave)
    mode.__enter__()


@contextmanager
def watching(mode: PassiveMode) -> Iterator[None]:
    with Patches() as patches:
        attach(mode, patches)
        yield


@untraced
def _unwatched_if_compiled(original: Any, node: Any, /, *gradients: Any) -> Any:
    if type(node).__name__ == "CompiledFunctionBackward":
        return without_passive_modes(original, node, *gradients)
    return original(node, *gradients)


def back_for_recomputation(mode: PassiveMode, patches: Patches) -> None:
    """A node that runs unwatched may ask for its saved tensors, and a checkpoint then runs its code again."""

    @contextmanager
    def recomputation(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with original(*args, **kwargs):
            was_away = come_back()
            try:
                yield
            finally:
                if was_away:
                    leave()

    @torch.compiler.disable
    def come_back() -> bool:
        is_away = mode.was_left_in_this_backward() and not mode.is_on()
        if is_away:
            mode.__enter__()
        return is_away

    leave = torch.compiler.disable(mode.leave)
    patches.around(torch.utils.checkpoint, "_recomputation_hook", recomputation)
