"""Stands in for a training's DataLoaders during trials.

Each fetch is answered from a copy of the loader. So the user's own iterator stays where it was, the data never runs
out, and a trial can have other workers or another batch size at once.
"""

from __future__ import annotations

import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from mfu_monitor.torch_compat.loading import Loading, Source, around_fetches, batches_left, source_key
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.cycles import Cycles
from mfu_monitor.tuning.examples import Examples, find_examples, in_place_of
from mfu_monitor.tuning.holdings import cached_entries
from mfu_monitor.tuning.preserve import Saved

# A loader that is read in each of them is the training's. The first one's batch may have been read ahead.
STEPS_TO_KNOW = 3


@dataclass
class _Use:
    """How the steps read one loader."""

    source: Source
    cached: int  # the dataset's entries at first
    fetches: Counter[int] = field(default_factory=Counter)  # by step
    reopened: set[int] = field(default_factory=set)  # the steps that came with a new iterator
    iterator: Any = None  # the user's latest
    left: float = 0  # of its epoch's batches


@contextmanager
def _without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
        yield


class Feed:
    """The batches of one copy of a loader, epoch after epoch."""

    def __init__(self, source: Source, loading: Loading) -> None:
        with _without_warnings():
            self._loader = source.loader(loading)
        self._ahead = source.prefetched(self._loader.num_workers)
        self._epoch: Iterator[Any] | None = None
        self._began_in: int | None = None  # which step
        self._pace_s: float | None = None

    def fetch(self, step: int | None = None) -> Any:
        """An epoch that fits into one step ends as usual, since that is a loop which waits for its end."""
        if self._epoch is not None:
            try:
                return next(self._epoch)
            except StopIteration:
                self._epoch = None
                if step is not None and step == self._began_in:
                    raise
        with _without_warnings():
            self._epoch, self._began_in = iter(self._loader), step
        return next(self._epoch)

    def pace_s(self) -> float:
        """The seconds that its workers need for each batch. A few steps would live on what they have prefetched."""
        if self._pace_s is None:
            for _ in range(self._ahead):
                self.fetch()
            start = time.perf_counter()
            for _ in range(self._ahead):
                self.fetch()
            self._pace_s = (time.perf_counter() - start) / max(self._ahead, 1)
        return self._pace_s


class Feeds:
    """Call `end_step` after each step. `loading` is what is changed of the training's loaders."""

    def __init__(self) -> None:
        self.loading = Loading()
        self.waited_s = 0.0  # in all fetches so far
        self.latest_batch: Any = None  # of the training
        self.examples: Examples | None = None  # if the training's batches vary
        self.giving: Literal["typical", "largest", "fetched"] = "typical"
        self.ends_epoch: Callable[[], bool] = lambda: False  # is asked when the user's own would end
        self._cycles = Cycles()
        self._shared_size: int | None = None
        self._step = 0
        self._uses: dict[Hashable, _Use] = {}
        self._training: dict[Hashable, int] = {}  # each loader's batches in a step
        self._feeds: dict[tuple[Hashable, Loading], Feed] = {}
        self._undo = ExitStack()
        self._is_ours = False
        self._thread = threading.get_ident()  # a prefetcher on another one is left alone

    @contextmanager
    def serving(self) -> Iterator[Feeds]:
        with self._undo, Patches() as patches:
            self._undo.callback(lambda: self._feeds.clear())  # which ends the workers
            self._cycles.find()
            self._undo.callback(self._cycles.forget_trials)
            around_fetches(patches, self._fetch)
            yield self

    def end_step(self) -> None:
        self._step += 1
        if self._step == 1:
            self._cycles.find(are_new=True)
        self._cycles.forget_trials()  # now, or they would fill the memory
        if self._step == STEPS_TO_KNOW:
            for key, use in self._uses.items():
                counts = [use.fetches[step] for step in range(1, self._step)]
                if all(counts):
                    self._training[key] = min(counts)

    @property
    def sources(self) -> list[Source]:
        """The loaders that the training reads in every step."""
        return [self._uses[key].source for key in self._training]

    @property
    def are_reopened(self) -> bool:
        """Whether each step starts a loader anew, as `next(iter(loader))` does."""
        return any(self._uses[key].reopened >= {1, 2} for key in self._training)

    def fills_cache(self, source: Source) -> bool:
        cached = cached_entries(source.dataset)
        return any(use.source is source and use.cached < cached for use in self._uses.values())

    @property
    def batches_per_step(self) -> int:
        return max(self._training.values())

    @contextmanager
    def also_changing(self, batch_size: int) -> Iterator[None]:
        """The other loaders of this batch size are changed like the training's."""
        self._shared_size = batch_size
        try:
            yield
        finally:
            self._shared_size = None

    def find_examples(self) -> bool:
        """Returns whether batches vary. A step then still waits for its fetches, and gets an example in their place."""
        if len(self._training) == 1:  # the batches of several loaders may belong together
            with self._unheard():
                self.examples = find_examples(self._feed(*self._training).fetch)
        return self.examples is not None

    def floor_s(self) -> float:
        """The shortest step that the workers can keep up with."""
        with self._unheard():
            return max((n * self._feed(key).pace_s() for key, n in self._training.items()), default=0.0)

    def drop_unused(self) -> None:
        self._feeds = {key: feed for key, feed in self._feeds.items() if key[1] in (self.loading, Loading())}

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        was_ours, self._is_ours = self._is_ours, True
        try:
            yield
        finally:
            self._is_ours = was_ours

    def _feed(self, key: Hashable) -> Feed:
        shares_size = self._shared_size is not None and self._uses[key].source.batch_size == self._shared_size
        loading = self.loading if key in self._training or shares_size else Loading()
        if (key, loading) not in self._feeds:
            self._feeds[key, loading] = Feed(self._uses[key].source, loading)
        return self._feeds[key, loading]

    def _fetch(self, original: Any, iterator: Any) -> Any:
        if self._is_ours or threading.get_ident() != self._thread:
            return original(iterator)
        key = source_key(iterator)
        if key not in self._uses:
            source = Source(iterator)
            self._undo.callback(Saved(data=[source.dataset, source.sampler]).restore)
            self._uses[key] = _Use(source, cached_entries(source.dataset))
        use = self._uses[key]
        if use.iterator is not iterator:
            use.iterator, use.left = iterator, batches_left(iterator)
            use.reopened.add(self._step)
        if use.left == 0 and self.ends_epoch():
            use.iterator = None  # one with persistent workers comes again
            raise StopIteration
        use.left -= 1
        use.fetches[self._step] += 1
        start = time.perf_counter()
        try:
            with self._unheard():
                batch = self._feed(key).fetch(self._step)
        finally:
            self.waited_s += time.perf_counter() - start
        if key in self._training:
            if self.examples and self.giving != "fetched":
                batch = in_place_of(batch, getattr(self.examples, self.giving))
            self.latest_batch = batch
        return batch
