"""What a rule is given, what it returns, and how it is registered.

A rule that sees a cost, but no gain that it can stand behind, returns a string, which is shown as a note. One with
several findings yields them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mfu_monitor.explain.advice.gain import Cases, Gain, Pace
from mfu_monitor.explain.capture import Capture, Recording
from mfu_monitor.explain.profile import DATA, Profile
from mfu_monitor.explain.waterfall import BETWEEN, HOST, Breakdown
from mfu_monitor.text import duration, percent

MIN_GAIN = 0.05  # of the step time: less is lost in the noise between steps
TRAINER_S = 0.001  # a trainer's own work between batches takes nearly this long


@dataclass(frozen=True)
class Context:
    """All that a rule may look at. A part is one of the waterfall's, and times are per step."""

    breakdown: Breakdown
    profile: Profile
    capture: Capture

    @property
    def recording(self) -> Recording:
        return self.capture.recording

    @property
    def host_bound(self) -> bool:
        # A good run has some gaps between kernels too. On a CPU, Python never overlaps the work.
        return self.seconds(HOST) > (0.35 if self.recording.on_cpu else 0.15) * self.breakdown.profiled_s

    @property
    def waits_for_data(self) -> bool:
        return self.seconds(DATA) >= TRAINER_S and self.share(DATA) >= MIN_GAIN

    def seconds(self, part: str) -> float:
        return self.breakdown.spent.get(part, 0.0)

    def share(self, part: str) -> float:
        return self.breakdown.share(self.seconds(part))

    def describe(self, seconds: float) -> str:
        return f"{duration(seconds)} a step ({percent(self.breakdown.share(seconds))})"

    @cached_property
    def pace(self) -> Pace:
        idle_s = self.seconds(HOST)
        working_s = self.breakdown.profiled_s - self.seconds(DATA) - self.seconds(BETWEEN)
        # The host's time in a steady step has its waits for the device in it, so it is only a bound.
        at_most_s = min(working_s, self.capture.host_s or working_s)
        # It is at work whenever the device waits for it, and all the time if it lags and never waits.
        at_least_s = working_s if self.host_bound and not self.profile.syncs else idle_s
        host = self.profile.host
        worst, likely, best = (max(at_least_s, min(host.busy_s / by, at_most_s)) for by in host.slowed_by)
        return Pace(
            device_s=working_s - idle_s,
            idle_s=idle_s,
            host_s=(worst, likely, best),
            launches=self.profile.launches,
            waits=sum(self.profile.syncs.values()),
            overlaps=not self.recording.on_cpu,
        )

    def gain(
        self,
        device_s: Cases,
        launches: Cases = (0, 0, 0),
        stall_share: Cases = (0, 0, 0),
    ) -> Gain:
        """Returns what the step gains if the device saves these seconds, and the host these launches."""
        gain = self.pace.gain(device_s, launches, stall_share)
        # A loader's workers may set the pace, and then a faster step only waits longer for them.
        return gain._replace(least_s=0.0) if self.waits_for_data else gain


class Suggestion(NamedTuple):
    title: str
    evidence: str
    change: str
    saved_s: Gain | float
    measured: bool = False  # whether the gain was timed, or only estimated
    min_gain: float = MIN_GAIN  # the share of the step that makes the change worth its trouble


Rule = Callable[[Context], Suggestion | str | Iterator[Suggestion | str] | None]
RULES: dict[str, Rule] = {}


def rule(name: str) -> Callable[[Rule], Rule]:
    """Registers a rule. Its advice is stored and shown under `name`."""

    def register(function: Rule) -> Rule:
        if name in RULES:
            raise ValueError(f"there is already an advice rule named {name!r}")
        RULES[name] = function
        return function

    return register
