"""Tells which segments of a run log are parts of one run, and which of their steps were done again.

A segment resumes a run that began at an earlier step on the same hardware, unless their FLOP totals disagree.
A job that is preempted often has thousands of parts, so no part is compared with all those before it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from enum import IntEnum

import numpy as np

from mfu_monitor.report.segments import Segment


class _Fit(IntEnum):
    """How sure it is that a segment resumes a run."""

    NONE = 0
    GAP = 1  # the last steps of a killed run may not have been written
    SAME_STEP = 2
    SAME_TOTAL = 3


def _start(segment: Segment) -> int:
    return int(segment["step"][0])


def _joints(segment: Segment) -> tuple[int, int]:
    """Returns the steps a segment may follow. Lightning 2.4 repeats the number of the last step before a resume."""
    return _start(segment) - 1, _start(segment)


class _Parts:
    """The segments of one run so far, and its FLOP totals at the steps that any segment may follow."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._totals: dict[int, set[float]] = defaultdict(set)

    def add(self, segment: Segment, joints: np.ndarray) -> None:
        """`joints` are the sorted steps that any segment of the file may follow."""
        self.segments.append(segment)
        steps = segment["step"]
        wanted = joints.take(joints.searchsorted(steps), mode="clip") == steps
        for step, total in zip(steps[wanted], segment["total_flops"][wanted], strict=True):
            totals = self._totals[int(step)]  # an empty set still tells that the run had this step
            if math.isfinite(total):
                totals.add(total)

    def fit(self, segment: Segment) -> _Fit:
        old, new = self.segments[0].header, segment.header
        if _start(segment) <= _start(self.segments[0]):
            return _Fit.NONE
        # Figures from different hardware, or under different conventions, do not add up.
        if (old.device, old.world_size, old.attention) != (new.device, new.world_size, new.attention):
            return _Fit.NONE
        stages = {own.summary.stage for own in (self.segments[-1], segment) if own.summary}
        if len(stages) > 1:
            return _Fit.NONE
        before = [self._totals[step] for step in _joints(segment) if step in self._totals]
        if not before:
            return _Fit.GAP
        carried = segment["total_flops"][0] - segment["step_flops"][0]
        if carried > 0 and any(before):
            same = any(math.isclose(total, carried, rel_tol=1e-9) for totals in before for total in totals)
            return _Fit.SAME_TOTAL if same else _Fit.NONE
        return _Fit.SAME_STEP


def _resumed(runs: list[_Parts], segment: Segment) -> _Parts | None:
    """Returns the run that fits best, and of several the newest."""
    resumed, best = None, _Fit.NONE
    for run in reversed(runs):
        if (fit := run.fit(segment)) > best:
            resumed, best = run, fit
        if best == _Fit.SAME_TOTAL:
            break
    return resumed


def group_by_run(segments: list[Segment]) -> list[list[Segment]]:
    """Segments without a step are left out, unless there are no others."""
    started = [segment for segment in segments if segment.last_step]
    joints = np.unique(np.array([_joints(segment) for segment in started], float))
    earliest = min(map(_start, started), default=0)
    runs: list[_Parts] = []
    for segment in started:
        run = _resumed(runs, segment) if _start(segment) > earliest else None
        if run is None:
            run = _Parts()
            runs.append(run)
        run.add(segment, joints)
    return [run.segments for run in runs] or [segments[-1:]]


def last_tries(numbers: list[np.ndarray]) -> np.ndarray:
    """Takes each part's step numbers, and returns the places of the steps that no later part did again.

    They are in step order: a retry from an older checkpoint leaves later steps before it in the file.
    """
    steps = np.concatenate(numbers)
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    parts = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))[order]
    last_part = parts[steps.searchsorted(steps, side="right") - 1]
    return order[parts == last_part]
