"""Running the user's code a second time, for a replay or `count_flops`, leaves its state alone."""

import functools
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from mfu_monitor import count_flops
from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import (
    monitored,
)
from tests.support.unharmed import assert_same_weights

SHARED = types.SimpleNamespace(rng=None)


def draw_from_a_global():
    return float(SHARED.rng.random())


def from_a_global():
    SHARED.rng = np.random.default_rng(0)
    return lambda: draw_from_a_global()


class Schedule:
    __slots__ = ("values",)

    def __init__(self):
        self.values = {"deep": [[[itertools.count(1)]]]}

    def __call__(self):
        return 1 / next(self.values["deep"][0][0][0])


def from_a_class():
    return type("Noise", (), {"rng": random.Random(0), "__call__": lambda self: self.rng.random()})()


def from_a_scheduler():
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1.0), 0.5)
    schedule.optimizer.step()
    return lambda: schedule.step() or schedule.get_last_lr()[0]


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.draw = draw

    def forward(self, x):
        return self.layer(x) * torch.compiler.disable(lambda: float(self.draw()))()


@needs_to_watch_compiled
@pytest.mark.parametrize(
    "source",
    [
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).rand,
        lambda: random.Random(0).random,
        lambda: functools.partial(next, (1 / n for n in range(1, 99))),
        lambda: iter([0.1, 0.2, 0.3]).__next__,
        lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
        lambda: torch.quasirandom.SobolEngine(1, scramble=True).draw,
        *(Schedule, from_a_global, from_a_class, from_a_scheduler),
    ],
)
def test_a_replay_draws_from_nothing_of_the_users(source):
    rows, _ = assert_same_weights(lambda: (model := Drawing(source()), torch.compile(model, backend="eager")))
    assert rows.values("perf/step_flops") == [2 * 2 * 4 * 256] * 3


def test_a_replay_puts_back_arrays_slots_and_class_attributes():
    class Slotted:
        __slots__ = ("calls", "unset")

    class Counting(nn.Linear):
        calls = 0

        @torch.compiler.disable
        def count(self):
            type(self).calls += 1
            self.slotted.calls += 1
            self.array += 1

        def forward(self, x):
            self.count()
            return super().forward(x)

    layer = Counting(4, 4)
    layer.array = np.zeros(1)
    layer.slotted = Slotted()
    layer.slotted.calls = 0
    call = torch.compile(layer, backend="eager")
    _, summary = monitored(layer, [torch.ones(2, 4)] * 3, lambda x: call(x).sum().backward())
    assert "replayed" in summary.flops_source
    assert (Counting.calls, layer.slotted.calls, layer.array[0]) == (3, 3, 3)


def test_another_thread_saves_the_real_weights_during_a_replay(capsys, tmp_path):
    def save():
        print("saved")
        torch.save((model.state_dict(), model[0]), tmp_path / "saved.pt")

    class Waiting(nn.Linear):
        def forward(self, x):
            if type(self.weight) is not nn.Parameter:
                print("again")
                (thread := threading.Thread(target=save)).start()
                thread.join()
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), Waiting(4, 4))
    call = torch.compile(model, backend="eager")
    _, summary = monitored(model, [torch.ones(2, 4)], lambda x: call(x).sum().backward())
    assert "replayed" in summary.flops_source
    state, twin = torch.load(tmp_path / "saved.pt", weights_only=False)
    assert state["0.weight"].tolist() == twin.weight.tolist() == model[0].weight.tolist()
    assert capsys.readouterr().out == "saved\n"


def test_a_generator_that_the_compiled_code_cannot_reach_does_not_stop_the_replay():
    model = Drawing(random.Random(0).random)
    call = torch.compile(model.layer, backend="eager")
    assert (
        "replayed"
        in monitored(model, [torch.ones(4, 16)], lambda x: call(x).sum().backward())[1].flops_source
    )


def test_count_flops_keeps_what_a_weight_carries():
    class Quantised(nn.Parameter):
        def scaled(self):
            return self * self.scale

    layer = nn.Linear(16, 8)
    layer.weight = Quantised(layer.weight.data)
    layer.weight.scale = 0.5
    assert (
        count_flops(layer, torch.ones(4, 16), step=lambda x: x @ layer.weight.scaled().T).total == 4 * 4 * 128
    )
    assert layer.weight.grad is None
