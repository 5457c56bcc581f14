"""Watching holds on to neither a long autograd graph nor large tensors."""

import weakref

import torch
from torch import nn

from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import (
    monitored,
    python,
)

# 9000 steps on a stack of 2 MiB, scaled down by 4 together with the limit. Without the limit, either call crashes.
DEEP = """
import threading, torch
from mfu_monitor import Monitor, count_flops
from mfu_monitor.torch_compat import autograd

autograd.MOST_NODES //= 4
model = torch.nn.ModuleList([torch.nn.RNN(2, 2), torch.nn.Linear(3, 2)])
first, x = torch.compile(model[1], backend="eager"), torch.ones(2250, 1, 3)
first(x)  # compiling may need a larger stack

def main():
    def loss(x):
        return model[0](first(x))[0].sum()
    with Monitor(model, peak_tflops=1, mamf_tflops=1) as monitor, monitor.step(x):
        loss(x).backward()
    print(monitor.metrics["perf/step_flops"], count_flops(model, x, step=loss).by_module["0"])

threading.stack_size(2**19)
(thread := threading.Thread(target=main)).start()
thread.join()
"""


@needs_to_watch_compiled
def test_a_long_recurrence_does_not_overflow_the_stack():
    result = python("-c", DEEP)
    product = 2 * 2 * 2
    recurrent = 2250 * 6 * product - product  # the first state needs no gradient
    assert result.stdout.split() == [f"{recurrent + 2250 * 3 * product}.0", str(recurrent)], result.stderr


def test_sums_after_a_batched_product_are_not_kept_as_masks():
    layer = nn.Linear(4, 4)
    summands = []

    def step(x):
        scores = layer(x) @ x.mT
        for _ in range(3):
            summand = torch.randn_like(scores)
            scores = scores + summand
            summands.append(weakref.ref(summand))
        del summand
        assert not any(reference() is not None for reference in summands)

    assert monitored(layer, [torch.randn(2, 8, 4)], step)[1].warnings == ()
