"""Remembers a model's latest search, so that a monitor of that model can put the curve in its reports."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from mfu_monitor.schema.batch_sizes import BatchSizes

_RESULTS: WeakKeyDictionary[nn.Module, BatchSizes] = WeakKeyDictionary()


def remember(models: Iterable[nn.Module], result: BatchSizes) -> None:
    _RESULTS.update(dict.fromkeys(models, result))


def recall(model: nn.Module) -> BatchSizes | None:
    """Finds the search also through a wrapper that was added after the search."""
    return next((_RESULTS[part] for part in model.modules() if part in _RESULTS), None) if _RESULTS else None
