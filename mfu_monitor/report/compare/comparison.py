"""Compares two runs, or two sets of repeats. The result is plain data, which result.py puts into words."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mfu_monitor.report.compare import causes, differences, gate, profiles
from mfu_monitor.report.compare.result import Comparison, Described
from mfu_monitor.report.compare.sides import Pair, Side, column, peak_memory, seconds, steps
from mfu_monitor.report.cost import CostChange, check_price, cost_change
from mfu_monitor.report.runs import Run, read_runs
from mfu_monitor.schema.records import CHECKPOINT, TOO_HIGH, TOO_LOW, VALIDATION

_OTHER_PAUSES = 0.05  # of the steps' time, which is worth a note

Source = str | os.PathLike[str]


def compare(
    base: Source, new: Source, *, fail_slower: float | None = None, price: float | None = None
) -> Comparison:
    """Says whether `new` is slower than `base`, how sure that is, and why. `print` the result to read it.

    Args:
        base: A run log, or a folder of repeats.
        new: The same, after a change.
        fail_slower: The fall in throughput to allow, in percent. It gives the result a `verdict`.
        price: Of one device for an hour, to get what the change costs.
    """
    if fail_slower is not None and not 0 <= fail_slower < 100:
        raise ValueError(
            f"the slowdown to allow is a percentage from 0 to below 100, and not {fail_slower:g}"
        )
    check_price(price)
    sides = []
    for label, source in (("BASE", base), ("NEW", new)):
        path = Path(os.path.expanduser(source))
        sides.append(Side.of(label, os.fspath(source), read_runs([path]), is_folder=path.is_dir()))
    return _compare(Pair(*sides), fail_slower, price)


def against_first(runs: Sequence[Run], price: float | None) -> dict[int, Comparison]:
    """Compares each run with the first, by its place, where both have steady steps of one stage."""
    first = runs[0]
    return {
        place: _compare(Pair(Side("BASE", first.name, [first]), Side("NEW", run.name, [run])), None, price)
        for place, run in enumerate(runs)
        if place and run.summary.stage == first.summary.stage and _is_steady(run) and _is_steady(first)
    }


def _is_steady(run: Run) -> bool:
    return run.summary.steady_steps > 0 and len(steps(run)) > 0


@np.errstate(all="ignore")  # what is not finite is left out
def _compare(pair: Pair, fail_slower: float | None, price: float | None) -> Comparison:
    unit = pair.unit
    throughput, step_time = pair.change(unit.amounts, seconds), pair.change(seconds, steps)
    if not (throughput and step_time):
        raise ValueError(f"the step times of {pair.base.name} or {pair.new.name} are too small to be real")
    obstacles = differences.obstacles(pair)
    verdict, reason = None, ""
    if fail_slower is not None:
        fewest = min(side.steady_steps for side in pair.sides)
        verdict, reason = gate.verdict(throughput, fail_slower, obstacles, fewest)
    return Comparison(
        speed_ratio=throughput.ratio,
        verdict=verdict,
        reason=reason,
        base=_described(pair.base),
        new=_described(pair.new),
        unit=unit.name,
        throughput=throughput,
        mfu=pair.change(column("peak_s"), seconds),
        step_time_s=step_time,
        peak_memory_gib=pair.change_of(peak_memory),
        obstacles=tuple(each.text for each in obstacles),
        causes=(*causes.work_and_pace(pair), *profiles.odd_blocks(pair)),
        parts=tuple(causes.step_parts(pair)),
        waterfall=tuple(profiles.waterfall_changes(pair)),
        modules=tuple(profiles.module_changes(pair)),
        kernels=tuple(profiles.kernel_changes(pair)),
        differences=tuple(differences.differences(pair)),
        cost=None if price is None else _cost(pair, throughput.base, throughput.new, price),
        notes=tuple(_notes(pair)),
    )


def _described(side: Side) -> Described:
    return Described(side.name, len(side.runs), side.steady_steps, side.runs[0].summary.device)


def _cost(pair: Pair, base_rate: float, new_rate: float, price: float) -> CostChange:
    base, new = (side.runs[-1] for side in pair.sides)
    return cost_change(
        price, base_rate / base.header.world_size, new_rate / new.header.world_size, base.spent, new.spent
    )


def _pauses(side: Side) -> float:
    """Returns the time in validation and saves, over that in steps."""
    shares = (
        sum(s.time_outside_steps.get(cause, 0.0) for cause in (VALIDATION, CHECKPOINT)) / (s.goodput or 1.0)
        for s in (run.summary for run in side.runs)
    )
    return sum(shares) / len(side.runs)


def _notes(pair: Pair) -> list[str]:
    notes = []
    for side in pair.sides:
        summaries = [run.summary for run in side.runs]
        own = [note for run in side.runs for note in run.notes]
        if side.left_out:
            own.append(
                f"{side.left_out:,} of its {side.left_out + len(side.runs):,} runs are left out. Only trainings with "
                "steady steps count where there are any, and of a single log only the last."
            )
        own += [
            f"Throughput dropped by {run.drop.lost:.0%} at step {run.drop.since:,}."
            for run in side.runs
            if run.drop
        ]
        if not side.steady_steps:
            own.append("No step was steady, so the figures are of the fastest, and may be too low.")
        if any(s.missing for s in summaries):
            own.append("The FLOP count is incomplete, so the MFU is a lower bound.")
        if any(s.estimated_fraction for s in summaries):
            own.append("Some of the FLOP count is an estimate.")
        if any(s.hardware_check in (TOO_HIGH, TOO_LOW) for s in summaries):
            own.append("The GPU's own counters contradict the FLOP count, and so the MFU.")
        notes += [f"{side.label}: {note}" for note in dict.fromkeys(own)]
    base, new = map(_pauses, pair.sides)
    if abs(new - base) >= _OTHER_PAUSES:
        notes.append(
            f"Validation and saves add {new:.0%} to the time of NEW's steps, and {base:.0%} to BASE's. "
            "The figures and the verdict are of the steps alone."
        )
    if len({run.summary.attention for run in pair.runs}) > 1:
        notes.append("The runs count attention differently, so their MFUs do not compare.")
    if not all(run.header.workload for run in pair.runs):
        notes.append(
            "A log from before version 0.2 names no model, so only the sizes of the steps were checked."
        )
    if len(pair.runs) == 2:
        notes.append(
            "With one run a side, the intervals leave out how much processes differ. Repeats would show it."
        )
    if not all(map(profiles.explanations, pair.sides)):
        notes.append("To see which modules and kernels changed, run both with --explain or explain=True.")
    return notes
