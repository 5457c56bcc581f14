"""Times the host's waits for a batch, which tells them from all else that happens between two batches.

These patches run in every step, so each is a single Python call. For that reason they also read the clock's `time`
themselves, where other code calls `now`. If that fails they say nothing, since the meter is about to fail in the
same way and warn. A patch that has been removed has no `link.call`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from threading import get_ident
from typing import Any

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.timing import clock
from mfu_monitor.torch_compat.loaders import FETCHING_METHODS, skipped_by_dynamo
from mfu_monitor.torch_compat.patching import Link, Method, Patches

Fetched = Callable[[float], None]  # `Meter.fetched`


@dataclass(slots=True)
class _Fetch:
    began: float | None = None  # while one is under way


def time_method(patches: Patches, owner: Any, name: str, fetched: Fetched) -> None:
    """Each call of this object's method is a wait for data."""
    patches.install(owner, name, fetched, _Whole)


class _Whole(Method):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            began = clock.time.perf_counter()
        except ours():
            began = None
        result = self.link.below(*args, **kwargs)
        try:
            if began is not None and (fetched := self.link.call):
                fetched(clock.time.perf_counter() - began)
        except ours():
            pass
        return result


def time_between(patches: Patches, first: tuple[Any, str], last: tuple[Any, str], fetched: Fetched) -> None:
    """A wait for data lasts from the call of one object's method to the return of another's."""
    fetch = _Fetch()
    patches.install(*first, None, partial(_First, fetch))
    patches.install(*last, fetched, partial(_Last, fetch))


class _Part(Method):
    def __init__(self, fetch: _Fetch, link: Link) -> None:
        super().__init__(link)
        self._fetch = fetch


class _First(_Part):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._fetch.began = clock.time.perf_counter()
        except ours():
            self._fetch.began = None
        return self.link.below(*args, **kwargs)


class _Last(_Part):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        began, self._fetch.began = self._fetch.began, None
        result = self.link.below(*args, **kwargs)
        try:
            if began is not None and (fetched := self.link.call):
                fetched(clock.time.perf_counter() - began)
        except ours():
            pass
        return result


def time_loaders(patches: Patches, fetched: Fetched) -> None:
    """All time that this thread spends in a torch DataLoader is a wait for data. One inside another counts once."""
    build = partial(_loader_method, _Fetch(), get_ident())
    for owner, name in FETCHING_METHODS:
        patches.install(owner, name, fetched, build)


def _loader_method(fetch: _Fetch, thread: int, link: Link) -> Callable[[Any], Any]:
    @wraps(link.below)
    @skipped_by_dynamo
    def timed(loader: Any) -> Any:
        fetched = link.call
        if fetched is None or fetch.began is not None or get_ident() != thread:
            return link.below(loader)
        try:
            began = clock.time.perf_counter()
        except ours():
            began = None
        try:
            fetch.began = began
            return link.below(loader)
        finally:  # the call that finds the loader empty stops its workers
            fetch.began = None
            try:
                if began is not None:
                    fetched(clock.time.perf_counter() - began)
            except ours():
                pass

    return timed
