"""Recognises generation, and keeps its work and its time apart from the rest of the batch's.

    prompt's pass -> choice | one token's pass -> choice | one token's pass -> choice
    start            first token                                              last token

A pass begins with a lookup of token embeddings, with gradients off. A choice is an argmax or a draw over scores as wide
as the vocabulary. Inside Hugging Face's `generate()`, all up to the first choice is the prompt and all after it is
decoding. A hand-written loop announces neither its start nor its end, so its passes are held back until they show what
they are (see `decoding.shows_decoding`). Those that show nothing go to the batch.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf
from typing import Any, Protocol

import torch

from mfu_monitor.flops.listening.decoding import (
    WEIGHT_PRODUCTS,
    Decoding,
    Pass,
    is_one_token,
    may_follow,
    shows_decoding,
)
from mfu_monitor.flops.listening.generate_calls import Made
from mfu_monitor.flops.listening.operators import Operators
from mfu_monitor.flops.listening.sums import COMPILED, GRAPH, Sums
from mfu_monitor.flops.watching.step import Place, WatchedBatch
from mfu_monitor.timing.clock import Clock

_ROUNDING = 1.001
_MOST_HELD = 5  # passes. Any loop has shown by then that it decodes


@dataclass
class Completion:
    """The generation that follows one batch of prompts. The times are marks on the device's timeline."""

    start: Any
    first_token: Any
    decoding: Decoding
    has_choices: bool  # or else they are made where they are not heard, as in NumPy
    tokens: float  # of all sequences
    later_tokens: float = 0.0  # of one sequence
    last_token: Any = None
    open_pass: Any = None  # the start of the last pass, if its end was not heard and `last_token` may be late


@dataclass
class Generation:
    start: Any
    in_batch: bool
    is_announced: bool  # by `generate()` or a phase, which also tell its end
    end: Any = None
    sums: Sums = field(default_factory=Sums)  # all but the decoding
    completions: list[Completion] = field(default_factory=list)
    tokens: float = 0.0  # a sequence that has ended counts until its batch has
    seen_per_heard: float = 1.0  # FLOPs, in a pass that was watched too
    vector_bytes: float = 0.0  # of the model's norms and biases, which each pass reads

    @property
    def sequences(self) -> float:
        """How many sequences were generated, or infinity if that is not known."""
        return sum(round(each.tokens / (each.later_tokens + 1)) for each in self.completions) or inf

    @property
    def is_estimated(self) -> bool:
        is_partly_heard = self.seen_per_heard > _ROUNDING or self.sums.has(COMPILED)
        return is_partly_heard or any(each.decoding.is_estimated for each in self.completions)

    @property
    def is_hidden(self) -> bool:
        return self.sums.has(GRAPH) or any(each.decoding.is_hidden for each in self.completions)

    def add_to(self, total: Sums) -> float:
        """Adds the FLOPs, once the device has finished. Returns the bytes that decoding moved."""
        own = self.sums.settle()
        moved = sum(each.decoding.add_to(own, self.vector_bytes) for each in self.completions)
        total.add(own, self.seen_per_heard)
        return moved


class Events(Protocol):
    def began(self) -> None: ...

    def ended(self) -> None: ...

    def may_decode(self) -> None:
        """The bytes of the next pass are wanted."""


class Generations:
    def __init__(self, operators: Operators, clock: Clock, events: Events) -> None:
        self._ended: list[Generation] = []
        self.in_own_generate = False  # a method of that name, which makes decoding likely
        self._in_call = False  # of Hugging Face's `generate()`
        self._in_phase = False
        self._operators = operators
        self._clock = clock
        self._events = events
        self._watch: WatchedBatch | None = None
        self._batch: Sums | None = None  # which gets all that is no generation
        self._current: Generation | None = None
        self._completion: Completion | None = None
        self._held: list[Pass] = []  # whose work belongs to neither the batch nor a generation yet
        self._watched_from = Place(0, 0)
        self._compared: tuple[Place, Sums] | None = None  # a running pass that is both watched and heard
        self._seen_per_heard = 1.0
        self._products: dict[tuple[torch.Size, float], Sums] = {}  # of the latest call's passes
        # Whether other work follows a loop's last pass, unannounced by a choice or a lookup. None if not known.
        self._has_open_ends: bool | None = None

    @property
    def has_any(self) -> bool:
        return bool(self._current or self._ended)

    @property
    def _is_announced(self) -> bool:
        return self._in_call or self._in_phase

    # What the run announces.

    def enter_phase(self) -> None:
        self.interrupt()
        self._in_phase = True
        self._follow_announcements()

    def leave_phase(self) -> None:
        self._in_phase = False
        self.interrupt()
        self._follow_announcements()

    def enter_call(self) -> None:
        self.interrupt()
        self._in_call = True
        self._follow_announcements()
        self._hold_prompt(torch.Size())  # one of embeddings begins with no lookup

    def leave_call(self, made: Made | None) -> None:
        self._in_call = False
        self._operators.hear_choices(True)
        if self._completion and (found := self._completion.decoding.weight_products()):
            shape, products = found
            self._products = {(shape, self._completion.decoding.prompt_weights): products}
        if made and self._completion:  # with beams or a draft model, passes are not tokens
            self._completion.tokens = made.sequences * made.tokens
            self._completion.later_tokens = made.tokens - 1
        elif made and self._current:
            self._current.tokens += made.sequences * made.tokens
        self.interrupt()
        self._follow_announcements()

    def begin_batch(self, watch: WatchedBatch | None) -> None:
        self._cut()
        self._watch = watch
        self._batch = Sums()
        self._follow_announcements()

    def end_batch(self) -> tuple[Sums, list[Generation]]:
        """Returns the batch's other work, and the generations since the batch before."""
        self._cut()
        sums, ended = self._batch or Sums(), self._ended
        self._watch = self._batch = None
        self._ended = []
        self._follow_announcements()
        return sums, ended

    def abandon(self) -> None:
        """Forgets all so far. A phase goes on."""
        self._in_call = False
        self._held = []
        self._completion = self._compared = self._watch = self._batch = None
        self._cut()
        self._ended = []
        self._follow_announcements()

    def _cut(self) -> None:
        """A phase that is open goes on as another generation, since each belongs to one batch."""
        self.interrupt()
        if self._current:
            self._end(self._current, self._clock.mark(), self._place())

    def _follow_announcements(self) -> None:
        if self._is_announced and not self._current:
            self._begin(self._place())
        elif self._current and not self._is_announced:
            self._end(self._current, self._clock.mark(), self._place())
        self._operators.listen(self._outside())

    # What is heard.

    def see_pass(self, shape: torch.Size) -> bool:
        """Returns whether its tokens seem to be the model's own, and no input."""
        if not self._in_call:
            return self._see_pass_of_loop(shape)
        if completion := self._completion:
            if not completion.later_tokens:  # the call tells its own end
                self._operators.hear_choices(False)
            completion.tokens += shape[0]
            completion.later_tokens += 1
            sums = Sums(counts_bytes=True) if completion.decoding.is_due(shape) else None
            completion.decoding.add_pass(shape, sums)
            known = None if self._watch else self._products.get((shape, completion.decoding.prompt_weights))
            if sums and known:  # only attention is left to hear
                sums.add(known)
                sums.weights, sums.weight_bytes = known.weights, known.weight_bytes
                self._operators.listen(sums, without=WEIGHT_PRODUCTS)
            else:
                self._decode(completion.decoding, sums)
            return True
        prompt = self._held[0] if self._held else self._hold_prompt(torch.Size())
        is_start_token = bool(prompt.shape) and is_one_token(shape)  # a decoder's, after its encoder
        prompt.shape = shape
        return is_start_token

    def _see_pass_of_loop(self, shape: torch.Size) -> bool:
        is_likely = self._in_phase or self.in_own_generate or self._completion is not None
        if not (0 < len(self._held) < _MOST_HELD and may_follow(self._held[-1].shape, shape, is_likely)):
            self.interrupt()
            self._hold_prompt(shape)
            return False
        latest = self._hold(shape, counts_bytes=True)
        if not self._completion and not shows_decoding(self._held, is_likely):
            self._operators.listen(latest.sums)
            return shape != self._held[0].shape
        completion = self._completion or self._begin_completion()
        while self._held[0] is not latest:
            self._add_pass(completion, self._held.pop(0))
        if is_one_token(shape):
            latest.is_heard = bool(self._watch or self._has_open_ends) or completion.decoding.is_due(shape)
            self._decode(completion.decoding, latest.sums if latest.is_heard else None)
        else:  # it may yet turn out to score the result, which the watch must see
            self._operators.listen(latest.sums)
        return True

    def see_choice(self, sequences: int) -> None:
        if not self._held or self._held[-1].choice is not None:
            return
        latest = self._held[-1]
        latest.choice = self._clock.mark()
        if self._in_call:
            self._begin_completion().tokens = sequences
            self._operators.listen(self._outside())
        else:
            self._watch_again()
            latest.watched_to = self._place()
            self._operators.listen(latest.after_choice)

    def see_other_model(self) -> None:
        if self._is_in_pass_of_loop():
            self.interrupt()

    def see_training_product(self) -> None:
        if self._is_in_pass_of_loop():
            self._held[-1].sums.counts_bytes = False  # as this product is about to be added there
            self.interrupt()
            self._has_open_ends = True

    def _is_in_pass_of_loop(self) -> bool:
        return self._completion is not None and not self._in_call and self._held[-1].choice is None

    def interrupt(self) -> None:
        """What comes next does not continue the latest pass."""
        completion, self._completion = self._completion, None
        held, self._held = self._held, []
        if completion:
            self._watch_again()
            watched_to = self._end_completion(completion, held)
            if self._current and not self._current.is_announced:
                self._end(self._current, completion.last_token, watched_to)
        for each in held:
            each.move_to(self._outside())
        self._operators.listen(self._outside())

    def _hold_prompt(self, shape: torch.Size) -> Pass:
        prompt = self._hold(shape, counts_bytes=self._in_call)
        self._operators.listen(prompt.sums)
        return prompt

    def _hold(self, shape: torch.Size, *, counts_bytes: bool) -> Pass:
        counts_bytes &= self._operators.is_on
        if counts_bytes:
            self._events.may_decode()
        latest = Pass(shape, self._clock.mark(), self._place(), Sums(counts_bytes=counts_bytes))
        self._held.append(latest)
        return latest

    def _begin_completion(self) -> Completion:
        """The prompt is the held passes up to the first choice, or else the first of them."""
        held = self._held
        count = next((index + 1 for index, each in enumerate(held) if each.choice is not None), 1)
        prompt, self._held = held[:count], held[count:]
        first, last = prompt[0], prompt[-1]
        current = self._current or self._begin(first.watched_from, first.start)
        for each in prompt:
            each.move_to(current.sums)
        has_choices = last.choice is not None
        first_token = last.choice if has_choices else self._held[0].start
        sequences = self._held[0].shape[0] if self._held else 0
        self._completion = Completion(first.start, first_token, Decoding(first.sums), has_choices, sequences)
        current.completions.append(self._completion)
        return self._completion

    def _add_pass(self, completion: Completion, ended: Pass) -> None:
        completion.decoding.add_pass(ended.shape, ended.sums if ended.is_heard else None)
        completion.later_tokens += 1
        if ended.choice is not None or not completion.has_choices:
            completion.tokens += ended.shape[0]
        completion.last_token = ended.choice
        ended.sums = Sums()
        if self._held:  # decoding went on after it
            ended.move_to(self._outside())

    def _end_completion(self, completion: Completion, held: list[Pass]) -> Place:
        """Returns the place at which it ends in the watched batch."""
        last = held[0] if held else None
        if last and last.choice is None and completion.has_choices and not is_one_token(last.shape):
            completion.last_token = completion.last_token or last.start
            return last.watched_from  # nothing was chosen from it, so it scored the result
        if last:
            self._add_pass(completion, last)
            if last.choice is not None:
                return last.watched_to
            completion.open_pass = last.start
            if last.is_heard and (self._watch or self._has_open_ends):  # so the passes before it were too
                self._has_open_ends = completion.decoding.ends_with_other_work()
            elif not last.is_heard and self._has_open_ends is None:
                completion.decoding.is_estimated = True
        completion.last_token = self._clock.mark()
        return self._place()

    def _begin(self, watched_from: Place, start: Any = None) -> Generation:
        start = self._clock.mark() if start is None else start
        self._current = Generation(start, self._batch is not None, self._is_announced)
        self._watched_from = watched_from
        self._events.began()
        return self._current

    def _end(self, current: Generation, end: Any, watched_to: Place) -> None:
        self._current = None
        current.end = end
        current.seen_per_heard = self._seen_per_heard
        current.vector_bytes = self._operators.traffic.vector_bytes if self._operators.traffic else 0.0
        current.sums.close()
        for each in current.completions:
            current.tokens += each.tokens
            each.decoding.close()
        self._ended.append(current)
        if self._watch:
            self._watch.leave_out(self._watched_from, watched_to)
        self._events.ended()

    def _outside(self) -> Sums | None:
        return self._current.sums if self._current else self._batch

    # Watching is slow, so it sees one pass of each decoding. That tells of kernels which are not heard.

    def _decode(self, decoding: Decoding, sums: Sums | None) -> None:
        """A pass begins, whose work goes to `sums` or is not heard."""
        if sums is None:
            self._operators.skip()
        else:
            self._operators.listen(sums)
        if self._watch:
            self._compare()
            self._watch.pause(decoding.was_watched)
            if sums and not decoding.was_watched:
                decoding.was_watched = True
                self._compared = self._watch.place(), sums

    def _watch_again(self) -> None:
        if self._watch and not self._operators.is_paused:
            self._compare()
            self._watch.pause(False)

    def _compare(self) -> None:
        compared, self._compared = self._compared, None
        if compared and self._watch:
            since, sums = compared
            if sums.total() and not (sums.late or sums.has(COMPILED)):
                self._seen_per_heard = max(self._watch.flops_since(since) / sums.total(), 1.0)

    def _place(self) -> Place:
        return self._watch.place() if self._watch else Place(0, 0)
