"""Tells evaluation from the other forward passes that no backward pass runs through.

A teacher, a frozen encoder and a reference model look like evaluation, and are a part of the step. Four things differ:

    mode    for evaluation, a script usually takes the trained model out of the mode that it trains in
    place   a step's passes come between its fetch and its backward pass, and evaluation fetches for itself
    habit   a step makes the same calls as the steps before it, and evaluation comes now and then
    data    a step's passes often get the same tensor, and evaluation gets others

Only the first is known in advance. So other calls open a batch, which is given up when it turns out to be unusual.
"""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

from torch import Tensor

from mfu_monitor import batches
from mfu_monitor.torch_compat.autograd import next_node_number

Modes = tuple[bool, ...]  # whether each trained model is in training mode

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


@dataclass(slots=True)
class _Open:
    """The calls of a batch that no backward pass has followed yet."""

    opener: Callee
    modes: Modes
    first_node: int
    follows_fetch: bool
    calls: dict[Callee, int] = field(default_factory=dict)
    data: batches.SeenRows | None = None  # that the calls before its training pass were given
    trains: bool = False  # one of its calls does
    trainer: Callee | None = None  # the first such
    has_fetched: bool = False
    is_step_work: bool = False  # it has made a rollout, or taken a gradient as an adversary does


class Passes:
    def __init__(self) -> None:
        self.has_trained = False
        self._training_openers: set[Callee] = set()
        self._trainers: set[Callee | None] = set()
        self._open: _Open | None = None
        self._is_evaluating = False
        self.has_fetched = False  # since the latest call or backward pass
        self._since_backward: Counter[Callee] = Counter()
        # The most calls between two backward passes, in this step and in each of the last two.
        self._in_step: dict[Callee, int] = {}
        self._habits: deque[dict[Callee, int]] = deque(maxlen=2)
        self._training_modes: set[Modes] = set()
        self._given_up: Counter[tuple[Callee, Modes]] = Counter()

    def see_call(self, callee: Callee, data: Any, modes: Modes, *, generates: bool) -> Verdict:
        """`generates` says that the call comes from a `generate` method."""
        follows_fetch, self.has_fetched = self.has_fetched, False
        batch = self._open
        if batch and batch.trains:  # a compiled function may have switched gradients off inside
            batch.trains = next_node_number() != batch.first_node
        self._since_backward[callee] += 1
        is_rollout = generates and bool(self._habits) and self._usual(callee) > 0
        if not (callee.has_gradients or is_rollout) and self._is_off(modes) and self._is_announced(callee):
            self._give_up()
            self._is_evaluating = True
            return Verdict.EVALUATES
        self._is_evaluating = False
        verdict = Verdict.CONTINUES
        if batch is None or self._was_evaluation(batch, callee, data, modes):
            self._give_up()
            batch = self._open = _Open(callee, modes, next_node_number(), follows_fetch)
            verdict = Verdict.BEGINS
        batch.calls[callee] = batch.calls.get(callee, 0) + 1
        if callee.trains and not batch.trains:
            batch.trains, batch.trainer = True, callee
        batch.is_step_work |= is_rollout
        if not batch.trains and (tensor := first_tensor(data)) is not None:
            batch.data = batch.data or batches.SeenRows()
            batch.data.add(tensor)
        return verdict

    def _is_off(self, modes: Modes) -> bool:
        return modes not in self._training_modes and not all(modes)

    def _is_announced(self, callee: Callee) -> bool:
        """Whether a call without gradients, while the model is out of its training mode, is surely evaluation."""
        batch = self._open
        if batch and (batch.trains or batch.is_step_work):  # it may make a target, or score the rollout
            return batch.calls.get(callee, 0) >= max(self._usual(callee), _FEW)
        # A model that was loaded in eval mode may be trained in it, so at first a teacher proves nothing.
        return self.has_trained or self._is_evaluating or callee.is_trained

    def _was_evaluation(self, batch: _Open, callee: Callee, data: Any, modes: Modes) -> bool:
        """Whether the open batch is no part of the one that this call belongs to."""
        was_off = self._is_off(batch.modes) and not batch.is_step_work
        if (was_off and modes != batch.modes) or sum(batch.calls.values()) > _MOST_CALLS:
            return True
        if batch.trains:  # a recurrent cell, too, is called again and again
            usual = self._usual(callee) if self._habits else 1 if batch.has_fetched else inf
            return (batch.has_fetched or was_off) and batch.calls.get(callee, 0) >= max(usual, 1)
        if not (callee.trains or callee == batch.opener or callee in self._training_openers):
            return False
        if batch.has_fetched and not self._habits:
            return True
        counts = Counter(batch.calls)
        if not callee.trains:
            counts[callee] += 1
        # The last of the trained model's many calls is no less a part of them.
        counts |= Counter({each: self._since_backward[each] for each in batch.calls if each.is_trained})
        is_in_place = batch.follows_fetch or batch.opener in self._training_openers
        is_repeat = not callee.trains and callee in batch.calls
        allowed = _FEW if is_in_place and not (batch.has_fetched or is_repeat) else 0
        if all(count <= max(self._usual(each), allowed) for each, count in counts.items()):
            return False
        tensor = first_tensor(data)
        return tensor is None or not (batch.data and batch.data.has(tensor))

    def _usual(self, callee: Callee) -> float:
        if not self._habits:
            return _FEW if callee.is_trained else inf
        count = min(habit.get(callee, 0) for habit in self._habits)
        decodes = count > _FEW and callee.is_trained and not callee.has_gradients  # for any number of tokens
        return inf if decodes else count

    def is_helper(self, function: Callee, data: dict[Any, Any], modes: Modes) -> bool:
        """Whether a compiled function comes after a backward pass only to clip the gradients or to apply them."""
        batch = self._open
        is_trainer = function in self._trainers or (batch is not None and batch.trainer == function)
        is_opener = function in self._training_openers or (batch is not None and batch.opener == function)
        is_teacher = is_opener and any(isinstance(value, Tensor) for value in data.values())
        return not (is_trainer or is_teacher or (self.has_trained and self._is_off(modes)))

    @property
    def trains(self) -> bool:
        """Whether the open batch has had a training pass."""
        batch = self._open
        return batch is not None and batch.trains and next_node_number() != batch.first_node

    @property
    def is_promising(self) -> bool:
        """Whether the open batch begins in a way that has not been evaluation again and again."""
        batch = self._open
        if batch is None or (batch.opener in self._training_openers and batch.modes in self._training_modes):
            return True
        return self._given_up[batch.opener, batch.modes] < _WATCHED_IN_VAIN

    def see_fetch(self) -> None:
        self.has_fetched = True
        if self._open:
            self._open.has_fetched = True

    def see_gradient(self) -> None:
        """Notes a backward pass that goes to no weight's `.grad`."""
        if self._open:
            self._open.is_step_work = True

    def see_save(self) -> bool:
        """Returns whether an open batch goes on after it."""
        if self._open and (self._is_off(self._open.modes) or not self.trains):
            self._give_up()
        return self._open is not None

    def see_backward(self, modes: Modes) -> None:
        """The open batch was training, and has ended."""
        self.has_trained = True
        self._training_modes.add(modes)
        if self._open:
            self._training_openers.add(self._open.opener)
            self._trainers.add(self._open.trainer)
        for callee, count in self._since_backward.items():
            self._in_step[callee] = max(count, self._in_step.get(callee, 0))
        self._since_backward.clear()
        self._open = None
        self.has_fetched = False

    def see_step(self) -> None:
        self._habits.append(self._in_step)
        self._in_step = {}

    def _give_up(self) -> None:
        batch, self._open = self._open, None
        if batch:
            self._given_up[batch.opener, batch.modes] += 1


def first_tensor(data: dict[Any, Any]) -> Tensor | None:
    if isinstance(first := next(iter(data.values()), None), Tensor):
        return first
    _, arrays = batches.inspect(data)
    return next((array for array in arrays if isinstance(array, Tensor)), None)
