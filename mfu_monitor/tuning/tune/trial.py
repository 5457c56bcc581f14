"""Tries one change on top of those that were kept: does it fit, does it compute the same, and is it faster?"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.recipe import Setting
from mfu_monitor.schema.tuning import DIFFERS, NOT_TRIED, OUT_OF_MEMORY
from mfu_monitor.text import percent
from mfu_monitor.tuning.tune.agreement import Difference, Outcome, Precision, Replay
from mfu_monitor.tuning.tune.rig import RejectedError, Rig, Settings, Side

T = TypeVar("T")

HEADROOM = 0.1  # of the memory
_DRAWING_S, _MOST_DRAWS = 1.5, 64  # for one mean. A check takes six


def check_memory(base: Side, side: Side) -> None:
    """A run that has less headroom as it is may keep to that."""
    if (used := side.memory.fraction or 0) > _fullest(base):
        raise RejectedError(
            OUT_OF_MEMORY, f"it fills {used:.0%} of the memory, and {HEADROOM:.0%} is kept free."
        )


def _fullest(base: Side) -> float:
    return max(1 - HEADROOM, 1.01 * (base.memory.fraction or 0))


def most_that_fits(rig: Rig, replay: Replay, base: Side, setting: Setting) -> Setting:
    """Grows the amount as far as a line through the readings allows, since a CPU does not survive too much."""
    used = {0: base.memory.fraction or 0.0}
    too_many, refusal = setting.out_of + 1, None
    amount = math.ceil(setting.out_of / 8)
    while amount > max(used):
        settings = (*base.settings, replace(setting, amount=amount))
        try:
            rig.on_all_ranks(settings, replay.rehearse)
            side = rig.warm_up(settings)
            check_memory(base, side)
            used[amount] = side.memory.fraction or 0.0
        except RejectedError as error:
            if error.status != OUT_OF_MEMORY:
                raise
            too_many, refusal = amount, error
        best = max(used)
        amount = (best + too_many) // 2 if refusal else min(4 * best, setting.out_of)
        if best:
            below = sorted(used)[-2]
            if (slope := (used[best] - used[below]) / (best - below)) > 0:
                amount = min(amount, best + int((_fullest(base) - used[best]) / slope))
    if refusal and not max(used):
        raise refusal
    return replace(setting, amount=max(used))


def check_agreement(rig: Rig, replay: Replay, base: Side, changed: Settings, precision: Precision) -> str:
    """Returns a remark, if the tolerance had to be the model's own."""
    references: list[Outcome] = []  # this rank's own

    def unchanged(action: Callable[[], T]) -> list[T]:
        def guarded() -> T:
            try:
                return action()
            except ours() as error:
                detail = f"the model could not be run again on one batch, to check the results ({describe(error)})."
                raise RejectedError(NOT_TRIED, detail) from None

        return rig.on_all_ranks(base.settings, guarded)

    def difference(draws: int) -> Difference:
        unchanged(lambda: references.append(replay.outcome(draws)))
        return _largest(rig.on_all_ranks(changed, lambda: references[-1].difference(replay.outcome(draws))))

    if (found := difference(draws := 1)).is_within(precision.tolerance):
        return ""
    if not _largest(unchanged(replay.own_randomness)).is_within(precision.tolerance):
        found = difference(draws := min(math.ceil(_DRAWING_S / base.step_s), _MOST_DRAWS))
    allowed = _largest(unchanged(lambda: replay.own_tolerance(references[-1], precision, draws)))
    seen, limits = f"the gradients differ by {_amount(found.gradients)}", percent(allowed.gradients)
    if len(references[-1].losses):
        seen += f" and the loss by {_amount(found.loss)}"
        limits += f" and {percent(allowed.loss)}"
    if draws > 1:
        seen += f" over {draws} random draws"
    if not found.is_within(allowed):
        raise RejectedError(DIFFERS, f"{seen}, and the tolerance is {limits}.")
    return f"{seen}. Rounding or dropout moves this model so much that the tolerance is {limits}."


def _largest(differences: list[Difference]) -> Difference:
    return Difference(*map(max, zip(*differences, strict=True)))


def _amount(fraction: float) -> str:
    return percent(fraction) if math.isfinite(fraction) else "any amount"
