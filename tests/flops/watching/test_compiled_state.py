"""A compiled call is counted as it ran, whatever the rest of the step did before or after it."""

import pytest
import torch
from torch import nn

from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import monitored

ROWS, WIDTH = 4, 512  # each weight fills one of DDP's buckets
PRODUCT = 2 * ROWS * WIDTH**2


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.depth = 2

    def forward(self, x):
        for layer in self.layers[: self.depth]:
            x = layer(x).tanh()
        return x


def frozen_for_one_call(net, call, x):
    net.requires_grad_(False)
    call(x.clone().requires_grad_()).sum().backward()  # 2 forward, 2 input gradients
    net.requires_grad_(True)


def frozen_afterwards(net, call, x):
    net.requires_grad_(True)
    call(x).sum().backward()  # 2 forward, 2 weight gradients, 1 input gradient
    net.requires_grad_(False)


def shallow_for_one_call(net, call, x):
    net.depth = 1
    call(x).sum().backward()
    net.depth = 2


def last_weight_alone(net, call, x):
    call(x).sum().backward(inputs=[net.layers[1].weight])


def input_alone(net, call, x):
    x = x.clone().requires_grad_() * 2
    torch.autograd.grad(call(x).sum(), x)


def twice(net, call, x):
    loss = call(x).sum()
    loss.backward(retain_graph=True)
    loss.backward(inputs=[net.layers[1].weight])


def stopping_short(net, call, x):
    output = call(x)
    torch.autograd.grad(output.square().sum(), output)


@pytest.mark.parametrize(
    ("step", "products"),
    [
        (frozen_for_one_call, 4),
        (frozen_afterwards, 5),
        (shallow_for_one_call, 2),
        (last_weight_alone, 3),
        (input_alone, 4),
        (twice, 6),
        (stopping_short, 2),
    ],
)
def test_the_replay_follows_the_step(step, products):
    net = Stack()
    call = torch.compile(net, backend="aot_eager")
    rows, summary = monitored(net, [torch.randn(ROWS, WIDTH)] * 3, lambda x: step(net, call, x))
    assert rows.values("perf/step_flops") == [products * PRODUCT] * 3 and "replayed" in summary.flops_source
    assert net.depth == 2 and net.layers[0].weight.requires_grad == (step is not frozen_afterwards)


@needs_to_watch_compiled
def test_a_gradient_penalty():
    net = Stack()
    call = torch.compile(net, backend="eager")

    def step(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    rows, summary = monitored(net, [torch.randn(ROWS, WIDTH)] * 3, step)
    # Two products forward and two for the slope, each with both of its gradients.
    assert rows.values("perf/step_flops") == [12 * PRODUCT] * 3 and summary.warnings == ()


@pytest.mark.parametrize("outermost", ["ddp", "compile"])
def test_ddp_splits_and_compiles_its_graph_as_without_us(outermost):
    def run(watch):
        torch.compiler.reset()
        torch.manual_seed(0)
        net = Stack()
        x = torch.randn(ROWS, WIDTH)
        inner = torch.compile(net, backend="aot_eager") if outermost == "ddp" else net
        call = nn.parallel.DistributedDataParallel(inner, bucket_cap_mb=1)
        call = call if outermost == "ddp" else torch.compile(call, backend="aot_eager")
        step = lambda x: call(x).sum().backward()  # noqa: E731
        result = monitored(call, [x] * 3, step) if watch else [step(x) for _ in range(3)]
        return result, [weight.grad for weight in net.parameters()]

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        (rows, summary), gradients = run(True)
        torch.testing.assert_close(gradients, run(False)[1], rtol=0, atol=0)
    finally:
        torch.distributed.destroy_process_group()
    assert rows.values("perf/step_flops") == [5 * PRODUCT] * 3 and summary.warnings == ()
