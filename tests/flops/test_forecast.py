"""On a GPU, listening stops where the batch's sizes and the allocator have foretold the count for a while."""

import random

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor
from mfu_monitor.flops.cache import Shape
from mfu_monitor.flops.count import Count, Part
from mfu_monitor.flops.forecast import Forecast
from tests.support.helpers import PEAKS, Rows

WIDTH = 8
OPTIMIZER_BYTES = 50_000


def train(allocator, batches, accumulation=1, between=lambda: 0, inside=lambda index, monitor: 0):
    """Each batch is its length and the rows that reach the head. Returns the rows, the truth and who was heard."""
    layer, head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 64, bias=False)
    model = nn.ModuleList([layer, head])
    optimizer, rows, truth, heard = torch.optim.SGD(model.parameters(), 0), Rows(), [], []
    with Monitor(model, log=rows.log_metrics, **PEAKS) as monitor:
        for index, (length, labelled) in enumerate(batches):
            x = torch.ones(length, WIDTH)
            allocator.bytes += between()
            with monitor.step(x):
                heard.append(torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect"))
                hidden = layer(x)
                head((hidden @ hidden.T @ hidden)[:labelled]).sum().backward()
                allocator.bytes += 4 * (3 * length * WIDTH + length**2 + 2 * labelled * 64) * 100 + inside(
                    index, monitor
                )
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


def labelled_rows(number):
    draw = random.Random(0)
    return [(draw.randint(20, 60), draw.randint(2, 20)) for _ in range(number)]


def test_what_a_loader_allocates_between_batches_tells_nothing_of_them(allocator):
    draw = random.Random(1)
    rows, truth, heard = train(allocator, labelled_rows(100), between=lambda: draw.randint(0, 10**6))
    assert rows.values("perf/step_flops") == pytest.approx(truth, rel=1e-6)
    assert not rows.steps("perf/flops_estimated") and sum(heard[40:]) <= 5


def test_a_large_allocation_makes_no_impossible_estimate(allocator):
    batches = [*labelled_rows(80), (40, 10), (40, 10)]
    rows, truth, heard = train(allocator, batches, inside=lambda index, _: 10**10 * (index == 80))
    *_, estimate, after = rows.values("perf/step_flops")
    assert rows.steps("perf/flops_estimated") == [80] and not heard[80] and after == truth[81]
    assert abs(estimate - truth[80]) <= 6 * 10 * WIDTH * 64  # no batch had ten rows more or fewer


def test_a_pause_inside_a_batch_is_no_sample_and_is_not_foretold(allocator):
    def inside(index, monitor):
        if index not in (10, 80):
            return 0
        with monitor.paused():
            return 100_000  # as many as two more labelled rows take

    rows, truth, heard = train(allocator, labelled_rows(90), inside=inside)
    assert rows.steps("perf/flops_estimated") == [80] and sum(heard[40:80]) <= 5
    assert rows.values("perf/step_flops")[:80] == pytest.approx(truth[:80], rel=1e-6)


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


def test_a_graph_whose_size_changes_is_always_listened_to(allocator):
    draw = random.Random(0)

    def inside(index, monitor):
        if draw.random() < 0.3:  # as with layer drop
            torch.ones(1, requires_grad=True).relu()
        return 0

    rows, truth, heard = train(allocator, lengths(120), inside=inside)
    assert rows.values("perf/step_flops") == truth and all(heard)


def test_one_odd_sample_does_not_say_what_the_bytes_are_worth(allocator):
    batches = [(40, 10)] * 100
    batches[2:90] = [(length, 10) for length, _ in lengths(88)]
    batches[8] = (40, 20)
    rows, truth, _ = train(allocator, batches, inside=lambda index, _: 400_000 * (index == 95))
    estimated = rows.steps("perf/flops_estimated")
    for step, (flops, true) in enumerate(zip(rows.values("perf/step_flops"), truth, strict=True)):
        assert step in estimated or flops == pytest.approx(true, rel=1e-6)


def test_masks_that_change_do_not_disturb_the_forecast_of_full_attention():
    draw, requested, foretold = random.Random(0), [0], []
    forecast = Forecast(lambda: requested[0], "full")
    for length, _ in lengths(150):
        full = 1000 * length + 12 * length**2
        parts = {
            Part("full", False, "fp32"): full,
            Part("masked", False, "fp32"): full * draw.uniform(0.8, 1),
        }
        is_covered = forecast.covers(Shape("a kind", (length,), length))
        requested[0] += 4000 * length
        if is_covered:
            count = forecast.count(5, True)
            foretold.append(not count.estimated and count.total("full") == full)
        else:
            forecast.learn(5, True, Count(parts, "operators"))
    assert len(foretold) > 100 and all(foretold)
