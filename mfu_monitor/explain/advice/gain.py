"""Turns what a change saves on the device, and on the host, into what it saves of the step.

The host launches kernels while the device runs earlier ones, so the slower of the two sets the pace:

    step = max(device, host) + stalls

`stalls` is the idle time that a slow host does not account for. It comes from waits for the device, after which the
queue of kernels is empty. On a CPU nothing overlaps, and the step is the sum of the two.

Every estimate is made three times: for the worst case, the likely one and the best.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

Cases = tuple[float, float, float]  # the worst, the likely and the best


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
    overlaps: bool

    def gain(self, device_s: Cases, host_share: Cases = (0, 0, 0), stall_share: Cases = (0, 0, 0)) -> Gain:
        """Takes the seconds that the device saves, and the shares of the host's work and of the stalls that go."""
        least, likely, most = map(self._saved_s, self.host_s, device_s, host_share, stall_share)
        return Gain(least, likely, most, on_device_s=device_s[1])

    def _saved_s(self, host_s: float, device_s: float, host_share: float, stall_share: float) -> float:
        device_s, host_share = min(device_s, self.device_s), min(host_share, 1.0)
        if not self.overlaps:
            return device_s + self.idle_s * host_share
        before_s = max(self.device_s, host_s)
        stalls_s = self.device_s + self.idle_s - before_s
        after_s = max(self.device_s - device_s, host_s * (1 - host_share))
        return before_s - after_s + stalls_s * stall_share
