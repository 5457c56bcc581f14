"""Reads the `parallelism` argument: a device mesh or group sizes."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from typing import Any

Parallelism = Any  # a DeviceMesh, a mapping such as {"tensor": 2}, or None

DATA, TENSOR, CONTEXT, PIPELINE = "data", "tensor", "context", "pipeline"

# The names that Lightning, torchtitan, Accelerate and PyTorch's tutorials give to a mesh's dimensions.
_NAMES = {
    DATA: r"data|batch|[dfh]s?dp|dp|(dp_|data_)?(replicate|shard)",
    TENSOR: r"tensor|tp|model|mp",
    CONTEXT: r"context|cp",
    PIPELINE: r"pipeline|pipe|pp",
}


def kind_of(name: str) -> str | None:
    plain = re.sub(r"(_parallel(ism)?)?(_size|_degree)?$", "", name.lower())
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, plain)), None)


def group_sizes(parallelism: Parallelism) -> dict[str, int]:
    """By kind of parallelism. Dimensions of one kind multiply."""
    if hasattr(parallelism, "mesh_dim_names"):
        if not parallelism.mesh_dim_names:
            raise ValueError("parallelism is a DeviceMesh without mesh_dim_names, which tell what each does")
        parallelism = dict(zip(parallelism.mesh_dim_names, parallelism.shape, strict=True))
    if not isinstance(parallelism, Mapping):
        raise TypeError(
            f'parallelism must be a DeviceMesh or sizes like {{"tensor": 2}}, not {parallelism!r}'
        )
    sizes: dict[str, int] = {}
    for name, size in parallelism.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise ValueError(f"parallelism[{name!r}] must be a positive whole number, not {size!r}")
        if kind := kind_of(str(name)):
            sizes[kind] = sizes.get(kind, 1) * int(size)
        elif size != 1:
            raise ValueError(
                f"parallelism has a dimension {name!r}, and only data (dp), tensor (tp), context (cp) and "
                "pipeline (pp) can be accounted for"
            )
    return sizes
