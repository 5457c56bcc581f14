"""The mean step of a run, which the waterfall divides.

A run may generate in only one step of several. Those steps are much longer, and which of them are steady is chance.
So each kind of step has a mean of its own, and the two are weighted by how often the run has them.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from msgspec.structs import astuple

from mfu_monitor.core.mfu import ROUNDING_MARGIN
from mfu_monitor.schema.records import Work

STALL = 3.0  # a step that takes this many times the usual time is left out of the mean
_LONG_RUN = 20  # from this many steps on, only the later half counts


class MeanStep(NamedTuple):
    work: Work
    stalls: int  # the steps that it leaves out
    generating_share: float  # of the steps that it stands for
    without_generation: Work | None  # the mean of the steps that do not generate, if there are any


def mean_step(steps: Sequence[Work], generating_share: float | None = None) -> MeanStep:
    generating = [step for step in steps if step.generation_s > 0]
    others = [step for step in steps if not step.generation_s > 0]
    is_long = len(steps) >= _LONG_RUN
    if not generating or not others:
        mean, stalls = _mean_of_alike(steps, is_long)
        return MeanStep(mean, stalls, 1.0, None) if generating else MeanStep(mean, stalls, 0.0, mean)
    share = generating_share or share_that_generates([step.generation_s > 0 for step in steps])
    long, long_stalls = _mean_of_alike(generating, is_long)
    short, short_stalls = _mean_of_alike(others, is_long)
    mean = _times(long, share).plus(_times(short, 1 - share))
    return MeanStep(mean, long_stalls + short_stalls, share, short)


def share_that_generates(generated: Sequence[bool]) -> float:
    """Takes whether each step generated. Whole cycles are counted, unless generation seems to have stopped."""
    places = [place for place, flag in enumerate(generated) if flag]
    if len(places) > 1:
        cycle = (places[-1] - places[0]) / (len(places) - 1)
        if len(generated) - places[-1] <= 2 * cycle:
            return 1 / cycle
    return len(places) / max(len(generated), 1)


def trains(step: Work) -> bool:
    """Whether any FLOPs were counted outside generation, beyond the rounding of their sum."""
    return step.flops > ROUNDING_MARGIN * step.generation_flops


def _mean_of_alike(steps: Sequence[Work], is_long: bool) -> tuple[Work, int]:
    # A loader has batches in stock after any pause, which hides its pace from the earlier steps.
    steps = steps[len(steps) // 2 :] if is_long else steps
    pace = statistics.median((busy_s(step) - step.generation_s) / _amount(step) for step in steps)
    # A generation takes as long as its sequences happen to be, so a long one is no stall.
    kept = [step for step in steps if busy_s(step) <= STALL * (pace * _amount(step) + step.generation_s)]
    kept = kept or list(steps)
    return _times(reduce(Work.plus, kept), 1 / len(kept)), len(steps) - len(kept)


def busy_s(step: Work) -> float:
    """A step's time without that between its batches."""
    return step.seconds - step.wait_s - step.between_s


def _amount(step: Work) -> float:
    return step.flops - step.generation_flops if trains(step) else 1.0


def _times(work: Work, factor: float) -> Work:
    return Work(*(value * factor for value in astuple(work)))
