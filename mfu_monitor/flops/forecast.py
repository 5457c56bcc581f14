"""Lets listening stop on a GPU whose batches change in a way that cheaper witnesses show, as with dynamic padding.

A batch that is listened to has an exact count. While the autograd graph keeps its size, each is a sample of

    count = a polynomial of the batch's sizes + a x the bytes that it asked of the allocator

Once that has foretold enough batches in a row, it stands in for listening. A batch whose sizes lie beyond the samples
is listened to again. One whose bytes do, or whose graph differs, shows that only afterwards. It gets an estimate and
ends the trust.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from mfu_monitor.flops.cache import Shape
from mfu_monitor.flops.count import Count

FORETOLD = 12  # batches in a row
_MORE_AFTER_A_SURPRISE = 8  # times as many
_MAX_SAMPLES = 64
_MAX_VARIABLES = 3  # sizes that vary apart from each other
_WITHIN = 0.001  # of the count
_NOISE = 0.0025  # of the bytes, for the scalars of logging. Twice this gives the most leverage
_MOST_LEVERAGE = 4.0  # a batch that is like the samples has 1 at most


class _Sample(NamedTuple):
    dims: tuple[int, ...]
    readings: tuple[float, float]  # bytes, and 1 if the optimizer's bytes are among them
    heard: Count


class _Model:
    def __init__(self, samples: list[_Sample], attention: str) -> None:
        sizes = np.array([sample.dims for sample in samples], dtype=float).reshape(len(samples), -1)
        first_seen: dict[bytes, int] = {}
        twins = [first_seen.setdefault(column.tobytes(), i) for i, column in enumerate(sizes.T)]
        self._latest = samples[-1]
        self._twins = {i: twin for i, twin in enumerate(twins) if np.ptp(sizes[:, i])}
        self._variables = sorted(set(self._twins.values()))[:_MAX_VARIABLES]
        self._powers = np.array([*itertools.product(range(3), repeat=len(self._variables))])
        self._largest = sizes.max(axis=0)[self._variables]
        self._most = np.maximum(np.max([sample.readings for sample in samples], axis=0), 1)
        self._parts = list({part for sample in samples for part in sample.heard.parts})
        # The other convention's parts may rest on masks that were not read, and need not fit.
        self._own = np.array([convention == attention for convention, _, _ in self._parts], dtype=bool)
        values = np.array([[s.heard.parts.get(part, 0.0) for part in self._parts] for s in samples])
        by_sizes = (sizes[:, None, self._variables] / self._largest) ** self._powers
        by_sizes = by_sizes.prod(axis=2)
        by_all = np.hstack([by_sizes, np.array([sample.readings for sample in samples]) / self._most])
        self._size_spread = _inverse_spread(by_sizes)
        self._all_spread = _inverse_spread(by_all)
        self._size_weights = _fit(by_sizes, values)
        sizes_tell = np.isclose(by_sizes @ self._size_weights, values, rtol=1e-4)[:, self._own].all()
        # One odd sample can fit any weight of the bytes, so each half of the samples must find it alone.
        halves = zip(np.array_split(by_all, 2), np.array_split(values, 2), strict=True)
        self._all_weights = [] if sizes_tell else [_fit(*half) for half in halves]
        self._terms: dict[tuple[int, ...], np.ndarray | None] = {}
        self._counts: dict[tuple[int, ...], Count] = {}  # by the sizes alone

    def terms(self, dims: tuple[int, ...]) -> np.ndarray | None:
        """Returns the polynomial's terms at these sizes, or None if the samples say nothing of them."""
        if dims not in self._terms:
            expected = (
                dims[self._twins[i]] if i in self._twins else n for i, n in enumerate(self._latest.dims)
            )
            terms = ((np.array(dims)[self._variables] / self._largest) ** self._powers).prod(axis=1)
            is_like = tuple(expected) == dims and terms @ self._size_spread @ terms <= 1
            if len(self._terms) > _MAX_SAMPLES**2:
                self._terms.clear()
                self._counts.clear()
            self._terms[dims] = terms if is_like else None
        return self._terms[dims]

    def count(self, dims: tuple[int, ...], terms: np.ndarray, readings: tuple[float, ...] | None) -> Count:
        is_like = False
        if readings:
            all_terms = np.concatenate([terms, readings / self._most])
            is_like = all_terms @ self._all_spread @ all_terms <= _MOST_LEVERAGE
            if is_like and self._all_weights:
                earlier, later = (all_terms @ weights for weights in self._all_weights)
                if is_like := np.abs(later - earlier)[self._own].sum() <= _WITHIN * later[self._own].sum():
                    return self._count_of(later)
        if dims not in self._counts:
            self._counts[dims] = self._count_of(terms @ self._size_weights)
        # Unusual bytes may be anyone's, so an estimate is the usual work of these sizes.
        return self._counts[dims] if is_like else dataclasses.replace(self._counts[dims], estimated=True)

    def _count_of(self, values: np.ndarray) -> Count:
        parts = zip(self._parts, values.round().tolist(), strict=True)
        return dataclasses.replace(self._latest.heard, parts={part: n for part, n in parts if n > 0})


def _fit(terms: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.linalg.lstsq(terms, values, rcond=1e-10)[0]


def _inverse_spread(terms: np.ndarray) -> np.ndarray:
    """For x' S x, the leverage of a batch: how far it lies from the samples, by how far they lie from each other."""
    return np.linalg.inv(terms.T @ terms + _NOISE**2 * np.eye(terms.shape[1]))


class Forecast:
    """`requested` gives the allocator's sum of bytes. Without one, as on a CPU, every batch is listened to."""

    def __init__(self, requested: Callable[[], int] | None, attention: str) -> None:
        self._requested = requested
        self._attention = attention
        self._kind: Hashable = None
        self._nodes = 0  # in each sample's autograd graph
        self._samples: deque[_Sample] = deque(maxlen=_MAX_SAMPLES)
        self._model: _Model | None = None
        self._foretold = 0
        self._needed = FORETOLD
        self._bytes = 0  # as the batch began. What a loader allocates before that may be for other batches
        self._is_mixed = False  # something else has allocated since
        self._dims: tuple[int, ...] = ()
        self._terms: np.ndarray | None = None

    def covers(self, shape: Shape) -> bool:
        """Call this as a batch begins. Returns whether it need not be listened to."""
        if self._requested is None:
            return False
        if shape.kind != self._kind:
            self._kind = shape.kind
            self._start_over()
        self._bytes, self._is_mixed = self._requested(), False
        self._dims = shape.dims
        self._terms = self._model.terms(shape.dims) if self._model else None
        return self._foretold >= self._needed and self._terms is not None

    def count(self, nodes: int, updated: bool) -> Count | None:
        """Returns the count of a batch for which `covers` was true."""
        count = self._foretell(self._read(updated) if nodes == self._nodes and not self._is_mixed else None)
        if count is None or count.estimated:
            self.doubt(surprised=True)
        return count

    def learn(self, nodes: int, updated: bool, count: Count) -> None:
        """Takes the count of a batch that was listened to as a sample."""
        if self._requested is None or self._is_mixed:
            return
        if nodes != self._nodes:
            self._nodes = nodes
            self._start_over()
        readings = self._read(updated)
        foretold = self._foretell(readings)
        if foretold and not foretold.estimated:
            misses = (
                foretold.total(self._attention) - count.total(self._attention),
                foretold.full_with_recomputation() - count.full_with_recomputation(),
            )
            is_right = max(map(abs, misses)) <= _WITHIN * count.total(self._attention)
            self._foretold = self._foretold + 1 if is_right else 0
        self._samples.append(_Sample(self._dims, readings, count))
        self._model = _Model(list(self._samples), self._attention)

    def doubt(self, *, surprised: bool = False) -> None:
        """Call this after a batch that gave no sample. Those that follow are listened to for a while."""
        self._foretold = 0
        if surprised:
            self._needed *= _MORE_AFTER_A_SURPRISE

    def forget_allocations(self) -> None:
        """Something other than a batch has run, or is about to."""
        self._is_mixed = True

    def _start_over(self) -> None:
        self._samples.clear()
        self._model = None
        self._foretold = 0

    def _read(self, updated: bool) -> tuple[float, float]:
        return self._requested() - self._bytes if self._requested else 0, float(updated)

    def _foretell(self, readings: tuple[float, ...] | None) -> Count | None:
        if self._model is None or self._terms is None:
            return None
        return self._model.count(self._dims, self._terms, readings)
