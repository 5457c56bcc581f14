"""Picks two batches that stand for a loader whose batches vary in shape.

Steps on other batches differ by more than most changes gain, and a shape's first use can cost more than the step.
So all trials are timed on one typical batch, and their memory is read on the largest.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mfu_monitor.flops.watching.objects import map_leaves, tensors_within

_FEWEST, _MOST = 5, 200  # batches
_LOOK_S = 2.0
_VARIED = 3  # shapes. An epoch's last batch makes a second one


class Examples(NamedTuple):
    typical: Any
    largest: Any
    among: int


class _Sized(NamedTuple):
    size: int
    batch: Any


def find_examples(fetch: Callable[[], Any]) -> Examples | None:
    """Fetches some batches, and picks from them. Returns None if they are alike."""
    deadline = time.perf_counter() + _LOOK_S
    shapes: set[object] = set()
    sizes: list[int] = []
    typical = largest = _Sized(0, None)
    while len(sizes) < _FEWEST or (len(shapes) > 1 and len(sizes) < _MOST and time.perf_counter() < deadline):
        batch = fetch()
        tensors = tensors_within(batch)
        shapes.add(tuple(tensor.shape for tensor in tensors if not tensor.is_nested))
        sizes.append(sum(tensor.numel() for tensor in tensors))
        mean = sum(sizes) / len(sizes)
        latest = _Sized(sizes[-1], batch)
        typical = min(latest, typical, key=lambda each: abs(each.size - mean))
        largest = max(latest, largest, key=lambda each: each.size)
    return Examples(typical.batch, largest.batch, len(sizes)) if len(shapes) >= _VARIED else None


def in_place_of(fetched: Any, example: Any) -> Any:
    """Copies the example, since a step may write to its batch. The copy is pinned if the fetched batch is."""
    is_pinned = any(tensor.is_pinned() for tensor in tensors_within(fetched)[:1])
    return map_leaves(
        example, Tensor, lambda tensor: tensor.clone().pin_memory() if is_pinned else tensor.clone()
    )
