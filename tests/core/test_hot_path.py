"""A steady step records little. Its time is for benchmarks/overhead.py; what it calls can be counted exactly."""

import sys
from collections import Counter
from itertools import islice

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from mfu_monitor import MFUCallback, Monitor
from tests.support.helpers import PEAKS, ROOT, Tiny, fit, ids, loader

# Python calls into the package a step. Before you raise one, see whether the work can wait for the aggregator.
LIGHTNING_BUDGET, LOOP_BUDGET, AGGREGATION_BUDGET = 21, 24, 24
LOADER_BUDGET = 2  # more, in a plain loop over a DataLoader
WARM_UP, STEPS = 20, 50


class Calls(Counter):
    def __call__(self, frame, event, arg):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT / "mfu_monitor")):
            self[frame.f_code.co_name] += 1

    def while_in(self, function):
        sys.setprofile(self)
        try:
            function()
        finally:
            sys.setprofile(None)
        return self


@pytest.fixture(autouse=True)
def _no_poll_is_due(clock, allocator, monkeypatch):
    """The clock stands still, and as on a GPU listening stops once the steps are alike."""
    monkeypatch.delitem(sys.modules, "wandb", raising=False)  # which another test may have imported


def test_a_step_under_lightning_keeps_to_its_budget(clock):
    calls = Calls()

    def switch(trainer, *_):
        if trainer.global_step == WARM_UP - 2:
            clock.advance(10)  # a young streak reads the allocator at each step
        sys.setprofile(calls if WARM_UP <= trainer.global_step < WARM_UP + STEPS else None)

    batches = [{"input_ids": ids(), "labels": ids()}] * (WARM_UP + STEPS + 1)
    fit(MFUCallback(**PEAKS), Tiny(), batches, LambdaCallback(on_train_batch_end=switch))
    assert calls["end_step"] == STEPS and calls.total() <= LIGHTNING_BUDGET * STEPS, calls


def counted_loop(clock, matrices, load=iter, **options):
    """The calls of `STEPS` steady steps, and of their aggregation."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(matrices)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batches = iter(load([torch.ones(1, 2)] * (WARM_UP + 2 + STEPS)))

    def train(steps):
        for batch in islice(batches, steps):
            with monitor.step(batch):
                model(batch).sum().backward()
                optimizer.step()
                clock.advance(0.001)

    with Monitor(model, **PEAKS, **options) as monitor:
        train(WARM_UP)
        clock.advance(10)  # a young streak reads the allocator at each step
        train(2)
        monitor.summary()
        return Calls().while_in(lambda: train(STEPS)), Calls().while_in(lambda: monitor.metrics)


def test_a_step_of_a_plain_loop_and_its_aggregation_keep_to_their_budgets(clock):
    steps, aggregation = counted_loop(clock, 2, run_log="run.jsonl")
    assert steps["end_step"] == STEPS and steps.total() <= LOOP_BUDGET * STEPS, steps
    assert aggregation["rates"] == STEPS and aggregation.total() <= AGGREGATION_BUDGET * STEPS, aggregation


def test_timing_a_loader_keeps_to_its_budget(clock):
    (without, _), (timed, _) = counted_loop(clock, 2), counted_loop(clock, 2, loader)
    assert timed["fetched"] == STEPS and timed.total() <= without.total() + LOADER_BUDGET * STEPS, timed


def test_the_calls_do_not_grow_with_the_weights(clock):
    (few, _), (many, _) = counted_loop(clock, 2), counted_loop(clock, 100)
    assert few == many
