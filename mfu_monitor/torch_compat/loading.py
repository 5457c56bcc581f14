"""Rebuilds a DataLoader from its running iterator, with other workers, pinning or batch size."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, dataloader

from mfu_monitor.safety.instances import instances_of
from mfu_monitor.torch_compat.patching import Patches


class Loading(NamedTuple):
    """What to change of a loader. None leaves a setting as it is."""

    workers: int | None = None
    pinned: bool | None = None
    batch_size: int | None = None


class Source:
    """All that a running iterator knows of its loader, which may itself be gone."""

    def __init__(self, iterator: Any) -> None:
        self.dataset = iterator._dataset
        self.sampler = iterator._index_sampler
        self.workers: int = iterator._num_workers
        self.pinned: bool = iterator._pin_memory
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self._is_batched: bool = iterator._auto_collation
        self._drops_last: bool = iterator._drop_last
        self._collate = iterator._collate_fn
        self._for_workers: dict[str, Any] = {}
        if self.workers:
            self._for_workers = {
                "worker_init_fn": iterator._worker_init_fn,
                "prefetch_factor": iterator._prefetch_factor,
                "multiprocessing_context": iterator._workers[0]._start_method,
            }

    @property
    def batch_size(self) -> int | None:
        """None where the loader does not batch, or has a batch sampler of its own kind."""
        return getattr(self.sampler, "batch_size", None) if self._is_batched else None

    @property
    def rows(self) -> float:
        """How many samples an epoch has for this rank."""
        try:
            if type(self.sampler) is BatchSampler and not self.sampler.drop_last:
                return len(self.sampler.sampler)  # type: ignore[arg-type]
            full_batches = len(self.sampler)
            if not getattr(self.sampler, "drop_last", False):
                full_batches -= 1
            return max(full_batches, 1) * (self.batch_size or 1)
        except TypeError:  # it has no length
            return math.inf

    def prefetched(self, workers: int) -> int:
        return workers * self._for_workers.get("prefetch_factor", 2)

    def loader(self, loading: Loading, indices: Iterable[Any] | None = None) -> DataLoader[Any]:
        """A new one. It reads the `indices` that are given, or else a whole epoch."""
        indices = self.sampler if indices is None else indices
        batching: dict[str, Any]
        if self.is_stream:
            batching = {"batch_size": loading.batch_size or self.batch_size, "drop_last": self._drops_last}
        elif loading.batch_size:
            size = int(min(loading.batch_size, self.rows))  # a validation set may be smaller
            batching = {"batch_sampler": BatchSampler(_Rows(self.sampler), size, drop_last=True)}
        elif self._is_batched:
            batching = {"batch_sampler": indices}
        else:
            batching = {"sampler": indices, "batch_size": None}
        return DataLoader(
            self.dataset,
            collate_fn=self._collate,
            num_workers=self.workers if loading.workers is None else loading.workers,
            pin_memory=self.pinned if loading.pinned is None else loading.pinned,
            **batching,
            **self._for_workers,
        )


class _Rows:
    """The indices of a batch sampler, one by one."""

    def __init__(self, batches: Iterable[Iterable[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._batches)


_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)


def is_loader_iterator(value: Any) -> bool:
    """A subclass, which may keep state of its own, is none."""
    return type(value) in _ITERATORS


def batches_left(iterator: Any) -> float:
    """Returns how many batches its epoch still has, or infinity if it has no length."""
    try:
        return float(len(iterator) - iterator._num_yielded)
    except TypeError:  # it has no length
        return math.inf


def source_key(iterator: Any) -> Hashable:
    """The same for the iterators of each epoch, even if each has a new loader."""
    return id(iterator._dataset), getattr(iterator._index_sampler, "batch_size", None)


def around_fetches(patches: Patches, call: Callable[[Any, Any], Any]) -> None:
    """`call` gets the original and the iterator."""

    @torch.compiler.disable
    def fetch(original: Any, iterator: Any) -> Any:
        return call(original, iterator) if is_loader_iterator(iterator) else original(iterator)

    patches.around(dataloader._BaseDataLoaderIter, "__next__", fetch)


def change_loaders(patches: Patches, is_chosen: Callable[[Any], bool], loading: Loading) -> None:
    """Changes the loaders of the chosen datasets from now on. An epoch that has begun goes on in the same order."""

    def new_iterator(original: Any, loader: Any) -> Any:
        if is_chosen(loader.dataset):
            if loading.workers:
                loader.num_workers, loader.prefetch_factor = loading.workers, loader.prefetch_factor or 2
            loader.pin_memory = loader.pin_memory or bool(loading.pinned)
        return original(loader)

    patches.around(DataLoader, "_get_iterator", new_iterator)
    for loader in instances_of(DataLoader):
        if is_chosen(getattr(loader, "dataset", None)):
            loader._iterator = None  # which has the persistent workers
    for iterator in instances_of(dataloader._BaseDataLoaderIter):
        is_running = is_loader_iterator(iterator) and not getattr(iterator, "_shutdown", False)
        if is_running and is_chosen(iterator._dataset) and not isinstance(iterator._dataset, IterableDataset):
            _hand_over(iterator, loading)


def _hand_over(iterator: Any, loading: Loading) -> None:
    """The old iterator gives what its workers have begun, and a new one the rest of the epoch."""
    rest, iterator._sampler_iter = iterator._sampler_iter, iter(())
    loader = Source(iterator).loader(loading, rest)
    loader.generator = torch.Generator().manual_seed(iterator._base_seed)  # or it would draw from the run's
    begun = partial(type(iterator)._next_data, weakref.proxy(iterator))
    iterator._next_data = chain(iter(begun, object()), loader).__next__
