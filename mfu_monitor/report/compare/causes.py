"""Why the speed changed: more work or slower work, and which parts of the step take longer.

    throughput = FLOPs a second / FLOPs a token

So a change in throughput is the product of two, and the FLOP count tells them apart. Times are compared for equal work:
where NEW's steps have twice the tokens, half of its step stands against one of BASE.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import isnan

import numpy as np

from mfu_monitor.report.compare.intervals import is_clear
from mfu_monitor.report.compare.sides import Amounts, Pair, column, job_flops, seconds, steps
from mfu_monitor.report.runs import Run
from mfu_monitor.text import number, percent

VISIBLE = 0.01  # a smaller change is no cause, as a share of the figure or of the step


@dataclass(frozen=True)
class PartChange:
    """Seconds for the work of one step of BASE."""

    name: str
    base_s: float
    new_s: float
    # "base" or "new", if that side's list of the heaviest lacks it. Then its time is at most the one here.
    bounded: str = ""

    @property
    def added_s(self) -> float:
        return self.new_s - self.base_s


def scale_of(pair: Pair) -> float:
    """The steps of NEW that do the work of one step of BASE."""
    base, new = (side.mean(pair.unit.amounts, steps) for side in pair.sides)
    return base / new


def _more_or_fewer(ratio: float) -> str:
    if ratio >= 2:
        return f"{number(round(ratio, 2))} times as many"
    return f"{percent(abs(ratio - 1))} {'more' if ratio > 1 else 'fewer'}"


def work_and_pace(pair: Pair) -> Iterator[str]:
    unit = pair.unit
    work, pace = pair.change(job_flops, unit.amounts), pair.change(column("flops"), seconds)
    if not (work and pace and pair.counts_compare):
        yield "More work cannot be told from slower work, since the FLOP counts are missing or do not compare."
        return
    does_other_work, has_other_pace = is_clear(work, VISIBLE), is_clear(pace, VISIBLE)
    at_pace = f"{_more_or_fewer(pace.ratio)} FLOPs a second"
    base_devices, new_devices = (side.runs[0].header.world_size for side in pair.sides)
    if base_devices != new_devices:
        yield f"The devices went from {base_devices:,} to {new_devices:,}. FLOPs a second are those of each."
    if does_other_work:
        per_unit = f"each {unit.name} takes {_more_or_fewer(work.ratio)} FLOPs"
        rest = at_pace if has_other_pace else "about as many FLOPs a second as before"
        yield f"{'More' if work.ratio > 1 else 'Less'} work: {per_unit}. NEW does {rest}."
    elif has_other_pace:
        how = "faster" if pace.ratio > 1 else "more slowly"
        yield f"The same work, done {how}: as many FLOPs a {unit.name} as before, and {at_pace}."
    else:
        yield f"Neither the FLOPs a {unit.name} nor those a second have clearly changed by themselves."
    base, new = (side.mean(column("hardware_s"), column("peak_s")) - 1 for side in pair.sides)
    if abs(new - base) >= VISIBLE:
        yield f"Activation checkpointing recomputes {new:.0%} on top of those FLOPs in NEW, and {base:.0%} in BASE."


def _waiting_for_ranks(run: Run) -> np.ndarray:
    return seconds(run) * (run.summary.straggler_spread or 0.0)


_PARTS: Mapping[str, Amounts] = {
    "data wait": lambda run: np.nan_to_num(column("wait_s")(run)),
    "other work between batches": column("between_s"),
    "generation": column("generation_s"),
}


def _model(run: Run) -> np.ndarray:
    return seconds(run) - sum(amounts(run) for amounts in _PARTS.values())


def step_parts(pair: Pair) -> list[PartChange]:
    """The parts add up to the step, but for the wait for other ranks, which is in them already."""
    parts = {
        "the model and the optimizer": _model,
        **_PARTS,
        "(of all these, the slowest rank's lag)": _waiting_for_ranks,
    }
    scale = scale_of(pair)
    found = [
        PartChange(name, pair.base.mean(amounts, steps), pair.new.mean(amounts, steps) * scale)
        for name, amounts in parts.items()
    ]
    return [part for part in found if (part.base_s or part.new_s) and not isnan(part.added_s)]
