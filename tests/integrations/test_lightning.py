import csv
import os
import pickle
import random
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins import TorchCheckpointIO

from mfu_monitor import MFUCallback, MonitorWarning
from tests.support import wandb_files
from tests.support.helpers import (
    FIXTURES,
    FLOPS_PER_TOKEN,
    PEAKS,
    Rows,
    Tiny,
    TinySteps,
    fit,
    ids,
    is_watched,
    loader,
    python,
    read_log,
    trainer,
)
from tests.support.wandb_files import history

wandb = wandb_files.wandb
BATCH_FLOPS = 32 * FLOPS_PER_TOKEN


def test_a_bare_callback_logs_every_key_for_every_step(capsys):
    rows = fit(MFUCallback(), Tiny(), [ids()] * 5, log_every_n_steps=50)
    keys = "mfu mamfu hfu tokens_per_s samples_per_s tflops step_time_s total_flops data_wait_fraction"
    for key in keys.split():
        assert rows.steps(f"perf/{key}") == [0, 1, 2, 3, 4]
    assert all(type(value) is float for _, row in rows.rows for value in row.values())
    assert rows.values("perf/step_flops") == [BATCH_FLOPS] * 5
    out = capsys.readouterr().out
    for words in (
        "3 steady steps of 5",
        "tokens/s",
        "MAMFU",
        "median",
        "peak memory",
        "watched step",
        "estimate",
    ):
        assert words in out


def test_the_arithmetic(clock):
    rows = fit(MFUCallback(peak_tflops=1e-6, mamf_tflops=5e-7), Tiny(lambda: clock.advance(2)), [ids()] * 2)
    assert rows.rows[-2][1] == pytest.approx(
        {
            "perf/mfu": BATCH_FLOPS / 2 / 1e6,
            "perf/hfu": BATCH_FLOPS / 2 / 1e6,
            "perf/mamfu": BATCH_FLOPS / 2 / 5e5,
            "perf/tflops": BATCH_FLOPS / 2 / 1e12,
            "perf/peak_tflops": 1e-6,
            "perf/tokens_per_s": 16,
            "perf/samples_per_s": 2,
            "perf/step_time_s": 2,
            "perf/step_flops": BATCH_FLOPS,
            "perf/step_tokens": 32,
            "perf/total_tokens": 64,
            "perf/total_samples": 8,
            "perf/total_flops": 2 * BATCH_FLOPS,
            "perf/data_wait_fraction": 0,
            "perf/goodput": 1,
            **{f"perf/{cause}_fraction": 0 for cause in ("validation", "checkpoint", "startup", "other")},
        }
    )


def test_pytorch_lightning_takes_it_bare_in_either_import_order():
    script = """if True:
        import os, sys, torchmetrics  # the slow part, which both orders share
        assert not any("lightning" in name and "utilities" not in name for name in sys.modules)
        imports = ["from mfu_monitor import MFUCallback", "import pytorch_lightning as pl"]
        if child := os.fork():
            os.waitpid(child, 0)
            imports.reverse()
        exec("; ".join(imports))
        pl.Trainer(callbacks=MFUCallback())
        print(pl.utilities.rank_zero.rank_zero_module.log.name, flush=True)
        os._exit(0)
    """
    result = python("-c", script)
    assert [line.split(".")[0] for line in result.stdout.split()] == ["pytorch_lightning"] * 2, result.stderr


def test_a_fit_under_pytorch_lightning():
    import pytorch_lightning as pl

    class Module(TinySteps, pl.LightningModule):
        pass

    assert fit(MFUCallback(**PEAKS), Module(), [ids()] * 3, package=pl).values("perf/total_tokens") == [
        32,
        64,
        96,
    ]


def test_csv_tensorboard_and_wandb_share_the_step_axis_of_the_loss(tmp_path, wandb):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loggers = [CSVLogger("csv"), TensorBoardLogger("tb"), WandbLogger(save_dir=tmp_path)]
    callbacks = MFUCallback(**PEAKS), LearningRateMonitor("step")
    trainer(*callbacks, logger=loggers, accumulate_grad_batches=4, max_epochs=2).fit(
        Tiny(), loader([ids()] * 10)
    )
    wandb.finish()

    table = list(csv.DictReader(Path(loggers[0].log_dir, "metrics.csv").read_text().splitlines()))
    board = EventAccumulator(loggers[1].log_dir).Reload()
    for key in ("loss", "perf/mfu"):
        assert [int(row["step"]) for row in table if row[key]] == list(range(6))
        assert [event.step for event in board.Scalars(key)] == list(range(6))
        assert [row["trainer/global_step"] for row in history(tmp_path) if key in row] == list(range(6))
    assert {row["trainer/global_step"] for row in history(tmp_path) if "lr-AdamW" in row} == set(range(6))
    assert read_log(Path(loggers[0].log_dir, "mfu_run.jsonl"))[0]["type"] == "header"


def test_the_progress_bar_without_a_logger(capsys):
    fitted = trainer(MFUCallback(**PEAKS), TQDMProgressBar(), enable_progress_bar=True)
    fitted.fit(Tiny(), loader([ids()] * 3))
    out = capsys.readouterr().out
    assert " mfu=" in out and "mamfu=" in out and "tokens/s=" in out
    assert fitted.callback_metrics["perf/total_tokens"] == 96


def test_barebones():
    callback = MFUCallback(**PEAKS, run_log=False)
    lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=1, callbacks=callback).fit(
        Tiny(), loader([ids()] * 3)
    )
    assert callback.summary().steps == 3 and not list(Path().iterdir())


def test_short_last_batch_over_two_epochs():
    rows = fit(MFUCallback(**PEAKS), Tiny(), [ids(4), ids(4), ids(1)], max_epochs=2, max_steps=4)
    assert rows.values("perf/total_samples") == [4, 8, 9, 13]
    assert rows.values("perf/step_flops") == [n * 8 * FLOPS_PER_TOKEN for n in (4, 4, 1, 4)]


def test_padding_is_reported_beside_the_tokens():
    mask = torch.tensor([[1] * 8, [1] * 2 + [0] * 6])
    row = fit(MFUCallback(**PEAKS), Tiny(), [{"input_ids": ids(2), "attention_mask": mask}]).rows[0][1]
    assert (row["perf/step_tokens"], row["perf/step_real_tokens"], row["perf/padding_fraction"]) == (
        16,
        10,
        6 / 16,
    )
    assert row["perf/step_flops"] == 16 * FLOPS_PER_TOKEN


def test_accumulation_with_a_short_last_group_and_validation_inside_it(clock):
    module = Tiny(lambda: clock.advance(1), lambda: clock.advance(30))
    rows = fit(
        MFUCallback(**PEAKS),
        module,
        [ids()] * 7,
        validation=[ids()],
        accumulate_grad_batches=3,
        val_check_interval=2,
    )
    assert rows.steps() == rows.steps("loss") == [0, 1, 2]
    assert rows.values("perf/step_time_s") == [3, 3, 1]
    assert rows.values("perf/step_flops") == [3 * BATCH_FLOPS, 3 * BATCH_FLOPS, BATCH_FLOPS]


@pytest.mark.parametrize("weights_only", [False, True])
def test_validation_and_slow_checkpoints_are_left_out_but_data_waits_are_not(clock, weights_only):
    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            clock.advance(100)
            super().save_checkpoint(*args, **kwargs)

        def remove_checkpoint(self, path):
            clock.advance(7)
            super().remove_checkpoint(path)

    class SlowData(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            clock.advance(0.25)
            return ids()

    module = Tiny(lambda: clock.advance(0.75), lambda: clock.advance(30))
    saves = ModelCheckpoint("saved", every_n_train_steps=3, save_weights_only=weights_only)
    options = {
        "plugins": [SlowDisk()],
        "enable_checkpointing": True,
        "val_check_interval": 5,
        "max_epochs": 2,
    }
    rows = fit(MFUCallback(**PEAKS), module, SlowData(), saves, validation=[ids()], **options)
    assert rows.values("perf/step_time_s") == [1] * 20
    assert rows.values("perf/data_wait_fraction") == [0.25] * 20


def test_manual_optimisation_with_two_optimizers():
    class Manual(Tiny):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.net[::2]]

    rows = fit(MFUCallback(**PEAKS), Manual(), [ids()] * 3)
    assert rows.steps() == rows.steps("loss") == [0, 1, 2]
    assert rows.values("perf/step_flops") == [2 * BATCH_FLOPS] * 3


def test_a_batch_that_the_module_skips_leaves_nothing_behind():
    class Skips(Tiny):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    rows = fit(MFUCallback(**PEAKS), Skips(), [ids()] * 3, max_epochs=2)
    assert rows.values("perf/total_tokens") == [32, 64] and not is_watched()


def test_a_step_that_fetches_its_own_batches_has_the_tokens_that_the_model_got():
    class Fetches(Tiny):
        def training_step(self, dataloader_iter):
            return sum(self.net(next(dataloader_iter)[0]).mean() for _ in range(2))

    rows = fit(MFUCallback(**PEAKS), Fetches(), [ids() for _ in range(6)])
    assert rows.values("perf/step_flops") == [2 * BATCH_FLOPS] * 3
    assert rows.values("perf/step_tokens") == [2 * 32] * 3


def test_the_statistics_epoch_of_weight_averaging_is_no_step():
    module = Tiny()
    module.net.append(torch.nn.BatchNorm1d(8))
    module.each_step = module.each_validation = list  # it is deep-copied
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(
        0.01, swa_epoch_start=1, annealing_epochs=1
    )
    rows = fit(MFUCallback(**PEAKS), module, [ids()] * 3, averaging, max_epochs=2)
    assert rows.values("perf/step_flops") == [BATCH_FLOPS] * 6


def test_our_own_interval_sums_work_and_time(clock):
    durations = iter([1, 1, 4, 2, 2, 2, 8])
    module = Tiny(lambda: clock.advance(next(durations)))
    rows = fit(MFUCallback(log_every_n_steps=3, run_log="log.jsonl", **PEAKS), module, [ids()] * 7)
    assert rows.steps() == [2, 5, 6]
    assert rows.values("perf/tokens_per_s") == [96 / 6, 96 / 6, 32 / 8]
    assert sum(line["type"] == "step" for line in read_log("log.jsonl")) == 7


def test_overrides():
    module = Tiny()
    module.flops_per_batch = 7e6
    assert fit(MFUCallback(**PEAKS), module, [ids()]).values("perf/step_flops") == [7e6]
    callback = MFUCallback(flops_per_batch=lambda batch: 10.0 * len(batch), tokens_per_batch=5, **PEAKS)
    rows = fit(callback, module, [ids(4), ids(3)])
    assert (rows.values("perf/step_flops"), rows.values("perf/total_tokens")) == ([40, 30], [5, 10])
    assert "flops_per_batch argument" in str(callback.summary())


def test_weights_random_state_and_checkpoints_are_bit_identical(home):
    def run(*callbacks):
        lightning.seed_everything(1, verbose=False)
        module, fitted = Tiny(), trainer(*callbacks, accumulate_grad_batches=2, max_epochs=2)
        fitted.fit(module, torch.utils.data.DataLoader(ids(38), batch_size=4, shuffle=True))
        fitted.save_checkpoint("last.ckpt")
        saved = torch.load("last.ckpt")["state_dict"]
        return module.state_dict(), saved, torch.get_rng_state(), random.random(), np.random.rand()

    torch.testing.assert_close(run(MFUCallback()), run(), rtol=0, atol=0)


@pytest.mark.parametrize("failing_step", [1, 4])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_flushes_and_leaves_nothing_behind(error, failing_step, capsys):
    steps = iter(range(9))

    def step():
        if next(steps) == failing_step:
            raise error

    rows, threads, engine = Rows(), threading.active_count(), torch.autograd._engine_run_backward
    fitted = trainer(MFUCallback(log_every_n_steps=50, run_log="log.jsonl", **PEAKS), logger=rows)
    with pytest.raises((error, SystemExit)):
        fitted.fit(Tiny(step), loader([ids()] * 9))
    assert rows.values("perf/total_tokens") == [32 * failing_step]
    assert [line["type"] for line in read_log("log.jsonl")] == ["header", *["step"] * failing_step, "summary"]
    assert "mfu-monitor:" in capsys.readouterr().out
    assert not is_watched() and threading.active_count() <= threads
    assert "save_checkpoint" not in vars(fitted) and torch.autograd._engine_run_backward is engine


def test_failures_warn_once_each_and_training_goes_on():
    class Broken(Rows):
        def log_metrics(self, metrics, step=None):
            if "perf/step_time_s" in metrics:
                raise ConnectionError("no route")

    Path("file").touch()
    rows = Rows()
    callback = MFUCallback(flops_per_batch=lambda batch: batch["nope"], run_log="file/log.jsonl", **PEAKS)
    with pytest.warns(MonitorWarning) as caught:
        trainer(callback, logger=[Broken(), rows]).fit(Tiny(), loader([ids()] * 4))
    ours = [str(w.message) for w in caught if w.category is MonitorWarning]
    assert [
        sum(cause in text for text in ours) for cause in ("flops_per_batch gave", "no route", "run log")
    ] == [1] * 3
    assert rows.steps("perf/tokens_per_s") == [0, 1, 2, 3] and not rows.values("perf/mfu")


def test_a_broken_clock_stops_only_the_monitor_even_where_warnings_are_errors(clock, caplog):
    breaks = LambdaCallback(on_train_batch_end=lambda *_: setattr(clock, "perf_counter", None))
    with warnings.catch_warnings():
        warnings.simplefilter("error", MonitorWarning)
        rows = fit(MFUCallback(**PEAKS), Tiny(), [ids()] * 4, breaks)
    assert rows.steps("loss") == [0, 1, 2, 3] and rows.steps() == [0]
    assert caplog.text.count("monitoring has stopped") == 1 and not is_watched()


@pytest.mark.parametrize(
    "argument",
    [
        {"flops_per_batch": -1},
        {"flops_per_batch": "1e9"},
        {"tokens_per_batch": True},
        {"estimator": "magic"},
        {"attention": "causal"},
        {"peak_tflops": float("nan")},
        {"peak_tflops": 989e12},
        {"mamf_tflops": 0},
        {"log_every_n_steps": 0},
        {"log_every_n_steps": 1.5},
        {"run_log": 3},
        {"nvtx": "yes"},
        {"run_log": "."},
    ],
    ids=str,
)
def test_a_wrong_argument_raises_at_construction(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        MFUCallback(**argument)


def test_totals_and_the_run_log_carry_across_a_resume():
    def run(*callbacks, **options):
        saves = ModelCheckpoint("saved", save_last=True)
        return fit(saves, Tiny(), [ids()] * 2, *callbacks, enable_checkpointing=True, **options)

    run(MFUCallback(run_log="log.jsonl", **PEAKS))
    Path("saved/last.ckpt").rename("first.ckpt")
    rows = run(MFUCallback(run_log="log.jsonl", **PEAKS), max_epochs=2, ckpt_path="first.ckpt")
    assert (rows.steps(), rows.values("perf/total_tokens")) == ([2, 3], [96, 128])
    assert [line["step"] for line in read_log("log.jsonl") if "step" in line] == [0, 1, 2, 3]
    with warnings.catch_warnings(record=True) as caught:
        assert run(max_epochs=2, ckpt_path="first.ckpt").steps("loss") == [2, 3]
    assert not any("MFUCallback" in str(warning.message) for warning in caught)


def test_the_default_run_log_continues_in_the_first_version_folder_of_its_own_experiment():
    def run(epochs, root, ckpt_path=None):
        fitted = trainer(MFUCallback(**PEAKS), logger=True, default_root_dir=root, max_epochs=epochs)
        fitted.fit(Tiny(), loader([ids()] * 2), ckpt_path=ckpt_path)
        fitted.save_checkpoint("last.ckpt")

    run(1, "a")
    for epochs, root in ((2, "a"), (3, "a"), (4, "b")):
        run(epochs, root, "last.ckpt")
    totals = {
        log.as_posix(): [line["perf/total_tokens"] / 32 for line in read_log(log) if "step" in line]
        for log in Path().rglob("mfu_run.jsonl")
    }
    assert totals == {
        "a/lightning_logs/version_0/mfu_run.jsonl": [1, 2, 3, 4, 5, 6],
        "b/lightning_logs/version_0/mfu_run.jsonl": [7, 8],
    }


def test_validating_an_older_checkpoint_does_not_rewind_the_totals():
    saves = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    fitted, module = trainer(MFUCallback(**PEAKS), saves, enable_checkpointing=True, max_epochs=2), Tiny()
    fitted.fit(module, loader([ids()] * 2))
    fitted.validate(module, loader([ids()]), ckpt_path="saved/step=2.ckpt", verbose=False)
    fitted.save_checkpoint("last.ckpt")
    assert torch.load("last.ckpt")["mfu_monitor"]["tokens"] == 4 * 32


def test_a_monitor_that_has_stopped_saves_no_stale_totals(clock):
    def stop(fitted, *_):
        if fitted.global_step == 3:
            clock.perf_counter = None

    saves = ModelCheckpoint("saved", "{step}", save_top_k=-1), LambdaCallback(on_train_batch_end=stop)
    with pytest.warns(MonitorWarning, match="monitoring has stopped"):
        fit(MFUCallback(**PEAKS), Tiny(), [ids()] * 2, *saves, enable_checkpointing=True, max_epochs=3)
    assert [torch.load(f"saved/step={n}.ckpt")["mfu_monitor"]["tokens"] for n in (2, 6)] == [64, None]


def test_version_1_checkpoint_state_opens():
    fitted = trainer()
    fitted.fit(Tiny(), loader([ids()]))
    fitted.save_checkpoint("old.ckpt")
    torch.save(torch.load("old.ckpt") | read_log(FIXTURES / "checkpoint_state_v1.json")[0], "old.ckpt")
    rows = fit(MFUCallback(**PEAKS), Tiny(), [ids()], max_epochs=2, ckpt_path="old.ckpt")
    assert [rows.values(f"perf/total_{key}") for key in ("tokens", "samples", "flops")] == [
        [1032],
        [14],
        [1e26],
    ]


def test_it_can_be_pickled_and_used_again():
    callback = MFUCallback(tokens_per_batch=3, **PEAKS)
    fit(callback, Tiny(), [ids()])
    for again in (callback, pickle.loads(pickle.dumps(callback))):
        assert fit(again, Tiny(), [ids()] * 2).values("perf/total_tokens") == [3, 6]


def test_the_parent_of_spawned_ranks_gets_their_summary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    callback = MFUCallback(**PEAKS)
    with mock.patch.dict(os.environ, TMPDIR=str(tmp_path), MASTER_ADDR="127.0.0.1"):
        options = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
        trainer(callback, **options).fit(Tiny(int, int), loader([ids()] * 5))
    summary, written = callback.summary(), read_log("mfu_run.jsonl")[-1]
    assert (summary.steps, summary.devices, summary.mfu) == (5, 2, written["mfu"])
    assert callback.summary() == summary and not list(tmp_path.glob("mfu-monitor-*"))
    fit(callback, Tiny(), [ids()] * 2)
    assert callback.summary().steps == 2


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="forks")
def test_an_error_in_a_child_process_still_ends_the_run_log():
    calls = iter(range(4))
    callback, module = MFUCallback(**PEAKS), Tiny(lambda: 1 / (3 - next(calls)))
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"), pytest.raises(Exception, match="ZeroDivision"):
        trainer(callback, strategy="ddp_fork").fit(module, loader([ids()] * 5))
    assert [line["type"] for line in read_log("mfu_run.jsonl")] == ["header", *["step"] * 3, "summary"]
