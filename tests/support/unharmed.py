"""For tests that a run is the same with the monitor as without it."""

import contextlib
import signal

import torch
from torch import nn

from tests.support.helpers import (
    monitored,
)


def weights_after(build, watch, device="cpu"):
    """`build()` gives a model, and a function from a 4 x 16 batch to its output."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(device):
        (model, forward), batches = build(), torch.randn(3, 4, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        forward(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    result = monitored(model, batches, step) if watch else [step(x) for x in batches]
    return nn.utils.parameters_to_vector(model.parameters()), result


def assert_same_weights(build, device="cpu"):
    weights, result = weights_after(build, True, device)
    assert torch.equal(weights, weights_after(build, False, device)[0])
    return result


def patched_attributes():
    owners = (torch.autograd, torch.autograd.function.BackwardCFunction, nn.Module, torch.cuda.CUDAGraph)
    return [*(dict(vars(owner)) for owner in owners), torch._dynamo.eval_frame._callback_from_stance]


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)
