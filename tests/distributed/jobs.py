"""The programs that tests/test_ranks.py runs as real ranks. Each writes rank 0's result to NAME.json.

`jobs.py NAME...` is for torchrun, and `jobs.py --fork RANKS,NAME,NAME...` starts the ranks itself.
"""

import contextlib
import copy
import dataclasses
import datetime
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import BatchSizeSearch, MFUCallback, Monitor, MonitorWarning, find_batch_size
from mfu_monitor.distributed import exchange
from tests.support.helpers import (
    PEAKS,
    VOCAB,
    WIDTH,
    FakeTime,
    Rows,
    Tiny,
    fit,
    ids,
    loader,
    read_log,
    tiny_net,
    trainer,
)

DELAY_S = 0.08


def rank():
    return int(os.environ["RANK"])


def uneven_batch():
    return ids(1, (10, 17)[rank()])


def outcome(rows, summary):
    return {"rows": [row for _, row in rows.rows if "perf/step_time_s" in row], **dataclasses.asdict(summary)}


def train(model, batches, *, forward=None, monitored=None, before=None, after=None, **options):
    """`before` and `after` are called with the step's number, around the forward pass."""
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.01), Rows()
    log = rows.log_metrics if rank() == 0 else None
    with Monitor(monitored or model, log=log, **(PEAKS | options)) as monitor:
        for step, batch in enumerate(batches):
            with monitor.step(batch):
                before and before(step, monitor)
                loss = (forward or model)(batch).square().mean()
                after and after(step, monitor)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return outcome(rows, monitor.summary())


def late(slow_rank):
    return lambda *_: rank() == slow_rank and time.sleep(DELAY_S)


class Block(nn.Module):
    """Attention with four heads, then an MLP."""

    def __init__(self, gather=lambda x: x):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gather = gather

    def forward(self, x):
        parts = self.q(x), self.gather(self.k(x)), self.gather(self.v(x))
        heads = (part.unflatten(-1, (-1, WIDTH // 4)).transpose(1, 2) for part in parts)
        x = x + self.o(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(self.up(x).relu())


def transformer(layers=2, **options):
    torch.manual_seed(0)
    blocks = (Block(**options) for _ in range(layers))
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), *blocks, nn.Linear(WIDTH, VOCAB))


def shard(net, mesh):
    for part in [*net[1:-1], net]:
        fully_shard(part, mesh=mesh)
    return net


def split(net, mesh, attention=True):
    """The embedding and the head stay whole, so every rank repeats them."""
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if attention:
        plan |= {
            "q": ColwiseParallel(),
            "k": ColwiseParallel(),
            "v": ColwiseParallel(),
            "o": RowwiseParallel(),
        }
    for block in net[1:-1]:
        parallelize_module(block, mesh, plan)
    return net


def replica_batches(replica, rows=4, length=25):
    return [torch.randint(VOCAB, (rows, length), generator=torch.Generator().manual_seed(replica))] * 4


def lightning_ddp():
    callback, options = MFUCallback(**PEAKS, run_log="ddp.jsonl"), {"use_distributed_sampler": False}
    rows = fit(callback, Tiny(late(1)), [uneven_batch()] * 8, devices=2, strategy="ddp", **options)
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


def slow_loader():
    def batches():
        for _ in range(8):
            late(1)()
            yield uneven_batch()

    return train(shard(transformer(), init_device_mesh("cpu", (2,))), batches())


def slow_optimizer():
    net = DDP(tiny_net())
    hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(
        lambda *_: late(1)() or None
    )
    with hook:
        return train(net, [uneven_batch()] * 8)


def slow_before_a_collective():
    """Which evens the ranks out before the next batch begins, as Lightning's and the Trainer's own do."""

    def batches():
        for _ in range(8):
            late(1)()
            dist.all_reduce(torch.zeros(1))
            yield uneven_batch()

    helper = dist.distributed_c10d._rank_not_in_group
    found = train(DDP(tiny_net()), batches())
    assert dist.distributed_c10d._rank_not_in_group is helper
    return found


def slow_after_lightnings_optimizer():
    class Late(Tiny):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            late(0)()

    callback, options = MFUCallback(**PEAKS, run_log=False), {"use_distributed_sampler": False}
    return outcome(
        fit(callback, Late(), [uneven_batch()] * 8, devices=2, strategy="ddp", **options), callback.summary()
    )


def only_on_rank_0():
    exchange.ALONE_AFTER_S = 0.2
    return None if rank() else train(tiny_net(), [ids()] * 4, parallelism={"data": 2})


def unharmed():
    """The weights, the compiled graphs and the collectives, without and with the monitor."""
    found = []
    for monitored in (False, True):
        torch.compiler.reset()
        net, graphs = transformer(), []
        model = DDP(net)
        forward = torch.compile(model, backend=lambda graph, _, seen=graphs: seen.append(1) or graph.forward)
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
        found.append([weights, len(graphs), collectives, hooks, b"mfu_monitor" in pickled])
    return found


def unseen_layout():
    return train(tiny_net(), [uneven_batch()] * 4), train(tiny_net(), [ids()] * 4, parallelism={"tensor": 3})


def uneven_steps():
    """With DDP's own Join, when rank 1 has fewer batches, and when rank 0 has."""
    found = []
    for steps in ((4, 2), (2, 4)):
        net, rows = DDP(tiny_net()), Rows()
        with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor, net.join():
            for batch in [uneven_batch()] * steps[rank()]:
                with monitor.step(batch, accumulating=False):
                    net(batch).sum().backward()
        found.append(outcome(rows, monitor.summary()))
    return found


def joined_epochs():
    """Steps take 1 s. Rank 0 has fewer, then rank 1, then rank 0 none, and both end level."""
    net, rows, clock = DDP(tiny_net()), Rows(), FakeTime()
    optimizer, post_hook = (
        torch.optim.SGD(net.parameters(), lr=0.01),
        nn.parallel.distributed._DDPJoinHook.post_hook,
    )
    with (
        mock.patch("mfu_monitor.timing.clock.time", clock),
        Monitor(net, log=rows.log_metrics, **PEAKS) as monitor,
    ):
        for steps in ((2, 4), (3, 1), (0, 1), (1, 1)):
            with net.join():
                for batch in [uneven_batch()] * steps[rank()]:
                    with monitor.step(batch):
                        net(batch).sum().backward()
                        clock.advance(1)
                    optimizer.step()
                clock.advance(max(steps) - steps[rank()])  # the wait for the other rank
    assert nn.parallel.distributed._DDPJoinHook.post_hook is post_hook
    return outcome(rows, monitor.summary()) | {"numbers": rows.steps(), "state": monitor.state_dict()}


def long_wait_in_a_join():
    """Rank 0 gets its totals while rank 1 still waits in the join."""
    net = DDP(tiny_net())
    with mock.patch.object(exchange, "ASKING_PATIENCE_S", 20), Monitor(net, **PEAKS) as monitor, net.join():
        for batch in [uneven_batch()] * (3, 1)[rank()]:
            with monitor.step(batch, accumulating=False):
                net(batch).sum().backward()
        return monitor.state_dict() if rank() == 0 else None


def monitor_inside_a_join():
    net, found = DDP(tiny_net()), []
    for steps, patience_s in (((4, 2), 60), ((2, 4), 0.1)):
        patience = mock.patch.multiple(exchange, CLOSING_PATIENCE_S=patience_s, ASKING_PATIENCE_S=60)
        with patience, net.join(), Monitor(net, **PEAKS) as monitor:
            for batch in [uneven_batch()] * steps[rank()]:
                with monitor.step(batch, accumulating=False):
                    net(batch).sum().backward()
            if steps[0] < steps[1]:
                monitor.state_dict()  # rank 0 waits for the steps that both ran
        found.append({"warnings": monitor.summary().warnings, **monitor.state_dict()})
    return found


def monitors_of_one_rank():
    """Each is followed by a monitor on all ranks: one for steps of a rank's own, and one for the job's."""
    net, found = DDP(tiny_net()), []
    for lone_rank, model in itertools.product((1, 0), (net.module, net)):
        with mock.patch.object(exchange, "ALONE_AFTER_S", 0.05):
            if rank() == lone_rank:
                train(model, [ids(1, 100)] * 2)
            elif model is net:
                for _ in range(2):
                    net(ids()).sum().backward()
        found.append(train(net, [uneven_batch()] * 3))
    return found


def opened_by_a_pause():
    net, rows = DDP(tiny_net()), Rows()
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


def fsdp2_without_sync():
    net, rows = fully_shard(tiny_net(), mesh=init_device_mesh("cpu", (2,))), Rows()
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


def distributed_checkpoint():
    import torch.distributed.checkpoint as dcp

    net, rows = DDP(tiny_net()), Rows()
    for resumed in (False, True):
        with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
            if resumed:
                dcp.load({"monitor": monitor}, checkpoint_id="dcp")
            for batch in [uneven_batch()] * 2:
                with monitor.step(batch, accumulating=False):
                    net(batch).sum().backward()
            if not resumed:  # the weights make rank 0 the busier writer
                dcp.save({"model": net, "monitor": monitor}, checkpoint_id="dcp")
    return rows.steps(), rows.values("perf/total_tokens")


def logged_when_validation_begins():
    """What a kill would leave. Rank 1 ends its last step after rank 0, and the optimizer runs outside the blocks."""
    net, found = DDP(tiny_net()), []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    look = lambda: rank() == 0 and found.append(read_log("killed.jsonl")[-1].get("step"))  # noqa: E731
    with mock.patch.object(exchange, "GAP_PATIENCE_S", 20):
        with Monitor(net, run_log="killed.jsonl", **PEAKS) as monitor:
            for batch in [uneven_batch()] * 2:
                with monitor.step(batch):
                    net(batch).sum().backward()
                    late(1)()
                optimizer.step()
            with monitor.paused("validation"):
                look()
        options = {
            "devices": 2,
            "strategy": "ddp",
            "use_distributed_sampler": False,
            "num_sanity_val_steps": 0,
        }
        callback = MFUCallback(**PEAKS, run_log="killed.jsonl")
        fit(callback, Tiny(each_validation=look), [uneven_batch()] * 3, validation=[ids()], **options)
    return found


def no_store():
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", side_effect=RuntimeError("no store")):
        return train(DDP(tiny_net()), [uneven_batch()] * 3)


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
            found = train(tiny_net(), [uneven_batch()] * 3, before=before, parallelism={"data": 2})
            Path(f"restarted_{index}.json").write_text(json.dumps(found))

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


def failing_monitor():
    def fail(step, monitor):
        if step == 2 and rank() == 1:
            monitor._session.meter.end_batch = lambda: 1 / 0

    return train(DDP(tiny_net()), [uneven_batch()] * 4, before=fail)


class Caught(Exception):
    pass


# The micro-batches of a step, the moment of the errors, and the (rank, batch) of each.
ERRORS = {
    "on rank 1": (1, "after the update", [(1, 4)]),
    "on rank 0": (1, "after the update", [(0, 4)]),
    "before the update": (1, "after backward", [(1, 3)]),
    "first and last": (1, "after backward", [(0, 0), (1, 7)]),
    "several": (1, "after backward", [(0, 1), (0, 2), (0, 3), (1, 5), (0, 6)]),
    "on both at once": (1, "after backward", [(0, 3), (1, 3)]),
    "in every step": (1, "after the update", [(1, batch) for batch in range(8)]),
    "last micro-batch, updated": (3, "after the update", [(0, 8), (1, 14)]),
    "last micro-batch": (3, "after backward", [(0, 8), (1, 14)]),
    "other micro-batches": (3, "after backward", [(0, 6), (1, 10), (1, 15), (1, 16)]),
    "a whole step": (3, "after backward", [(0, 9), (0, 10), (0, 11)]),
    "end of the first step": (3, "after backward", [(1, 2)]),
    "start of the first step": (2, "after backward", [(1, 0)]),
    "middle of the first step": (4, "after backward", [(0, 1)]),
}


def train_with_errors(sizes, moment, errors, *, wrap=DDP, said=False):
    """Step n has `sizes[n]` micro-batches of n + 1 tokens, and each takes 1 s."""
    net, rows, clock, batches = wrap(tiny_net()), Rows(), FakeTime(), itertools.count()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def reach(point, index):
        if point == moment and (rank(), index) in errors:
            raise Caught

    with (
        mock.patch("mfu_monitor.timing.clock.time", clock),
        Monitor(net, log=rows.log_metrics, parallelism={"data": 2}, **PEAKS) as monitor,
    ):
        for step, size in enumerate(sizes):
            for left in reversed(range(size)):
                batch, index = ids(1, step + 1), next(batches)
                try:
                    with monitor.step(batch, accumulating=left > 0 if said else None):
                        clock.advance(1)
                        net(batch).sum().backward()
                        reach("after backward", index)
                        if not left:
                            optimizer.step()
                            optimizer.zero_grad()
                        reach("after the update", index)
                except Caught:
                    optimizer.zero_grad()
    return outcome(rows, monitor.summary()) | {"numbers": rows.steps()}


def caught_errors():
    return {
        f"{name}, {kind}": train_with_errors([size] * 8, moment, errors, wrap=wrap)
        for name, (size, moment, errors) in ERRORS.items()
        for kind, wrap in (("DDP", DDP), ("no collectives", lambda net: net))
    }


def error_in_a_step_of_unusual_length():
    """The third step ends early, and its error comes with a fourth that is short as well."""
    case = [3, 3, 1, 2, 3], "after backward", [(1, 6)]
    return [train_with_errors(*case, said=said) for said in (True, False)]


def retried_batches():
    """An error before the gradient exchange leaves the other rank waiting in the same step."""
    net, rows = DDP(tiny_net()), Rows()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
        for step in range(6):
            batch = ids(1, step + 1)
            if (rank(), step) in ((1, 0), (0, 2), (1, 3)):
                with contextlib.suppress(Caught), monitor.step(batch):
                    raise Caught
            with monitor.step(batch, accumulating=False):
                net(batch).sum().backward()
            optimizer.step()
    return outcome(rows, monitor.summary())


def errors_under_lightning():
    """Two micro-batches a step. One error is caught in the module, and the others around Lightning's loop."""

    class Fails(Tiny):
        def optimizer_step(self, epoch, batch_idx, *args):
            with contextlib.suppress(Caught):
                super().optimizer_step(epoch, batch_idx, *args)
                if (rank(), epoch, batch_idx) == (1, 0, 1):
                    raise Caught
            if (rank(), epoch, batch_idx) in ((0, 0, 3), (1, 0, 5)):
                raise Caught

    callback, rows = MFUCallback(**PEAKS, run_log=False), Rows()
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_epochs": 2}
    fitter = trainer(callback, logger=rows, accumulate_grad_batches=2, **options)
    loop = fitter.fit_loop.epoch_loop

    def advance(*args):
        with contextlib.suppress(Caught):
            type(loop).advance(loop, *args)

    loop.advance = advance
    fitter.fit(Fails(), loader([ids(1, 1 + index // 2) for index in range(6)]))
    return outcome(rows, callback.summary()) | {"numbers": rows.steps()}


def exchange_threads_end():
    for thread in threading.enumerate():
        if thread.name == "mfu-monitor-ranks":
            thread.join()
    dist.barrier()


def keys_left_in_the_store():
    """After a usual run, one with a join(), one in which rank 1 trains on, and one of rank 0's alone."""
    store, found = dist.distributed_c10d._get_default_store(), []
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
        found.append(store.num_keys() - before)
    return found


def file_store():
    """The bytes in the store's folder as the run goes on, and the files that are left."""
    folder, sizes = Path("store"), []
    folder.mkdir(exist_ok=True)
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder.resolve()}/job", rank=rank(), world_size=2)

    def measure(step, monitor):
        if step % 100 == 1:
            monitor.state_dict()
            sizes.append(sum(file.stat().st_size for file in folder.iterdir()))

    with mock.patch.object(exchange, "ASKING_PATIENCE_S", 60):
        found = train(DDP(tiny_net()), [uneven_batch()] * 402, before=measure)
    exchange_threads_end()
    return found | {"sizes": sizes, "files": os.listdir(folder)}


def warning_on_rank_1():
    return train(DDP(tiny_net()), [uneven_batch()] * 4, tokens_per_batch=lambda _: 10 / (1 - rank()))


def state_on_rank_0():
    states = []
    ask = lambda step, monitor: rank() == 0 and states.append(monitor.state_dict()["tokens"])  # noqa: E731
    train(DDP(tiny_net()), [uneven_batch()] * 4, before=ask)
    return states


def state_while_rank_1_lags():
    """Rank 1 is still inside its first step when rank 0 asks."""
    net = DDP(tiny_net())
    with mock.patch.object(exchange, "ASKING_PATIENCE_S", 0.05), Monitor(net, **PEAKS) as monitor:
        with monitor.step(uneven_batch(), accumulating=False):
            net(uneven_batch()).sum().backward()
            if rank() == 1:
                dist.barrier()
        if rank() == 0:
            tokens = monitor.state_dict()["tokens"]
            dist.barrier()
    return rank() == 0 and {"tokens": tokens, "warnings": monitor.summary().warnings}


def context_parallel():
    """One sequence of 1,024 tokens, cut by the loader, and cut inside the step."""
    from torch.distributed.nn.functional import all_gather

    net = DDP(transformer(1, gather=lambda x: torch.cat(all_gather(x), dim=1)))
    whole, mesh = replica_batches(0, 1, 1024), init_device_mesh("cpu", (2,), mesh_dim_names=("cp",))
    part = lambda batch: batch.chunk(2, dim=1)[rank()]  # noqa: E731
    return [
        train(net, map(part, whole), parallelism={"context": 2}),
        train(net, whole, forward=lambda batch: net(part(batch)), parallelism=mesh),
        train(net, map(part, whole), parallelism=mesh, tokens_per_batch=1024, flops_per_batch=1e9),
    ]


def pipeline():
    """Stages of one and three layers, under torch's own schedule."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    net, rows = transformer(4), Rows()
    # On torch 2.6 the schedule fails if the last stage returns a view, as Linear does.
    net = nn.Sequential(*net[2:], nn.Tanh()) if rank() else net[:2]
    stage = PipelineStage(net, rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.square().mean())
    with Monitor(net, log=rows.log_metrics, parallelism={"pipeline": 2}, **PEAKS) as monitor:
        for batch in replica_batches(0):
            with monitor.step(None if rank() else batch, accumulating=False):
                schedule.step(target=batch) if rank() else schedule.step(batch)
    return outcome(rows, monitor.summary())


def batch_sizes():
    """Rank 0 runs out of memory above 16, and rank 1 above 8."""
    from tests.support.searchable import Searchable

    limit = (16, 8)[rank()]
    module = Searchable(limit=limit, rows=64)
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

    found = [module.batch_size, search(run_step, preserve=[net])]
    run_step(8)  # gradients are averaged again
    found += [net.module[2].weight.grad.sum().item(), module.net[2].weight.sum().item()]
    found += [search(lambda size: run_step(size + 5, KeyError), preserve=[net], min_size=4)]
    found += [search(lambda size: dist.all_reduce(torch.ones(size)))]
    calls = itertools.count()
    found += [search(lambda size: rank() and next(calls) == 3 and dist.barrier())]
    both = [None, None]
    dist.all_gather_object(both, found)
    return both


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
    mesh, batches = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), replica_batches(rank() // 2)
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


def killed_rank():
    """With no collective after the kill, so that only the monitor could hang."""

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
    die = lambda step, _: time.sleep(0.02) or (step == 8 and not rank() and os._exit(9))  # noqa: E731
    found = train(tiny_net(), [uneven_batch()] * 30, before=die, parallelism={"data": 2})
    Path("killed_store.json").write_text(json.dumps(found))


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


def run(names):
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", MonitorWarning)
    dist.init_process_group("nccl" if names == ["nccl"] else "gloo", timeout=datetime.timedelta(seconds=120))
    for name in names:
        result = globals()[name]()
        if rank() == 0:
            Path(f"{name}.json").write_text(json.dumps(result))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_as(index, names):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), GROUP_RANK="0", TORCHELASTIC_RUN_ID="tests")
    run(names)


def fork(ranks, names):
    """Saves each rank the imports, but CUDA does not survive it."""
    context = multiprocessing.get_context("spawn" if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else "fork")
    size = str(ranks)
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size
    )
    processes = [context.Process(target=run_as, args=[index, names]) for index in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    if sys.argv[1] == "--fork":
        for job in sys.argv[2:]:
            ranks, *names = job.split(",")
            fork(int(ranks), names)
    else:
        run(sys.argv[1:])
        dist.destroy_process_group()
