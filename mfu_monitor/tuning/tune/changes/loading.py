"""A DataLoader's workers, and pinned memory. `places` are the classes of the training's datasets."""

from __future__ import annotations

import io
import random
from contextlib import ExitStack

import numpy as np
import torch

from mfu_monitor.explain.loader_workers import suitable_workers
from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.loading import Loading, Source, change_loaders
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.holdings import is_one_shot, state_and_data
from mfu_monitor.tuning.tune.changes.change import Change, assign
from mfu_monitor.tuning.tune.survey import Shares, Survey

_LEAST_WAIT = 0.02  # of the step
# Each worker would have a copy of these, and repeat the others' draws or move their place in the file.
_UNSHAREABLE = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator, io.IOBase)


class _LoaderChange(Change):
    alters_model = False

    def _sources(self) -> list[Source]:
        return self.target.feeds.sources if self.target.feeds else []

    def _setting(self, amount: int = 0) -> Setting:
        return self.setting(amount=amount, places=sorted({type(s.dataset).__name__ for s in self._sources()}))

    def _change(self, setting: Setting, undo: ExitStack, **changed: int) -> None:
        if feeds := self.target.feeds:
            assign(undo, feeds, "loading", feeds.loading._replace(**changed))  # type: ignore[arg-type]
        else:
            patches, loading = undo.enter_context(Patches()), Loading(**changed)  # type: ignore[arg-type]
            change_loaders(patches, lambda dataset: type(dataset).__name__ in setting.places, loading)


class Workers(_LoaderChange):
    name, title = "loader_workers", "Loader workers"

    def offer(self, survey: Survey) -> Setting | None:
        workers = suitable_workers()
        has_fewer = any(source.workers < workers for source in self._sources())
        return self._setting(workers) if has_fewer and survey.shares.data >= _LEAST_WAIT else None

    def reach(self, shares: Shares) -> float:
        return shares.data

    def obstacle(self, survey: Survey) -> str | None:
        if self.target.feeds and self.target.feeds.are_reopened:
            return "each step opens the loader anew, and would start its workers again."
        for source in self._sources():
            if source.is_stream:
                return (
                    "each worker would read all of an IterableDataset, unless that divides itself among them."
                )
            if self.target.feeds and self.target.feeds.fills_cache(source):
                return "the dataset keeps what it has read, and workers would lose that at the end of each epoch."
            held = [] if source.workers else state_and_data((), [source.dataset]).data
            if shared := [each for each in held if isinstance(each, _UNSHAREABLE) or is_one_shot(each)]:
                return f"the dataset holds a {type(shared[0]).__name__}, which each worker would repeat."
        return None

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        self._change(setting, undo, workers=setting.amount)

    def line(self, setting: Setting) -> str:
        return f"loader = DataLoader(..., num_workers={setting.amount})"


class Pinning(_LoaderChange):
    name, title = "loader_pinning", "Pinned batches"

    def offer(self, survey: Survey) -> Setting | None:
        is_pageable = any(not source.pinned for source in self._sources())
        return self._setting() if is_pageable and self.target.device.type == "cuda" else None

    def reach(self, shares: Shares) -> float:
        return shares.data / 2  # after the workers, without which the step itself does the pinning

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        self._change(setting, undo, pinned=True)

    def line(self, setting: Setting) -> str:
        return "loader = DataLoader(..., pin_memory=True)"
