"""Jobs that read the totals or the run log while other ranks may lag."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.distributed import exchange
from tests.distributed.training import ddp_trainer_options, late, rank, train, uneven_batch
from tests.support.helpers import PEAKS, Rows, Tiny, fit, ids, read_log, tiny_net


def distributed_checkpoint():
    import torch.distributed.checkpoint as dcp

    net = DDP(tiny_net())
    rows = Rows()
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
    """Returns the last step that a kill would leave in the run log.

    Rank 1 ends its last step after rank 0, and the optimizer runs outside the blocks.
    """
    net = DDP(tiny_net())
    results = []
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def look():
        if rank() == 0:
            results.append(read_log("killed.jsonl")[-1].get("step"))

    with mock.patch.object(exchange, "GAP_PATIENCE_S", 20):
        with Monitor(net, run_log="killed.jsonl", **PEAKS) as monitor:
            for batch in [uneven_batch()] * 2:
                with monitor.step(batch):
                    net(batch).sum().backward()
                    late(1)()
                optimizer.step()
            with monitor.paused("validation"):
                look()
        options = ddp_trainer_options(num_sanity_val_steps=0)
        callback = MFUCallback(**PEAKS, run_log="killed.jsonl")
        fit(callback, Tiny(each_validation=look), [uneven_batch()] * 3, validation=[ids()], **options)
    return results


def state_on_rank_0():
    states = []

    def ask(step, monitor):
        if rank() == 0:
            states.append(monitor.state_dict()["tokens"])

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
    return {"tokens": tokens, "warnings": monitor.summary().warnings} if rank() == 0 else None
