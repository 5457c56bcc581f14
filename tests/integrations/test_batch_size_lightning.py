from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from mfu_monitor import BatchSizeSearch, MFUCallback, MonitorWarning
from tests.support.helpers import FIXTURES, PEAKS, Rows, TinySteps, ids, loader, read_log, trainer
from tests.support.searchable import Searchable


class Manual(Searchable):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Hoarder(Searchable):
    """Keeps state in every place that is not a parameter, and leans on the trainer in its hooks."""

    def __init__(self, batch_size):
        super().__init__(batch_size)
        self.optimizer = torch.optim.AdamW(self.parameters())
        self.average = SimpleNamespace(weights=[torch.zeros(())])
        self.noise, self.order = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def setup(self, stage):
        self.sampler = torch.utils.data.RandomSampler(self.data, generator=torch.Generator().manual_seed(1))

    def train_dataloader(self):
        return DataLoader(self.data, self.batch_size, sampler=self.sampler, generator=self.order)

    def configure_optimizers(self):
        return self.optimizer

    def on_fit_start(self):
        self.scale = 2

    def on_train_epoch_start(self):
        assert len(self.trainer.train_dataloader)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.scale * self.noise.random()
        return loss + self.average.weights[0].item() * self.net[2].bias[0]

    def on_train_batch_end(self, *_):
        self.average.weights[0] += self.trainer.callback_metrics["loss"]


def largest(**options):
    return BatchSizeSearch(objective="largest", **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Searchable, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (Searchable, {"precision": "bf16-mixed"}),
        (Manual, {}),
        (Hoarder, {}),
    ],
)
def test_training_after_the_search_is_training_with_that_size_by_hand(kind, options):
    def run(size, *search):
        lightning.seed_everything(0, verbose=False)
        module, rows, validated = kind(size), Rows(), []
        counter = LambdaCallback(on_validation_batch_end=lambda *_: validated.append(1))
        callbacks = (
            *search,
            counter,
            MFUCallback(**PEAKS),
            ModelCheckpoint(f"saved{size}", every_n_train_steps=5),
        )
        fitted = trainer(
            *callbacks,
            logger=rows,
            max_epochs=2,
            num_sanity_val_steps=0,
            enable_checkpointing=True,
            **options,
        )
        fitted.fit(module, val_dataloaders=loader([ids()] * 20))
        assert (module.batch_size, len(validated)) == (6, 40)
        logged = len(rows.rows), rows.values("loss"), rows.steps("loss"), rows.values("perf/total_tokens")
        state = module.state_dict(), fitted.optimizers[0].state_dict()["state"], torch.get_rng_state()
        return state, logged, module.seen, fitted.global_step, fitted.fit_loop.state_dict(), module.training

    torch.testing.assert_close(run(1, largest()), run(6), rtol=0, atol=0)


class Validating(Searchable):
    """Training fits 37 samples, and validation 8."""

    def __init__(self, batch_size=1):
        super().__init__(batch_size, limit=37)
        self.order = torch.Generator().manual_seed(0)
        self.validated = []

    def val_dataloader(self):
        return DataLoader(self.data, self.batch_size, shuffle=True, generator=self.order)

    def training_step(self, batch, batch_idx):
        assert self.net.training and self.trainer.training
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        assert not (self.net.training or torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        assert self.trainer.sanity_checking or (self.trainer.validating and self.trainer.optimizers[0].state)
        if len(batch) > 8:
            raise torch.OutOfMemoryError
        self.outputs.append(self.net(batch))
        self.validated.append(batch.sum().item())
        self.log("val", torch.rand(()))


class ValidatingTwice(Validating):
    def val_dataloader(self):
        return [DataLoader(self.data[:2], 2), super().val_dataloader()]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        assert dataloader_idx == 1 or len(batch) == 2
        super().validation_step(batch, batch_idx)


@pytest.mark.parametrize("kind", [Validating, ValidatingTwice])
def test_validation_that_shares_the_size_limits_it_and_leaves_no_trace(kind, capsys):
    def run(size, *search):
        lightning.seed_everything(0, verbose=False)
        module, rows, seen = kind(size), Rows(), []
        fitted = trainer(
            *search, LambdaCallback(on_validation_batch_end=lambda *_: seen.append(1)), logger=rows
        )
        fitted.fit(module)
        logged = len(rows.rows), dict(fitted.callback_metrics), len(seen)
        return module.batch_size, module.state_dict(), module.validated, logged, fitted.fit_loop.state_dict()

    torch.testing.assert_close(run(1, largest()), run(8), rtol=0, atol=0)
    assert "Validation limits the size" in capsys.readouterr().out


def test_validation_with_a_size_of_its_own_or_switched_off_is_not_tried():
    class Own(Validating):
        def val_dataloader(self):
            return DataLoader(self.data, 8)

        def on_validation_start(self):
            started.append(self.batch_size)

    started, own, off = [], Own(), Validating()
    trainer(largest(min_size=30)).fit(own)
    trainer(largest(min_size=30), limit_val_batches=0).fit(off)
    assert (own.batch_size, off.batch_size, set(started)) == (37, 37, {37})


def test_validation_that_cannot_be_rehearsed_is_left_out_with_a_warning():
    class NeedsCallback(Validating):
        def validation_step(self, batch, batch_idx):
            self.given.append(len(batch))

    class Once(Validating):
        def val_dataloader(self):
            return DataLoader(stream, self.batch_size)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return rows

    module = NeedsCallback()
    gives = LambdaCallback(on_validation_start=lambda *_: setattr(module, "given", []))
    with pytest.warns(MonitorWarning, match="could not try a validation step.*given"):
        trainer(largest(max_size=30), gives).fit(module)
    assert module.given == [30, 30]

    rows, stream, module = (row for row in ids(6)), Stream(), Once()
    with pytest.warns(MonitorWarning, match="read only once"):
        trainer(largest(max_size=2), num_sanity_val_steps=0).fit(module)
    assert len(module.validated) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(("objective", "at_least"), [("largest", 8), ("throughput", 6)])
def test_validation_really_fits_on_a_gpu(objective, at_least):
    chunk = 2**28

    class Hungry(Searchable):
        def val_dataloader(self):
            return DataLoader(self.data, self.batch_size)

        def validation_step(self, batch, batch_idx):
            torch.empty(len(batch) * chunk, dtype=torch.uint8, device=self.device)

    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 8.7 * chunk  # the rest is for the model and cuBLAS
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    search = BatchSizeSearch(objective=objective)
    try:
        trainer(search, accelerator="cuda").fit(Hungry(limit=60))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert at_least <= search.result.largest_fit <= 8 and search.result.limited_by_validation


def test_a_datamodule_under_pytorch_lightning(capsys):
    import pytorch_lightning as pl

    class Data(pl.LightningDataModule):
        def __init__(self, batch_size=1):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return DataLoader(ids(11), self.hparams.batch_size)

    class Module(TinySteps, pl.LightningModule):
        pass

    search, data = largest(), Data()
    trainer(search, package=pl).fit(Module(), datamodule=data)
    assert (data.hparams.batch_size, search.result.stopped_by) == (11, "dataset")
    assert search.result.trials[0].mfu > 0 and "batch size 11" in capsys.readouterr().out


def test_an_iterable_dataset_ends_the_search_too():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(ids(5))

    class Module(Searchable):
        configure_optimizers = TinySteps.configure_optimizers

        def train_dataloader(self):
            return DataLoader(Stream(), self.batch_size)

    search = largest()
    trainer(search).fit(Module())
    assert (search.result.batch_size, search.result.stopped_by) == (5, "dataset")


def test_a_loader_that_was_made_early_and_the_logged_hyperparameters_get_the_size():
    class Early(Searchable):
        def __init__(self, batch_size=2):
            super().__init__(batch_size)
            self.save_hyperparameters()

        def setup(self, stage):
            assert self.trainer.estimated_stepping_batches == 30

    module = Early()
    trainer(largest()).fit(module)
    assert module.seen == [6] * 10 and module.hparams_initial["batch_size"] == 6


def test_a_constant_global_batch():
    search, module = largest(global_batch_size=20), Searchable()
    fitted = trainer(search)
    fitted.fit(module)
    assert all(20 % trial.batch_size == 0 for trial in search.result.trials)
    assert (module.batch_size, fitted.accumulate_grad_batches, fitted.global_step) == (5, 4, 3)


def test_the_worst_case_sets_the_limit_and_varying_batches_warn_without_it():
    class Ragged(Searchable):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            self.each_step = lambda: torch.empty(2**60) if batch.numel() > 40 else None
            return batch[:, :8]

    module = Ragged()
    trainer(largest(worst_case=lambda size: ids(size, 20))).fit(module)
    assert module.batch_size == 2

    class Padded(Searchable):
        def train_dataloader(self):
            return DataLoader(
                range(1, 61), self.batch_size, collate_fn=lambda lengths: ids(len(lengths), max(lengths))
            )

    module = Padded()
    del module.net[-1]
    with pytest.warns(MonitorWarning, match="varied in shape"):
        trainer(largest(max_size=2)).fit(module)


def test_an_error_in_a_trial_leaves_the_module_and_trainer_as_they_were():
    def fail_after_a_few_steps():
        if len(module.seen) >= 4:
            raise ZeroDivisionError

    module, search = Searchable(3), largest()
    module.each_step = fail_after_a_few_steps
    fitted = trainer(search)
    weights = [p.clone() for p in module.parameters()]
    with pytest.raises(ZeroDivisionError):
        fitted.fit(module)
    assert all(map(torch.equal, weights, module.parameters())) and "log" not in vars(module)
    assert (module.batch_size, module.seen, fitted.global_step, fitted.callbacks) == (3, [], 0, [search])


def test_a_resumed_run_keeps_its_size():
    fitted = trainer(largest())
    module = Searchable()
    module.configure_optimizers = lambda: TinySteps.configure_optimizers(module)
    fitted.fit(module)
    fitted.save_checkpoint("last.ckpt")
    stored = read_log(FIXTURES / "batch_size_state_v1.json")[0]
    assert {key: torch.load("last.ckpt")[key] for key in stored} == stored
    search = largest()
    module.batch_size = 1
    module.limit = 100
    trainer(search, max_epochs=2).fit(module, ckpt_path="last.ckpt")
    assert (module.batch_size, search.result) == (6, None)


def test_a_run_resumed_from_a_checkpoint_without_a_search_keeps_the_size_that_is_set():
    fitted, module, search = trainer(), Searchable(3, rows=6), largest()
    module.configure_optimizers = lambda: TinySteps.configure_optimizers(module)
    fitted.fit(module)
    fitted.save_checkpoint("plain.ckpt")
    with pytest.warns(MonitorWarning, match="keeps batch_size=3"):
        trainer(search, max_epochs=2).fit(module, ckpt_path="plain.ckpt")
    assert (module.seen, search.result) == ([3] * 4, None)


def test_what_cannot_be_searched_is_refused_with_the_reason():
    class Listed(Searchable):
        def train_dataloader(self):
            return DataLoader(self.data, batch_sampler=[[0, 1], [2, 3]])

    with pytest.raises(ValueError, match="same batches"):
        trainer(largest()).fit(Listed())

    class Fixed(Searchable):
        def train_dataloader(self):
            return DataLoader(self.data, 2)

    with pytest.raises(ValueError, match="passed to fit"):
        trainer(largest()).fit(Searchable(), loader([ids()]))
    with pytest.raises(ValueError, match="`rows_per_batch`"):
        trainer(largest(attribute="rows_per_batch")).fit(Searchable())
    with pytest.raises(ValueError, match="does not take its batch size"):
        trainer(largest()).fit(Fixed())
    with pytest.raises(ValueError, match="manual optimisation"):
        trainer(largest(global_batch_size=8)).fit(Manual())
    sharded = trainer(strategy=lightning.pytorch.strategies.ModelParallelStrategy())
    with pytest.raises(ValueError, match="ModelParallelStrategy communicates"):
        largest().setup(sharded, Searchable(), "fit")
