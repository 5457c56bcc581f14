"""The cache alone, with work that is not heard: it is derived from few watched batches, or marked as an estimate."""

import math
import random
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mfu_monitor.flops import cache
from mfu_monitor.flops.cache import CountCache, Shape
from mfu_monitor.flops.count import Count, count_of
from mfu_monitor.flops.listening.sums import COMPILED, GRAPH, Site, Sums, Unheard
from mfu_monitor.schema.records import FORWARD
from tests.support.helpers import FakeTime


class Batch(NamedTuple):
    dims: tuple[int, ...]
    hidden: float
    heard: float = 0.0
    names: tuple[str, ...] = ()  # of the work that is not heard


def sums_of(flops, names=()):
    sums = Sums()
    if flops:
        sums.flops[Site("aten::mm", FORWARD, "fp32")] = flops
    for name in names:
        sums.unheard[Unheard(name)] = 1
    return sums


class Run:
    def __init__(self, batches):
        self.cache = CountCache("full")
        self.true = [batch.heard + batch.hidden for batch in batches]
        self.watched = 0
        counts = [self.count(batch) for batch in batches]
        self.logged = [count.total("full") for count in counts]
        self.estimated = [count.estimated for count in counts]
        self.errors = [abs(logged / true - 1) for logged, true in zip(self.logged, self.true, strict=True)]
        self.worst_silent = max(e for e, said in zip(self.errors, self.estimated, strict=True) if not said)
        self.total_error = abs(sum(self.logged) / sum(self.true) - 1)

    def count(self, batch):
        shape, heard = Shape("kind", batch.dims, math.prod(batch.dims)), sums_of(batch.heard, batch.names)
        if not self.cache.should_watch(shape):
            return self.cache.count(shape, heard)
        self.watched += 1
        count = count_of(sums_of(batch.heard + batch.hidden).trace(), "test")
        self.cache.learn(shape, heard, count, compiled=False)
        return count


def unheard(shapes, flops):
    return Run([Batch(shape, flops(*shape)) for shape in shapes])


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
@pytest.mark.parametrize("seed", range(2))
def test_few_batches_are_watched_in_any_order(case, seed):
    shapes, flops = SHAPES[case]
    run = unheard(shapes(random.Random(seed)), flops)
    assert run.worst_silent < 0.01 and run.total_error < 0.001
    assert run.watched <= 22 and sum(run.estimated) <= 22


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([16, 64]))
def test_work_that_is_no_polynomial_is_not_passed_off_as_one(seed, chunk):
    draw = random.Random(seed)
    shapes = [(4, draw.randint(20, 250)) for _ in range(60)]
    assert unheard(shapes, lambda b, t: text(b, -(-t // chunk) * chunk)).worst_silent < 0.01


def test_rounding_by_a_stride_is_not_fitted_away():
    multiples = [(side,) for side in [*range(64, 257, 32), *range(65, 200, 7)]]
    assert unheard(multiples, lambda side: 1e6 * (-(-side // 32)) ** 2).worst_silent == 0
    assert unheard([(length,) for length in range(16, 100)], lambda n: 1e6 * (n // 16)).worst_silent == 0


def test_the_cache_and_the_watching_are_bounded():
    run = unheard([(8, t) for t in range(1, 2000)], text)
    counts = run.cache
    assert run.watched < 30 and len(counts._kinds["kind"].counts) <= cache.MAX_COUNTS
    watched = 0
    for key in range(2000):
        if counts.should_watch(shape := Shape(key, (), 1)):
            watched += 1
            counts.learn(shape, Sums(), count_of(Sums().trace(), "test"), compiled=False)
    assert watched < 400 and len(counts._kinds) <= cache.MAX_KINDS


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 500), st.integers(1, 10**9)), min_size=3, max_size=30))
def test_work_that_is_all_heard_is_exact_after_two_watched_batches(work):
    run = Run([Batch((length,), 0, heard) for length, heard in work])
    assert run.logged == run.true and run.watched == 2 and not any(run.estimated)


@pytest.mark.parametrize("share", [2.0, -0.25], ids=["a fused loss", "recomputation"])
@pytest.mark.parametrize("start", [0, 5, 100])
def test_a_multiple_of_what_is_heard_is_derived(share, start):
    draw = random.Random(0)
    heard = [1e8] * start + [1e6 * draw.randint(1, 200) for _ in range(100)]
    run = Run([Batch((64,), share * flops, flops) for flops in heard])
    assert max(run.errors[start + 1 :]) < 1e-6 and sum(run.estimated) <= 1 and run.watched <= 3


def test_an_estimate_follows_what_is_heard_where_the_shape_tells_nothing():
    """Tokens are pruned, and their attention is out of hearing."""
    draw = random.Random(0)
    run = Run([Batch((256,), 1e4 * n * n, 1e5 * n) for n in (draw.randint(32, 256) for _ in range(300))])
    assert run.worst_silent < 0.01 and run.total_error < 0.03


@pytest.mark.parametrize("cycle", [[1, 3], [3, 1], [2, 5, 2], [4, 1, 1, 1]])
def test_a_cycle_that_is_not_heard_stays_an_estimate(cycle):
    run = Run([Batch((8,), 1e6 * depth) for depth in cycle * (360 // len(cycle))])
    assert run.worst_silent < 0.01 and run.watched <= 45
    assert 1e6 * min(cycle) <= min(run.logged) and max(run.logged) <= 1e6 * max(cycle)


@pytest.mark.parametrize("seed", range(3))
def test_no_estimate_is_more_than_the_model_with_no_layer_dropped(seed):
    draw = random.Random(seed)
    lengths = [draw.randint(64, 2000) for _ in range(300)]
    run = Run([Batch((t,), text(1, t) * draw.uniform(0.4, 0.9)) for t in lengths])
    assert all(0 < logged <= text(1, t) for logged, t in zip(run.logged, lengths, strict=True))
    assert run.worst_silent < 0.01 and run.total_error < 0.05


def test_a_first_batch_that_differs_is_soon_forgotten():
    run = Run([Batch((8,), 3e6)] + [Batch((8,), 1e6)] * 99)
    assert run.logged == run.true and not any(run.estimated[40:])


def test_a_change_that_leaves_no_trace_is_caught_by_a_recheck():
    run = Run([Batch((8,), 2e6)] * 100 + [Batch((8,), 1e6)] * 400)
    assert run.logged[400:] == run.true[400:]


def test_a_recheck_waits_until_its_replay_is_a_thousandth_of_the_run(monkeypatch):
    host, counts, shape, watched = FakeTime(), CountCache("full"), Shape("kind", (8,), 8), []
    host.monotonic = host.perf_counter
    monkeypatch.setattr("mfu_monitor.flops.cache.time", host)
    for number in range(2000):
        host.advance(1)
        if counts.should_watch(shape):
            watched.append(number)
            counts.learn(shape, Sums(), Count({}, "test"), compiled=False, replay_s=0.7)
    assert watched[:2] == [0, 1] and len(watched) == 3 and 700 < watched[2] < 2 * 700


def test_a_batch_outside_the_cuda_graph_is_not_counted_twice():
    graphed, eager = Batch((8,), 1e6, 0, (COMPILED, GRAPH)), Batch((8,), 0, 1e6, (COMPILED,))
    assert max(Run([graphed] * 5 + [eager] + [graphed] * 5).errors) == 0
    assert max(Run([eager] * 5 + [graphed] * 5).errors) == 0
