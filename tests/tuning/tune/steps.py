"""A small model and its step, whose time a test sets."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

QUICK = {"skip": ("compile", "bf16"), "quiet": True, "budget_s": 1e6}


def only(*names):
    everything = (
        "attention",
        "experts",
        "checkpointing",
        "channels_last",
        "fused_optimizer",
        "compile",
        "loader",
        "bf16",
    )
    return QUICK | {"skip": [name for name in everything if name not in names]}


def statuses(result):
    return {trial.setting.change: trial.status for trial in result.trials}


class Block(nn.Module):
    def __init__(self, on_forward):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)
        self.on_forward = on_forward

    def forward(self, x):
        self.on_forward()
        return x + self.down(self.norm(self.up(x)).relu())


class Net(nn.Module):
    def __init__(self, on_forward=lambda: None, *, layers=4, reentrant=None):
        super().__init__()
        self.first, self.drop = nn.Linear(8, 8), nn.Dropout(0.1)
        self.blocks = nn.ModuleList(Block(on_forward) for _ in range(layers))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.drop(self.first(x))
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def costing(clock, seconds):
    def advance():
        clock.now += seconds() if callable(seconds) else seconds

    return advance


def stepper(model, optimizer, before=lambda: None, batch=lambda: torch.randn(6, 8), loss_of=None):
    def step():
        before()
        (loss_of or (lambda x: model(x).square().mean()))(batch()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def unless_fused(optimizer, slow, fast):
    return lambda: fast if optimizer.defaults["fused"] else slow
