"""Keeps a rank's steps in line with the others' after one of its batches has raised an error.

Rank 0 adds up every rank's nth step. A rank whose error cost it an update does not see that step end, so it
would join two steps and stay one behind for good. Here such a double step is cut in two, without asking
the other ranks. That rests on the usual length of a step, so rank 0 checks the result: see `in_line`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mfu_monitor.core.protocols import Batch


class StepCutter:
    """Groups a rank's batches into the steps that the other ranks had."""

    def __init__(self) -> None:
        self._usual = 0  # the most batches in a step without an error
        self._held: list[tuple[list[Batch], bool]] = []  # each with whether its last batch communicated

    def add(self, batches: list[Batch], collectives: int) -> list[list[Batch]]:
        """Takes the batches between two updates, and the collectives by now. Returns the steps that are known."""
        self._held.append((batches, collectives > batches[-1].position.collectives))
        if not any(batch.failed for batch in batches):
            self._usual = max(self._usual, len(batches))
        elif not self._usual and len(self._held) == 1:
            return []  # the second step will show how long a step is
        return self.flush()

    def flush(self) -> list[list[Batch]]:
        held, self._held = self._held, []
        usual = self._usual or min((len(batches) for batches, _ in held), default=0)
        return [step for batches, communicates in held for step in _cut(batches, usual, communicates)]


def _cut(batches: list[Batch], usual: int, communicates: bool) -> list[list[Batch]]:
    steps = []
    while end := _lost_end(batches, usual, communicates):
        steps.append(batches[:end])
        batches = batches[end:]
    return [*steps, batches]


def _lost_end(batches: Sequence[Batch], usual: int, communicates: bool) -> int:
    """Returns the number of batches up to a failed one that ended a step on the other ranks, or 0."""
    guess = 0
    for end, (batch, following) in enumerate(pairwise(batches), start=1):
        # If it failed before the step's collectives, the other ranks waited, and share a step with the next batch.
        waited_for = communicates and following.position.collectives == batch.position.collectives
        if batch.failed and not waited_for:
            if batch.accumulating is False:
                return end
            if batch.accumulating is None and end <= usual < len(batches):
                guess = end
    return guess


def in_line(
    collectives: np.ndarray, batches: np.ndarray, errors: np.ndarray, earlier_collectives: float
) -> bool:
    """Returns whether the ranks' last batches of a step were at one point of the job, by their `Position`s."""
    if not errors.any():  # ranks may differ for good reasons, which only an error puts in doubt
        return True
    # A rank may have repeated a batch, so batches are compared only in a step without collectives.
    return not np.ptp(collectives) and (collectives[0] > earlier_collectives or not np.ptp(batches))
