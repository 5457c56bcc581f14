"""Trains the small GPT under Lightning with `MFUCallback`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from mfu_monitor.workloads.text import ByteWindows, library_source

STEPS = 100
TIME_LIMIT_S = 10  # for the default number of steps, on a slow machine
STEPS_TO_EXPLAIN = 12  # a shorter run ends before its profile does


class LanguageModel(lightning.LightningModule):
    """Trains a network that takes the batch's fields and returns the loss, or an object that has it."""

    def __init__(self, network: torch.nn.Module, learning_rate: float = 6e-4) -> None:
        super().__init__()
        self.network = network
        self.learning_rate = learning_rate

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        output = self.network(**batch)
        loss = getattr(output, "loss", output)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate, fused=True)


class _Bar(TQDMProgressBar):
    def init_train_tqdm(self) -> Any:
        return Tqdm(file=sys.stderr, dynamic_ncols=True, bar_format=self.BAR_FORMAT, mininterval=0.2)

    def get_metrics(self, trainer: Any, pl_module: Any) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        return {key: value for key, value in metrics.items() if key != "v_num"}


def _size_for_machine(use_gpu: bool) -> tuple[GPTConfig, int, Any]:
    """The model, the batch size and Lightning's precision."""
    if not use_gpu:
        return GPTConfig(layers=3, width=192, heads=3, vocab=256, context=128), 8, "32-true"
    precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    free_gib = torch.cuda.mem_get_info()[0] / 2**30
    if free_gib > 30:
        return GPTConfig(layers=8, width=2048, heads=16, vocab=256), 16, precision
    if free_gib > 7:
        return GPTConfig(layers=8, width=768, heads=12, vocab=256), 8, precision
    return GPTConfig(layers=4, width=384, heads=6, vocab=256, context=512), 8, precision


def run_demo(callback: lightning.Callback, folder: Path, steps: int | None, cpu: bool) -> Path:
    """Trains a GPT that suits the machine, and returns the run log's path."""
    use_gpu = torch.cuda.is_available() and not cpu
    config, batch_size, precision = _size_for_machine(use_gpu)
    data = ByteWindows(library_source(), config.context, (steps or STEPS) * batch_size)
    torch.manual_seed(0)
    with torch.device("cuda" if use_gpu else "cpu"):
        model = LanguageModel(GPT(config), learning_rate=0.3 / config.width)
    logger = CSVLogger(folder, name="")
    trainer = lightning.Trainer(
        accelerator="cuda" if use_gpu else "cpu",
        devices=1,
        precision=precision,
        min_epochs=0,  # or min_steps would make it 1
        max_epochs=1,
        max_time=None if steps else {"seconds": TIME_LIMIT_S},
        min_steps=None if steps else STEPS_TO_EXPLAIN,
        callbacks=[callback, _Bar()],
        logger=logger,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, batch_size, pin_memory=use_gpu))
    if steps is None and trainer.global_step < STEPS:
        print(
            f"Stopped after {trainer.global_step} of {STEPS} steps, since the demo's {TIME_LIMIT_S} seconds are up. "
            f"--steps {STEPS} runs them all.",
            file=sys.stderr,
        )
    return Path(logger.log_dir) / FILE_NAME
