"""The verdict of `--fail-slower`.

The measured slowdown decides which side of the threshold a run is on, and the interval whether that can be trusted. If
the whole interval had to lie on one side, ordinary noise would leave most verdicts open. So it may reach over the
threshold by a factor of two: a failed run is surely half as slow as that, and a passed one surely not twice as slow.
"""

from __future__ import annotations

from collections.abc import Sequence

from mfu_monitor.report.compare.differences import Obstacle
from mfu_monitor.report.compare.intervals import ROUNDING, Change

PASSED, SLOWER, CANNOT_TELL = "passed", "slower", "cannot tell"
EXIT_STATUSES = {None: 0, PASSED: 0, SLOWER: 1, CANNOT_TELL: 3}

_LEEWAY = 2
_LEAST_STEPS_TO_PASS = 10  # fewer cannot show how neighbouring steps are correlated


def verdict(speed: Change, percent: float, obstacles: Sequence[Obstacle], steps: int) -> tuple[str, str]:
    """Returns the verdict and its reason. `steps` are the steady ones of the side that has fewer."""
    allowed, limit = percent / 100 + ROUNDING, f"{percent:g}%"
    if fatal := [each for each in obstacles if not each.may_fail]:
        return CANNOT_TELL, fatal[0].text
    is_over = 1 - speed.ratio > allowed
    if is_over and speed.high is not None and 1 - speed.high > allowed / _LEEWAY:
        return SLOWER, f"throughput fell by more than the {limit} allowed"
    if obstacles:
        return CANNOT_TELL, obstacles[0].text
    if speed.low is None or steps < _LEAST_STEPS_TO_PASS:
        return CANNOT_TELL, f"each side needs at least {_LEAST_STEPS_TO_PASS} steady steps"
    if is_over or 1 - speed.low > allowed * _LEEWAY:
        return CANNOT_TELL, f"the runs are too noisy for a threshold of {limit}. Run longer, or add repeats"
    return PASSED, f"throughput did not fall by more than the {limit} allowed"
