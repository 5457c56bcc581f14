"""`tune` on two ranks, of which one cannot fuse its optimizer and the other is the slower."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from mfu_monitor import tune
from tests.distributed.training import rank
from tests.support.tunable import Clock


def tuned():
    clock = Clock()

    class Net(nn.Linear):
        def slow(self, x):
            clock.now += 0.3 if rank() == 0 else 0.2
            return super().forward(x).tanh()

        def forward(self, x):
            return checkpoint(self.slow, x, use_reentrant=False)

    net = DDP(Net(4, 4))
    optimizer = torch.optim.AdamW(net.parameters())
    before = net.module.weight.tolist()

    def step(also=lambda: None):
        net(torch.randn(2, 4) + rank()).sum().backward()
        if optimizer.defaults["fused"] and rank() == 1:
            raise ArithmeticError("not here")
        also()
        optimizer.step()
        optimizer.zero_grad()

    with pytest.MonkeyPatch.context() as patches:
        clock.install(patches.setattr)
        result = tune(step, net, optimizer, skip=["compile", "bf16"], quiet=True)
        with pytest.raises(ValueError) as refusal:
            tune(lambda: step(lambda: dist.all_reduce(torch.ones(1))), net, optimizer, quiet=True)
    found = {
        "statuses": {trial.name: trial.status for trial in result.trials},
        "times": [result.before.step_time_s, result.speedup],
        "is_unchanged": net.module.weight.tolist() == before,
        "refusal": str(refusal.value),
    }
    step()  # gradients are averaged again
    both = [None, None]
    dist.all_gather_object(both, found | {"weights": net.module.weight.tolist()})
    return both
