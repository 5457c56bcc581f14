"""For torchrun: trains under DDP and then under FSDP2, while rank 0 alone evaluates and saves."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import destroy_process_group
from torch.distributed.fsdp import fully_shard


def batch():
    return torch.randint(50, (4, 8))


def new_model():
    return nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))


def replicated():
    plain = new_model()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    plain(batch())  # a look at the model, before it is wrapped
    model = nn.parallel.DistributedDataParallel(plain)
    for step in range(4):
        if step % 3 == 0 and dist.get_rank() == 0:
            with torch.no_grad():
                plain.eval()(batch())
            torch.save(plain.train().state_dict(), "model.pt")
        dist.barrier()
        with model.no_sync():
            model(batch()).mean().backward()
        model(batch()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with model.join():  # rank 0 runs out of data first
        for _ in range(1 + dist.get_rank()):
            model(batch()).mean().backward()
            optimizer.step()


def sharded():
    global model, optimizer  # which live until the exit, as in a script without functions
    model = new_model()
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[1], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:  # until --steps ends it
        for is_last in (False, False, True):
            model.set_requires_gradient_sync(is_last)
            model(batch()).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


dist.init_process_group("gloo")
try:
    replicated()
    sharded()
finally:
    destroy_process_group()
