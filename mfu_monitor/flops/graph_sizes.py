"""Tells batches of one shape apart by the size of their autograd graph, which costs nothing to read."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from mfu_monitor.flops.count import Count
from mfu_monitor.flops.fit import Dims

MAX_SHAPES = 512
_LABEL = "an average of the watched batches with the same autograd graph, as work differs at equal shapes"
_MAX_PREDICTIONS = 8


def put(table: dict[Any, Any], key: Any, value: Any, limit: int = MAX_SHAPES) -> None:
    """The oldest entry makes room."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


class GraphSizes:
    def __init__(self) -> None:
        self.due = -1  # the batch at which a rare graph, such as a lazy regulariser's, should come again
        self._usual: dict[Dims, int] = {}
        self._counts: dict[tuple[Dims, int], Count | None] = {}  # None: the graph does not settle the work
        self._last_seen: dict[tuple[Dims, int], int] = {}
        self._predictions = 0

    def is_usual(self, dims: Dims, nodes: int) -> bool:
        usual = self._usual.get(dims)
        # A graph that was watched is the usual one, even if a rare step was the first to go unwatched.
        if usual is None or (
            usual != nodes and (dims, nodes) in self._counts and (dims, usual) not in self._counts
        ):
            put(self._usual, dims, nodes)
            return True
        return usual == nodes

    def forget_usual(self) -> None:
        self._usual.clear()

    def count_for(self, dims: Dims, nodes: int) -> Count | None:
        return self._counts.get((dims, nodes))

    def learn(self, dims: Dims, nodes: int, count: Count, agree: Callable[[Count, Count], bool]) -> None:
        before = self._counts.get((dims, nodes), count)
        labelled = dataclasses.replace(count, label=_LABEL)
        put(self._counts, (dims, nodes), labelled if before and agree(before, count) else None)

    def expect_again(self, dims: Dims, nodes: int, batch: int) -> None:
        last = self._last_seen.get((dims, nodes))
        put(self._last_seen, (dims, nodes), batch)
        if (
            last is not None
            and batch - last > 1
            and self.due < batch
            and self._predictions < _MAX_PREDICTIONS
        ):
            self.due = 2 * batch - last
            self._predictions += 1
