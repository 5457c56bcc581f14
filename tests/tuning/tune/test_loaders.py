"""A step that reads a DataLoader: workers, its place in an epoch, and batches that vary."""

import itertools
import random

import pytest
import torch
import transformers
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mfu_monitor import tune
from tests.tuning.tune.steps import QUICK, Net, costing, only, stepper


class SlowRows(Dataset):
    """A worker's time is not on the training's clock."""

    def __init__(self, advance):
        self.advance = advance

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.advance()
        return torch.full((8,), float(index))


def test_workers_are_tried_and_then_take_over_an_epoch_in_its_order(clock):
    model = Net(costing(clock, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = DataLoader(SlowRows(costing(clock, 0.1)), 4)
    batches = iter(loader)
    first = next(batches)
    result = tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **only("loader"))
    assert (
        result.changes == ["loader"]
        and result.speedup == pytest.approx(0.6 / 0.2)
        and loader.num_workers == 0
    )

    result.apply()
    start = clock.now
    assert torch.cat([first, *batches])[:, 0].tolist() == list(range(400))
    assert len(list(loader)) == 100 and clock.now == pytest.approx(start)


class SlowStream(SlowRows, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(400))


class CachingRows(SlowRows):
    def __init__(self, advance):
        self.advance, self.cache = advance, {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


@pytest.mark.parametrize("kind", ["IterableDataset", "Random", "anew", "keeps what it has read"])
def test_workers_that_would_repeat_data_lose_a_cache_or_start_for_each_step_are_not_tried(clock, kind):
    model = Net(costing(clock, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    datasets = {"IterableDataset": SlowStream, "keeps what it has read": CachingRows}
    rows = datasets.get(kind, SlowRows)(costing(clock, 0.1))
    rows.noise = random.Random(0) if kind == "Random" else None
    loader = DataLoader(rows, 4)
    batches = iter(loader)
    step = stepper(model, optimizer, batch=lambda: next(iter(loader) if kind == "anew" else batches))
    (trial,) = tune(step, model, optimizer, **only("loader")).trials
    assert trial.status == "not tried" and kind in trial.detail


def test_a_step_that_loops_over_a_whole_loader_still_ends(clock):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(torch.randn(12, 8), 4)

    def step():
        for batch in loader:
            model(batch).sum().backward()
        optimizer.step()

    assert tune(step, model, optimizer, **QUICK).before.step_time_s == pytest.approx(3 * 4 * 0.1)


@pytest.mark.parametrize("taken", [0, 2])
def test_a_cycle_over_a_loader_does_not_keep_the_trials_batches(clock, taken):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = itertools.cycle(DataLoader(torch.arange(5.0).reshape(5, 1, 1).expand(5, 6, 8), None))
    seen = list(itertools.islice(batches, taken))
    tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **QUICK)
    seen += itertools.islice(batches, 15 - taken)
    assert [batch[0, 0] for batch in seen] == [0, 1, 2, 3, 4] * 3


def varied_batches(lengths):
    """Batches of so many rows, in an object that a step may take them out of."""
    loader = DataLoader(
        lengths, None, collate_fn=lambda n: transformers.BatchEncoding({"x": torch.ones(n, 8)})
    )
    batches = iter(loader)
    return lambda: next(batches).pop("x")


def test_batches_that_vary_are_timed_on_a_typical_one_without_a_shapes_first_cost(clock):
    model, seen = Net(), set()
    optimizer = torch.optim.AdamW(model.parameters())

    def loss_of(x):
        assert x.min() == 1
        clock.now += len(x) * (0.009 if optimizer.defaults["fused"] else 0.01) + 5 * (len(x) not in seen)
        seen.add(len(x))
        return model(x.sub_(1)).sum()

    batch = varied_batches([10, 90, 50, 30, 70] * 3 + [20, 80, 40, 60])
    result = tune(
        stepper(model, optimizer, batch=batch, loss_of=loss_of), model, optimizer, **only("fused_optimizer")
    )
    assert (result.before.step_time_s, result.speedup) == pytest.approx((50 * 0.01, 10 / 9))
    assert "largest among 200" in " ".join(result.notes)


def test_activations_are_kept_only_as_far_as_the_largest_batch_allows(clock):
    passes = [0]

    def on_forward():
        clock.now += 0.1
        passes[0] += 1

    model = Net(on_forward, layers=4, reentrant=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = varied_batches([4, 5, 6] * 40 + [30])

    def step():
        passes[0], x = 0, batch()
        model(x).sum().backward()
        optimizer.zero_grad()
        kept = 8 - passes[0]  # the others ran twice
        if kept * len(x) > 2 * 30:
            raise torch.OutOfMemoryError("out of memory")

    (trial,) = tune(step, model, optimizer, **only("checkpointing")).kept
    assert trial.setting.amount == 2


@pytest.mark.gpu
def test_on_a_gpu_a_batch_that_stands_in_is_pinned_as_the_loaders_are():
    model, pinned = Net().cuda(), set()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(DataLoader([torch.ones(n, 8) for n in range(4, 40)], None, pin_memory=True))

    def batch():
        pinned.add((x := next(batches)).is_pinned())
        return x.cuda()

    result = tune(stepper(model, optimizer, batch=batch), model, optimizer, **only("fused_optimizer"))
    assert pinned == {True} and "vary in shape" in result.notes[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attention_is_fused_without_cudnn_where_shapes_vary(device):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, attn_implementation="eager", **sizes)
    ).to(device)
    optimizer, seen = torch.optim.SGD(model.parameters()), set()
    batches = iter(DataLoader([torch.randint(50, (2, n)) for n in range(4, 40)], None))

    def loss_of(ids):
        seen.add((model.config._attn_implementation, torch.backends.cuda.cudnn_sdp_enabled()))
        return model(ids.to(device)).pooler_output.sum()

    step = stepper(model, optimizer, batch=lambda: next(batches), loss_of=loss_of)
    result = tune(step, model, optimizer, **only("attention"))
    trial = next(trial for trial in result.trials if trial.name == "attention")
    assert trial.status in ("kept", "no clear gain") and "random draws" not in trial.detail
    assert seen == {("eager", True), ("sdpa", device == "cpu")} and torch.backends.cuda.cudnn_sdp_enabled()
    assert ("enable_cudnn_sdp(False)" in trial.line) == (device == "cuda")
