"""Rows that wait for a place in a wandb run. Where places are too few, neighbours are joined."""

from __future__ import annotations

from collections import deque
from functools import reduce

from mfu_monitor.core.rows import join
from mfu_monitor.schema.records import Row

MAX_ROWS = 1024
MAX_LAG_S = 30.0  # of step time


class Backlog:
    def __init__(self) -> None:
        self._rows: deque[Row] = deque()
        self._width = 1  # the steps that a row is filled up to
        self.seconds = 0.0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Row) -> None:
        self.seconds += row.work.seconds
        self._append(row)
        if len(self._rows) > MAX_ROWS:
            rows, self._rows = self._rows, deque()
            self._width = -(-2 * sum(row.steps for row in rows) // MAX_ROWS)
            for row in rows:
                self._append(row)

    def _append(self, row: Row) -> None:
        if self._rows and self._rows[-1].steps < self._width:
            row = join(self._rows.pop(), row)
        self._rows.append(row)

    def take(self, places: int) -> list[Row]:
        """Takes the oldest rows, for at most that many places. They also cover whatever lags too far behind."""
        taken: list[Row] = []
        while self._rows and places > 0 and (len(taken) < places or self.seconds > MAX_LAG_S):
            taken.append(self._rows.popleft())
            self.seconds -= taken[-1].work.seconds
            self._width = 1
        count, groups = len(taken), min(len(taken), places)
        return [reduce(join, taken[i * count // groups : (i + 1) * count // groups]) for i in range(groups)]
