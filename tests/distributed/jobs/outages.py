"""Jobs that lose a rank, a rank's monitor or the store."""

import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor.distributed import exchange
from tests.distributed.training import rank, train, uneven_batch
from tests.support.helpers import tiny_net


def no_store():
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", side_effect=RuntimeError("no store")):
        return train(DDP(tiny_net()), [uneven_batch()] * 3)


def failing_monitor():
    def fail(step, monitor):
        if step == 2 and rank() == 1:
            monitor._session.meter.end_batch = lambda: 1 / 0

    return train(DDP(tiny_net()), [uneven_batch()] * 4, before=fail)


def warning_on_rank_1():
    return train(DDP(tiny_net()), [uneven_batch()] * 4, tokens_per_batch=lambda _: 10 / (1 - rank()))


def killed_rank():
    """No collective follows the kill, so that only the monitor could hang."""

    def die(step, monitor):
        time.sleep(0.03)
        if step == 8:
            dist.barrier()
            monitor.state_dict()  # rank 0 waits for the reports so far
            dist.barrier()
            exchange.PATIENCE_S = 0.3
            if rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    return train(tiny_net(), [uneven_batch()] * 30, before=die, parallelism={"data": 2})


def killed_store():
    """Rank 0 holds the store. Rank 1 writes the result."""

    def die(step, monitor):
        time.sleep(0.02)
        if step == 8 and rank() == 0:
            os._exit(9)

    result = train(tiny_net(), [uneven_batch()] * 30, before=die, parallelism={"data": 2})
    Path("killed_store.json").write_text(json.dumps(result))
