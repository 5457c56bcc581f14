"""Recognises generation, and keeps its work and its time apart from the rest of the batch's.

    prompt's pass -> choice | one token's pass -> choice | one token's pass -> choice
    start            first token                                              last token

A pass begins with a lookup of token embeddings, with gradients off. A choice is an argmax or a draw over scores as wide
as the vocabulary. A pass that follows a choice with one new token for each sequence is decoding. That is how a
hand-written loop is found. `generate()` and `monitor.phase` also say where a generation begins and ends.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from mfu_monitor.flops.listening.decoding import Decoding
from mfu_monitor.flops.listening.generate_calls import Made
from mfu_monitor.flops.listening.operators import Operators
from mfu_monitor.flops.listening.sums import COMPILED, Sums
from mfu_monitor.flops.watching.step import Place, WatchedBatch
from mfu_monitor.timing.clock import Clock

_ROUNDING = 1.001


@dataclass
class Completion:
    """Of one batch of prompts. The times are marks on the device's timeline."""

    start: Any
    first_token: Any
    decoding: Decoding
    last_token: Any = None
    later_tokens: float = 0.0  # of each sequence


@dataclass
class Generation:
    start: Any
    in_batch: bool
    end: Any = None
    sums: Sums = field(default_factory=Sums)  # all but the decoding
    completions: list[Completion] = field(default_factory=list)
    tokens: float = 0.0
    seen_per_heard: float = 1.0  # FLOPs, in a pass that was watched too
    vector_bytes: float = 0.0  # of the model's norms and biases, which each pass reads

    @property
    def is_estimated(self) -> bool:
        return self.seen_per_heard > _ROUNDING or any(each.decoding.is_estimated for each in self.completions)

    @property
    def is_hidden(self) -> bool:
        return any(each.decoding.is_hidden for each in self.completions)

    def add_to(self, total: Sums) -> float:
        """Adds the FLOPs, once the device has finished. Returns the bytes that decoding moved."""
        own = self.sums.settle()
        moved = sum(each.decoding.add_to(own, self.vector_bytes) for each in self.completions)
        total.add(own, self.seen_per_heard)
        return moved


@dataclass
class _Pass:
    shape: torch.Size
    start: Any
    watched_from: Place
    passes: int = 1  # an encoder's and its decoder's first count as one prompt
    choice: Any = None  # a mark, once its token has been chosen


class Events(Protocol):
    def began(self) -> None: ...

    def ended(self) -> None: ...


class Generations:
    def __init__(self, operators: Operators, clock: Clock, events: Events) -> None:
        self.ended: list[Generation] = []
        self.watch: WatchedBatch | None = None
        self.batch: Sums | None = None  # which gets all that is no generation
        self._operators = operators
        self._clock = clock
        self._events = events
        self._seen_per_heard = 1.0
        self._tokens_before_call = 0.0
        self._reset()

    def _reset(self) -> None:
        self.depth = 0  # of `generate()` calls and phases
        self._call_start: Any = None  # of the outermost `generate()`
        self._current: Generation | None = None
        self._completion: Completion | None = None
        self._pass: _Pass | None = None
        self._unsettled: Sums | None = None  # work that is generation's only if more decoding follows
        self._watched_from = Place(0, 0)
        self._watched_to = Place(0, 0)
        self._first_decoded: tuple[Place, Sums] | None = None

    def abandon(self) -> None:
        if self._current:
            self._events.ended()
        self._reset()

    def enter(self, *, is_call: bool) -> None:
        """`generate()` or a phase begins."""
        self.interrupt()
        self.depth += 1
        if self._current is None:
            self._begin(self._clock.mark(), self._place())
        if is_call and self._current:
            self._tokens_before_call = self._current.tokens
            self._call_start = self._clock.mark() if self.depth > 1 else self._current.start
        self._listen_for(Sums(counts_bytes=is_call))

    def leave(self, *, is_call: bool, made: Made | None = None) -> None:
        current, completion = self._current, self._completion
        if not (self.depth and current):
            return
        if made:  # with beams or a draft model, passes are not tokens
            current.tokens = self._tokens_before_call + made.sequences * made.tokens
            if completion:
                completion.later_tokens = made.tokens - 1
        if is_call:
            self._call_start = None
        self.interrupt()
        self.depth -= 1
        if not self.depth:
            self._end(self._clock.mark(), self._place())

    def cut(self) -> None:
        """A batch begins or ends. A phase around it goes on as another generation."""
        self.interrupt()
        if self.depth:
            place = self._place()
            self._end(self._clock.mark(), place)
            self._begin(self._clock.mark(), place)
            self._operators.listen(self._outside())

    def interrupt(self) -> None:
        """What comes next does not continue the latest pass."""
        completion, self._completion = self._completion, None
        self._pass = None
        if completion:
            if completion.last_token is None:
                self._end_pass()
                completion.last_token = self._clock.mark()
            if not self.depth:
                self._end(completion.last_token, self._watched_to)
        self._settle(self._outside())
        self._operators.listen(self._outside())

    def see_pass(self, ids: torch.Tensor) -> bool:
        """Returns whether it is one of decoding."""
        latest = self._pass
        if latest and self._continues(latest, ids.shape):
            self._decode(latest, ids.shape)
            return True
        if (
            latest
            and not self._completion
            and latest.choice is None
            and _is_one_token(ids.shape, latest.shape)
        ):
            latest.shape = ids.shape
            latest.passes += 1
            return self._call_start is not None
        if self._call_start is None:
            self.interrupt()
            self._listen_for(Sums())
        start = self._clock.mark() if self._call_start is None else self._call_start
        self._pass = _Pass(ids.shape, start, self._place())
        return False

    def _continues(self, latest: _Pass, shape: torch.Size) -> bool:
        if latest.choice is not None or (self._completion and self._call_start is not None):
            is_longer = len(shape) == 2 and shape == (latest.shape[0], latest.shape[-1] + 1)
            is_cropped = self._completion is not None and shape == latest.shape  # to the longest context
            return (
                self._call_start is not None or _is_one_token(shape, latest.shape) or is_longer or is_cropped
            )
        # The choice may be made where it is not heard. Lookups with no product between them are one pass.
        has_run = self._completion or (self._unsettled and (self._unsettled.flops or self._unsettled.unheard))
        return bool(has_run) and shape == latest.shape and shape[1:] == (1,)

    def see_choice(self) -> None:
        latest = self._pass
        if latest is None or latest.choice is not None:
            return
        if (
            self._call_start is not None and self._completion
        ):  # which ends with the call, so this takes no time
            latest.choice = self._call_start
            return
        latest.choice = self._clock.mark()
        if self._call_start is not None:
            self._begin_completion(latest)
        elif self._completion:
            self._end_pass()
            self._completion.last_token = latest.choice
            self._listen_for(Sums())

    def _begin_completion(self, prompt: _Pass) -> Completion:
        if self._current is None:
            self._begin(prompt.start, prompt.watched_from)
        first_token = self._clock.mark() if prompt.choice is None else prompt.choice
        self._completion = Completion(prompt.start, first_token, Decoding(self._unsettled or Sums()))
        if self._current:
            self._current.tokens += prompt.shape[0] * (prompt.passes if prompt.choice is None else 1)
            self._current.completions.append(self._completion)
        return self._completion

    def _decode(self, latest: _Pass, shape: torch.Size) -> None:
        completion = self._completion or self._begin_completion(latest)
        self._compare_first_pass()
        self._settle(self._outside())
        if self._current:
            self._current.tokens += shape[0]
        completion.later_tokens += 1
        completion.last_token = None
        # Without a choice to end a pass, what follows the last one would go unheard.
        sums = completion.decoding.next_pass(shape, may_skip=latest.choice is not None or bool(self.depth))
        latest.shape = shape
        latest.choice = None
        if sums is None:
            self._operators.skip()
        else:
            self._operators.listen(sums)
        if self.watch and sums and completion.decoding.passes == 1:
            self._first_decoded = self.watch.place(), sums
        elif self.watch:
            self.watch.pause(True)

    def _end_pass(self) -> None:
        self._compare_first_pass()
        if self.watch:
            self.watch.pause(False)
            self._watched_to = self.watch.place()

    def _compare_first_pass(self) -> None:
        """Watching counts kernels that are not heard, such as those of linear attention."""
        first, self._first_decoded = self._first_decoded, None
        if first and self.watch:
            since, sums = first
            if sums.total() and not (sums.late or sums.has(COMPILED)):
                self._seen_per_heard = max(self.watch.flops_since(since) / sums.total(), 1.0)

    def _begin(self, start: Any, watched_from: Place) -> None:
        self._current = Generation(start, in_batch=self.batch is not None)
        self._watched_from = watched_from
        self._events.began()

    def _end(self, end: Any, watched_to: Place) -> None:
        current, self._current = self._current, None
        if current:
            current.end = end
            current.seen_per_heard = self._seen_per_heard
            current.vector_bytes = self._operators.traffic.vector_bytes if self._operators.traffic else 0.0
            for sums in (current.sums, *(s for each in current.completions for s in each.decoding.heard())):
                sums.close()
            self.ended.append(current)
        if self.watch:
            self.watch.leave_out(self._watched_from, watched_to)
        self._operators.listen(self.batch)
        self._events.ended()

    def _place(self) -> Place:
        return self.watch.place() if self.watch else Place(0, 0)

    def _outside(self) -> Sums | None:
        return self._current.sums if self._current else self.batch

    def _listen_for(self, sums: Sums) -> None:
        self._unsettled = sums
        self._operators.listen(sums)

    def _settle(self, into: Sums | None) -> None:
        unsettled, self._unsettled = self._unsettled, None
        if unsettled and into:
            unsettled.close()
            into.add(unsettled)


def _is_one_token(shape: torch.Size, before: torch.Size) -> bool:
    """For each sequence. Some may have ended since, or each may have become several samples or beams."""
    return shape[1:] == (1,) or (len(shape) == 1 and shape[0] <= before[0])
