import json
import os
import subprocess
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import nn

from mfu_monitor import Monitor, count_flops
from mfu_monitor.torch_compat import taps

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
PEAKS = {"peak_tflops": 1000.0, "mamf_tflops": 800.0}
VOCAB, WIDTH = 50, 16
FLOPS_PER_TOKEN = 6 * WIDTH * VOCAB  # one Linear: forward, and the gradients of its input and its weight


class FakeTime:
    def __init__(self):
        self.now = 0.0

    def perf_counter(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds


def tiny_net():
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, VOCAB))


def ids(rows=4, length=8):
    return torch.randint(VOCAB, (rows, length))


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


class TinySteps:
    """The body of a LightningModule, for either Lightning package."""

    def __init__(self, each_step=lambda: None, each_validation=lambda: None):
        super().__init__()
        self.net = tiny_net()
        self.each_step, self.each_validation = each_step, each_validation

    def training_step(self, batch, batch_idx):
        self.each_step()
        loss = self.net(batch["input_ids"] if isinstance(batch, dict) else batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.each_validation()
        self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class Tiny(TinySteps, lightning.LightningModule):
    pass


def with_long_update(module):
    """The update of a few weights is so short that a profile counts it as the host's time."""
    module.net[0] = nn.Embedding(2**16, WIDTH)
    return module


class Rows(Logger):
    """A logger that keeps what it is given."""

    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def steps(self, key="perf/step_time_s"):
        return [step for step, row in self.rows if key in row]

    def values(self, key):
        return [row[key] for _, row in self.rows if key in row]


def trainer(*callbacks, package=lightning, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **(defaults | options))


def fit(callback, module, batches, *others, validation=None, ckpt_path=None, **options):
    rows = Rows()
    validation = None if validation is None else loader(validation)
    trainer(callback, *others, logger=rows, **options).fit(
        module, loader(batches), validation, ckpt_path=ckpt_path
    )
    return rows


def monitored(model, batches, step, **options):
    """Runs `step(batch)` as one step each, and returns what was logged and the summary."""
    rows = Rows()
    with Monitor(model, log=rows.log_metrics, **(PEAKS | options)) as monitor:
        for batch in batches:
            with monitor.step(batch, accumulating=False):
                step(batch)
    return rows, monitor.summary()


def is_watched():
    return torch._C._len_torch_dispatch_stack() > 0


def is_heard(model):
    """A tap may outlast its hearers, and another test's monitor may still be open."""
    hearers = (reference() for reference in next(taps.taps_of(["aten::mm"]))._hearers)
    return any(hearer and hearer._passes._model() is model for hearer in hearers)


def read_log(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def python(*args, timeout=180, **env):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | env)


def cli(capsys, *args):
    """Runs the command in this process: its exit status, stdout and stderr."""
    from mfu_monitor.cli import main

    argv, sys.argv = sys.argv, ["mfu-monitor", *map(str, args)]
    try:
        main()
    except SystemExit as exit:
        return exit.code, *capsys.readouterr()
    finally:
        sys.argv = argv


def flops_of(compute, **options):
    """The count of a function of nothing, and of backward from whatever it returns."""
    return count_flops(nn.Module(), step=lambda _: compute(), **options)
