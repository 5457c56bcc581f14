"""Tells which weights are trained, without reading every weight's `requires_grad` at every batch.

torch has no hook for freezing. But Python code can do it in only two ways, by assigning to `requires_grad` or by
calling `requires_grad_`, so both are patched on `nn.Parameter`, and the flags are read again after either.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import nn

from mfu_monitor.torch_compat.patching import Patches, untraced

_FLAG: Any = torch.Tensor.requires_grad
_METHOD: Any = torch.Tensor.requires_grad_
_requires_grad = attrgetter("requires_grad")
changes = 0  # of any parameter in the process


class _LikeTorchs:
    """Dynamo traces a tensor subclass in another way if an attribute differs from torch's own."""

    def __eq__(self, other: object) -> bool:
        return other is self or other is _FLAG or other is _METHOD

    __hash__ = object.__hash__


class _Flag(_LikeTorchs, property):
    pass


@untraced
def _set_flag(weight: torch.Tensor, value: bool) -> None:
    global changes
    _FLAG.__set__(weight, value)
    changes += 1


class _Method(_LikeTorchs):
    @untraced
    def __get__(self, weight: torch.Tensor | None, kind: type | None = None) -> Any:
        global changes
        changes += 1  # the call follows
        return _METHOD.__get__(weight, kind)


class TrainedWeights:
    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self._model = model
        patches.replace(nn.Parameter, "requires_grad", _Flag(_FLAG.__get__, _set_flag))  # reads stay in C
        patches.replace(nn.Parameter, "requires_grad_", _Method())
        self.look_again()

    def look_again(self) -> None:
        """The model may have gained or lost weights."""
        self._weights = list(self._model.parameters())
        # FSDP2's weights are DTensors, which the patches do not reach. Those are read at every batch.
        self.all_patched = all(isinstance(type(weight).requires_grad, _Flag) for weight in self._weights)
        self._read_at = -1

    def flags(self) -> bytes:
        """A 1 for each weight that is trained, and a 0 for each that is frozen."""
        if self._read_at != changes or not self.all_patched:
            self._read_at = changes
            self._flags = bytes(map(_requires_grad, self._weights))
        return self._flags
