"""Trains `tiny_net` with nothing but `attach`, and reads what that logged."""

from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch

from mfu_monitor import attach
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, read_log

TOKENS = 32  # of `ids()`
BATCH = TOKENS * FLOPS_PER_TOKEN
FORWARD = BATCH // 3


@contextmanager
def followed(**options):
    """Afterwards it has each step's tokens, samples and FLOPs."""
    log = Path("run.jsonl")
    log.unlink(missing_ok=True)
    run = SimpleNamespace()
    with attach(run_log=log, **(PEAKS | options)) as attached:
        yield run
    run.summary = attached.summary()
    vars(run).update(vars(logged(log)))


def logged(log):
    run = SimpleNamespace(records=read_log(log) if Path(log).exists() else [])
    run.rows = [record for record in run.records if record["type"] == "step"]
    for name in ("tokens", "samples", "flops"):
        totals = [0, *(row.get(f"perf/total_{name}", 0) for row in run.rows)]
        setattr(run, name, [after - before for before, after in pairwise(totals)])
    return run


def sgd(*models):
    return torch.optim.SGD([weight for model in models for weight in model.parameters()], lr=1e-3)


def update(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()


def evaluate(model, batches, clock, *, switches, block):
    model.train(not switches)
    with block():
        for batch in batches:
            model(batch)
            clock.advance(10)
    model.train()
