"""Jobs in which it is hard to tell which of the ranks' monitors belong together."""

import itertools
import json
import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import Monitor
from mfu_monitor.distributed import exchange
from tests.distributed.training import outcome, rank, train, uneven_batch
from tests.support.helpers import PEAKS, Rows, ids, tiny_net


def only_on_rank_0():
    exchange.ALONE_AFTER_S = 0.2
    return None if rank() else train(tiny_net(), [ids()] * 4, parallelism={"data": 2})


def monitors_of_one_rank():
    """Each is followed by a monitor on all ranks: one for steps of a rank's own, and one for the job's."""
    net = DDP(tiny_net())
    results = []
    for lone_rank, model in itertools.product((1, 0), (net.module, net)):
        with mock.patch.object(exchange, "ALONE_AFTER_S", 0.05):
            if rank() == lone_rank:
                train(model, [ids(1, 100)] * 2)
            elif model is net:
                for _ in range(2):
                    net(ids()).sum().backward()
        results.append(train(net, [uneven_batch()] * 3))
    return results


def opened_by_a_pause():
    net = DDP(tiny_net())
    rows = Rows()
    monitor = Monitor(net, log=rows.log_metrics, **PEAKS)
    if rank() == 0:
        with monitor.paused("validation"):
            net.module(ids())
    dist.barrier()
    for _ in range(3):
        with monitor.step(ids(), accumulating=False):
            net(ids()).sum().backward()
    monitor.close()
    return outcome(rows, monitor.summary())


def restarted():
    """A store outlives the job, as torchrun's does. In the first attempt rank 1 dies before its monitor opens."""

    def attempt(number, index):
        os.environ["RANK"] = str(index)
        store = dist.PrefixStore(str(number), dist.TCPStore("127.0.0.1", ports[number].get()))
        dist.init_process_group("gloo", store=store, rank=index, world_size=2)
        exchange.ALONE_AFTER_S = exchange.CLOSING_PATIENCE_S = 30

        def before(step, _):
            if number == 0 and step == 1:
                time.sleep(0.2)
                os._exit(9)
            if number == 1 and step == 0 and index == 0:  # rank 1 first finds what the old rank 0 left
                time.sleep(0.4)

        if number or index == 0:
            result = train(tiny_net(), [uneven_batch()] * 3, before=before, parallelism={"data": 2})
            Path(f"restarted_{index}.json").write_text(json.dumps(result))

    dist.destroy_process_group()
    # All are forked before the server's thread exists, or one may inherit a lock that it holds.
    context = multiprocessing.get_context("fork")
    ports = [context.SimpleQueue() for _ in range(2)]
    attempts = [[context.Process(target=attempt, args=[number, i]) for i in (0, 1)] for number in range(2)]
    for process in itertools.chain(*attempts):
        process.start()
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for port, processes in zip(ports, attempts, strict=True):
        for _ in processes:
            port.put(server.port)
        for process in processes:
            process.join()
