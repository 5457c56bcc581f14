"""Run by tests/test_ranks.py under torchrun. Rank 0 has 10 tokens a step and rank 1 has 17."""

import json
import os
import sys
from pathlib import Path

import torch
from helpers import PEAKS, Tiny, fit, ids, monitored, tiny_net

from mfu_monitor import MFUCallback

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


result = {"lightning": under_lightning, "plain": plain_loops}[sys.argv[1]]()
if RANK == 0:
    Path("result.json").write_text(json.dumps(result))
