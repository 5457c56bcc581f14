"""Where the batches of a run of eight steps raise errors. jobs/errors.py runs each case, and a test checks it."""

from typing import NamedTuple

AFTER_BACKWARD, AFTER_UPDATE = "after backward", "after the update"


class Case(NamedTuple):
    batches_per_step: int
    moment: str
    errors: list[tuple[int, int]]  # the rank and the batch of each


ERRORS = {
    "on rank 1": Case(1, AFTER_UPDATE, [(1, 4)]),
    "on rank 0": Case(1, AFTER_UPDATE, [(0, 4)]),
    "before the update": Case(1, AFTER_BACKWARD, [(1, 3)]),
    "first and last": Case(1, AFTER_BACKWARD, [(0, 0), (1, 7)]),
    "several": Case(1, AFTER_BACKWARD, [(0, 1), (0, 2), (0, 3), (1, 5), (0, 6)]),
    "on both at once": Case(1, AFTER_BACKWARD, [(0, 3), (1, 3)]),
    "in every step": Case(1, AFTER_UPDATE, [(1, batch) for batch in range(8)]),
    "last micro-batch, updated": Case(3, AFTER_UPDATE, [(0, 8), (1, 14)]),
    "last micro-batch": Case(3, AFTER_BACKWARD, [(0, 8), (1, 14)]),
    "other micro-batches": Case(3, AFTER_BACKWARD, [(0, 6), (1, 10), (1, 15), (1, 16)]),
    "a whole step": Case(3, AFTER_BACKWARD, [(0, 9), (0, 10), (0, 11)]),
    "end of the first step": Case(3, AFTER_BACKWARD, [(1, 2)]),
    "start of the first step": Case(2, AFTER_BACKWARD, [(1, 0)]),
    "middle of the first step": Case(4, AFTER_BACKWARD, [(0, 1)]),
}
