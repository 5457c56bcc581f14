"""Tells evaluation from the other forward passes that no backward pass runs through.

A teacher, a frozen encoder and a reference model look like evaluation, and are a part of the step. Three things differ:

    mode    for evaluation, a script usually takes the trained model out of the mode that it trains in
    habit   a step makes the same calls as the steps before it, and evaluation comes now and then
    data    a step's passes often get the same tensor, and evaluation gets others

Only the first is known in advance. So other calls open a batch, which is given up when it turns out to be unusual.
"""

from __future__ import annotations

from collections import Counter, deque
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

from torch import Tensor

from mfu_monitor import batches

_FEW = 2  # calls of one module in a batch, as for a preference pair. More of them are a loop
_MOST_CALLS = 5000  # after so many with no backward pass, the script is doing something else
_WATCHED_IN_VAIN = 3  # times, before a batch that begins like those is no longer watched


class Callee(NamedTuple):
    identity: int  # of the module, or of the compiled function's code
    is_trained: bool
    has_gradients: bool

    @property
    def trains(self) -> bool:
        return self.is_trained and self.has_gradients


class Verdict(Enum):
    CONTINUES = auto()  # the open batch
    BEGINS = auto()  # a batch. One that is open was evaluation
    EVALUATES = auto()  # and so did any open batch


class Passes:
    def __init__(self) -> None:
        self.opener: Callee | None = None  # the first call of the open batch
        self.has_trained = False
        self._opener_modes: tuple[bool, ...] = ()
        self._calls: Counter[Callee] = Counter()  # of the open batch
        self._data = batches.SeenRows()  # that those without gradients were given
        self._trains = False  # one of them does
        self._has_fetched = False  # since it opened
        self._is_evaluating = False
        self._since_backward: Counter[Callee] = Counter()
        # The most calls between two backward passes, in this step and in each of the last two.
        self._in_step: Counter[Callee] = Counter()
        self._habits: deque[Counter[Callee]] = deque(maxlen=2)
        self._training_modes: set[tuple[bool, ...]] = set()
        self._training_openers: set[Callee] = set()
        self._given_up: Counter[tuple[Any, ...]] = Counter()

    def see_call(self, callee: Callee, data: Any, modes: tuple[bool, ...], *, generates: bool) -> Verdict:
        self._since_backward[callee] += 1
        is_off = not all(modes) and modes not in self._training_modes
        if is_off and not callee.has_gradients and self._is_announced(callee, generates):
            self._give_up()
            self._is_evaluating = True
            return Verdict.EVALUATES
        verdict = Verdict.CONTINUES
        if self.opener is None or self._was_evaluation(callee, data, modes):
            self._give_up()
            self.opener, self._opener_modes = callee, modes
            verdict = Verdict.BEGINS
        self._is_evaluating = False
        self._calls[callee] += 1
        self._trains |= callee.trains
        if not self._trains and (tensor := _first_tensor(data)) is not None:
            self._data.add(tensor)
        return verdict

    def _is_announced(self, callee: Callee, generates: bool) -> bool:
        """For a call without gradients while the model is out of its training mode."""
        if self._trains:  # it may give the target for a loss, unless the training pass was never followed up
            return self._calls[callee] >= max(self._usual(callee), _FEW)
        if generates and self._habits and self._usual(callee):  # a rollout
            return False
        # A model that was loaded in eval mode may be trained in it, so at first a teacher proves nothing.
        return self.has_trained or self._is_evaluating or callee.is_trained

    def _was_evaluation(self, callee: Callee, data: Any, modes: tuple[bool, ...]) -> bool:
        """Whether the open batch is no part of the one that this call belongs to."""
        if self._calls.total() > _MOST_CALLS:
            return True
        was_off = not all(self._opener_modes) and self._opener_modes not in self._training_modes
        has_moved_on = self._has_fetched or (was_off and modes != self._opener_modes)
        if self._trains:  # a recurrent cell, too, is called again and again
            usual = self._usual(callee) if self._habits else 1 if has_moved_on else inf
            return (has_moved_on or was_off) and self._calls[callee] >= max(usual, 1)
        if not (callee.trains or callee == self.opener or callee in self._training_openers):
            return False
        if has_moved_on and not self._habits:
            return True
        counts = self._calls + Counter([] if callee.trains else [callee])
        counts |= Counter({each: self._since_backward[each] for each in counts if each.is_trained})
        if all(count <= self._usual(each) for each, count in counts.items()):
            return False
        tensor = _first_tensor(data)
        return tensor is None or not self._data.has(tensor)

    def _usual(self, callee: Callee) -> float:
        if not self._habits:
            return _FEW if callee.is_trained else inf
        count = min(habit[callee] for habit in self._habits)
        return (
            inf if count > _FEW and callee.is_trained and not callee.has_gradients else count
        )  # as it decodes

    @property
    def is_promising(self) -> bool:
        """Whether the open batch begins in a way that has not been evaluation again and again."""
        is_known = self.opener in self._training_openers and self._opener_modes in self._training_modes
        return is_known or self._given_up[self.opener, self._opener_modes] < _WATCHED_IN_VAIN

    def see_fetch(self) -> None:
        self._has_fetched = True

    def see_backward(self, modes: tuple[bool, ...]) -> None:
        """The open batch was training, and has ended."""
        self.has_trained = True
        self._training_modes.add(modes)
        if self.opener:
            self._training_openers.add(self.opener)
        self._in_step |= self._since_backward
        self._since_backward.clear()
        self._close()

    def see_step(self) -> None:
        self._habits.append(self._in_step)
        self._in_step = Counter()

    def _give_up(self) -> None:
        if self.opener:
            self._given_up[self.opener, self._opener_modes] += 1
        self._close()

    def _close(self) -> None:
        self.opener = None
        self._calls.clear()
        self._data.clear()
        self._trains = self._has_fetched = False


def _first_tensor(data: Any) -> Tensor | None:
    _, arrays = batches.inspect(data)
    return next((array for array in arrays if isinstance(array, Tensor)), None)
