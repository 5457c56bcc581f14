"""Lets chosen calls of `torch.utils.checkpoint.checkpoint` run as plain calls.

Scripts keep their own alias of that function, so the patches are on the two things that it looks up when called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from mfu_monitor.torch_compat.autograd import backward_pass
from mfu_monitor.torch_compat.patching import Patches


def bypass_checkpoints(patches: Patches, should_bypass: Callable[[], bool]) -> None:
    """`should_bypass` is asked at each checkpoint of a training's forward pass. Compiled code keeps its own."""

    def is_bypassed() -> bool:
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled() and backward_pass() == -1
        return is_training and should_bypass()

    def around_the_call(original: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        return _nothing() if is_bypassed() else original(*args, **kwargs)

    def reentrant(original: Any, kind: type, function: Any, keeps_rng: bool, /, *args: Any) -> Any:
        return function(*args) if is_bypassed() else original(kind, function, keeps_rng, *args)

    patches.around(checkpoint, "_checkpoint_without_reentrant_generator", around_the_call)
    patches.around(checkpoint.CheckpointFunction, "apply", reentrant)


def _nothing() -> Iterator[None]:
    yield
