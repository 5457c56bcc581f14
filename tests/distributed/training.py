"""What the jobs share: a monitored training loop, and what it reports."""

import dataclasses
import os
import time

import torch

from mfu_monitor import Monitor
from tests.support.helpers import PEAKS, Rows, ids

DELAY_S = 0.08


def rank():
    return int(os.environ["RANK"])


def uneven_batch():
    """Returns 10 tokens on rank 0 and 17 on rank 1, so that a sum shows whose work it holds."""
    return ids(1, (10, 17)[rank()])


def outcome(rows, summary):
    return {"rows": [row for _, row in rows.rows if "perf/step_time_s" in row], **dataclasses.asdict(summary)}


def train(model, batches, *, forward=None, monitored=None, before=None, after=None, **options):
    """`before` and `after` are called with the step's number, around the forward pass."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = Rows()
    log = rows.log_metrics if rank() == 0 else None
    with Monitor(monitored or model, log=log, **(PEAKS | options)) as monitor:
        for step, batch in enumerate(batches):
            with monitor.step(batch):
                if before:
                    before(step, monitor)
                loss = (forward or model)(batch).square().mean()
                if after:
                    after(step, monitor)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return outcome(rows, monitor.summary())


def late(slow_rank):
    """Returns a hook that sleeps on one rank."""

    def hook(*_):
        if rank() == slow_rank:
            time.sleep(DELAY_S)

    return hook


def ddp_trainer_options(**options):
    return {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, **options}
