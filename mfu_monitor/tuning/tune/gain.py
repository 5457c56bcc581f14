"""Whether a change's gain is clear of the noise.

The step is timed with and without the change in turns, so that a machine's drift falls on both alike. Each round gives
one ratio, and rounds go on until Student's t test on their logarithms has an answer.
"""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

MIN_GAIN = 1.03  # less is not worth a change
FEWEST_ROUNDS, MOST_ROUNDS = 3, 8
_T_AT_99_PERCENT = {3: 6.96, 4: 4.54, 5: 3.75, 6: 3.36, 7: 3.14, 8: 3.0}  # one-sided, by the number of rounds
_HOPELESS = 0.7


@dataclass
class Rounds:
    """A step's seconds in each round."""

    without: list[float] = field(default_factory=list)
    with_change: list[float] = field(default_factory=list)

    def add(self, without_s: float, with_change_s: float) -> None:
        self.without.append(without_s)
        self.with_change.append(with_change_s)

    def _logs(self) -> list[float]:
        logs = sorted(math.log(a / b) for a, b in zip(self.without, self.with_change, strict=True))
        return logs[1:-1] if len(logs) > 5 else logs  # a round may have met a validation or a save

    def _error(self) -> float:
        logs = self._logs()
        error = statistics.stdev(logs) / math.sqrt(len(logs))
        return error * len(self.without) / len(logs)  # what is left after trimming varies less

    @property
    def speedup(self) -> float:
        return math.exp(statistics.median(self._logs()))

    @property
    def is_clear_gain(self) -> bool:
        logs = self._logs()
        if len(logs) < FEWEST_ROUNDS:
            return False
        pairs = zip(self.without, self.with_change, strict=True)
        if len(self.without) == MOST_ROUNDS and all(a >= MIN_GAIN * b for a, b in pairs):
            return True  # by chance once in 256, however much the gains differ
        return (
            self.speedup >= MIN_GAIN and statistics.fmean(logs) > _T_AT_99_PERCENT[len(logs)] * self._error()
        )

    @property
    def is_settled(self) -> bool:
        logs, rounds = self._logs(), len(self.without)
        if rounds < FEWEST_ROUNDS:
            return rounds > 0 and max(logs) < math.log(_HOPELESS)
        is_clearly_small = statistics.fmean(logs) + 1.5 * self._error() < math.log(MIN_GAIN)
        return self.is_clear_gain or is_clearly_small or rounds >= MOST_ROUNDS
