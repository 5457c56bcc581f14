"""The batch-size search on two ranks that run out of memory at different sizes."""

import itertools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

from mfu_monitor import BatchSizeSearch, find_batch_size
from tests.distributed.training import rank
from tests.support.helpers import ids, tiny_net, trainer
from tests.support.searchable import Searchable


def batch_sizes():
    """Rank 0 runs out of memory above 16, and rank 1 above 8."""
    limit = (16, 8)[rank()]

    class Validating(Searchable):
        def val_dataloader(self):
            return DataLoader(self.data, self.batch_size)

        def validation_step(self, batch, batch_idx):
            self.log("val", self.net(batch).mean(), sync_dist=True)
            if len(batch) > limit:
                raise torch.OutOfMemoryError

    module = Validating(limit=12, rows=64)
    trainer(BatchSizeSearch(objective="largest"), devices=2, strategy="ddp").fit(module)
    net = DDP(tiny_net().append(torch.nn.BatchNorm1d(8)))

    def run_step(size, error=torch.OutOfMemoryError):
        loss = net(ids(size)).square().mean()
        if size > limit:
            raise error("boom")
        loss.backward()

    def search(run_step, **options):
        try:
            return find_batch_size(run_step, objective="largest", **options).batch_size
        except Exception as error:
            return str(error)

    calls = itertools.count()

    def late_barrier(size):
        if rank() == 1 and next(calls) == 3:
            dist.barrier()

    result = {"sizes": [module.batch_size, search(run_step, preserve=[net])]}
    run_step(8)  # gradients are averaged again
    result["gradient"] = net.module[2].weight.grad.sum().item()
    result["weights"] = module.net[2].weight.sum().item()
    result["other error"] = search(lambda size: run_step(size + 5, KeyError), preserve=[net], min_size=4)
    result["collective"] = search(lambda size: dist.all_reduce(torch.ones(size)))
    result["late collective"] = search(late_barrier)
    both = [None, None]
    dist.all_gather_object(both, result)
    return both
