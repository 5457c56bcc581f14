"""Jobs under each kind of parallelism, whose work must add up to the model's."""

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import MFUCallback, Monitor
from tests.distributed.models import replica_batches, shard, split, transformer
from tests.distributed.training import ddp_trainer_options, late, outcome, rank, train, uneven_batch
from tests.support.helpers import PEAKS, Rows, Tiny, fit, ids, tiny_net


def lightning_ddp():
    callback = MFUCallback(**PEAKS, run_log="ddp.jsonl")
    rows = fit(callback, Tiny(late(1)), [uneven_batch()] * 8, **ddp_trainer_options())
    return outcome(rows, callback.summary())


def inner_model_and_mixed_devices():
    net = tiny_net()
    peaks = {"peak_tflops": (1000, 250)[rank()], "mamf_tflops": (800, 200)[rank()]}
    return train(DDP(net), [uneven_batch()] * 4, monitored=net, **peaks)


def fsdp():
    net = FullyShardedDataParallel(tiny_net(), device_id=torch.device("cpu"), use_orig_params=True)
    return train(net, [uneven_batch()] * 8, before=late(1))


def fsdp2():
    return train(shard(transformer(), init_device_mesh("cpu", (2,))), [uneven_batch()] * 8, after=late(0))


def fsdp2_without_sync():
    net = fully_shard(tiny_net(), mesh=init_device_mesh("cpu", (2,)))
    rows = Rows()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
        for updates in [False, False, True] * 2:
            net.set_requires_gradient_sync(updates)
            with monitor.step(ids()):
                net(ids()).sum().backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
    return outcome(rows, monitor.summary())


def unseen_layout():
    return train(tiny_net(), [uneven_batch()] * 4), train(tiny_net(), [ids()] * 4, parallelism={"tensor": 3})


def context_parallel():
    """One sequence of 1,024 tokens, cut by the loader, and cut inside the step."""
    from torch.distributed.nn.functional import all_gather

    net = DDP(transformer(1, gather=lambda x: torch.cat(all_gather(x), dim=1)))
    whole = replica_batches(0, rows=1, length=1024)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("cp",))

    def part(batch):
        return batch.chunk(2, dim=1)[rank()]

    return [
        train(net, map(part, whole), parallelism={"context": 2}),
        train(net, whole, forward=lambda batch: net(part(batch)), parallelism=mesh),
        train(net, map(part, whole), parallelism=mesh, tokens_per_batch=1024, flops_per_batch=1e9),
    ]


def pipeline():
    """Stages of one and three layers, under torch's own schedule."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    net = transformer(4)
    rows = Rows()
    # On torch 2.6 the schedule fails if the last stage returns a view, as Linear does.
    net = nn.Sequential(*net[2:], nn.Tanh()) if rank() else net[:2]
    stage = PipelineStage(net, rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.square().mean())
    with Monitor(net, log=rows.log_metrics, parallelism={"pipeline": 2}, **PEAKS) as monitor:
        for batch in replica_batches(0):
            with monitor.step(None if rank() else batch, accumulating=False):
                if rank():
                    schedule.step(target=batch)
                else:
                    schedule.step(batch)
    return outcome(rows, monitor.summary())


def model_parallel_strategy():
    class Parallel(Tiny):
        def configure_model(self):
            mesh = self.device_mesh
            self.net = shard(split(transformer(), mesh["tensor_parallel"]), mesh["data_parallel"])

    callback = MFUCallback(**PEAKS, run_log=False)
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    options = {"devices": 4, "strategy": strategy, "use_distributed_sampler": False}
    return outcome(fit(callback, Parallel(), replica_batches(rank() // 2), **options), callback.summary())


def tensor_parallel():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    batches = replica_batches(rank() // 2)
    compiled = split(transformer(1), mesh["tp"], attention=False)
    return {
        "attention repeated": train(split(transformer(), mesh["tp"], attention=False), batches),
        "compiled": train(compiled, batches, forward=torch.compile(compiled, backend="aot_eager")),
        "given": train(split(transformer(), mesh["tp"]), batches, flops_per_batch=1e9),
    }


def with_fsdp2():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))  # which tell nothing
    return {
        "tensor": train(shard(split(transformer(), mesh["b"]), mesh["a"]), replica_batches(rank() // 2)),
        "hybrid sharding": train(shard(transformer(), mesh), replica_batches(rank())),
    }


def nccl():
    batches = [batch.cuda() for batch in replica_batches(0)]
    mesh = init_device_mesh("cuda", (1,))
    assert dist.get_backend(mesh.get_group()) == "nccl"
    models = (
        DDP(transformer().cuda()),
        FullyShardedDataParallel(transformer().cuda()),
        shard(transformer().cuda(), mesh),
    )
    return [train(model, batches) for model in models]


def gloo_on_a_gpu():
    return train(DDP(tiny_net().cuda()), [uneven_batch().cuda()] * 12, before=late(1))
