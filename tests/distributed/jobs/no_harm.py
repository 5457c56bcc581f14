"""Jobs that look for what the monitor changes or leaves behind, in the model and in the store."""

import copy
import os
import pickle
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import Monitor
from mfu_monitor.distributed import exchange
from tests.distributed.jobs.rendezvous import only_on_rank_0
from tests.distributed.models import replica_batches, transformer
from tests.distributed.training import rank, train, uneven_batch
from tests.support.helpers import PEAKS, ids, tiny_net


def unharmed():
    """Returns the weights, the compiled graphs and the collectives, without and with the monitor."""
    results = []
    graphs = []

    def count_graphs(graph, _):
        graphs.append(graph)
        return graph.forward

    for monitored in (False, True):
        torch.compiler.reset()
        graphs.clear()
        net = transformer()
        model = DDP(net)
        forward = torch.compile(model, backend=count_graphs)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        monitor = Monitor(model, **PEAKS)
        collectives = dist.group.WORLD._get_sequence_number_for_group()
        for batch in replica_batches(rank()):
            with monitor.step(batch) if monitored else torch.enable_grad():
                forward(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        pickled = pickle.dumps(net[0]) + pickle.dumps(net[1].up)
        copy.deepcopy(net)(batch)
        monitor.close()
        collectives = dist.group.WORLD._get_sequence_number_for_group() - collectives
        hooks = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in net.modules())
        weights = sum(p.double().sum().item() for p in net.parameters())
        results.append(
            {
                "weights": weights,
                "graphs": len(graphs),
                "collectives": collectives,
                "hooks": hooks,
                "in_pickle": b"mfu_monitor" in pickled,
            }
        )
    return results


def exchange_threads_end():
    for thread in threading.enumerate():
        if thread.name == "mfu-monitor-ranks":
            thread.join()
    dist.barrier()


def keys_left_in_the_store():
    """Counts them after a usual run, one with a join(), one in which rank 1 trains on, and one of rank 0's alone."""
    store = dist.distributed_c10d._get_default_store()
    results = []
    net = DDP(tiny_net())

    def joined():
        with Monitor(net, **PEAKS) as monitor, net.join():
            for _ in range(2 + rank()):
                with monitor.step(ids(), accumulating=False):
                    net(ids()).sum().backward()

    def outlasted():
        def wait(step, monitor):
            if (rank(), step) == (0, 1):
                monitor.state_dict()  # by now the two have found each other
            if (rank(), step) == (1, 2):
                dist.barrier()

        with mock.patch.multiple(exchange, CLOSING_PATIENCE_S=0.05, ASKING_PATIENCE_S=60):
            train(net.module, [ids()] * (2, 80)[rank()], before=wait, parallelism={"data": 2})
        if rank() == 0:
            dist.barrier()

    for job in (lambda: train(net, [ids()] * 70), joined, outlasted, only_on_rank_0):
        exchange_threads_end()
        before = store.num_keys()
        dist.barrier()
        job()
        exchange_threads_end()
        results.append(store.num_keys() - before)
    return results


def file_store():
    """Returns the bytes in the store's folder as the run goes on, and the files that are left."""
    folder = Path("store")
    sizes = []
    folder.mkdir(exist_ok=True)
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder.resolve()}/job", rank=rank(), world_size=2)

    def measure(step, monitor):
        if step % 100 == 1:
            monitor.state_dict()
            sizes.append(sum(file.stat().st_size for file in folder.iterdir()))

    with mock.patch.object(exchange, "ASKING_PATIENCE_S", 60):
        result = train(DDP(tiny_net()), [uneven_batch()] * 402, before=measure)
    exchange_threads_end()
    return result | {"sizes": sizes, "files": os.listdir(folder)}
