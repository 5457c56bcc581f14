"""The private side of torch.distributed: its store, who averages gradients with whom, and when ranks talk."""

from __future__ import annotations

import datetime
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat.patching import Patches, caller

_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
_GROUP_CALL = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|barrier|send|recv).*"
)


def get_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def store_connector() -> Callable[[], Any]:
    """Makes a connection of our own to the job's key-value store, so that training never queues behind us."""
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        host, port = store.host, store.port
        return lambda: dist.TCPStore(host, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
    return getattr(store, "clone", lambda: store)


def collectives_issued(device: torch.device) -> tuple[int, int]:
    """How many collectives this rank has issued in the job's default group, and in all its groups."""

    def count(group: Any) -> int:
        try:
            return group._get_backend(device)._get_sequence_number_for_group()
        except ours(AttributeError, RuntimeError):  # a backend that keeps no count, or none for this device
            return 0

    return count(dist.group.WORLD), sum(map(count, list(dist.distributed_c10d._world.pg_map)))


def on_join(patches: Patches, listener: Callable[[bool], None]) -> None:
    """Under DDP's `join()`, `listener` gets False after each batch that this rank sits out, and True at the end."""

    def hook(everyone: bool, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        listener(everyone)

    patches.around(nn.parallel.distributed._DDPJoinHook, "main_hook", partial(hook, False))
    patches.around(nn.parallel.distributed._DDPJoinHook, "post_hook", partial(hook, True))


def _is_a(value: Any, module: str, name: str) -> bool:
    # A model cannot hold what was never imported, and these imports are slow.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def mesh_of(tensor: torch.Tensor) -> Any:
    return getattr(tensor, "device_mesh", None)


def root_mesh(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return dist.device_mesh._mesh_resources.get_root_mesh(mesh)


def ranks_of(mesh: Any) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def replica_ranks(module: nn.Module) -> set[int]:
    """The ranks over which this one module averages its gradients. Empty if it is no such wrapper."""
    part: Any = module
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return set(dist.get_process_group_ranks(part.process_group))
    if _is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        shards = dist.get_process_group_ranks(part.process_group)
        between = getattr(part, "_inter_node_pg", None)  # hybrid sharding
        copies = [dist.get_rank()] if between is None else dist.get_process_group_ranks(between)
        return {shard + copy - dist.get_rank() for shard in shards for copy in copies}
    if _is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        return set().union(*(ranks_of(group.mesh_info.mesh) for group in _fsdp2_groups(module)))
    return set()


def _fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def withholds_gradients(model: nn.Module) -> bool:
    """While its gradient exchange is off, FSDP2 accumulates where `.grad` does not show it."""
    sharded = (m for m in model.modules() if _is_a(m, "torch.distributed.fsdp", "FSDPModule"))
    return any(not (g.reduce_grads and g.all_reduce_grads) for m in sharded for g in _fsdp2_groups(m))


@contextmanager
def unsynchronised(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The DDP models among these exchange nothing with the other ranks. All ranks must enter it together."""
    with ExitStack() as stack:
        for ddp in modules:
            if isinstance(ddp, nn.parallel.DistributedDataParallel):
                # DDP's second forward ever would agree on a gradient order with the other ranks.
                if ddp.reducer._rebuild_buckets():
                    ddp._has_rebuilt_buckets = True
                stack.enter_context(ddp.no_sync())
                stack.callback(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)
                ddp.require_forward_param_sync = False  # the broadcast of buffers
        yield


def around_group_calls(patches: Patches, call: Callable[..., Any]) -> None:
    """Patches every method by which Python makes a process group communicate. DDP's C++ goes past these."""
    for name in filter(_GROUP_CALL.fullmatch, list(vars(dist.ProcessGroup))):
        patches.around(dist.ProcessGroup, name, call)


def before_collectives(patches: Patches, action: Callable[[], None]) -> None:
    """Runs `action` before torch.distributed's collectives, each of which first asks if this rank takes part."""

    def rank_not_in_group(original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        outside = original(*args, **kwargs)
        if not (outside or torch.compiler.is_compiling()) and _is_collective(caller().f_code.co_name):
            action()
        return outside

    if hasattr(dist.distributed_c10d, "_rank_not_in_group"):
        patches.around(dist.distributed_c10d, "_rank_not_in_group", rank_not_in_group)


def _is_collective(function: str) -> bool:
    return function.startswith(("all_", "barrier", "broadcast", "reduce"))


def after_backward(action: Callable[[], None]) -> None:
    """Runs `action` at the end of the backward pass that is running, after whatever was queued earlier."""
    torch.autograd.Variable._execution_engine.queue_callback(action)
