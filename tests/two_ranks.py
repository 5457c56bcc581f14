"""Run by tests/test_ranks.py under torchrun. Rank 0 has 10 tokens a step and rank 1 has 17."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from helpers import PEAKS, Tiny, fit, ids, monitored, tiny_net, trainer

from mfu_monitor import BatchSizeSearch, MFUCallback, find_batch_size

RANK = int(os.environ["RANK"])
BATCH = ids(1, (10, 17)[RANK])


def ours(rows):
    return [row for _, row in rows.rows if "perf/step_time_s" in row]


def under_lightning():
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    return ours(fit(MFUCallback(**PEAKS), Tiny(), [BATCH] * 4, **options))


def plain_loops():
    torch.distributed.init_process_group("gloo")
    net = tiny_net()
    unwrapped, _ = monitored(net, [BATCH] * 4, net)
    uneven, _ = monitored(torch.nn.parallel.DistributedDataParallel(net), [BATCH] * (4, 2)[RANK], net)
    torch.distributed.barrier()
    return ours(unwrapped), ours(uneven)


def batch_sizes():
    """Rank 0 runs out of memory above 16, and rank 1 above 8."""
    from test_batch_size_lightning import Searchable

    module, limit = Searchable(limit=(16, 8)[RANK], rows=64), (16, 8)[RANK]
    trainer(BatchSizeSearch(objective="largest"), devices=2, strategy="ddp").fit(module)
    net = torch.nn.parallel.DistributedDataParallel(tiny_net().append(torch.nn.BatchNorm1d(8)))

    def run_step(size, error=torch.OutOfMemoryError):
        loss = net(ids(size)).square().mean()
        if size > limit:
            raise error("boom")
        loss.backward()

    def outcome(run_step, **options):
        try:
            return find_batch_size(run_step, objective="largest", **options).batch_size
        except Exception as error:
            return str(error)

    found = [module.batch_size, outcome(run_step, preserve=[net])]
    run_step(8)  # gradients are averaged again
    found += [net.module[2].weight.grad.sum().item(), module.net[2].weight.sum().item()]
    found += [outcome(lambda size: run_step(size + 5, KeyError), preserve=[net], min_size=4)]
    found += [outcome(lambda size: torch.distributed.all_reduce(torch.ones(size)))]
    calls = itertools.count()
    found += [outcome(lambda size: RANK and next(calls) == 3 and torch.distributed.barrier())]
    both = [None, None]
    torch.distributed.all_gather_object(both, found)
    return both


result = {"lightning": under_lightning, "plain": plain_loops, "batch sizes": batch_sizes}[sys.argv[1]]()
if RANK == 0:
    Path("result.json").write_text(json.dumps(result))
