"""Training after a search is training with that size set by hand, wherever the run keeps its state."""

import copy
import dataclasses
import itertools
import queue
import warnings
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.data import DataLoader, IterableDataset

from mfu_monitor import BatchSizeSearch, MonitorWarning, find_batch_size
from mfu_monitor.tuning.holdings import state_and_data
from tests.support.helpers import loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # TorchScript and torch.ao
ROWS = torch.arange(48.0).reshape(12, 4).sin()


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    monkeypatch.setattr("mfu_monitor.tuning.batch_size.trials.MAX_TIMED", 2)


class Plain(lightning.LightningModule):
    def __init__(self, batch_size=1):
        super().__init__()
        self.batch_size = batch_size
        self.net = nn.Linear(4, 4)
        self.losses = []
        self.build()

    def build(self):
        pass

    def forward(self, batch):
        return self.net(batch.to(self.dtype))

    def training_step(self, batch, batch_idx):
        loss = self(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def train_dataloader(self):
        return DataLoader(ROWS, self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def assert_as_by_hand(make, callbacks=list, **options):
    def run(size, *search):
        lightning.seed_everything(0, verbose=False)
        module = make(size)
        with warnings.catch_warnings():
            warnings.simplefilter("error", MonitorWarning)
            trainer(*search, *callbacks(), max_epochs=2, **options).fit(module)
        assert module.batch_size == 4 and module.losses
        return module.losses, list(module.state_dict().values())

    search = BatchSizeSearch(objective="largest", max_size=4)
    torch.testing.assert_close(run(1, search), run(4), rtol=0, atol=0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.calls = 0
        self.sizes = [1]
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        self.sizes.append(x.size(0))
        self.mean = 0.5 * self.mean + x.mean(0)
        return self.linear(x + self.mean) / self.calls / len(self.sizes)


class Scripted(Plain):
    def build(self):
        self.net = nn.Sequential(torch.jit.script(Counting()), torch.jit.trace(nn.Linear(4, 4), ROWS))


@dataclasses.dataclass(slots=True)
class Average:
    model: nn.Module
    updates: int = 0

    def __call__(self, batch):
        self.updates += 1
        self.model.weight.data.mul_(0.9)
        return self.model(batch).detach() / self.updates


class Teachers(Plain):
    def build(self):
        listed, called, bound, enclosed = (copy.deepcopy(self.net) for _ in range(4))
        average = Average(enclosed)
        self.listed = [listed]
        self.teachers = [Average(called), partial(Average(bound).__call__), lambda batch: average(batch)]

    def forward(self, batch):
        self.listed[0].bias.data += 1
        return self.net(batch) - sum(teacher(batch) for teacher in [*self.teachers, *self.listed])


class TensorHooks(Plain):
    def build(self):
        self.net.weight.register_hook(lambda gradient: gradient / 2)

    def on_train_start(self):
        for parameter in self.parameters():
            parameter.register_hook(lambda gradient: gradient * 3)
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad + 1))


class OwnScaler(Plain):
    def build(self):
        self.automatic_optimization = False
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.scaler.scale(super().training_step(batch, batch_idx)))
        self.scaler.step(self.trainer.optimizers[0])
        self.scaler.update()
        self.losses.append(self.scaler.get_scale())


class Arrays(Plain):
    def build(self):
        self.counts = {"seen": np.zeros(2)}

    def forward(self, batch):
        self.counts["seen"] += 1
        return self.net(batch) / self.counts["seen"][0]


class Cast(Plain):
    def on_train_start(self):
        self.losses.append(self.net.weight.sum().item())
        self.to(torch.bfloat16)


class Quantised(Plain):
    def build(self):
        self.net = nn.Sequential(self.net)
        self.net.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        torch.ao.quantization.prepare_qat(self.net, inplace=True)


class Parametrised(Plain):
    def build(self):
        self.net = nn.Sequential(self.net, parametrizations.weight_norm(nn.Linear(4, 4)))

    def on_fit_start(self):
        parametrizations.spectral_norm(self.net[0])
        parametrize.remove_parametrizations(self.net[1], "weight")


class ChangesItsBatch(Plain):
    def train_dataloader(self):
        return DataLoader(ROWS, self.batch_size, collate_fn=lambda rows: {"x": torch.stack(rows)})

    def forward(self, batch):
        x = batch.pop("x")
        assert x.max() <= 1
        return self.net(x.add_(2))


@pytest.mark.parametrize(
    "kind",
    [Scripted, Teachers, TensorHooks, OwnScaler, Arrays, Cast, Quantised, Parametrised, ChangesItsBatch],
)
def test_state_of_every_kind(kind):
    assert_as_by_hand(kind)


def test_tensors_that_shared_memory_share_it_again():
    net = nn.Linear(2, 1, bias=False)
    flat = torch.ones(2)
    net.weight.data = flat.view(1, 2)
    net.odd = [torch.eye(2).to_sparse(), torch.ones(1).expand(3), torch.ones(1, device="meta")]
    find_batch_size(lambda size: net.double().weight.data.zero_(), max_size=1, preserve=[net])
    flat += 1
    assert net.weight.tolist() == [[2, 2]] and net.weight.dtype == torch.float32


def test_an_iterator_that_the_model_holds_is_warned_of():
    net = nn.Linear(1, 1)
    net.extra = itertools.count()
    with pytest.warns(MonitorWarning, match="cannot be wound back"):
        find_batch_size(lambda size: next(net.extra), max_size=1, preserve=[net])


def test_hooks_see_the_trainer_of_a_real_run_and_save_nothing():
    class Curious(Plain):
        def validation_step(self, batch, batch_idx):
            pass

        def val_dataloader(self):
            return loader([ROWS] * 2)

        def on_train_start(self):
            assert self.trainer.checkpoint_callback.dirpath.endswith("kept")
            assert (self.trainer.num_training_batches, self.trainer.num_val_batches) == (
                12 // self.batch_size,
                [2],
            )

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.trainer.save_checkpoint(f"size{len(batch)}.ckpt")

    assert_as_by_hand(Curious, lambda: [ModelCheckpoint("kept", save_top_k=0)], enable_checkpointing=True)
    assert [path.name for path in Path().rglob("*.ckpt")] == ["size4.ckpt"]


class Stream(IterableDataset):
    def __init__(self, source, read=iter):
        self.nested = {"deep": [[source]]}
        self.read = read

    def __iter__(self):
        return self.read(self.nested["deep"][0][0])


def streaming(dataset):
    """The dataset is held by nothing that the search is given."""
    return type(
        "Streaming", (Plain,), {"train_dataloader": lambda self: DataLoader(dataset(), self.batch_size)}
    )


def popped(rows):
    while rows:
        yield rows.pop()


def shuffled(order):
    np.random.shuffle(order)
    return iter(ROWS[order])


def lines(file):
    return (ROWS[int(line)] for line in file)


def test_streams_that_can_be_wound_back_are():
    Path("rows.txt").write_text("\n".join(map(str, range(12))))
    with open("rows.txt") as first, open("rows.txt") as second:
        files = [first, second]
        for make in (
            lambda: Stream(list(ROWS), popped),
            lambda: Stream(np.arange(12), shuffled),
            lambda: Stream(files.pop(), lines),
        ):
            assert_as_by_hand(lambda size, make=make: streaming(lambda kept=make(): kept)(size))  # noqa: B008
    assert_as_by_hand(streaming(lambda: Stream(row for row in ROWS)))


def test_a_stream_that_can_be_read_once_is_refused_untouched():
    rows = (row for row in ROWS)

    class Enclosing(IterableDataset):
        def __iter__(self):
            return rows

    for dataset in (lambda: Stream(rows), Enclosing):
        with pytest.raises(ValueError, match="can be read only once"):
            trainer(BatchSizeSearch()).fit(streaming(dataset)())
    assert len(list(rows)) == 12


def test_a_stream_that_only_shows_it_when_read():
    def fit(count):
        source = queue.SimpleQueue()
        for row in torch.randn(count, 4):
            source.put(row)
        dataset = Stream(source, lambda source: (source.get() for _ in range(source.qsize())))
        trainer(BatchSizeSearch(max_size=2), max_steps=1).fit(streaming(lambda: dataset)())

    with pytest.raises(ValueError, match="used up the training data"):
        fit(12)
    with pytest.warns(MonitorWarning, match="began differently"):
        fit(100)


def test_the_trials_do_not_add_up_to_the_end_of_a_schedule():
    net = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(net.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)
    seen = []

    def step(size):
        net(torch.ones(size, 2)).sum().backward()
        optimizer.step()
        scheduler.step()
        seen.append((size, scheduler.last_epoch))

    find_batch_size(step, max_size=4, preserve=[net, optimizer, scheduler])
    firsts = dict(reversed(seen))
    assert len(firsts) > 1 and set(firsts.values()) == {1} and scheduler.last_epoch == 0


def test_the_rows_of_many_small_shards_are_not_all_looked_into():
    shards = [torch.utils.data.Subset([{"ids": [row]} for row in range(500)], range(500)) for _ in range(100)]
    assert len(state_and_data((), [torch.utils.data.ConcatDataset(shards)])[1]) < 10_000
