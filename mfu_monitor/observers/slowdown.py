"""Notices when throughput drops and stays down, and names the likely cause.

A step is only compared with earlier steps of about the same size, so that short batches are no alarm. Steps are judged
in blocks. Slow blocks open a drop, two good ones in a row close it, and a drop that lasts gives the one warning.

A block is slow if it exceeds the run's recent pace by a margin, which grows with how far earlier blocks strayed from
that pace. Noise is measured on blocks, since neighbouring steps stray together and so do not average out.

Generation takes as long as its sequences happen to be, so only the rest of a step is judged. Steps that generate are
compared with each other, since they also score what they have generated.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from mfu_monitor.core.mfu import ROUNDING_MARGIN
from mfu_monitor.core.protocols import Observer
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import COMPILE, STEADY, Drop, Row, Work

BLOCK = 10  # steps that are judged together
# Margins, as shares of the usual time.
LEAST_MARGIN = 0.043  # a GPU loses up to 4% as it warms up or meets its power cap
WIDE_MARGIN = 0.15  # for a young run, and for a slow decay
FIRST_MARGIN = 0.6  # for the first blocks, when the usual time is itself little more than a guess
NOISE_MARGIN = 5  # mean deviations of a block
SLOW_BLOCKS, SLOW_STEPS = 3, 8  # a few stalls close together are no lasting drop
_SIZES_PER_DOUBLING = 8
# Steps of one size. A baseline that stops learning shows a slow decay too.
_LEAST_KNOWN, _MOST_LEARNT = 5, 1000
_PACE_BLOCKS, _NOISE_BLOCKS = 10, 100  # about how many of the latest ones each is a mean of
_GROWN_BLOCKS, _GROWN_S = 15, 15.0  # a shorter start says little about later noise
_SHORTEST_S, _LONG_ENOUGH_S = 1.0, 60.0


def _amount(work: Work) -> float:
    """The best measure that is known of a step's work outside generation."""
    if work.flops > ROUNDING_MARGIN * work.generation_flops:
        return work.flops - work.generation_flops
    return next((n for n in (work.tokens, work.samples) if n > 0), 1.0)


@lru_cache(maxsize=1024)
def _size(amount: float) -> int:
    return round(math.log2(amount) * _SIZES_PER_DOUBLING)


@dataclass(slots=True)
class _Sums:
    steps: int = 0
    amount: float = 0.0
    seconds: float = 0.0  # outside generation
    generation_s: float = 0.0
    wait_s: float = 0.0
    between_s: float = 0.0
    spread_s: float = 0.0
    clock_mhz: float = 0.0
    throttled: int = 0

    def add(self, row: Row, amount: float) -> None:
        work, metrics = row.work, row.metrics
        self.steps += 1
        self.amount += amount
        self.seconds += work.seconds - work.generation_s
        self.generation_s += work.generation_s
        self.wait_s += work.wait_s
        self.between_s += work.between_s
        self.spread_s += metrics.get("perf/straggler_spread", 0.0) * work.seconds
        self.clock_mhz += metrics.get("perf/sm_clock_mhz", 0.0)
        self.throttled += bool(metrics.get("perf/throttle_thermal") or metrics.get("perf/throttle_hardware"))

    @property
    def whole_s(self) -> float:
        return self.seconds + self.generation_s


def _total(parts: list[_Sums]) -> _Sums:
    return _Sums(**{name: sum(getattr(part, name) for part in parts) for name in _Sums.__slots__})


_Known = list[tuple[Row, float, float]]  # a step, its amount of work, and its usual time outside generation


@dataclass(slots=True)
class _Block:
    known: _Known  # the steps with enough earlier ones of their size
    ratio: float  # of their time to their usual time
    steady_s: float
    lessons: list[tuple[Row, float, _Sums]]  # steps, and the sums that they join


@dataclass(slots=True)
class _Habit:
    """How the run goes while it has no drop."""

    seconds: float = 0.0
    blocks: int = 0
    ratio: float = 1.0  # of the latest blocks
    noise: float = 0.0  # a block's mean deviation from that ratio
    pace: float = 1.0  # the multiple of their usual time that steps should take now
    margin: float = FIRST_MARGIN  # by which a slow block exceeds that

    def add(self, ratio: float) -> None:
        deviation = min(abs(ratio - self.ratio), self.margin, WIDE_MARGIN)  # stalls must not hide later drops
        self.blocks += 1
        self.ratio += math.copysign(deviation, ratio - self.ratio) / _PACE_BLOCKS
        self.noise += (deviation - self.noise) / min(self.blocks, _NOISE_BLOCKS)

        self.pace = max(self.ratio, 1.0)  # the end of a fast spell is no drop
        self.margin = math.hypot(LEAST_MARGIN, NOISE_MARGIN * self.noise)
        if self.blocks < _GROWN_BLOCKS or self.seconds < _GROWN_S:
            grown = min(self.blocks / _GROWN_BLOCKS, self.seconds / _GROWN_S)
            self.margin += (1 - grown) * (WIDE_MARGIN - LEAST_MARGIN) + FIRST_MARGIN / self.blocks**2
        if self.pace > 1 + WIDE_MARGIN - LEAST_MARGIN:  # the pace follows a slow decay only so far
            self.pace, self.margin = 1.0, self.margin + WIDE_MARGIN - LEAST_MARGIN

    def excess_s(self, work: Work, usual_s: float) -> float:
        """Returns by how much a whole step exceeds the margin."""
        return work.seconds - (1 + self.margin) * (self.pace * usual_s + work.generation_s)


@dataclass
class _Drop:
    since: int
    recompiled: bool = False
    sums: _Sums = field(default_factory=_Sums)
    usual_s: float = 0.0  # outside generation, at the pace before the drop
    excess_s: float = 0.0  # beyond the margin
    slow_blocks: int = 0
    slow_steps: int = 0
    good_blocks: int = 0  # in a row
    late_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank


def _since_the_change(known: _Known, halfway: float) -> _Known:
    """The last steps that together are furthest above `halfway` times their usual time."""
    above = [row.work.seconds - row.work.generation_s - halfway * usual_s for row, _, usual_s in known]
    tails = list(accumulate(reversed(above)))
    return known[-1 - tails.index(max(tails)) :]


class Slowdown(Observer):
    """`note` is given the warning's figures, for the run log."""

    def __init__(self, warn_once: WarnOnce, note: Callable[[Drop], None] = lambda drop: None) -> None:
        self._warn_once = warn_once
        self._note = note
        self._has_warned = False
        self._usual: defaultdict[int, _Sums] = defaultdict(_Sums)  # by size
        self._usual_generating: defaultdict[int, _Sums] = defaultdict(_Sums)
        self._habit = _Habit()
        self._unjudged: list[Row] = []
        self._unlearnt: deque[_Block] = deque(maxlen=_MOST_LEARNT // BLOCK)
        self._drop: _Drop | None = None
        self._compiled_at = -math.inf

    def see_rows(self, rows: Sequence[Row]) -> None:
        if not self._has_warned:
            self._unjudged += [
                row
                for row in rows
                if row.kind in (STEADY, COMPILE) and row.work.seconds > row.work.generation_s
            ]
        while len(self._unjudged) >= BLOCK and not self._has_warned:
            block = self._unjudged[:BLOCK]
            del self._unjudged[:BLOCK]
            self._judge(self._block(block))

    def _block(self, rows: list[Row]) -> _Block:
        known, lessons = [], []
        taken_s = expected_s = mean_s = steady_s = 0.0
        for row in rows:
            work = row.work
            amount = _amount(work)
            usual = (self._usual_generating if work.generation_s else self._usual)[_size(amount)]
            if usual.steps >= _LEAST_KNOWN:
                usual_s = amount * usual.seconds / usual.amount
                known.append((row, amount, usual_s))
                taken_s += work.seconds - work.generation_s
                expected_s += usual_s
                mean_s += usual.seconds / usual.steps  # a little less work may well take just as long
            if row.kind == STEADY:
                steady_s += work.seconds
                if usual.steps < _MOST_LEARNT:
                    lessons.append((row, amount, usual))
            elif self._habit.seconds:
                self._compiled_at = row.step
        return _Block(known, taken_s / max(expected_s, mean_s) if known else 1.0, steady_s, lessons)

    def _judge(self, block: _Block) -> None:
        habit, known = self._habit, block.known
        is_slow = (
            block.ratio > habit.pace * (1 + habit.margin)
            and sum(habit.excess_s(row.work, usual_s) for row, _, usual_s in known) > 0
        )
        if is_slow and self._drop is None:
            known = [step for last in (*self._unlearnt, block) for step in last.known]
            known = _since_the_change(known, halfway=(habit.pace + block.ratio) / 2)
            self._drop = _Drop(since=min(row.step for row, _, _ in known))
        self._unlearnt.append(block)
        if drop := self._drop:
            self._extend(drop, known)
            drop.slow_blocks += is_slow
            drop.good_blocks = 0 if is_slow else drop.good_blocks + 1
            if drop.good_blocks == 2:
                self._drop = None
            elif is_slow and self._is_lasting(drop):
                self._has_warned = True
                lost = (drop.sums.seconds - drop.usual_s) / drop.sums.whole_s
                self._note(Drop(since=drop.since, lost=lost))
                message = f"throughput has been {lost:.0%} lower since step {drop.since}."
                self._warn_once("slowdown", f"{message} {self._cause(drop, lost)}")
        # The latest block waits if it was judged, since a drop may have begun in its last steps.
        while self._drop is None and len(self._unlearnt) > (1 if known else 0):
            self._learn(self._unlearnt.popleft())

    def _learn(self, block: _Block) -> None:
        for row, amount, usual in block.lessons:
            usual.add(row, amount)
        self._habit.seconds += block.steady_s
        if block.known:
            self._habit.add(block.ratio)

    def _extend(self, drop: _Drop, known: _Known) -> None:
        drop.recompiled = self._compiled_at >= drop.since - 2 * BLOCK
        for row, amount, usual_s in known:
            excess_s = self._habit.excess_s(row.work, usual_s)
            drop.sums.add(row, amount)
            drop.usual_s += self._habit.pace * usual_s
            drop.excess_s += excess_s
            drop.slow_steps += excess_s > 0
            if (rank := row.metrics.get("perf/slowest_rank")) is not None:
                drop.late_s[int(rank)] += row.metrics["perf/straggler_spread"] * row.work.seconds

    def _is_lasting(self, drop: _Drop) -> bool:
        # A young run cannot have been slow for a minute, so there a quarter of its age will do.
        long_enough_s = max(_SHORTEST_S, min(_LONG_ENOUGH_S, self._habit.seconds / 4))
        return (
            drop.slow_blocks >= SLOW_BLOCKS
            and drop.slow_steps >= SLOW_STEPS
            and drop.excess_s > 0
            and drop.sums.whole_s >= long_enough_s
            # A small drop must last longer, until it has cost as much time as a large one.
            and drop.sums.seconds - drop.usual_s >= WIDE_MARGIN * long_enough_s
        )

    def _cause(self, drop: _Drop, lost: float) -> str:
        now, before = drop.sums, _total([*self._usual.values(), *self._usual_generating.values()])
        enough_s = 0.4 * (now.seconds - drop.usual_s)
        scale = drop.usual_s / before.seconds
        if drop.late_s and now.spread_s - before.spread_s * scale > enough_s:
            rank = max(drop.late_s, key=drop.late_s.__getitem__)
            if drop.late_s[rank] > now.spread_s / 2:
                late = now.spread_s / now.whole_s
                return (
                    f"Likely cause: a straggler. The others wait for rank {rank} for {late:.0%} of each step."
                )
        name, before_s, now_s = "data wait", before.wait_s, now.wait_s
        if now.between_s - before.between_s * scale > now_s - before_s * scale:
            name, before_s, now_s = "other work between batches", before.between_s, now.between_s
        if now_s - before_s * scale > enough_s:
            shares = f"{before_s / before.whole_s:.0%} to {now_s / now.whole_s:.0%}"
            return f"Likely cause: {name}, which rose from {shares} of the step time."
        if drop.recompiled:
            return f"Likely cause: a recompile, last at step {self._compiled_at}. TORCH_LOGS=recompiles says why."
        clock, usual_clock = now.clock_mhz / now.steps, before.clock_mhz / before.steps
        if 0 < clock < (1 - min(0.07, 0.7 * lost)) * usual_clock:
            return f"Likely cause: throttling. The SM clock fell from {usual_clock:.0f} to {clock:.0f} MHz."
        if now.throttled / now.steps > before.throttled / before.steps + 0.5:
            return "Likely cause: throttling. The GPU reports a thermal or hardware slowdown."
        return "The work itself takes longer, and nothing that is monitored says why. Is the device shared?"
