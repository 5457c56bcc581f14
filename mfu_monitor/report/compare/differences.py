"""What differs in the setting of two sides, and which of that keeps their speeds from being compared."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from mfu_monitor.report.compare.intervals import Estimate, is_clear, rate
from mfu_monitor.report.compare.sides import Amounts, Pair, Side, column, job_flops, steps
from mfu_monitor.report.runs import Run
from mfu_monitor.schema.explanation import amount
from mfu_monitor.schema.records import Workload
from mfu_monitor.text import number, percent

_OTHER_SIZE = 0.005  # the least change in a step's size that makes another workload
_NO_REPEAT = 1.25  # times the steps of another. Batches of changing shapes make any two runs differ a little
_RECOMPILING = 0.05  # of the time, beyond the share that BASE spends on it
_OTHER_CLOCK = 0.02
_ARGUMENT = re.compile(r"-[^\s=]+ (?!--)\S+|\S+")  # a flag with its value, or a word

Fact = Callable[[Run], str]  # which is "" where the log does not tell


@dataclass(frozen=True)
class Difference:
    name: str
    base: str
    new: str


class Obstacle(NamedTuple):
    text: str
    may_fail: bool = False  # a heavier workload is a way to be slower, and a weaker device is none


def _device(run: Run) -> str:
    count = run.header.world_size
    return f"{count} x {run.summary.device}" if count > 1 else run.summary.device


def _of_workload(text: Callable[[Workload], str]) -> Fact:
    return lambda run: text(run.header.workload) if run.header.workload else ""


def _commit(run: Run) -> str:
    origin = run.header.origin
    return origin.git_commit[:10] + (" with changes" if origin.git_dirty else "")


def _version(name: str, run: Run) -> str:
    return run.header.environment.get(name, "")


_FINGERPRINT = _of_workload(lambda own: own.fingerprint)
_FACTS: dict[str, Fact] = {
    "stage": lambda run: run.summary.stage,
    "device": _device,
    "layout": lambda run: run.summary.layout,
    "model": _of_workload(lambda own: own.model),
    "parameters": _of_workload(lambda own: f"{own.parameters:,.0f}"),
    "trained parameters": _of_workload(lambda own: f"{own.trained_parameters:,.0f}"),
    "weights' fingerprint": _FINGERPRINT,
    "first batch": _of_workload(lambda own: own.batch),
    "batches a step": _of_workload(lambda own: str(own.batches_per_step)),
    "matmul precision": lambda run: " and ".join(sorted({peak.dtype for peak in run.summary.peaks})),
    "weights' dtype": _of_workload(lambda own: own.weights_dtype),
    "attention counted as": lambda run: run.summary.attention,
    "commit": _commit,
}


def _values(side: Side, fact: Fact) -> list[str]:
    return sorted({fact(run) for run in side.runs} - {""})


def _differs(pair: Pair, fact: Fact) -> bool:
    """What one side does not tell is no difference, so older logs compare by what they have."""
    base, new = (_values(side, fact) for side in pair.sides)
    return bool(base and new) and base != new


def _step_sizes(pair: Pair) -> Iterator[Difference]:
    """With one margin, batches of changing shapes would make one pair of equal runs in 20 two workloads."""
    sizes: dict[str, Amounts] = {"tokens": column("tokens"), "samples": column("samples")}
    if pair.counts_compare:
        sizes["FLOPs"] = job_flops
    for name, amounts in sizes.items():
        if (found := pair.change(amounts, steps)) and is_clear(found, _OTHER_SIZE, margins=2):
            text = amount if name == "FLOPs" else number
            yield Difference(f"{name} a step", text(found.base), text(found.new))


def _readings(pair: Pair) -> Iterator[Difference]:
    base, new = (1 - side.mean(column("real_tokens"), column("tokens")) for side in pair.sides)
    if abs(new - base) >= 0.01:
        yield Difference("padding", percent(base), percent(new))
    if (clock := pair.change_of(_clock)) and is_clear(clock, _OTHER_CLOCK):
        yield Difference("SM clock", f"{clock.base:,.0f} MHz", f"{clock.new:,.0f} MHz")


def _clock(run: Run) -> Estimate | None:
    """Under a power cap its readings jump about, so their mean has noise too."""
    curve = run.curves.get("sm_clock_mhz")
    return rate(curve.line.values, np.ones(len(curve.line.values))) if curve else None


def differences(pair: Pair) -> list[Difference]:
    packages = dict.fromkeys(name for run in pair.runs for name in run.header.environment)
    facts = _FACTS | {name: partial(_version, name) for name in packages if name not in _FACTS}
    found = [
        Difference(name, *(" or ".join(_values(side, fact)) for side in pair.sides))
        for name, fact in facts.items()
        if _differs(pair, fact)
    ]
    return [*_step_sizes(pair), *_readings(pair), *found, *_arguments(pair)]


def _arguments(pair: Pair) -> Iterator[Difference]:
    """Commands are long, so only the arguments that differ are given, each with its flag."""
    base, new = (_ARGUMENT.findall(side.runs[0].header.origin.command) for side in pair.sides)
    only_base, only_new = ([own for own in a if own not in b] for a, b in ((base, new), (new, base)))
    if base and new and (only_base or only_new):
        yield Difference("in the command", " ".join(only_base) or "-", " ".join(only_new) or "-")


def obstacles(pair: Pair) -> list[Obstacle]:
    found = []
    for side in pair.sides:
        if _are_mixed(side):
            found.append(
                Obstacle(
                    f"the runs of {side.label} differ in device, workload or commit, so they are no repeats"
                )
            )
    if _differs(pair, _FACTS["stage"]):
        found.append(Obstacle("the runs are of different stages"))
    if _differs(pair, _device):
        found.append(Obstacle("the runs were on different devices"))
    if _are_other_workloads(pair):
        found.append(Obstacle("the runs have different workloads", may_fail=True))
    base, new = (max(run.recompiling for run in side.runs) for side in pair.sides)
    if new > base + _RECOMPILING:
        text = f"NEW keeps recompiling, in steps that the figures leave out and that take {new:.0%} of its later time"
        found.append(Obstacle(text, may_fail=True))
    return found


def _are_other_workloads(pair: Pair) -> bool:
    return _differs(pair, _FINGERPRINT) or any(_step_sizes(pair))


def _are_mixed(side: Side) -> bool:
    if any(len(_values(side, fact)) > 1 for fact in (_device, _FINGERPRINT, _commit, _FACTS["stage"])):
        return True
    columns = map(column, ("tokens", "samples", "flops"))
    sizes = ([amounts(run).sum() / steps(run).sum() for run in side.runs] for amounts in columns)
    return any(max(own) > _NO_REPEAT * min(own) for own in sizes)
