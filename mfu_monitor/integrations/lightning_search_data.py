"""Takes the batch-size search's batches from `train_dataloader()`, and leaves the data as it was.

Reading can move a sampler's generator, a cursor or a stream, and training would then see other batches than without
the search. What can be put back is, and data that can be read only once is refused.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import re
import sys
from collections.abc import Iterator, Sized
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from mfu_monitor import batches
from mfu_monitor.flops.watching.isolation import same_randomness
from mfu_monitor.flops.watching.objects import map_leaves
from mfu_monitor.integrations import lightning_internals as internals
from mfu_monitor.safety.warn_once import warn
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.batch_size.trials import OutOfDataError
from mfu_monitor.tuning.holdings import is_one_shot, state_and_data
from mfu_monitor.tuning.preserve import Saved

_BATCHES_PER_TRIAL = 3  # the steps of a large size, where loading costs the most
_START_ANEW = (
    "Open the stream in the dataset's __iter__ or in train_dataloader(), so that each pass starts anew"
)


class TrialData:
    def __init__(self, trainer: Any, attribute: str, min_size: int) -> None:
        """Refuses a loader that does not follow the attribute or cannot be read twice. Leaves `min_size` set."""
        self._trainer = trainer
        self._attribute = attribute
        self._min_size = min_size
        self._size_before = 0
        self._shapes_before: list[tuple[int, ...]] = []
        self._changed_on_host = internals.works_before_transfer(trainer)
        larger_loaders = self._loader(min_size + 1).flattened
        self._loaders = self._loader(min_size).flattened
        if have_same_sizes(self._loaders, larger_loaders):
            raise ValueError(f"train_dataloader() does not take its batch size from `{attribute}`")
        streams = one_shot_streams(larger_loaders)
        for key, stream in one_shot_streams(self._loaders).items():
            if key in streams:
                raise ValueError(
                    f"the training data holds an iterator ({type(stream).__name__}) that can be read only once, "
                    f"and the search's trials would use it up. {_START_ANEW}"
                )
        datasets = [getattr(loader, "dataset", None) for loader in self._loaders]
        self.length = max(len(dataset) if isinstance(dataset, Sized) else sys.maxsize for dataset in datasets)
        self._is_stream = any(dataset is None or isinstance(dataset, IterableDataset) for dataset in datasets)

    @contextmanager
    def borrowed(self, loaders: list[Any] | None = None) -> Iterator[None]:
        """Undoes reading, also from a dataset that neither the module nor the datamodule holds."""
        saved = Saved(data=[*(loaders or self._loaders), getattr(self._trainer.datamodule, "__dict__", {})])
        attributes = Saved(data=[vars(self._trainer.lightning_module)], values=False)  # a cursor, say
        try:
            yield
        finally:
            saved.restore()
            attributes.tidy()

    @contextmanager
    def watching_for_loss(self) -> Iterator[None]:
        """A stream may draw on what no inspection finds, such as a queue, so see how it behaves."""
        repeats = not self._is_stream or self._first_batch() == self._first_batch()
        yield
        if self._is_stream and not all(distributed.from_all_ranks(bool(self._fetch(self._min_size, 1)))):
            raise ValueError(f"the search's trials used up the training data. {_START_ANEW}")
        if not repeats:
            warn(
                "two passes over the training data began differently, with the same random state. If it can be "
                f"read only once, the run misses what the search's trials took. {_START_ANEW}"
            )

    def batches(self, size: int) -> Iterator[Any]:
        """Gives a few batches of this size, over and over. Each is a copy, since a step may change its batch."""
        fetched = self._fetch(size, _BATCHES_PER_TRIAL + 1)
        if not fetched or (len(fetched) == 1 and batches.info_of(fetched[0]).samples < size):
            raise OutOfDataError
        shapes = [batches.info_of(batch).dims for batch in fetched]
        if len(shapes) > 1 and shapes[0] and shapes == self._shapes_before and size != self._size_before:
            raise ValueError(f"train_dataloader() gives the same batches whatever `{self._attribute}` is")
        self._size_before = size
        self._shapes_before = shapes
        return map(self._copy, itertools.cycle(fetched[:-1] or fetched))  # the last may be short

    def _copy(self, batch: Any) -> Any:
        def copy_array(array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return array.copy()
            copied_by_transfer = array.device != self._trainer.strategy.root_device
            return array if copied_by_transfer and not self._changed_on_host else array.clone()

        if callable(batch):  # as a graph's batch is; `map_leaves` does not look into it
            batch = copy.copy(batch)
        return map_leaves(batch, torch.Tensor | np.ndarray, copy_array)

    def _loader(self, size: int) -> Any:
        internals.set_setting(self._trainer.lightning_module, self._attribute, size)
        return internals.train_loader(self._trainer)

    def _fetch(self, size: int, count: int) -> list[Any]:
        loader = self._loader(size)
        with self.borrowed(loader.flattened):
            try:
                return [batch for batch, *_ in itertools.islice(loader, count)]
            finally:
                loader.reset()  # ends its workers

    def _first_batch(self) -> str:
        """Returns the first batch of a pass as text, without the addresses of its objects."""
        with same_randomness({self._trainer.strategy.root_device}):
            return re.sub(r" at 0x\w+", "", repr(self._fetch(self._min_size, 1)))


def one_shot_streams(loaders: list[Any]) -> dict[int, Any]:
    """Returns the one-shot iterators that the loaders hold, or that a dataset's `__iter__` names."""
    held = state_and_data((), loaders).data
    for dataset in [value for value in held if isinstance(value, IterableDataset)]:
        with suppress(TypeError, ValueError):  # not written in Python, or a variable is still unset
            named = inspect.getclosurevars(type(dataset).__iter__)
            held += [*named.globals.values(), *named.nonlocals.values()]
    return {id(value): value for value in held if is_one_shot(value)}


def have_same_sizes(loaders: list[Any], others: list[Any]) -> bool:
    """Whether the loaders have the others' batch sizes. It is False if one does not tell its size."""
    sizes = list(map(_batch_size_of, loaders))
    return None not in sizes and sizes == list(map(_batch_size_of, others))


def _batch_size_of(loader: Any) -> int | None:
    sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None)
