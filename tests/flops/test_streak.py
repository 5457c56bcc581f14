"""After some equal steps on a GPU, listening stops and their count is repeated. Any change must end that."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mfu_monitor.batches import info_of, signature_of
from mfu_monitor.flops.cache import CountCache
from mfu_monitor.flops.streak import ALIKE_STEPS
from tests.support.helpers import FLOPS_PER_TOKEN, ids, is_heard, is_watched, monitored, tiny_net

pytestmark = pytest.mark.usefixtures("allocator")

SETTLED = ALIKE_STEPS + 8  # batches, after which a streak is running


def test_micro_batches_that_the_step_fetches_are_still_counted_once_listening_has_stopped():
    model, heard = tiny_net(), []

    def step(_):
        heard.append(is_heard(model))
        for _ in range(3):
            model(ids()).sum().backward()

    rows, _ = monitored(model, [ids()] * SETTLED, step)
    assert rows.values("perf/step_tokens") == [96] * SETTLED and not heard[-1]


def test_equal_steps_are_soon_not_listened_to_and_are_no_estimates():
    model, heard = tiny_net(), []

    def step(batch):
        heard.append(is_heard(model))
        model(batch).sum().backward()

    rows, summary = monitored(model, [ids()] * 2 * SETTLED, step)
    assert all(heard[:ALIKE_STEPS]) and not any(heard[SETTLED - 1 :])
    assert set(rows.values("perf/step_flops")) == {32 * FLOPS_PER_TOKEN} and summary.estimated_fraction == 0


@pytest.mark.parametrize("witness", ["allocator", "graph"])
def test_a_change_that_one_witness_shows_is_flagged_and_then_heard_for_long(witness, allocator, clock):
    """Every 25th step has an extra pass, so the steps between them would be enough for another streak."""
    model, heard, true = tiny_net(), [], []

    def step(batch):
        heard.append(is_heard(model))
        clock.advance(0.1)
        model(batch).sum().backward()
        passes = 3
        if len(heard) % 25 == 0 and witness == "allocator":
            allocator.bytes += 1000
            with torch.no_grad():
                model(batch)
            passes = 4
        elif len(heard) % 25 == 0:
            first = torch.autograd._get_sequence_nr()
            model(batch).sum().backward()
            allocator.bytes -= 1000 * (torch.autograd._get_sequence_nr() - first)
            passes = 6
        true.append(32 * FLOPS_PER_TOKEN * passes / 3)

    rows, _ = monitored(model, [ids()] * 130, step)
    assert not heard[24] and all(heard[25:110])
    assert rows.steps("perf/flops_estimated") == [rows.steps()[24]]
    assert rows.values("perf/step_flops")[25:] == pytest.approx(true[25:], rel=1e-6)


@pytest.mark.parametrize(
    "pack", [lambda x: x, lambda x: (x, x), lambda x: {"input_ids": x}], ids=["tensor", "tuple", "dict"]
)
def test_another_shape_shows_at_once(pack):
    model, lengths = tiny_net(), [8] * SETTLED + [5] + [8] * SETTLED + [5] * SETTLED
    inputs = [ids(4, length) for length in lengths]
    fed = iter(inputs)
    rows, _ = monitored(model, map(pack, inputs), lambda _: model(next(fed)).sum().backward())
    assert rows.values("perf/step_tokens") == [4 * length for length in lengths]
    assert rows.values("perf/step_flops") == [4 * length * FLOPS_PER_TOKEN for length in lengths]


def test_padding_and_given_tokens_are_read_from_every_batch():
    model, real = tiny_net(), [*range(1, 9)] * 3
    batches = [{"input_ids": ids(1, 8), "attention_mask": torch.arange(8)[None] < n} for n in real]

    def step(batch):
        model(batch["input_ids"]).sum().backward()

    assert monitored(model, batches, step)[0].values("perf/step_real_tokens") == real
    batches = [{"input_ids": ids(1, 8), "length": torch.tensor(n)} for n in real]
    rows, _ = monitored(model, batches, step, tokens_per_batch=lambda batch: int(batch["length"]))
    assert rows.values("perf/step_tokens") == real


class Computed(nn.Sequential):
    late = None

    @property
    def flops_per_batch(self):
        return self.late


@pytest.mark.parametrize(("kind", "attribute"), [(nn.Sequential, "flops_per_batch"), (Computed, "late")])
def test_a_count_that_the_module_gives_later_takes_over_at_the_next_batch(kind, attribute):
    model = kind(*tiny_net())

    def batches():
        yield from [ids()] * SETTLED
        setattr(model, attribute, 1e6)
        yield from [ids()] * 2

    rows, _ = monitored(model, batches(), lambda batch: model(batch).sum().backward())
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * SETTLED + [1e6] * 2


def test_a_streak_does_not_put_off_the_recheck():
    model, watched = tiny_net(), []

    def step(batch):
        watched.append(is_watched())
        model(batch).sum().backward()

    monitored(model, [ids()] * 410, step)
    assert [number for number, is_it in enumerate(watched) if is_it] == [0, 1, 400]


def heard_batches(batches):
    model, heard = tiny_net(), []

    def step(batch):
        heard.append(is_heard(model))
        model(batch).sum().backward()

    rows, summary = monitored(model, batches, step)
    assert rows.values("perf/step_flops") == [batch.numel() * FLOPS_PER_TOKEN for batch in batches]
    assert summary.estimated_fraction == 0
    return [number for number, is_it in enumerate(heard) if is_it and number >= SETTLED]


def test_a_streak_soon_goes_on_after_a_short_batch_and_after_a_recheck():
    heard = heard_batches([ids()] * 50 + [ids(1)] + [ids()] * 380)
    assert {50, 400} <= set(heard) <= {*range(50, 54), *range(400, 404)}


def test_a_streak_of_another_shape_has_to_prove_itself():
    assert set(heard_batches([ids()] * 50 + [ids(1)] * 30)) >= set(range(50, 50 + ALIKE_STEPS))


def test_a_recheck_that_would_take_too_long_to_replay_does_not_keep_ending_the_streak(monkeypatch):
    learn = CountCache.learn
    monkeypatch.setattr(CountCache, "learn", lambda *args, **kw: learn(*args, **kw | {"replay_s": 60.0}))
    assert set(heard_batches([ids()] * 600)) <= set(range(400, 404))


TENSORS = st.builds(
    lambda shape, dtype: torch.zeros(shape, dtype=dtype),
    st.sampled_from([(), (2,), (2, 3), (3, 2)]),
    st.sampled_from([torch.int64, torch.float32]),
)
BATCHES = st.recursive(
    TENSORS | st.lists(st.just("text"), max_size=2),
    lambda items: (
        st.lists(items, max_size=2)
        | st.tuples(items)
        | st.dictionaries(st.sampled_from(["input_ids", "labels", 0]), items, max_size=2)
    ),
    max_leaves=2,
)


@settings(max_examples=20)
@given(st.lists(BATCHES, min_size=20, max_size=20))
def test_batches_of_one_signature_are_read_alike(batches):
    read = {}
    for batch in batches:
        if (signature := signature_of(batch)) is not None:
            assert read.setdefault(tuple(signature), repr(info_of(batch))) == repr(info_of(batch))


def test_a_rare_surprise_is_flagged_and_listening_soon_stops_again(allocator, clock):
    model, heard = nn.Linear(2, 2), []

    def step(batch):
        heard.append(is_heard(model))
        clock.advance(0.1)
        model(batch).sum().backward()
        allocator.bytes += 5000 * (len(heard) == 600)

    rows, _ = monitored(model, [torch.ones(1, 2)] * (600 + SETTLED), step)
    assert rows.steps("perf/flops_estimated") == [599] and heard[600] and not heard[-1]
