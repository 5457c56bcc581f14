"""Steers a running `fit` for a search in a script, through Lightning's private loops."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader


def train_for_ever(trainer: Any) -> None:
    """The epoch ends only with its data, and nothing is saved."""
    loop = trainer.fit_loop
    loop.max_epochs = loop.epoch_loop.max_steps = -1
    loop.max_batches = trainer.val_check_batch = math.inf
    trainer.limit_train_batches = 1.0
    loop._data_fetcher.length, loop._data_fetcher.done = None, False
    trainer.save_checkpoint = trainer.strategy.remove_checkpoint = lambda *_, **__: None


def validation_batch_sizes(trainer: Any) -> set[int | None]:
    sizes: set[int | None] = set()
    if trainer.enable_validation:
        apply_to_collection(trainer.val_dataloaders, DataLoader, lambda loader: sizes.add(loader.batch_size))
    return sizes


@contextmanager
def validating_after_each_batch(trainer: Any) -> Iterator[None]:
    """Inside this block, each training batch is followed by a validation on one batch of each loader."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    loop._max_batches = [1] * len(loop._max_batches)
    trainer.val_check_batch = trainer.check_val_every_n_epoch = 1
    try:
        yield
    finally:
        trainer.val_check_batch = math.inf
        trainer.should_stop = False  # early stopping has seen these too
