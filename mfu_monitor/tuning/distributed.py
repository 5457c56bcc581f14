"""Lets ranks search side by side. Trials never communicate, so a rank that fails leaves no other one waiting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from mfu_monitor.torch_compat import internals
from mfu_monitor.torch_compat.dispatch import Operator, PassiveMode
from mfu_monitor.torch_compat.distributed import around_group_calls, get_world_size
from mfu_monitor.torch_compat.patching import Patches

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    world_size = get_world_size()
    values = [value] * world_size
    if world_size > 1:
        dist.all_gather_object(values, value)
    return values


def refuse_unsafe(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        sharded = any(type(p).__name__ == "DTensor" for p in module.parameters(recurse=False))
        if sharded or internals.is_sharded(module):
            raise ValueError(_refusal("a sharded model communicates inside forward and backward"))
        if isinstance(module, nn.SyncBatchNorm) and get_world_size() > 1:
            raise ValueError(_refusal("SyncBatchNorm communicates inside forward"))


def _refusal(cause: str) -> str:
    return f"this cannot be searched safely: {cause}, so a trial that fails on one rank would hang the others"


@contextmanager
def no_python_collectives() -> Iterator[None]:
    """Refuses collectives that Python calls. It costs nothing, so it can catch those that only some steps run."""

    def refuse(original: Any, /, *_: Any, **__: Any) -> None:
        raise ValueError(_refusal(f"a step calls {original.__name__}"))

    with Patches() as patches:
        if get_world_size() > 1:
            around_group_calls(patches, refuse)
        yield


class NoCollectives(PassiveMode):
    """Refuses any collective before it starts, those of DDP's C++ too. It is slow, so only the first step has it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.operator_name(func)
        if internals.communicates(name):
            raise ValueError(f"{_refusal(f'the step calls {name}')}. A DDP model must be in preserve=")
        return Operator(func, name).run(args, kwargs or {})
