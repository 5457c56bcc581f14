"""BASE and NEW, each one run or several repeats, and the figures that are compared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mfu_monitor.report.compare.intervals import Change, Estimate, change, rate
from mfu_monitor.report.runs import Run
from mfu_monitor.schema.records import TRAINING
from mfu_monitor.schema.summary import generates_without_training

Amounts = Callable[[Run], np.ndarray]  # of something, in each of a run's blocks of steps


def steps(run: Run) -> np.ndarray:
    return run.blocks.steps


def column(name: str) -> Amounts:
    """Takes a field of `Work`."""
    return lambda run: getattr(run.blocks.work, name)


seconds = column("seconds")


def job_flops(run: Run) -> np.ndarray:
    return column("flops")(run) * run.summary.devices


def _real_tokens(run: Run) -> np.ndarray:
    real = column("real_tokens")(run)
    return np.where(np.isnan(real), column("tokens")(run), real)


class Unit(NamedTuple):
    """What throughput is counted in."""

    name: str  # in the singular
    amounts: Amounts


@dataclass(frozen=True)
class Side:
    label: str  # BASE or NEW
    name: str
    runs: Sequence[Run]
    left_out: int = 0  # runs of another stage, without a steady step, or earlier in one log

    @classmethod
    def of(cls, label: str, name: str, found: Sequence[Run], *, is_folder: bool) -> Side:
        """A log is appended to, so its earlier runs are likely to be of earlier code, and no repeats."""
        runs = [run for run in found if len(steps(run))]
        if not runs:
            raise ValueError(f"{name} has no finished step to compare")
        runs = [run for run in runs if run.summary.stage == TRAINING] or runs
        runs = [run for run in runs if run.summary.steady_steps] or runs
        runs = runs if is_folder else runs[-1:]
        return cls(label, name, runs, len(found) - len(runs))

    @property
    def steady_steps(self) -> int:
        return sum(run.summary.steady_steps for run in self.runs)

    def mean(self, amounts: Amounts, per: Amounts) -> float:
        """Is NaN where it is not known."""
        return float(np.mean([amounts(run).sum() / per(run).sum() for run in self.runs]))


@dataclass(frozen=True)
class Pair:
    base: Side
    new: Side

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.base, self.new

    @property
    def runs(self) -> list[Run]:
        return [*self.base.runs, *self.new.runs]

    @property
    def unit(self) -> Unit:
        """The best that all runs have. Padding is left out, or else dropping it would pass for a slowdown."""
        has_padding = any(run.summary.padding_fraction for run in self.runs)
        units = [
            Unit("real token" if has_padding else "token", _real_tokens),
            Unit("sample", column("samples")),
        ]
        if all(generates_without_training(run.summary) for run in self.runs):
            units.insert(0, Unit("generated token", column("generated_tokens")))
        known = (unit for unit in units if all(unit.amounts(run).sum() > 0 for run in self.runs))
        return next(known, Unit("step", steps))

    @property
    def counts_compare(self) -> bool:
        """Whether a difference in the FLOP counts is one in the work."""
        summaries = [run.summary for run in self.runs]
        return len({(s.attention, s.missing) for s in summaries}) == 1

    def change(self, amounts: Amounts, per: Amounts) -> Change | None:
        return self.change_of(lambda run: rate(amounts(run), per(run)))

    def change_of(self, estimate: Callable[[Run], Estimate | None]) -> Change | None:
        """Returns None unless every run has the figure."""
        base, new = ([own for run in side.runs if (own := estimate(run))] for side in self.sides)
        return change(base, new) if len(base) + len(new) == len(self.runs) else None


def peak_memory(run: Run) -> Estimate | None:
    """A high-water mark is one reading, so only repeats can show how it varies."""
    return Estimate(run.summary.peak_memory_gib) if run.summary.peak_memory_gib else None
