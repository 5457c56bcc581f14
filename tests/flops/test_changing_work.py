import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mfu_monitor.flops import cache
from mfu_monitor.flops.count import Count
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from tests.support.helpers import FLOPS_PER_TOKEN, ids, is_watched, monitored, tiny_net


def test_a_thousand_steps_over_200_shapes():
    model = GPT(GPTConfig(layers=1, width=8, heads=1, vocab=50, context=64))
    watched = []
    draw = random.Random(0)
    shapes = [(rows, length) for rows in range(1, 5) for length in range(14, 64)] * 5
    draw.shuffle(shapes)

    def step(batch):
        watched.append(is_watched())
        model(batch, batch).backward()

    rows, summary = monitored(model, [ids(*shape) for shape in shapes], step)
    expected = [b * t * (6 * (12 * 8**2 + 50 * 8) + 12 * 8 * t) for b, t in shapes]
    assert rows.values("perf/step_flops") == pytest.approx(expected, rel=1e-6)
    assert sum(watched) <= 20 and "fitted" in summary.flops_source


def simulate(shapes, flops):
    """The cache alone: its worst relative error, how many batches it watched, and the cache."""
    counts = cache.CountCache("full")
    worst = 0
    watched = 0
    for shape in shapes:
        count, watch = counts.next_batch("kind", shape)
        if watch:
            watched += 1
            count = Count({("full", False, "fp32"): flops(*shape)}, "test")
            counts.learn("kind", shape, count)
        worst = max(worst, abs(count.total("full") / flops(*shape) - 1))
    return worst, watched, counts


def text(b, t):
    return b * t * (6e6 + 9e3 * t) + 64 * t


SHAPES = {
    "ascending": (lambda draw: [(8, t) for t in range(8, 208) for _ in range(5)], text),
    "descending": (lambda draw: [(8, t) for t in range(207, 7, -1) for _ in range(5)], text),
    "short last batches": (
        lambda draw: [(8 if i % 100 else 3, draw.randint(20, 220)) for i in range(1, 1001)],
        text,
    ),
    "equal tokens": (
        lambda draw: [(4096 // t, t) for t in (draw.randint(32, 232) for _ in range(1000))],
        text,
    ),
    "encoder-decoder": (
        lambda draw: [(8, draw.randint(20, 60), 8, draw.randint(10, 30)) for _ in range(1000)],
        lambda b, s, _, t: b * (1e6 * s + 2e6 * t + 5e3 * (s * s + s * t + t * t)),
    ),
    "graphs": (
        lambda draw: [(draw.randint(400, 900), 16, 2, draw.randint(2000, 5000)) for _ in range(1000)],
        lambda nodes, _, __, edges: 1e4 * nodes + 3e3 * edges,
    ),
    "square images": (
        lambda draw: [(8, 3, side, side) for side in (16 * draw.randint(8, 40) for _ in range(1000))],
        lambda b, _, h, w: text(b, h * w // 256 + 1),
    ),
}


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_few_batches_are_watched_in_any_order(case, seed):
    shapes, flops = SHAPES[case]
    worst, watched, _ = simulate(shapes(random.Random(seed)), flops)
    assert worst < 0.01 and watched <= 20


@given(st.integers(0, 1000), st.sampled_from([16, 64]))
def test_work_that_is_no_polynomial_is_not_guessed(seed, chunk):
    draw = random.Random(seed)
    shapes = [(4, draw.randint(20, 250)) for _ in range(60)]
    assert simulate(shapes, lambda b, t: text(b, -(-t // chunk) * chunk))[0] < 0.01


def test_the_cache_and_the_watching_are_bounded():
    _, watched, counts = simulate([(8, t) for t in range(1, 5000)], text)
    assert watched < 30 and len(counts._kinds["kind"]._predicted) <= 512
    for key in range(2000):
        if counts.next_batch(key, ())[1]:
            watched += 1
            counts.learn(key, (), Count({}, "test"))
    assert watched < 400 and len(counts._kinds) <= cache.MAX_KINDS


def test_freezing_and_unfreezing_show_at_once():
    net = tiny_net()

    def batches():
        for step in range(12):
            net[0].requires_grad_(not 4 <= step < 8)
            yield ids()

    rows, _ = monitored(net, batches(), lambda batch: net(batch).sum().backward())
    assert rows.values("perf/step_flops") == [
        32 * FLOPS_PER_TOKEN * n / 3 for n in [3] * 4 + [2] * 4 + [3] * 4
    ]


def layered(depths):
    """Runs `depth` layers at each step: what was logged, the truth, the summary and the number watched."""
    layer = nn.Linear(8, 8, bias=False)
    remaining = iter(depths)
    watched = []

    def step(x):
        watched.append(is_watched())
        for _ in range(next(remaining)):
            x = layer(x)
        x.sum().backward()

    rows, summary = monitored(layer, [torch.randn(4, 8, requires_grad=True)] * len(depths), step)
    return rows.values("perf/step_flops"), [6 * 4 * 64 * depth for depth in depths], summary, sum(watched)


@pytest.mark.parametrize(
    "cycle", [[1, 3], [1, 1, 1, 1, 4], [2, 2, 5], [1] * 9 + [5], [1] * 4 + [5] + [1] * 15, [5] + [1] * 14]
)
def test_alternating_updates_are_labelled_as_an_average(cycle):
    logged, true, summary, watched = layered(cycle * (600 // len(cycle)))
    assert logged[60:] == true[60:]
    assert "average" in summary.flops_source and watched <= 40


def test_layer_drop_is_labelled_as_an_average():
    draw = random.Random(0)
    logged, true, summary, watched = layered(
        [1 + sum(draw.random() > 0.1 for _ in range(11)) for _ in range(600)]
    )
    assert sum(logged) == pytest.approx(sum(true), rel=0.03)
    assert "average" in summary.flops_source and watched <= 40


def test_a_cycle_with_one_graph_gives_its_mean():
    layer = nn.Linear(8, 8, bias=False)
    steps = iter(range(60))
    rows, summary = monitored(layer, [torch.randn(5, 8)] * 60, lambda x: layer(x[: 1 + next(steps) % 5]))
    assert rows.values("perf/step_flops")[-1] == 3 * 2 * 64 and "average" in summary.flops_source


def test_text_that_is_padded_inside_the_step_is_sampled():
    layer = nn.Linear(8, 8, bias=False)
    texts = [["a" * length] for length in [9] * 4 + [3, 9] * 20]
    rows, summary = monitored(layer, texts, lambda text: layer(torch.ones(len(text[0]), 8)))
    assert rows.values("perf/step_flops")[-1] == 6 * 2 * 64 and "average" in summary.flops_source


def test_rounding_by_a_stride_is_not_fitted_away():
    multiples = [(side,) for side in [*range(64, 257, 32), *range(65, 200, 7)]]
    assert simulate(multiples, lambda side: 1e6 * (-(-side // 32)) ** 2)[0] == 0
    assert simulate([(length,) for length in range(16, 100)], lambda length: 1e6 * (length // 16))[0] == 0


def test_a_lasting_change_is_followed_exactly():
    logged, true, summary, _ = layered([2] * 30 + [5] * 60)
    assert logged[31:] == true[31:] and "average" not in summary.flops_source


def test_a_change_that_leaves_the_graph_alone_is_caught_by_a_recheck():
    layer = nn.Linear(8, 8, bias=False)
    steps = iter(range(500))
    rows, _ = monitored(layer, [torch.randn(4, 8)] * 500, lambda x: layer(x[: 4 if next(steps) < 100 else 2]))
    assert rows.values("perf/step_flops")[400:] == [2 * 2 * 64] * 100


@pytest.mark.parametrize(
    "extra",
    [lambda n: n >= 100, lambda n: n % 16 == 15, lambda n: n > 60 and n % 4 == 0, lambda n: n % 50 == 49],
    ids=["lasting", "every 16th", "every 4th", "every 50th"],
)
def test_dynamic_padding_does_not_hide_an_extra_loss(extra):
    layer = nn.Linear(8, 8, bias=False)
    draw = random.Random(0)
    true = []
    watched = []

    def step(x):
        layers = 3 if extra(len(true)) else 2
        true.append(6 * 64 * len(x) * layers)
        watched.append(is_watched())
        for _ in range(layers):
            x = layer(x)
        x.sum().backward()

    batches = [torch.randn(draw.randint(20, 400), 8, requires_grad=True) for _ in range(380)]
    rows, summary = monitored(layer, batches, step)
    logged = rows.values("perf/step_flops")
    assert logged[150:] == pytest.approx(true[150:], rel=0.05)
    assert sum(logged) == pytest.approx(sum(true), rel=0.01) and sum(watched) <= 50
    assert "average" in summary.flops_source or logged[150:] == true[150:]
