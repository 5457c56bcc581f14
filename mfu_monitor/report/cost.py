"""What a run costs at the user's price for a device-hour, in whatever currency that is.

All of the wall time is paid for, so the cost so far has start-up, validation and steps that were done twice. The cost
of a million tokens is that of steady steps alone, since that is what more tokens would cost.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, isfinite
from typing import Any, NamedTuple

from mfu_monitor.report.segments import Step
from mfu_monitor.schema.explanation import Explanation, saved_shares
from mfu_monitor.schema.records import TRAINING, Drop
from mfu_monitor.schema.tuning import KEPT, Tuning
from mfu_monitor.text import money

HOUR_S = 3600
_DEAREST = 1e12


def check_price(price: float | None) -> None:
    if price is not None and not 0 < price < _DEAREST:
        raise ValueError(f"the price is that of one device for an hour, a positive number, and not {price:g}")


class Spent(NamedTuple):
    """Seconds, summed over the job's devices."""

    wall_s: float = 0.0
    steps_s: float = 0.0  # the part of that in steps
    left_s: float = 0.0  # to the end of the run, if it knows its length
    steps_left_s: float = 0.0

    def then(self, steps_s: float, last: Step, devices: int, goodput: float | None = None) -> Spent:
        """Adds a part of the run: its steps' time and its last step, and its goodput if it has ended."""
        wall_s = steps_s / next(share for share in (goodput or 0.0, last.goodput, 1.0) if share > 1e-9)
        left_s = max(0.0, last.time_left_s)  # which makes 0 of NaN
        pace = last.goodput / (1 - last.startup_fraction) if last.startup_fraction < 1 else 1.0
        return Spent(
            self.wall_s + wall_s * devices,
            self.steps_s + steps_s * devices,
            left_s * devices,
            left_s * devices * (pace if 0 < pace < 1 else 1.0),  # start-up does not come again
        )


@dataclass(frozen=True)
class Saving:
    """What a piece of advice would save, as a range."""

    title: str
    per_million: tuple[float, float] | None
    per_run: tuple[float, float]  # over all of a run like this one


@dataclass(frozen=True, kw_only=True)
class Cost:
    price: float
    per_hour: float  # of the whole job
    so_far: float
    to_the_end: float | None
    unit: str  # "token", "generated token" or "sample", or "" if there is no throughput
    per_million: float | None
    drop_since_step: int | None = None
    drop_per_hour: float | None = None  # what a lasting drop in throughput wastes
    drop_to_the_end: float | None = None
    advice: tuple[Saving, ...] = ()


def per_million(price: float, per_device_s: float) -> float:
    """Takes the tokens or samples that one device does in a second."""
    return price / HOUR_S / per_device_s * 1e6


def _throughput(rates: Mapping[str, Any], stage: str) -> tuple[str, float | None]:
    if stage != TRAINING and rates.get("generated_tokens_per_s") and rates.get("generation_fraction"):
        return "generated token", rates["generated_tokens_per_s"] * rates["generation_fraction"]
    return (
        ("token", rates["tokens_per_s"])
        if rates.get("tokens_per_s")
        else ("sample", rates.get("samples_per_s"))
    )


def cost_of(
    price: float,
    devices: int,
    spent: Spent,
    rates: Mapping[str, Any],
    *,
    stage: str,
    drop: Drop | None,
    explanation: Explanation | None,
) -> Cost:
    """`rates` are the job's, by the names of their metrics."""
    unit, rate = _throughput(rates, stage)
    million = per_million(price, rate / devices) if rate else None
    million = million if million and isfinite(million) else None
    of_steps = price * (spent.steps_s + spent.steps_left_s) / HOUR_S
    lost = drop.lost if drop else 0.0
    return Cost(
        price=price,
        per_hour=price * devices,
        so_far=price * spent.wall_s / HOUR_S,
        to_the_end=price * spent.left_s / HOUR_S or None,
        unit=unit if million else "",
        per_million=million,
        drop_since_step=drop.since if drop else None,
        drop_per_hour=lost * price * devices or None,
        drop_to_the_end=lost * price * spent.steps_left_s / HOUR_S or None,
        advice=tuple(_savings(explanation, million, of_steps)) if explanation else (),
    )


def _savings(explanation: Explanation, million: float | None, of_steps: float) -> Iterator[Saving]:
    for advice in explanation.advice:
        least, most = saved_shares(advice, explanation.step_time_s)
        per_million = (least * million, most * million) if million else None
        yield Saving(advice.title, per_million, (least * of_steps, most * of_steps))


def cost_phrases(cost: Cost) -> list[str]:
    phrases = [f"{money(cost.so_far)} so far"]
    if cost.to_the_end:
        phrases.append(f"{money(cost.to_the_end)} more to the end")
    if cost.per_million:
        phrases.append(f"{money(cost.per_million)} per million {cost.unit}s")
    return phrases


def drop_text(cost: Cost) -> str:
    if cost.drop_per_hour is None:
        return ""
    to_the_end = f", or {money(cost.drop_to_the_end)} to the end" if cost.drop_to_the_end else ""
    return f"the drop at step {cost.drop_since_step:,} wastes {money(cost.drop_per_hour)} an hour{to_the_end}"


def saving_text(cost: Cost, saving: Saving) -> str:
    def span(ends: tuple[float, float]) -> str:
        return " to ".join(dict.fromkeys(map(money, ends)))

    million = f", or {span(saving.per_million)} per million {cost.unit}s" if saving.per_million else ""
    return f"saves {span(saving.per_run)} a run{million}"


def cost_lines(cost: Cost) -> list[str]:
    lines = [f"Cost, at {money(cost.price)} a device-hour: {', '.join(cost_phrases(cost))}"]
    if drop := drop_text(cost):
        lines.append(f"  While it lasts, {drop}")
    return lines + [f"  {own.title}: {saving_text(cost, own)}" for own in cost.advice]


@dataclass(frozen=True, kw_only=True)
class CostChange:
    price: float
    base_per_million: float
    new_per_million: float
    base_so_far: float
    new_so_far: float
    base_to_the_end: float | None
    new_to_the_end: float | None
    added_to_run: float  # to all of NEW's steps, over what they would cost at BASE's speed


def cost_change(
    price: float, base_per_device_s: float, new_per_device_s: float, base: Spent, new: Spent
) -> CostChange:
    per_s = price / HOUR_S
    return CostChange(
        price=price,
        base_per_million=per_million(price, base_per_device_s),
        new_per_million=per_million(price, new_per_device_s),
        base_so_far=per_s * base.wall_s,
        new_so_far=per_s * new.wall_s,
        base_to_the_end=per_s * base.left_s or None,
        new_to_the_end=per_s * new.left_s or None,
        added_to_run=per_s * (new.steps_s + new.steps_left_s) * (1 - new_per_device_s / base_per_device_s),
    )


def tuning_cost_lines(tuning: Tuning, price: float) -> list[str]:
    """A search ends its script early and does not know the run's length, so its figures are for an amount of work."""
    step_s, per_s = tuning.before.step_time_s or 0.0, price * tuning.devices / HOUR_S
    steps, work = 1000.0, "per 1,000 steps"
    if tuning.tokens_per_device:
        steps, work = 1e6 / tuning.tokens_per_device / tuning.devices, "per million tokens"
    before, search = per_s * step_s * steps, per_s * tuning.seconds
    lines = [f"Cost, at {money(price)} a device-hour: {money(before)} {work} as it is"]
    if not (tuning.kept and (saved_s := step_s * (1 - 1 / tuning.speedup)) > 0):
        return [*lines, f"  The search cost {money(search)}."]
    lines[0] += f", and {money(before / tuning.speedup)} with the changes"
    # The whole gain was timed anew at the end. The trials, also those that were replaced later, divide it.
    kept = [trial for trial in tuning.trials if trial.status == KEPT]
    each_s = per_s * steps * saved_s / sum(trial.saved_s for trial in kept)
    lines += [f"  {trial.title}: saves {money(each_s * trial.saved_s)}" for trial in kept]
    paid_off = ceil(tuning.seconds / saved_s)
    return [*lines, f"  The search cost {money(search)}, which has paid off after {paid_off:,} steps."]
