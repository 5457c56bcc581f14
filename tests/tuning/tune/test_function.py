"""`tune` as a function: what it states, what it puts back, and what it refuses."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mfu_monitor import tune
from mfu_monitor.report.cost import tuning_cost_lines
from tests.tuning.tune.steps import QUICK, Net, costing, statuses, stepper, unless_fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_states_the_gain_of_each_change_and_apply_delivers_it(clock, reentrant, capsys):
    model = Net(costing(clock, 0.1), reentrant=reentrant)
    optimizer = torch.optim.AdamW(model.parameters())
    step = stepper(model, optimizer, costing(clock, unless_fused(optimizer, 0.2, 0.1)))
    result = tune(step, model, optimizer, **QUICK | {"quiet": False})

    # Four blocks run twice and the update takes 0.2 s, against once and 0.1 s.
    assert sorted(result.changes) == ["checkpointing", "fused_optimizer"]
    assert result.speedup == pytest.approx(1.0 / 0.5)
    assert result.trials[-1].step_time_s == pytest.approx(0.5)
    flops = 6 * (4 * 8 * 8 + 6 * 4 * 2 * 8 * 16)  # the first layer's input needs no gradient
    assert result.trials[-1].mfu == pytest.approx(flops / 0.5 / 1e6)
    out, err = capsys.readouterr()
    assert "2.00 times as fast" in out and "torch.optim.AdamW(..., fused=True)" in out and "Trying" in err

    for expected in (1.0, 0.5, 0.5):
        start = clock.now
        step()
        assert clock.now - start == pytest.approx(expected)
        result.apply()


def scheduled_run(clock, between):
    """The weights, an average of them and the draws after 2 + 3 steps on a shuffled loader."""
    torch.manual_seed(0)
    random.seed(0)
    model = Net(costing(clock, 0.1), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6)
    average = torch.optim.swa_utils.AveragedModel(model)
    loader = DataLoader(torch.randn(40, 8), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    batches = iter(loader)

    def step():
        (model(next(batches)).square().mean() * random.random()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)

    for index in range(5):
        if index == 2:
            between(step, model, optimizer)
        step()
    tensors = [
        *model.state_dict().values(),
        *average.state_dict().values(),
        torch.rand(1),
        next(iter(loader)),
    ]
    return [tensor.tolist() for tensor in tensors], optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("interrupted_at", [None, 1, 9, 17, 30])
def test_a_run_goes_on_as_if_it_had_not_been_tuned_also_after_ctrl_c(clock, interrupted_at):
    def tuning(step, model, optimizer):
        calls = itertools.count(1)

        def interrupt(*_):
            if next(calls) == interrupted_at:
                raise KeyboardInterrupt

        with optimizer.register_step_post_hook(interrupt):
            if interrupted_at:
                with pytest.raises(KeyboardInterrupt):
                    tune(step, model, optimizer, **QUICK)
            else:
                assert tune(step, model, optimizer, **QUICK).changes == ["checkpointing"]

    assert scheduled_run(clock, tuning) == scheduled_run(clock, lambda *_: None)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("no kernel"), "failed"), (torch.OutOfMemoryError("CUDA out of memory"), "out of memory")],
)
def test_a_change_that_raises_is_undone_and_reported(clock, error, status):
    model = Net(costing(clock, 0.1), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def before():
        if optimizer.defaults["fused"]:
            raise error

    result = tune(stepper(model, optimizer, before), model, optimizer, **QUICK)
    assert statuses(result) == {"fused_optimizer": status, "checkpointing": "kept"}
    assert str(error) in str(result) and not optimizer.defaults["fused"]


def test_an_error_of_the_unchanged_step_is_the_users_own(clock):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(torch.randn(3, 6, 8))
    with pytest.raises(StopIteration):
        tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **QUICK)
    assert not optimizer.state


def test_the_budget_ends_it_and_names_what_was_not_tried(clock):
    model = Net(costing(clock, 0.5), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())
    result = tune(stepper(model, optimizer), model, optimizer, budget_s=40, quiet=True)
    assert clock.now <= 40 and set(statuses(result).values()) == {"not tried"} and "budget" in str(result)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"skip": ["compiling"]}, ValueError, "skip takes .* not 'compiling'"),
        ({"allow": "fp8"}, ValueError, "allow takes tf32, bf16, and not 'fp8'"),
        ({"budget_s": 0}, ValueError, "budget_s must be a positive"),
        ({"optimizer": None}, TypeError, "optimizer must be"),
        ({"run_step": lambda: None}, ValueError, "no backward pass"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(error, match=message):
        tune(**{"run_step": stepper(model, optimizer), "model": model, "optimizer": optimizer} | arguments)


@pytest.mark.gpu
def test_on_a_gpu_every_quick_change_is_tried_and_the_run_goes_on_unchanged():
    def run(is_tuned):
        torch.manual_seed(0)
        layers = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8 * 36, 10)]
        model = nn.Sequential(*layers).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=256)
        batches = iter(DataLoader(torch.randn(64, 8, 8, 8), 8, shuffle=True))

        def step():
            with torch.autocast("cuda", torch.float16):
                loss = model(next(batches).cuda()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step()
        if is_tuned:
            found = statuses(tune(step, model, optimizer, skip=["compile"]))
            assert {"channels_last", "cudnn_benchmark", "fused_optimizer", "loader_pinning"} <= set(found)
            assert set(found.values()) <= {"kept", "no clear gain"}, found
            assert torch.backends.cudnn.allow_tf32 and not torch.backends.cudnn.benchmark
        step()
        return model.state_dict(), torch.rand(1, device="cuda")

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=1e-6)


def test_the_cost_of_a_million_tokens_counts_every_batch_of_a_step(clock):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(0, 1), Net(costing(clock, 0.1), reentrant=False))
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        for _ in range(3):
            model(torch.randint(9, (4, 10))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    lines = tuning_cost_lines(tune(step, model, optimizer, **QUICK), price=3.6)
    # 120 tokens take 3 x 8 x 0.1 s, or half of that, and a second costs a thousandth.
    assert lines[0].endswith("20.00 per million tokens as it is, and 10.00 with the changes")
    assert lines[1].endswith("saves 10.00")
