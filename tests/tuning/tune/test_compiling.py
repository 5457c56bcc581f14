"""Compiling the blocks and the loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from mfu_monitor import tune
from tests.tuning.tune.steps import Net, costing, only, statuses, stepper


@pytest.fixture
def eager_compiler(monkeypatch):
    """Dynamo traces and guards as usual, but no C++ is built."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="aot_eager"))
    yield
    torch.compiler.reset()


def test_compiled_blocks_leave_the_names_and_say_when_they_have_paid_off(clock, eager_compiler, monkeypatch):
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileModel.least_reach", 2)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    graphs = torch._dynamo.utils.counters["stats"]
    seen = [graphs["unique_graphs"]]

    def work(*_):
        has_compiled, seen[0] = graphs["unique_graphs"] != seen[0], graphs["unique_graphs"]
        clock.now += 20 * has_compiled + (0.3 if model.blocks[0]._compiled_call_impl else 0.5)

    with model.register_forward_hook(work):
        result = tune(stepper(model, optimizer), model, optimizer, **only("compile"))
    assert result.changes == ["compile"] and model.blocks[0]._compiled_call_impl is None
    assert "paid off after 10" in str(result)  # about 20 s, at 0.2 s a step
    assert "for block in model.blocks: block.compile()" in str(result)
    names = list(model.state_dict())
    result.apply()
    assert list(model.state_dict()) == names and all(block._compiled_call_impl for block in model.blocks)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.mode = nn.Linear(8, 8), nn.Linear(8, 8), ""

    def forward(self, x):
        return self.down(self.up(x)) * bool(self.mode)


def test_a_change_that_keeps_recompiling_is_dropped(clock, eager_compiler):
    model = nn.Sequential(Counting(), Counting())
    optimizer = torch.optim.AdamW(model.parameters())

    def before():
        clock.now += 0.3
        for block in model:
            block.mode = str(clock.now)

    result = tune(stepper(model, optimizer, before), model, optimizer, **only("compile"))
    assert statuses(result) == {"compile_blocks": "keeps recompiling"}


def test_a_loss_outside_the_model_is_compiled_and_checked(clock, eager_compiler, monkeypatch):
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileLoss.least_reach", 0)
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileModel.least_reach", 2)
    model, original = nn.Linear(8, 5000), functional.cross_entropy
    optimizer = torch.optim.AdamW(model.parameters())
    cost = costing(clock, lambda: 0.4 if functional.cross_entropy is original else 0.3)
    loss_of = lambda x: nn.CrossEntropyLoss()(model(x), torch.arange(6))  # noqa: E731
    result = tune(stepper(model, optimizer, cost, loss_of=loss_of), model, optimizer, **only("compile"))
    assert statuses(result) == {"compile_loss": "kept"} and functional.cross_entropy is original


def test_a_step_that_is_compiled_whole_is_still_checked_and_not_compiled_again(clock, eager_compiler):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of = torch.compile(lambda x: model(x).square().mean())
    step = stepper(model, optimizer, costing(clock, 0.3), loss_of=loss_of)
    assert statuses(tune(step, model, optimizer, **only("compile", "fused_optimizer"))) == {
        "fused_optimizer": "no clear gain"
    }
