"""Puts a dispatch mode around a user's step, and keeps it out of compiled code where torch needs that."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from mfu_monitor.flops import dynamo, internals
from mfu_monitor.flops.autograd_graph import edges


@contextmanager
def watching(mode: internals.PassiveMode) -> Iterator[None]:
    """In place of `with mode`, wherever the code inside may be compiled."""
    with ExitStack() as stack:
        stack.enter_context(_away_from_the_compiler())
        if not internals.can_watch_compiled():
            stack.enter_context(dynamo.on_compiled_call(_leave_call))
            stack.enter_context(internals.on_backward(_leave_compiled_nodes))
            stack.enter_context(_back_for_recomputation(mode))
        stack.enter_context(mode)
        yield


def _set_modes(modes: list[Any]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def _step_aside() -> Callable[[], None] | None:
    """Takes our modes off this thread. Returns the undo, if there were any."""
    before = _get_current_dispatch_mode_stack()
    others = [mode for mode in before if not isinstance(mode, internals.PassiveMode)]
    if len(others) == len(before):
        return None
    _set_modes(others)
    return partial(_set_modes, before)


def _away_from_the_compiler() -> Any:
    """Dynamo takes all modes off while it compiles, except inside DDP, where its backends then fail."""

    def wrap(original: Any) -> Any:
        def compile_frame(*args: Any, **kwargs: Any) -> Any:
            undo = _step_aside()
            try:
                return original(*args, **kwargs)
            finally:
                if undo:
                    undo()

        return compile_frame

    return internals.replaced(torch._dynamo.convert_frame, "_compile", wrap)


def _is_compiled(node: Any) -> bool:
    return node is not None and node.name() == "CompiledFunctionBackward"


def _leave_call(call: dynamo.CompiledCall) -> None:
    if undo := _step_aside():
        call.on_exit(undo)


def _leave_compiled_nodes(backward: internals.Backward) -> None:
    def leave(_: Any) -> None:
        _step_aside()  # the engine restores its thread's modes after each node

    for node in {node for _, node, _ in edges(backward.roots) if _is_compiled(node)}:
        node.register_prehook(leave)


def _back_for_recomputation(mode: internals.PassiveMode) -> Any:
    """A compiled node that asks for its saved tensors makes a checkpoint run its eager code again too."""

    def wrap(original: Any) -> Any:
        @contextmanager
        def recomputation(*args: Any, **kwargs: Any) -> Iterator[None]:
            was_left = _is_compiled(internals.running_node())
            with original(*args, **kwargs), mode if was_left else nullcontext():
                yield

        return recomputation

    return internals.replaced(torch.utils.checkpoint, "_recomputation_hook", wrap)
