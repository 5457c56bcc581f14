"""Chooses the matmul shapes that a search tries.

A GPU computes the result in tiles, one on each SM at a time. A shape is fastest if its last wave of tiles is full too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mfu_monitor.hardware.devices import Identity
from mfu_monitor.hardware.matmul import Shape

MAX_GRID = 1_000_000
_TILE_M, _TILE_N = 128, 256
_MAX_SIDE = 20480


def whole_waves(units: int, waves: int) -> list[tuple[int, int]]:
    """Outputs whose tiles keep every SM busy to the end: the squarest that fit exactly, and one that nearly does."""
    slots = units * waves
    sides = [(rows * _TILE_M, slots // rows * _TILE_N) for rows in range(1, slots + 1)]
    sides = sorted((s for s in sides if max(s) <= _MAX_SIDE), key=lambda s: abs(math.log(s[0] / s[1])))

    def filled(share: float) -> list[tuple[int, int]]:
        return [(m, n) for m, n in sides if m * n >= share * slots * _TILE_M * _TILE_N]

    return list(dict.fromkeys(filled(1)[:3] + filled(0.96)[:1]))


def candidates(identity: Identity) -> list[Shape]:
    """Returns the shapes of the automatic search, from the fewest FLOPs to the most."""
    if identity.type == "cpu":
        sides = (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
        shapes = {Shape(side * tall, side, side) for side in sides for tall in (1, 2, 4)}
    else:
        outputs = [(side, side) for side in (1024, 2048, 4096, 8192)]
        if identity.units:
            for waves in (1, 2, 4, 8, 16):
                outputs += whole_waves(identity.units, waves)
        shapes = {
            Shape(a, b, k) for m, n in outputs for a, b in ((m, n), (n, m)) for k in (4096, 8192, 16384)
        }
        shapes |= {Shape(side, side, side) for side in (256, 512, 1024, 2048)}  # for a slow dtype or device
    return sorted(shapes, key=lambda shape: (shape.flops, shape))


def span(name: str, bounds: Sequence[int]) -> range:
    """Reads START STOP STEP as in `range`, where a start of 0 means one step."""
    if len(bounds) != 3:
        raise ValueError(f"{name} takes three numbers, START STOP STEP, not {len(bounds)}")
    start, stop, step = bounds
    if start < 0 or step <= 0:
        raise ValueError(f"{name} needs a start of 0 or more and a positive step, not {start} and {step}")
    sizes = range(start or step, stop, step)
    if not sizes:
        raise ValueError(
            f"{name} {start} {stop} {step} is empty: its stop is not included, and a start of 0 means {step}"
        )
    return sizes


def grid(m: Sequence[int], n: Sequence[int], k: Sequence[int]) -> list[Shape]:
    if any(sizes[MAX_GRID:] for sizes in (m, n, k)) or len(m) * len(n) * len(k) > MAX_GRID:
        raise ValueError(f"the grid has more than {MAX_GRID:,} shapes: use larger steps")
    return list(itertools.starmap(Shape, itertools.product(m, n, k)))
