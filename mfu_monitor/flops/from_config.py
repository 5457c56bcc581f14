"""Applies the config formulas to a live model and its batches, once it is clear that the config describes the model."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from torch import nn

from mfu_monitor.flops.config.architectures import ARCHITECTURES
from mfu_monitor.flops.config.closed import by_formula
from mfu_monitor.flops.config.result import Request
from mfu_monitor.flops.config.sources import read_config
from mfu_monitor.flops.count import Count, Method, Part
from mfu_monitor.options import CONVENTIONS

_SIZE_TOLERANCE = 0.005  # a model whose size is further from its config's has been edited


class ConfigCounter:
    """Raises ValueError, with the reason, where the formula would not describe the model or the batch."""

    def __init__(self, model: nn.Module) -> None:
        configured = [m for m in model.modules() if hasattr(vars(m).get("config"), "to_dict")]
        if not configured:
            raise ValueError("the model has no Hugging Face `config`")
        self._owner: Any = configured[0]
        inside = {id(p) for p in self._owner.parameters()}
        self._outside = tuple(
            f"{name} (outside the config)"
            for name, p in model.named_parameters()
            if p.ndim > 1 and id(p) not in inside
        )
        classes = (
            c.__name__ for c in type(self._owner).__mro__ if c.__module__.startswith("transformers.models.")
        )
        self._class = next(classes, None)
        self._weights = [p for p in self._owner.parameters() if p.ndim > 1]
        self._size_is_checked = False
        self._by_shapes = lru_cache(maxsize=512)(self._count)

    def count(self, token_shapes: tuple[tuple[int, ...], ...], *, none_frozen: bool = False) -> Count:
        if not none_frozen and not all(weight.requires_grad for weight in self._weights):
            raise ValueError("the formula assumes that every weight is trained, and some are frozen")
        if not token_shapes or not all(shape[-1] for shape in token_shapes):
            raise ValueError("the batch has no token ids")
        return self._by_shapes(token_shapes)

    def _count(self, token_shapes: tuple[tuple[int, ...], ...]) -> Count:
        config = read_config(self._owner.config)
        if (
            str(config.get("model_type")).lower() not in ARCHITECTURES
        ):  # a subclass of a known class may differ
            raise ValueError(f"no formula for model_type {config.get('model_type')!r}")
        if not self._size_is_checked:
            self._check_size()
            self._size_is_checked = True
        parts = {
            Part(attention, False, ""): sum(
                math.prod(shape[:-1])
                * by_formula(
                    config, Request(seq_len=shape[-1], attention=attention, model_class=self._class)
                ).flops_per_sample
                for shape in token_shapes
            )
            for attention in CONVENTIONS
        }
        return Count(
            parts,
            f"formula from the {config['model_type']} config",
            self._outside,
            method=Method.FORMULA,
        )

    def _check_size(self) -> None:
        """Layers that were cut out, added or replaced leave the config as it was."""
        layers = (m for m in self._owner.modules() if isinstance(m, nn.Linear | nn.Embedding))
        if any(layer.weight.ndim < 2 for layer in layers if hasattr(layer, "weight")):
            return  # FSDP1 and ZeRO leave each rank flat pieces
        # Tying weights changes no work, so each use counts.
        untied = self._owner.config.to_dict() | {"tie_word_embeddings": False}
        described = by_formula(untied, Request(seq_len=1, model_class=self._class)).parameters
        size = sum(p.numel() for _, p in self._owner.named_parameters(remove_duplicate=False))
        if not math.isclose(size, described, rel_tol=_SIZE_TOLERANCE):
            raise ValueError(f"the config describes {described:,} parameters, but the model has {size:,}")
