"""Finds how a job's ranks divide its work among data, tensor, context and pipeline parallelism.

Data-parallel ranks have batches of their own, and the others share one, so the layout decides what may be added up.
It is read from the model's wrappers and device meshes, unless the user gives it as `parallelism`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from mfu_monitor.options import CONTEXT, DATA, PIPELINE, TENSOR, Parallelism, group_sizes, kind_of
from mfu_monitor.safety.instances import instances_of
from mfu_monitor.torch_compat import deepspeed, distributed


class Layout(NamedTuple):
    """The size of each kind of group. A replica is the ranks that work on one batch."""

    data: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.context * self.pipeline

    @property
    def world_size(self) -> int:
        return self.data * self.ranks_per_replica

    def __str__(self) -> str:
        return " x ".join(f"{kind} {size}" for kind, size in self._asdict().items() if size > 1)


def find_layout(model: nn.Module, given: Parallelism, world_size: int) -> Layout:
    """Raises ValueError, with the reason, for a layout that cannot be accounted for."""
    replicas = set().union(*map(distributed.replica_ranks, model.modules()))
    meshes = meshes_of(model)
    tensor = max((_tensor_ranks(mesh, replicas) for mesh in meshes), default=1)
    if given is not None:
        return _completed({TENSOR: tensor, **group_sizes(given)}, world_size)
    named = _named_sizes(meshes, world_size)
    if named.get(CONTEXT, 1) * named.get(PIPELINE, 1) > 1:  # FSDP also shards over the context's ranks
        return Layout(**named)
    data = len(replicas) or deepspeed.data_parallel_size(model) or len(_replicas_of_unseen_wrapper(model))
    layout = Layout(data=data or named.get(DATA, 1), tensor=tensor)
    if layout.world_size != world_size:
        seen = f"only {layout}" if layout.world_size > 1 else "no DDP, FSDP, DTensor or DeepSpeed engine"
        raise ValueError(f"there are {world_size} ranks, and the model shows {seen}")
    return layout


def meshes_of(model: nn.Module) -> list[Any]:
    meshes = map(distributed.mesh_of, model.parameters())
    return list({id(mesh): mesh for mesh in meshes if mesh is not None}.values())


def _tensor_ranks(mesh: Any, replicas: set[int]) -> int:
    """A mesh's ranks beyond the data-parallel ones hold other parts of the same weights."""
    ranks = distributed.ranks_of(mesh)
    named = zip(mesh.mesh_dim_names or (), mesh.shape, strict=False)
    return len(ranks) // (len(ranks & replicas) or math.prod(n for name, n in named if kind_of(name) == DATA))


def _completed(sizes: Mapping[str, int], world_size: int) -> Layout:
    layout = Layout(**sizes)
    if DATA not in sizes:
        layout = layout._replace(data=max(world_size // layout.ranks_per_replica, 1))
    if layout.world_size != world_size:
        raise ValueError(f"parallelism gives {str(layout) or 'one rank'}, and there are {world_size} ranks")
    return layout


def _named_sizes(meshes: list[Any], world_size: int) -> dict[str, int]:
    """Reads the sizes off the mesh that the weights' meshes were cut from, if its names tell what every rank does."""
    for mesh in meshes:
        with contextlib.suppress(ValueError):
            sizes = group_sizes(distributed.root_mesh(mesh))
            if math.prod(sizes.values()) == world_size:
                return sizes
    return {}


def _replicas_of_unseen_wrapper(model: nn.Module) -> set[int]:
    """People hand us the model, and train through its DDP wrapper. Nothing leads from one to the other."""
    for wrapper in instances_of(nn.parallel.DistributedDataParallel):
        if model in wrapper.modules():
            return distributed.replica_ranks(wrapper)
    return set()
