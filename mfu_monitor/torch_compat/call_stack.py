"""Reads the phase of a step and the running module off Python's call stack.

Hooks on modules or optimizers would tell the same, but would make torch.compile recompile.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

from mfu_monitor.schema.records import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE
from mfu_monitor.torch_compat.autograd import backward_pass, is_creating_graph

_MODULE_CALL = torch.nn.Module._call_impl.__code__
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__
_CHECKPOINT_FILE = torch.utils.checkpoint.__file__
_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__
_DEEPSPEED_MUON = re.compile(r"[/\\]deepspeed[/\\]runtime[/\\].*muon")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _ENGINE_CALL:
        yield frame
        frame = frame.f_back


def current_phase(*, may_create_graph: bool = False) -> str:
    """Whether the running operator belongs to forward, backward, a recomputation or the optimizer.

    Only a watched step knows whether backward prepares a second derivative. Others pass `may_create_graph`.
    """
    in_backward = backward_pass() != -1
    tracks = torch.is_grad_enabled()
    for frame in _frames():
        code = frame.f_code
        if in_backward and code is _MODULE_CALL and not tracks and _is_traced_graph(frame):
            continue  # a graph that computes gradients, as for `torch.cond`
        if code is _MODULE_CALL or code.co_filename == _CHECKPOINT_FILE:
            return RECOMPUTE if in_backward else FORWARD
        if is_optimizer_code(code):
            return OPTIMIZER
        if not in_backward and "closure" in code.co_name:  # the forward that an optimizer calls
            return FORWARD
        if not tracks and (code.co_filename == _OPTIMIZER_FILE or _is_step(frame)):
            return OPTIMIZER
    if not in_backward:
        return FORWARD
    # Gradients are on in backward either to recompute, or for a second derivative.
    return RECOMPUTE if tracks and not (may_create_graph or is_creating_graph()) else BACKWARD


def _is_traced_graph(module_call: FrameType) -> bool:
    return isinstance(module_call.f_locals["self"], torch.fx.GraphModule)


def is_optimizer_code(code: Any) -> bool:
    """ZeRO calls its Muon from outside the optimizer."""
    return bool(_DEEPSPEED_MUON.search(getattr(code, "co_filename", "")))


def _is_step(frame: FrameType) -> bool:
    """Whether this is the `step` of an optimizer that does not derive from torch's."""
    return frame.f_code.co_name == "step" and hasattr(frame.f_locals.get("self"), "param_groups")


def module_calls() -> list[tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]]:
    """Each module that is running, with its arguments, from the outermost."""
    scopes = [frame.f_locals for frame in _frames() if frame.f_code is _MODULE_CALL]
    return [(scope["self"], scope["args"], scope["kwargs"]) for scope in reversed(scopes)]


def current_module() -> torch.nn.Module | None:
    return next((frame.f_locals["self"] for frame in _frames() if frame.f_code is _MODULE_CALL), None)
