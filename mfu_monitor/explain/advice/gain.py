"""Turns what a change saves on the device, and on the host, into what it saves of the step.

The host launches kernels while the device runs earlier ones, so the slower of the two sets the pace:

    step = max(device, host) + stalls

`stalls` is the idle time that a slow host does not account for. It comes from waits for the device, after which the
queue of kernels is empty. A wait itself is short: the rest of a stall is the host catching up, which it may do sooner
with less to launch. On a CPU nothing overlaps, and the step is the sum of the two.

Every estimate is made three times: for the worst case, the likely one and the best.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

Cases = tuple[float, float, float]  # the worst, the likely and the best

# The most that Python, autograd and the driver take for one kernel. A host that needs more is doing something else.
LONGEST_LAUNCH_S = 100e-6
_SOONER = (0.0, 0.5, 0.7)  # of the share of launches that go: less than all, since the device is faster too
AT_MOST = (0.3, 1.0, 1.0)  # for a cost that is known, where only the user knows how much of it can go


class Gain(NamedTuple):
    """The seconds that a change saves of a step."""

    least_s: float
    likely_s: float
    most_s: float
    on_device_s: float = 0.0  # what it would save if the host kept up

    @classmethod
    def of(cls, seconds: float, shares: Cases = (1.0, 1.0, 1.0)) -> Gain:
        return cls(*times(seconds, shares))


def times(value: float, factors: Cases) -> Cases:
    worst, likely, best = factors
    return value * worst, value * likely, value * best


@dataclass(frozen=True, kw_only=True)
class Pace:
    device_s: float
    idle_s: float
    host_s: Cases
    launches: float
    waits: float
    overlaps: bool

    def gain(self, device_s: Cases, launches: Cases, stall_share: Cases) -> Gain:
        """Takes the seconds that the device saves, the launches that go, and the share of the stalls that goes."""
        least, likely, most = map(self._saved_s, self.host_s, device_s, launches, stall_share, _SOONER)
        return Gain(least, likely, most, on_device_s=device_s[1])

    def _saved_s(
        self, host_s: float, device_s: float, launches: float, stall_share: float, sooner: float
    ) -> float:
        device_s = min(device_s, self.device_s)
        host_s = host_s if self.overlaps else self.idle_s
        launching_s = min(launches, self.launches) * min(host_s / (self.launches or 1), LONGEST_LAUNCH_S)
        if not self.overlaps:
            return device_s + launching_s
        before_s = max(self.device_s, host_s)
        stalls_s = self.device_s + self.idle_s - before_s
        after_s = max(self.device_s - device_s, host_s - launching_s)
        catching_up_s = max(0.0, stalls_s - self.waits * LONGEST_LAUNCH_S) if self.waits else 0.0
        stalls_after_s = (stalls_s - sooner * catching_up_s * launching_s / (host_s or 1)) * (1 - stall_share)
        return before_s + stalls_s - after_s - stalls_after_s
