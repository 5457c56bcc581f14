"""Notices that a GPU's steps do not change, so that listening can stop, and notices when they change again.

Listening costs the host tens of microseconds a product, which a step that the host limits would pay in full. Three
cheaper witnesses stand in for it: the batch's shapes, the size of its autograd graph, and the bytes that it asks of the
allocator, which are the same to the byte for equal steps. A CPU has no such allocator, and is always listened to.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from torch import is_grad_enabled, nn

from mfu_monitor.batches import signature_of
from mfu_monitor.torch_compat import freezing
from mfu_monitor.torch_compat.autograd import next_node_number

ALIKE_STEPS = 10  # in a row, before listening stops
_MORE_AFTER_A_SURPRISE = 8  # times as many, so that work which changes now and then is always listened to
_RARE = 500  # repeats. A surprise after so many, as at an epoch's end, is not worth listening for
# Reading the allocator takes 30 us, so quick steps share a reading. They are never more than this share of all so far.
_CHECK_EVERY_S, _MOST_UNCHECKED = 0.05, 0.02
_TOLERANCE = 0.005  # of a step's bytes, for the scalars of logging


class Outcome(NamedTuple):
    """All that was made of a batch that was listened to. Batches are alike only if this is equal."""

    nodes: int  # in its autograd graph
    parts: Mapping[Any, float]
    missing: tuple[str, ...]
    sizes: str


class _Reading(NamedTuple):
    """The allocator's sum, with how far the run had come when it was read."""

    requested: int
    steps: int
    repeats: int  # the streak's length


class Streak:
    def __init__(self, model: nn.Module, requested: Callable[[], int] | None) -> None:
        self.first_node = 0  # the number of the latest batch's first autograd node
        self.nodes = -1  # in the graph of each batch, while there is a streak
        self.check_at = inf  # the time from which the end of a step should call `check`
        self._model = model
        self._model_dict = vars(model)
        self._requested = requested
        self._signature: list[Any] | None = None
        self._length = self._limit = 0
        self._needed = ALIKE_STEPS
        self._calm = 0  # repeats since the last surprise
        self._alike_steps = 0
        self._outcome: Outcome | None = None  # of the latest batch that was listened to
        self._batches = 0  # since the allocator was read, without those of a streak
        self._read: _Reading | None = None
        self._unchecked_after: int | None = None  # steps, if a surprise came before the next check
        self._read_at = 0.0
        self._checked_s = 0.0  # of steps
        self._usual = (0, 0)  # the batches and bytes of a step
        self._proven: tuple[Any, ...] | None = None  # those and the outcome, of the latest streak

    def continues(self, batch: Any) -> bool:
        """Call this as each batch begins."""
        self.first_node = next_node_number()
        if self._requested is None:
            return False
        has_own_count = self._model_dict.get("flops_per_batch") is not None
        signature = signature_of(batch)
        signature += freezing.changes, self._model.training, is_grad_enabled(), has_own_count
        if signature != self._signature:
            self._signature = signature
            self._outcome = None
        elif self._length < self._limit:
            self._length += 1
            return True
        return False

    def note(self, outcome: Outcome | None) -> None:
        """Call this after a batch that was listened to, with None if it may not be repeated."""
        self._batches += 1
        if outcome is None or outcome != self._outcome or self._requested is None:
            self._alike_steps = 0
            self._read = None
            self.check_at = inf if self._unchecked_after is None else -inf
        else:
            self.check_at = -inf
        self._outcome = outcome

    def check(self, steps: int, time: float) -> int:
        """Reads the allocator after `steps` steps. Returns how many of the latest a streak wrongly took for repeats."""
        if self._requested is None:
            return 0
        if self._unchecked_after is not None:
            checked, self._unchecked_after = self._unchecked_after, None
            return steps - checked
        before, self._read = self._read, _Reading(self._requested(), steps, self._length)
        batches, self._batches = self._batches, 0
        if before is not None:
            self._checked_s += time - self._read_at
        self._read_at = time
        if self.nodes >= 0:
            self.check_at = time + min(_CHECK_EVERY_S, _MOST_UNCHECKED * self._checked_s)
        if before is None:
            return 0
        grown = self._read.requested - before.requested
        new_steps = steps - before.steps
        repeats = self._length - before.repeats
        usual_batches, usual = self._usual
        is_usual = abs(grown - new_steps * usual) <= _TOLERANCE * usual
        if self.nodes >= 0:  # an epoch's last step may have fewer batches, and tells nothing
            return new_steps if repeats == new_steps * usual_batches and not is_usual else 0
        self._alike_steps = self._alike_steps + 1 if is_usual and batches == usual_batches and grown else 0
        self._usual = batches, grown
        return 0

    def start(self, limit: int) -> bool:
        """If enough steps were alike, up to `limit` batches may repeat the latest one."""
        if self.nodes >= 0 or not (limit and self._outcome):
            return False
        # After a re-check or an epoch's short batch, the streak before it only has to be recognised.
        if self._alike_steps < (1 if (self._usual, self._outcome) == self._proven else self._needed):
            return False
        self._proven = self._usual, self._outcome
        self.nodes = self._outcome.nodes
        self._limit = limit
        return True

    def forget_allocations(self) -> None:
        """Something other than a step has run, or is about to."""
        self._read = None

    def end(self, *, surprised: bool = False) -> int:
        """Returns how many repeats there were."""
        length = self._length
        if self.nodes >= 0:
            self._length = self._limit = 0
            self.nodes = -1
            if surprised and self._read and self._read.repeats < length:
                self._unchecked_after = self._read.steps
            self.note(None)
            self._calm += length
            if surprised:
                if self._calm < _RARE:
                    self._needed *= _MORE_AFTER_A_SURPRISE
                self._calm = 0
                self._proven = None
        return length
