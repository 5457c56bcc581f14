"""Adds LoRA with peft itself, so that targets mean what they mean there."""

from __future__ import annotations

import importlib
import re
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.config.result import UncountableError


def add_adapters(model: Any, rank: int, targets: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Freezes the model and adds the adapters in place. Returns the names of the layers that got one."""
    try:
        peft = importlib.import_module("peft")
    except ImportError:
        raise UncountableError("LoRA needs peft: `pip install 'mfu-monitor[transformers]'`") from None
    layers = [name for name, module in model.named_modules() if _takes_adapter(module)]
    choices = ", ".join(["all-linear", *dict.fromkeys(map(_last_name, layers))])
    config = peft.LoraConfig(r=rank, target_modules=list(targets) if isinstance(targets, tuple) else targets)
    try:
        with torch.device("meta"):
            tuner = peft.LoraModel(model, config, "default")
    except (ValueError, re.error) as error:
        cause = "peft has no default for this model" if targets is None else _cause(targets, layers, error)
        raise ValueError(f"LoRA targets: {cause}; the choices are {choices}") from error
    adapted = [*tuner.targeted_module_names, *getattr(tuner, "targeted_parameter_names", ())]
    if isinstance(targets, tuple):
        # peft passes over a name that matches nothing. The names that it turned into experts' weights are gone.
        kept = tuple(name for name in targets if name in (config.target_modules or ()))
        if unknown := _unknown(kept, adapted):
            raise ValueError(f"LoRA targets: the model has no layer {unknown!r}; the choices are {choices}")
    return tuple(dict.fromkeys(map(_last_name, adapted)))


def _takes_adapter(module: nn.Module) -> bool:
    kinds = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return isinstance(module, kinds) or type(module).__name__ == "Conv1D"


def _last_name(path: str) -> str:
    return re.sub(r".*\.(?=\D)", "", path.removesuffix(".weight"))  # with its number, if it is in a list


def _unknown(targets: tuple[str, ...], layers: list[str]) -> str | None:
    return next((t for t in targets if not any(f".{layer}".endswith(f".{t}") for layer in layers)), None)


def _cause(targets: str | tuple[str, ...], layers: list[str], error: Exception) -> str:
    unknown = _unknown(targets, layers) if isinstance(targets, tuple) else None
    return (
        f"the model has no layer {unknown!r}" if unknown else str(error).partition("\n")[0][:200].rstrip(".")
    )
