"""Work that is decided inside the step: each step's count is right, or its row says that it is an estimate.

Each case gives a model and a function that makes one step, which is always the same one until `varies` is true.
"""

import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import register_flops
from mfu_monitor.flops.formulas import registry
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from tests.support.helpers import FLOPS_PER_TOKEN, ids, is_watched, monitored, tiny_net

WIDTH, ROWS = 8, 32
ROW = 2 * WIDTH * WIDTH  # one row through one layer, forward
PAIR = 4 * WIDTH  # a query and a key, forward
Outcome = namedtuple("Outcome", "logged true estimated watched summary")


def layer():
    return nn.Linear(WIDTH, WIDTH, bias=False)


def rows(count=ROWS):
    return torch.randn(count, WIDTH, requires_grad=True)


def documents(draw, varies):
    """Their boundaries, and their pairs of tokens."""
    cuts = sorted(draw.sample(range(1, ROWS), 3)) if varies else [8, 16, 24]
    boundaries = torch.tensor([0, *cuts, ROWS], dtype=torch.int32)
    return boundaries, pairs(boundaries)


def pairs(boundaries):
    return int(boundaries.diff().square().sum())


@torch.library.custom_op("changing_work::attend", mutates_args=())
def attend(x: torch.Tensor, cu_seqlens: torch.Tensor) -> torch.Tensor:
    return x.clone()


attend.register_fake(lambda x, _: torch.empty_like(x))
attend.register_autograd(lambda _, gradient: (gradient, None))


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(context, x, boundaries):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


@pytest.fixture(autouse=True)
def _formulas(monkeypatch):
    monkeypatch.setattr(registry, "_USER_FORMULAS", {})
    monkeypatch.setattr(registry, "_USER_FUNCTIONS", {})
    for kernel in (attend, Attend):
        register_flops(kernel, lambda x, boundaries: PAIR * pairs(boundaries))


def attention(x, **options):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, **options).sum()


def loop_over_documents(draw, wrap):
    model = wrap(layer())

    def step(x, varies):
        boundaries, pairs = documents(draw, varies)
        sum(map(attention, model(x).split(boundaries.diff().tolist()))).backward()
        return 3 * (ROWS * ROW + pairs * PAIR)

    return model, step


def packed(kernel, passes):
    def case(draw, wrap):
        model = layer()
        forward = wrap(lambda x, boundaries: kernel(model(x), boundaries))

        def step(x, varies):
            boundaries, pairs = documents(draw, varies)
            forward(x, boundaries).sum().backward()
            return 3 * ROWS * ROW + passes * pairs * PAIR

        return model, step

    return case


def experts_with_a_capacity(draw, wrap):
    experts = nn.ModuleList(wrap(layer()) for _ in range(4))

    def step(x, varies):
        routes = torch.randint(4, (ROWS,)) if varies else torch.arange(ROWS) % 4
        sum(expert(x[routes == n][:8]).sum() for n, expert in enumerate(experts)).backward()
        return 3 * ROW * int(routes.bincount().clamp(max=8).sum())

    return experts, step


def pruning_and_early_exit(call):
    def case(draw, wrap):
        blocks = nn.ModuleList(wrap(nn.Sequential(layer(), nn.Tanh())) for _ in range(3))

        def step(x, varies):
            kept = sorted(draw.sample(range(2, ROWS), draw.randint(1, 3))) if varies else [ROWS] * 3
            for block, count in zip(blocks, reversed(kept), strict=False):
                x = call(block, x[:count])
            x.sum().backward()
            return 3 * ROW * sum(kept)

        return blocks, step

    return case


def recurrence(draw, wrap):
    model = nn.GRU(WIDTH, WIDTH)

    def step(x, varies):
        length = draw.randint(1, 6) if varies else 4
        model(x[:length], rows(1))[0].sum().backward()
        return 3 * length * 6 * ROW

    return model, step


def teacher_now_and_then(draw, wrap):
    student, teacher = wrap(layer()), wrap(layer())

    def step(x, varies):
        if asks := varies and draw.random() < 0.2:
            with torch.no_grad():
                teacher(x)
        student(x).sum().backward()
        return (4 if asks else 3) * ROWS * ROW

    return student, step


def gradient_penalty_now_and_then(draw, wrap):
    model = nn.Sequential(layer(), nn.Tanh(), layer())

    def run(x, penalises):
        x = x.clone()  # FlopCounterMode cannot take the gradient of a leaf
        loss = model(x).sum()
        if penalises:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()

    flops = {}
    for penalises in (False, True):
        with FlopCounterMode(display=False) as counter:
            run(rows(), penalises)
        flops[penalises] = counter.get_total_flops()

    def step(x, varies):
        run(x, penalises := varies and draw.random() < 0.2)
        return flops[penalises]

    return model, step


def muon_with_accumulation(draw, wrap):
    model = wrap(layer())
    optimizer = torch.optim.Muon(model.parameters())

    def step(x, varies):
        model(x).sum().backward()
        if varies and draw.random() < 0.25:
            optimizer.step()
        return 3 * ROWS * ROW

    return model, step


CASES = {
    "loop over documents": loop_over_documents,
    "operator with cu_seqlens": packed(attend, passes=1),
    "function with cu_seqlens": packed(Attend.apply, passes=3),
    "experts": experts_with_a_capacity,
    "pruning": pruning_and_early_exit(lambda block, x: block(x)),
    "checkpointing": pruning_and_early_exit(lambda block, x: checkpoint(block, x, use_reentrant=False)),
    "reentrant": pruning_and_early_exit(lambda block, x: checkpoint(block, x, use_reentrant=True)),
    "recurrence": recurrence,
    "teacher": teacher_now_and_then,
    "gradient penalty": gradient_penalty_now_and_then,
    "muon": muon_with_accumulation,
}


def follow(case, start, steps=25, wrap=lambda code: code, **options):
    torch.manual_seed(0)
    model, step = case(random.Random(0), wrap)
    true, watched = [], []

    def run(x):
        watched.append(is_watched())
        true.append(step(x, len(true) >= start))

    log, summary = monitored(model, [rows()] * (start + steps), run, **options)
    logged = log.values("perf/step_flops")
    estimated = [bool(row.get("perf/flops_estimated")) for _, row in log.rows if "perf/step_flops" in row]
    for found, expected, is_said in zip(logged, true, estimated, strict=True):
        assert is_said or found == pytest.approx(expected, rel=0.01)
    assert summary.steady_steps > len(true) / 2
    return Outcome(logged, true, estimated, sum(watched), summary)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("start", [0, 20])
def test_the_count_follows_the_work(name, start):
    if name == "muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    outcome = follow(CASES[name], start)
    assert sum(outcome.logged) == pytest.approx(sum(outcome.true), rel=0.01)
    assert outcome.watched <= 3 and sum(outcome.estimated) <= 1


@pytest.mark.parametrize(
    ("name", "backend"),
    [("operator with cu_seqlens", "aot_eager"), ("pruning", "eager"), ("teacher", "eager")],
)
def test_it_does_so_in_compiled_code_and_adds_no_graph(name, backend):
    def wrap(code):
        return torch.compile(code, backend=backend)

    torch.compiler.reset()
    before = graphs_compiled()
    _, step = CASES[name](random.Random(0), wrap)
    for number in range(30):
        step(rows(), number >= 5)
    alone = graphs_compiled() - before
    torch.compiler.reset()
    before = graphs_compiled()
    outcome = follow(CASES[name], 5, wrap=wrap)
    assert outcome.logged == pytest.approx(outcome.true) and outcome.watched <= 3
    assert graphs_compiled() - before == alone


def test_thop_follows_it_too():
    pytest.importorskip("thop")
    outcome = follow(CASES["pruning"], 5, estimator="thop")
    assert outcome.logged == pytest.approx(outcome.true)


def test_causal_documents_count_as_masked():
    def case(draw, wrap):
        def step(x, varies):
            boundaries, pairs = documents(draw, varies)
            sum(attention(each, is_causal=True) for each in x.split(boundaries.diff().tolist())).backward()
            return 3 * PAIR * (pairs + ROWS) / 2

        return layer(), step

    assert not any(follow(case, 5, attention="masked").estimated)


@pytest.mark.parametrize("convention", ["full", "masked"])
def test_a_mask_that_is_not_read_makes_an_estimate_only_of_the_masked_count(convention):
    def case(draw, wrap):
        def step(x, varies):
            boundaries, pairs = documents(draw, varies)
            mask = torch.block_diag(*(torch.ones(n, n) for n in boundaries.diff().tolist())).bool()
            attention(x, attn_mask=mask).backward()
            return 3 * PAIR * (pairs if convention == "masked" else ROWS * ROWS)

        return layer(), step

    assert any(follow(case, 5, attention=convention).estimated) == (convention == "masked")


Packing = namedtuple("Packing", "boundaries")


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda boundaries: boundaries.long()[None], lambda given: given[0]),
        (Packing, lambda given: given.boundaries),
    ],
    ids=["a matrix", "a named tuple"],
)
def test_a_formula_that_needs_other_values_gives_estimates_and_the_summary_their_share(pack, unpack):
    register_flops(Attend, lambda x, given: PAIR * pairs(unpack(given)))
    outcome = follow(packed(lambda x, boundaries: Attend.apply(x, pack(boundaries)), passes=3), 5)
    estimated = sum(flops for flops, is_it in zip(outcome.logged, outcome.estimated, strict=True) if is_it)
    assert outcome.summary.estimated_fraction == pytest.approx(estimated / sum(outcome.logged))


def test_dynamic_padding_needs_no_estimate():
    model = GPT(GPTConfig(layers=1, width=8, heads=1, vocab=50, context=64))
    draw = random.Random(0)
    shapes = [(draw.randint(1, 4), draw.randint(14, 63)) for _ in range(60)]
    log, summary = monitored(model, [ids(*shape) for shape in shapes], lambda x: model(x, x).backward())
    expected = [b * t * (6 * (12 * 8**2 + 50 * 8) + 12 * 8 * t) for b, t in shapes]
    assert log.values("perf/step_flops") == expected
    assert summary.steady_steps == 58 and summary.estimated_fraction == 0


def test_freezing_and_unfreezing_show_at_once():
    net = tiny_net()

    def batches():
        for step in range(12):
            net[0].requires_grad_(not 4 <= step < 8)
            yield ids()

    log, _ = monitored(net, batches(), lambda batch: net(batch).sum().backward())
    assert log.values("perf/step_flops") == [
        32 * FLOPS_PER_TOKEN * n / 3 for n in [3] * 4 + [2] * 4 + [3] * 4
    ]


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5])
def test_a_short_run_ends_with_rates_and_says_how_good_they_are(steps):
    net = tiny_net()
    _, summary = monitored(net, [ids()] * steps, lambda batch: net(batch).sum().backward())
    assert summary.mfu > 0 and summary.tokens_per_s > 0
    assert bool(summary.rates_note) == (steps < 5)
