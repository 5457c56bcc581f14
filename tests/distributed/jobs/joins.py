"""Jobs whose ranks run different numbers of steps, under DDP's `join()`."""

from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import Monitor
from mfu_monitor.distributed import exchange
from tests.distributed.training import outcome, rank, uneven_batch
from tests.support.helpers import PEAKS, FakeTime, Rows, tiny_net


def uneven_steps():
    """Under DDP's own Join, first rank 1 has fewer batches, and then rank 0."""
    results = []
    for steps in ((4, 2), (2, 4)):
        net = DDP(tiny_net())
        rows = Rows()
        with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor, net.join():
            for batch in [uneven_batch()] * steps[rank()]:
                with monitor.step(batch, accumulating=False):
                    net(batch).sum().backward()
        results.append(outcome(rows, monitor.summary()))
    return results


def joined_epochs():
    """Steps take 1 s. Rank 0 has fewer, then rank 1, then rank 0 none, and both end level."""
    net = DDP(tiny_net())
    rows = Rows()
    clock = FakeTime()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    post_hook = nn.parallel.distributed._DDPJoinHook.post_hook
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
    net = DDP(tiny_net())
    results = []
    for steps, patience_s in (((4, 2), 60), ((2, 4), 0.1)):
        patience = mock.patch.multiple(exchange, CLOSING_PATIENCE_S=patience_s, ASKING_PATIENCE_S=60)
        with patience, net.join(), Monitor(net, **PEAKS) as monitor:
            for batch in [uneven_batch()] * steps[rank()]:
                with monitor.step(batch, accumulating=False):
                    net(batch).sum().backward()
            if steps[0] < steps[1]:
                monitor.state_dict()  # rank 0 waits for the steps that both ran
        results.append({"warnings": monitor.summary().warnings, **monitor.state_dict()})
    return results
