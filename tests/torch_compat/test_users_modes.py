"""The user's own dispatch modes and profiler see a watched step as they would a plain one."""

import collections
import itertools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import Monitor
from tests.support.helpers import (
    PEAKS,
    is_watched,
    monitored,
)


@pytest.mark.parametrize(("first", "last"), [(0, 0), (0, 1), (1, 3), (-1, 1)])
def test_the_users_own_flop_counter_may_begin_and_end_in_any_step(first, last):
    layer = nn.Linear(16, 16)
    counter = FlopCounterMode(display=False)
    steps = itertools.count()

    def step(x):
        if (number := next(steps)) == first:
            counter.__enter__()
        layer(x).sum().backward()
        if number == last:
            counter.__exit__(None, None, None)

    if first < 0:
        counter.__enter__()
    rows, _ = monitored(layer, [torch.ones(8, 16)] * 4, step)
    flops = 2 * 2 * 8 * 256
    assert counter.get_total_flops() == (last - max(first, 0) + 1) * flops and not is_watched()
    assert rows.values("perf/step_flops") == [flops] * 4


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


def masked_attention(layer, x):
    with torch.inference_mode():
        layer(x)
    scores = (layer(x) @ x.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), -1e9)
    (scores.softmax(-1) @ x * 2).sum().backward()
    layer.zero_grad()


def test_the_users_own_mode_sees_the_same_operators():
    layer = nn.Linear(4, 4)
    x = torch.randn(2, 8, 4)
    with Names() as alone:
        masked_attention(layer, x)
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x), Names() as watched:
        masked_attention(layer, x)
    assert watched.seen == alone.seen


def test_the_users_own_profiler_records_each_operator_once():
    layer = nn.Linear(4, 4)
    x = torch.randn(2, 8, 4)

    def recorded():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            masked_attention(layer, x)
        return collections.Counter(event.name for event in profile.events())

    alone = recorded()
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        watched = recorded()
    names = [f"aten::{name}" for name in ("linear", "addmm", "mm", "bmm", "mul", "_softmax", "all")]
    assert [watched[name] for name in names] == [alone[name] for name in names]
