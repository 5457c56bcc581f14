"""What is kept of a run log as it goes by: the latest steps and warnings, and a few sums. It does not grow."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import nan
from typing import Any

from mfu_monitor.report.cost import Spent
from mfu_monitor.report.lines import Damage
from mfu_monitor.report.segments import step_type
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.metrics import METRICS
from mfu_monitor.schema.records import STEADY, Amount, Drop, Header, RunWarning
from mfu_monitor.schema.summary import Summary

KEPT_STEPS = 1000
_KEPT_WARNINGS = 20

LiveStep: Any = step_type(METRICS.values(), ("time", Amount, nan))


@dataclass
class Part:
    """The log since its latest header: a run, or what has followed its last resume."""

    header: Header
    first_step: int = 0
    steps: deque[LiveStep] = field(default_factory=lambda: deque(maxlen=KEPT_STEPS))
    was_steady: bool = False  # in any step
    warnings: deque[RunWarning] = field(default_factory=lambda: deque(maxlen=_KEPT_WARNINGS))
    warning_count: int = 0
    summary: Summary | None = None
    explanation: Explanation | None = None
    drop: Drop | None = None
    steps_s: float = 0.0  # of all its steps
    spent_before: Spent = field(default_factory=Spent)  # on the run's earlier parts

    def spent(self) -> Spent:
        if not self.steps:
            return self.spent_before
        goodput = self.summary.goodput if self.summary else None
        return self.spent_before.then(self.steps_s, self.steps[-1], self.header.world_size, goodput)

    def add_warning(self, warning: RunWarning) -> None:
        self.warnings.append(warning)
        self.warning_count += 1


class History:
    def __init__(self) -> None:
        self.part: Part | None = None
        self.started = ""  # of the first header
        self.step_count = 0
        self.damaged_lines = 0
        self.longest_pause_s = 0.0  # between two steps, such as a validation
        self._last_step: LiveStep | None = None
        self._done_before: defaultdict[str, float] = defaultdict(float)  # and not in the latest part's totals

    def add(self, records: Iterable[Any]) -> None:
        """Takes what a `LineParser` yields."""
        for record in records:
            if isinstance(record, Header):
                self.part = Part(record, spent_before=self.part.spent() if self.part else Spent())
                self.started = self.started or record.started
                continue
            assert self.part, "a header comes first"
            if isinstance(record, LiveStep):
                self._add_step(self.part, record)
            elif isinstance(record, RunWarning):
                self.part.add_warning(record)
            elif isinstance(record, Summary):
                _end(self.part, record)
            elif isinstance(record, Explanation):
                self.part.explanation = record
            elif isinstance(record, Drop):
                self.part.drop = record
            elif isinstance(record, Damage):
                self.damaged_lines += 1

    def counts(self) -> dict[str, float]:
        """The log's tokens, samples and FLOPs, as far as the run knows its totals.

        Those fall back at a resume from an older checkpoint. These never do: work that is done again counts again.
        """
        totals = _totals(self._last_step) if self._last_step else {}
        return {name: self._done_before[name] + total for name, total in totals.items() if total > 0}

    def _add_step(self, part: Part, step: LiveStep) -> None:
        if not part.steps:
            self._begin(part, step)
        # Before the first steady step, a gap is more likely a compilation, which does not come again.
        elif part.was_steady and step.step - part.steps[-1].step <= 1:
            pause_s = step.time - part.steps[-1].time - step.step_time_s
            self.longest_pause_s = max(self.longest_pause_s, pause_s)
        part.steps_s = _steps_s(part, step)
        part.was_steady |= step.kind == STEADY
        part.steps.append(step)
        part.summary = None  # a summary covers only the steps before it
        self._last_step = step
        self.step_count += 1

    def _begin(self, part: Part, step: LiveStep) -> None:
        part.first_step = step.step
        if not step.step:  # a new run, and no resume
            self.longest_pause_s = 0.0
            part.spent_before = Spent()
        if self._last_step is None:
            return
        counts = self.counts()
        own = {
            "tokens": step.step_tokens,
            "samples": step.samples_per_s * step.step_time_s,
            "flops": step.step_flops,
        }
        for name, total in _totals(step).items():
            carried = max(0.0, total - max(0.0, own[name]))  # from the checkpoint; `max` makes 0 of NaN
            self._done_before[name] = counts.get(name, 0.0) - carried


def _steps_s(part: Part, step: LiveStep) -> float:
    """The time of the part's steps up to this one. That of steps which were skimmed over is told by the clock."""
    if part.steps and step.step - (before := part.steps[-1]).step > 1:
        wall_s = part.steps_s / (before.goodput or nan) + step.time - before.time
        if (steps_s := wall_s * step.goodput) > part.steps_s:  # which NaN is not
            return steps_s
    return part.steps_s + step.step_time_s


def _totals(step: LiveStep) -> dict[str, float]:
    return {"tokens": step.total_tokens, "samples": step.total_samples, "flops": step.total_flops}


def _end(part: Part, summary: Summary) -> None:
    part.summary = summary
    known = {warning.message for warning in part.warnings}
    if part.warning_count <= _KEPT_WARNINGS:  # the first release wrote its warnings only here
        for message in summary.warnings:
            if message not in known:
                part.add_warning(RunWarning(message=message))
