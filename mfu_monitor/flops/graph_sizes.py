"""Tells batches of one shape apart by the size of their autograd graph, which costs nothing to read."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from mfu_monitor.flops.count import Count, LabelKind
from mfu_monitor.flops.fit import Dims

MAX_SHAPES = 512
_LABEL = "an average of the watched batches with the same autograd graph, as work differs at equal shapes"
_MAX_PREDICTIONS = 8  # batches that are watched because a rare graph is expected again
_MAX_PREDICTIONS_EACH = 2  # of those, for one size of graph
_VOTERS = 8  # shapes that decide whether one size of graph is common to all
_MAJORITY = 5


def put(table: dict[Any, Any], key: Any, value: Any, limit: int = MAX_SHAPES) -> None:
    """Adds an entry to a table of limited size. The oldest entry makes room."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class GraphSizes:
    """Remembers each shape's usual number of autograd nodes, and the count that was watched with each number.

    `typical` gives the count that a shape has when its graph is not known.
    """

    def __init__(self, typical: Callable[[Dims], Count | None]) -> None:
        self.due = -1  # the batch at which a rare graph, such as a lazy regulariser's, should come again
        self._typical = typical
        self._usual: dict[Dims, int] = {}
        self._common: int | None = None
        self._counts: dict[tuple[Dims, int], Count | None] = {}  # None: the graph does not settle the work
        self._scaled: dict[tuple[Dims, int], Count | None] = {}
        self._last_seen: dict[int, int] = {}
        self._predictions: Counter[int] = Counter()

    def usual(self, dims: Dims) -> int | None:
        return self._usual.get(dims)

    def is_uncommon(self, nodes: int) -> bool:
        return self._common not in (None, nodes)

    def is_usual(self, dims: Dims, nodes: int) -> bool:
        usual = self._usual.get(dims)
        if usual == nodes:
            return True
        if usual is None and self.is_uncommon(nodes):
            return False
        # A graph that was watched is the usual one, even if a rare step was the first to go unwatched.
        if usual is None or ((dims, nodes) in self._counts and (dims, usual) not in self._counts):
            put(self._usual, dims, nodes)
            if self._common is None and len(self._usual) == _VOTERS:
                self._vote()
            return True
        return False

    def _vote(self) -> None:
        [(nodes, shapes)] = Counter(self._usual.values()).most_common(1)
        if shapes >= _MAJORITY:
            self._common = nodes
            self._usual = {dims: usual for dims, usual in self._usual.items() if usual == nodes}

    def forget_usual(self) -> None:
        self._usual.clear()
        self._common = None

    def count_for(self, dims: Dims, nodes: int) -> Count | None:
        key = dims, nodes
        if key in self._counts:
            return self._counts[key]
        if key not in self._scaled:
            put(self._scaled, key, self._from_nearest(dims, nodes))
        return self._scaled[key]

    def _from_nearest(self, dims: Dims, nodes: int) -> Count | None:
        """The count of the nearest shape that was watched with this graph, in proportion."""
        watched = {shape: count for (shape, size), count in self._counts.items() if size == nodes}
        if not watched or not all(watched.values()):
            return None
        nearest = min(watched, key=lambda shape: math.dist(shape, dims))
        count = watched[nearest]
        here, there = self._typical(dims), self._typical(nearest)
        if not (count and here and there and there.total("full")):
            return None
        ratio = here.total("full") / there.total("full")
        return dataclasses.replace(count, parts={part: flops * ratio for part, flops in count.parts.items()})

    def learn(self, dims: Dims, nodes: int, count: Count, agree: Callable[[Count, Count], bool]) -> None:
        before = self._counts.get((dims, nodes), count)
        labelled = dataclasses.replace(count, label=_LABEL, label_kind=LabelKind.AVERAGE)
        put(self._counts, (dims, nodes), labelled if before and agree(before, count) else None)
        self._scaled.clear()

    def expect_again(self, nodes: int, batch: int) -> None:
        last = self._last_seen.get(nodes)
        put(self._last_seen, nodes, batch)
        if (
            last is not None
            and batch - last > 1
            and self.due < batch
            and self._predictions.total() < _MAX_PREDICTIONS
            and self._predictions[nodes] < _MAX_PREDICTIONS_EACH
        ):
            self.due = 2 * batch - last
            self._predictions[nodes] += 1
