"""Lets safetensors save weights that are not contiguous, as those in channels_last."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch

from mfu_monitor.torch_compat.patching import Patches

# By version. Scripts import the public functions by name, and these are looked up at each save.
_FLATTENING = ("_flatten", "_flatten_as_ptr")


def save_any_layout(patches: Patches) -> None:
    def flatten(original: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensors, dict):
            tensors = {name: _contiguous(tensor) for name, tensor in tensors.items()}
        return original(tensors, *args, **kwargs)

    if importlib.util.find_spec("safetensors"):
        module = importlib.import_module("safetensors.torch")
        for name in filter(vars(module).__contains__, _FLATTENING):
            patches.around(module, name, flatten)


def _contiguous(value: Any) -> Any:
    return value.contiguous() if torch.is_tensor(value) and value.layout == torch.strided else value
