"""Loops that announce nothing, with compiled parts."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.features import needs_to_watch_compiled
from tests.support.following import BATCH, TOKENS, evaluate, followed, sgd, update
from tests.support.helpers import ids, tiny_net

pytestmark = pytest.mark.usefixtures("no_page")


def compiled_parts(model, optimizer, what):
    def whole(batch):
        model(batch).mean().backward()
        update(optimizer)

    def compile(function):
        return torch.compile(function, backend="aot_eager")

    if what == "whole step":
        return compile(whole)
    if what == "in place":
        model.compile(backend="aot_eager")
    forward = {"model": compile(model), "function": compile(lambda x: model(x))}.get(what, model)
    steps = {"optimizer": compile(optimizer.step), "update": compile(lambda: optimizer.step())}
    step = steps.get(what, optimizer.step)

    def train(batch):
        forward(batch).mean().backward()
        step()
        optimizer.zero_grad()

    return train


WHOLE_STEP = pytest.param("whole step", marks=needs_to_watch_compiled)


@pytest.mark.parametrize("what", ["model", "in place", "function", "optimizer", "update", WHOLE_STEP])
def test_compiled_code_is_counted_and_compiles_as_it_would(what):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        before, model = graphs_compiled(), tiny_net()
        step = compiled_parts(model, sgd(model), what)
        for _ in range(5):
            step(ids())
        return graphs_compiled() - before, model[2].weight.tolist()

    alone = train()
    with followed() as run:
        assert train() == alone
    assert run.tokens == [TOKENS] * 5 and run.flops == [BATCH] * 5 and run.summary.warnings == ()


def test_a_compiled_batch_may_end_inside_the_next_call_s_blocks():
    torch.compiler.reset()
    with followed() as run:
        model = torch.compile(tiny_net(), backend="aot_eager")
        optimizer = sgd(model)
        for _ in range(3):
            model(ids()).mean().backward()
            with torch.autocast("cpu"):
                evaluate(
                    model, [ids()], SimpleNamespace(advance=id), switches=True, block=torch.inference_mode
                )
            checkpoint(model, ids(), use_reentrant=False).mean().backward()
            checkpoint(model, ids(), use_reentrant=False).mean().backward()
            update(optimizer)
    assert run.flops == [3 * BATCH] * 3 and run.summary.warnings == ()
    assert [peak.dtype for peak in run.summary.peaks] == ["fp32"]


def test_compiled_helpers_begin_no_batch():
    torch.compiler.reset()
    halve = torch.compile(lambda tensors: torch._foreach_mul_(tensors, 0.5), backend="eager")
    with followed() as run:
        model = nn.Linear(6, 2)
        optimizer, averages = sgd(model), [torch.ones(9, 9)]
        for _ in range(5):
            model(torch.rand(4, 6)).mean().backward()
            halve([model.weight.grad])
            update(optimizer)
            halve(averages)
    assert run.samples == [4] * 5 and run.flops == [2 * (2 * 4 * 6 * 2)] * 5 and run.summary.warnings == ()


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_compiled_teacher_that_switches_gradients_off_itself(accumulation):
    torch.compiler.reset()
    with followed() as run:
        model, teacher = tiny_net(), tiny_net()
        optimizer = sgd(model)

        @torch.compile(backend="eager")
        def teach(batch):
            with torch.no_grad():
                return teacher(batch)

        for _ in range(4):
            for batch in (ids() for _ in range(accumulation)):
                (teach(batch) - model(batch)).mean().backward()
            update(optimizer)
    assert run.tokens == [accumulation * TOKENS] * 4 and run.flops == [accumulation * BATCH * 4 // 3] * 4
