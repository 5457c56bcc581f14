"""Tells from the batches that a step returns whether its data has run out, or only loses a few samples."""

from __future__ import annotations

import math
from collections.abc import Callable


class DataEnd:
    """`rows` is the number of samples in the data, once that is known.

    Args:
        samples_at: Runs one step of a size, and gives the samples in its batch.
    """

    def __init__(self, samples_at: Callable[[int], float]) -> None:
        self.rows = math.inf
        self._samples_at = samples_at
        self._earlier: set[float] = set()

    def passed(self, size: int, counts: set[float]) -> bool:
        """Whether this size is beyond the data, given the numbers of samples in its batches."""
        other_counts = self._earlier - counts
        self._earlier |= counts
        # A count that never changes with the size is some other dimension. One that varies has lost samples.
        if len(counts) != 1 or not other_counts:
            return False
        (count,) = counts
        # Where samples are dropped, a batch of `count` falls short too, unless the only one was the last.
        if 1 < count < size - 1 and self._samples_at(int(count)) == count:
            self.rows = count
        return size > self.rows
