"""On a GPU, listening stops where the batch's sizes and the allocator have foretold the count for a while."""

import random

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor
from tests.support.helpers import PEAKS, Rows

WIDTH = 8
OPTIMIZER_BYTES = 50_000


def train(allocator, batches, accumulation=1):
    """Each batch is its length and the rows that reach the head. Returns the rows, the truth and who was heard."""
    layer, head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 64, bias=False)
    model = nn.ModuleList([layer, head])
    optimizer, rows, truth, heard = torch.optim.SGD(model.parameters(), 0), Rows(), [], []
    with Monitor(model, log=rows.log_metrics, **PEAKS) as monitor:
        for index, (length, labelled) in enumerate(batches):
            x = torch.ones(length, WIDTH)
            with monitor.step(x):
                heard.append(torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect"))
                hidden = layer(x)
                head((hidden @ hidden.T @ hidden)[:labelled]).sum().backward()
                allocator.bytes += 4 * (3 * length * WIDTH + length**2 + 2 * labelled * 64) * 100
                if (index + 1) % accumulation == 0:
                    allocator.bytes += OPTIMIZER_BYTES
                    optimizer.step()
                    optimizer.zero_grad()
            truth.append(4 * length * WIDTH**2 + 12 * length**2 * WIDTH + 6 * labelled * WIDTH * 64)
    return rows, [sum(truth[i : i + accumulation]) for i in range(0, len(truth), accumulation)], heard


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("all_rows", [True, False])
def test_dynamic_padding_and_a_head_on_labelled_rows_are_foretold(allocator, seed, accumulation, all_rows):
    draw = random.Random(seed)
    lengths = [draw.randint(20, 60) for _ in range(150)]
    batches = [(length, length if all_rows else draw.randint(2, 20)) for length in lengths]
    rows, truth, heard = train(allocator, batches, accumulation)
    assert rows.values("perf/step_flops") == pytest.approx(truth, rel=1e-6)
    assert not rows.steps("perf/flops_estimated") and sum(heard[60:]) <= 10


def lengths(number):
    return [(length, length) for length in random.Random(0).choices(range(20, 61), k=number)]


def test_a_size_beyond_the_samples_is_listened_to(allocator):
    rows, truth, heard = train(allocator, [*lengths(80), (200, 200), (30, 30)])
    assert rows.values("perf/step_flops") == pytest.approx(truth, rel=1e-6)
    assert heard[-3:] == [False, True, False] and not rows.steps("perf/flops_estimated")


def test_work_that_the_sizes_did_not_foretell_is_an_estimate_once(allocator):
    rows, truth, heard = train(allocator, [*lengths(80), *((n, n // 2) for n, _ in lengths(20))])
    assert rows.steps("perf/flops_estimated") == [80] and not heard[80] and all(heard[81:])
    assert rows.values("perf/step_flops")[81:] == truth[81:]
