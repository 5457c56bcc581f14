"""Notices when throughput drops and stays down, and names the likely cause.

A step is only compared with earlier steps of about the same size, so that short batches are no alarm. Steps are judged
in blocks. Slow blocks open a drop, two good ones in a row close it, and a drop that lasts gives the one warning.

Generation takes as long as its sequences happen to be, so only the rest of a step is judged. Steps that generate are
compared with each other, since they also score what they have generated.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

from mfu_monitor.core.protocols import Observer
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import COMPILE, STEADY, Row, Work

BLOCK = 10  # steps that are judged together
SLOW = 1.15  # a block's time over its usual time
SLOW_BLOCKS, SLOW_STEPS = 3, 8  # a few stalls close together are no lasting drop
_SIZES_PER_DOUBLING = 8
# Steps of one size. A baseline that stops learning shows a slow decay too.
_LEAST_KNOWN, _MOST_LEARNT = 5, 1000
_STANDARD_ERRORS = 4  # by which a drop must exceed the run's own noise
_SHORTEST_S, _LONG_ENOUGH_S = 1.0, 60.0


def _amount(work: Work) -> float:
    """The best measure that is known of a step's work outside generation."""
    if work.flops > 1.000001 * work.generation_flops:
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
    squares: float = 0.0  # of seconds per amount
    wait_s: float = 0.0
    between_s: float = 0.0
    spread_s: float = 0.0
    clock_mhz: float = 0.0
    throttled: int = 0

    def add(self, row: Row, amount: float) -> None:
        work, metrics = row.work, row.metrics
        self.steps += 1
        self.amount += amount
        seconds = work.seconds - work.generation_s
        self.seconds += seconds
        self.generation_s += work.generation_s
        self.squares += (seconds / amount) ** 2
        self.wait_s += work.wait_s
        self.between_s += work.between_s
        self.spread_s += metrics.get("perf/straggler_spread", 0.0) * work.seconds
        self.clock_mhz += metrics.get("perf/sm_clock_mhz", 0.0)
        self.throttled += bool(metrics.get("perf/throttle_thermal") or metrics.get("perf/throttle_hardware"))

    @property
    def whole_s(self) -> float:
        return self.seconds + self.generation_s

    def variance(self) -> float:
        """Of one step's time, relative to the mean."""
        return max(self.squares / self.steps / (self.seconds / self.amount) ** 2 - 1, 0.0)


def _total(parts: Iterable[_Sums]) -> _Sums:
    parts = list(parts)
    return _Sums(**{name: sum(getattr(part, name) for part in parts) for name in _Sums.__slots__})


@dataclass
class _Drop:
    since: int
    recompiled: bool = False
    sums: _Sums = field(default_factory=_Sums)
    usual_s: float = 0.0  # outside generation
    variance: float = 0.0  # of usual_s - sums.seconds, had nothing changed
    error_s: float = 0.0  # the standard error of usual_s
    slow_blocks: int = 0
    slow_steps: int = 0
    good_blocks: int = 0  # in a row
    late_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank
    unlearnt: list[Row] = field(default_factory=list)


_Sized = tuple[Row, float, _Sums]  # a step, its amount of work, and the earlier steps of its size


class Slowdown(Observer):
    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._has_warned = False
        self._usual: defaultdict[tuple[int, bool], _Sums] = defaultdict(_Sums)  # by size, and if it generates
        self._unjudged: list[Row] = []
        self._drop: _Drop | None = None
        self._compiled_at = -math.inf
        self._good_s = 0.0

    def see_rows(self, rows: Sequence[Row]) -> None:
        if not self._has_warned:
            self._unjudged += [
                row
                for row in rows
                if row.kind in (STEADY, COMPILE) and row.work.seconds > row.work.generation_s
            ]
        while len(self._unjudged) >= BLOCK and not self._has_warned:
            block, self._unjudged[:BLOCK] = self._unjudged[:BLOCK], []
            self._judge(block)

    def _sized(self, rows: list[Row]) -> list[_Sized]:
        return [
            (row, amount := _amount(row.work), self._usual[_size(amount), row.work.generation_s > 0])
            for row in rows
        ]

    def _judge(self, block: list[Row]) -> None:
        steps = self._sized(block)
        known = [(row, amount, usual) for row, amount, usual in steps if usual.steps >= _LEAST_KNOWN]
        if self._good_s and (compiled := [row.step for row in block if row.kind == COMPILE]):
            self._compiled_at = compiled[-1]
        excess = [
            row.work.seconds - SLOW * (amount * usual.seconds / usual.amount + row.work.generation_s)
            for row, amount, usual in known
        ]
        is_slow = sum(excess) > 0
        if self._drop is None:
            if not is_slow:
                self._learn(steps)
                return
            # The drop began where the rest of the block is slowest.
            tails = list(accumulate(reversed(excess)))
            known = known[-1 - tails.index(max(tails)) :]
            self._drop = _Drop(since=min(row.step for row, _, _ in known))
        drop = self._drop
        self._extend(drop, known)
        drop.unlearnt += block[: _MOST_LEARNT - len(drop.unlearnt)]
        drop.slow_blocks += is_slow
        drop.good_blocks = 0 if is_slow else drop.good_blocks + 1
        if drop.good_blocks == 2:
            self._drop = None
            self._learn(self._sized(drop.unlearnt))
        elif is_slow and self._is_lasting(drop):
            self._has_warned = True
            lost = (drop.sums.seconds - drop.usual_s) / drop.sums.whole_s
            message = f"throughput has been {lost:.0%} lower since step {drop.since}."
            self._warn_once("slowdown", f"{message} {self._cause(drop)}")

    def _learn(self, steps: list[_Sized]) -> None:
        for row, amount, usual in steps:
            if row.kind == STEADY:
                self._good_s += row.work.seconds
                if usual.steps < _MOST_LEARNT:
                    usual.add(row, amount)

    def _extend(self, drop: _Drop, known: list[_Sized]) -> None:
        drop.recompiled = self._compiled_at >= drop.since - 2 * BLOCK
        for row, amount, usual in known:
            usual_s, seconds = amount * usual.seconds / usual.amount, row.work.seconds
            drop.sums.add(row, amount)
            drop.slow_steps += seconds > SLOW * (usual_s + row.work.generation_s)
            drop.usual_s += usual_s
            drop.variance += usual_s**2 * usual.variance()
            drop.error_s += usual_s * math.sqrt(usual.variance() / usual.steps)
            if (rank := row.metrics.get("perf/slowest_rank")) is not None:
                drop.late_s[int(rank)] += row.metrics["perf/straggler_spread"] * seconds

    def _is_lasting(self, drop: _Drop) -> bool:
        # A young run cannot have been slow for a minute, so there a quarter of its age will do.
        long_enough_s = max(_SHORTEST_S, min(_LONG_ENOUGH_S, self._good_s / 4))
        noise_s = _STANDARD_ERRORS * math.sqrt(drop.variance + drop.error_s**2)
        return (
            drop.slow_blocks >= SLOW_BLOCKS
            and drop.slow_steps >= SLOW_STEPS
            and drop.sums.whole_s >= long_enough_s
            and drop.sums.whole_s > SLOW * (drop.usual_s + drop.sums.generation_s) + noise_s
        )

    def _cause(self, drop: _Drop) -> str:
        now, before = drop.sums, _total(self._usual.values())
        enough_s, scale = 0.4 * (now.seconds - drop.usual_s), drop.usual_s / before.seconds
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
        if 0 < clock < 0.93 * usual_clock:
            return f"Likely cause: throttling. The SM clock fell from {usual_clock:.0f} to {clock:.0f} MHz."
        if now.throttled / now.steps > before.throttled / before.steps + 0.5:
            return "Likely cause: throttling. The GPU reports a thermal or hardware slowdown."
        return "The work itself takes longer, and nothing that is monitored says why. Is the device shared?"
