"""Jobs in which one rank is slow, each at another point of the step."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_post_hook

from mfu_monitor import MFUCallback
from tests.distributed.models import shard, transformer
from tests.distributed.training import ddp_trainer_options, late, outcome, train, uneven_batch
from tests.support.helpers import PEAKS, Tiny, fit, tiny_net


def slow_loader():
    def batches():
        for _ in range(8):
            late(1)()
            yield uneven_batch()

    return train(shard(transformer(), init_device_mesh("cpu", (2,))), batches())


def slow_optimizer():
    net = DDP(tiny_net())
    with register_optimizer_step_post_hook(late(1)):
        return train(net, [uneven_batch()] * 8)


def slow_before_a_collective():
    """The collective evens the ranks out before the next batch begins, as Lightning's and the Trainer's own do."""

    def batches():
        for _ in range(8):
            late(1)()
            dist.all_reduce(torch.zeros(1))
            yield uneven_batch()

    helper = dist.distributed_c10d._rank_not_in_group
    result = train(DDP(tiny_net()), batches())
    assert dist.distributed_c10d._rank_not_in_group is helper
    return result


def slow_after_lightnings_optimizer():
    class Late(Tiny):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            late(0)()

    callback = MFUCallback(**PEAKS, run_log=False)
    rows = fit(callback, Late(), [uneven_batch()] * 8, **ddp_trainer_options())
    return outcome(rows, callback.summary())
