"""Notices when throughput drops and stays down, and names the likely cause.

A step is only compared with earlier steps of about the same size, so that short batches are no alarm.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from mfu_monitor.schema.records import COMPILE, STEADY, StepRecord

BLOCK = 10  # steps that are judged together
SLOW = 1.15  # a block's time over its usual time
SLOW_BLOCKS, SLOW_STEPS = 3, 8  # a few stalls close together are no lasting drop
_SIZES_PER_DOUBLING = 8
# Steps of one size. A baseline that stops learning shows a slow decay too.
_LEAST_KNOWN, _MOST_LEARNT = 5, 1000
_STANDARD_ERRORS = 4
_SHORTEST_S, _LONG_ENOUGH_S = 1.0, 60.0


class _Step(NamedTuple):
    number: int
    size: int
    work: float
    record: StepRecord
    clock_mhz: float
    throttled: bool


@dataclass
class _Sums:
    steps: int = 0
    work: float = 0.0
    seconds: float = 0.0
    squares: float = 0.0  # of seconds per work
    wait_s: float = 0.0
    spread_s: float = 0.0
    clock_mhz: float = 0.0
    throttled: int = 0

    def add(self, step: _Step) -> None:
        work = step.record.work
        self.steps += 1
        self.work += step.work
        self.seconds += work.seconds
        self.squares += (work.seconds / step.work) ** 2
        self.wait_s += work.wait_s
        self.spread_s += step.record.straggler.seconds if step.record.straggler else 0.0
        self.clock_mhz += step.clock_mhz
        self.throttled += step.throttled

    def variance(self) -> float:
        """Of one step's time, relative to the mean."""
        return max(self.squares / self.steps / (self.seconds / self.work) ** 2 - 1, 0.0)


@dataclass
class _Drop:
    since: int
    recompiled: bool = False
    sums: _Sums = field(default_factory=_Sums)
    usual_s: float = 0.0
    variance: float = 0.0  # of usual_s - sums.seconds, had nothing changed
    error_s: float = 0.0  # the standard error of usual_s
    slow_blocks: int = 0
    slow_steps: int = 0
    good_blocks: int = 0  # in a row
    late_s: dict[int, float] = field(default_factory=dict)  # by rank
    unlearnt: list[_Step] = field(default_factory=list)


class Slowdown:
    def __init__(self) -> None:
        self._usual: dict[int, _Sums] = {}
        self._overall = _Sums()
        self._block: list[_Step] = []
        self._drop: _Drop | None = None
        self._compiled_at = -math.inf
        self._good_s = 0.0

    def add(self, record: StepRecord, sensors: Mapping[str, float]) -> str | None:
        """Returns the warning when it is due."""
        work = record.work
        if record.kind not in (STEADY, COMPILE) or not work.seconds > 0:
            return None
        amount = (
            work.flops if work.flops > 0 else next((n for n in (work.tokens, work.samples) if n > 0), 1.0)
        )
        size = round(math.log2(amount) * _SIZES_PER_DOUBLING)
        throttled = bool(sensors.get("perf/throttle_thermal") or sensors.get("perf/throttle_hardware"))
        self._block.append(
            _Step(record.step, size, amount, record, sensors.get("perf/sm_clock_mhz", 0.0), throttled)
        )
        if len(self._block) < BLOCK:
            return None
        block, self._block = self._block, []
        return self._judge(block)

    def _usual_s(self, step: _Step) -> float | None:
        usual = self._usual.get(step.size)
        return step.work * usual.seconds / usual.work if usual and usual.steps >= _LEAST_KNOWN else None

    def _judge(self, block: list[_Step]) -> str | None:
        known = [(step, usual_s) for step in block if (usual_s := self._usual_s(step))]
        if self._usual:
            compiled = (step.number for step in block if step.record.kind == COMPILE)
            self._compiled_at = max(compiled, default=self._compiled_at)
        excess = [step.record.work.seconds - SLOW * usual_s for step, usual_s in known]
        is_slow = sum(excess) > 0
        if self._drop is None:
            if not is_slow:
                self._learn(block)
                return None
            tails = list(accumulate(reversed(excess)))
            known = known[-1 - tails.index(max(tails)) :]
            self._drop = _Drop(known[0][0].number)
        drop = self._drop
        self._extend(drop, known)
        drop.unlearnt += block[: _MOST_LEARNT - len(drop.unlearnt)]
        drop.slow_blocks += is_slow
        drop.good_blocks = 0 if is_slow else drop.good_blocks + 1
        if drop.good_blocks == 2:
            self._drop = None
            self._learn(drop.unlearnt)
        return self._warning(drop) if is_slow and self._is_lasting(drop) else None

    def _learn(self, steps: list[_Step]) -> None:
        for step in steps:
            if step.record.kind == STEADY:
                self._good_s += step.record.work.seconds
                usual = self._usual.get(step.size) or self._usual.setdefault(step.size, _Sums())
                if usual.steps < _MOST_LEARNT:
                    usual.add(step)
                    self._overall.add(step)

    def _extend(self, drop: _Drop, known: list[tuple[_Step, float]]) -> None:
        drop.recompiled = self._compiled_at >= drop.since - 2 * BLOCK
        for step, usual_s in known:
            usual = self._usual[step.size]
            drop.sums.add(step)
            drop.slow_steps += step.record.work.seconds > SLOW * usual_s
            drop.usual_s += usual_s
            drop.variance += usual_s**2 * usual.variance()
            drop.error_s += usual_s * math.sqrt(usual.variance() / usual.steps)
            if step.record.straggler:
                seconds, rank = step.record.straggler.seconds, step.record.straggler.rank
                drop.late_s[rank] = drop.late_s.get(rank, 0.0) + seconds

    def _is_lasting(self, drop: _Drop) -> bool:
        # A young run cannot have been slow for a minute, so there a quarter of its age will do.
        long_enough_s = max(_SHORTEST_S, min(_LONG_ENOUGH_S, self._good_s / 4))
        noise_s = _STANDARD_ERRORS * math.sqrt(drop.variance + drop.error_s**2)
        return (
            drop.slow_blocks >= SLOW_BLOCKS
            and drop.slow_steps >= SLOW_STEPS
            and drop.sums.seconds >= long_enough_s
            and drop.sums.seconds > SLOW * drop.usual_s + noise_s
        )

    def _warning(self, drop: _Drop) -> str:
        lost = 1 - drop.usual_s / drop.sums.seconds
        return f"throughput has been {lost:.0%} lower since step {drop.since}. {self._cause(drop)}"

    def _cause(self, drop: _Drop) -> str:
        now, before = drop.sums, self._overall
        enough_s, scale = 0.4 * (now.seconds - drop.usual_s), drop.usual_s / before.seconds
        if drop.late_s and now.spread_s - before.spread_s * scale > enough_s:
            rank = max(drop.late_s, key=drop.late_s.__getitem__)
            if drop.late_s[rank] > now.spread_s / 2:
                late = now.spread_s / now.seconds
                return (
                    f"Likely cause: a straggler. The others wait for rank {rank} for {late:.0%} of each step."
                )
        if now.wait_s - before.wait_s * scale > enough_s:
            shares = f"{before.wait_s / before.seconds:.0%} to {now.wait_s / now.seconds:.0%}"
            return f"Likely cause: data wait, which rose from {shares} of the step time."
        if drop.recompiled:
            return f"Likely cause: a recompile, last at step {self._compiled_at}. TORCH_LOGS=recompiles says why."
        clock, usual_clock = now.clock_mhz / now.steps, before.clock_mhz / before.steps
        if 0 < clock < 0.93 * usual_clock:
            return f"Likely cause: throttling. The SM clock fell from {usual_clock:.0f} to {clock:.0f} MHz."
        if now.throttled / now.steps > before.throttled / before.steps + 0.5:
            return "Likely cause: throttling. The GPU reports a thermal or hardware slowdown."
        return "The work itself takes longer, and nothing that is monitored says why. Is the device shared?"
