"""What `tune` is asked for, what it finds, and the text form of that."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mfu_monitor.schema.recipe import GROUPS, Model, Recipe, Setting
from mfu_monitor.text import clock_time, duration, percent, printable, table

NEEDS_CONSENT = ("tf32", "bf16")  # they change more than rounding
SKIPPABLE = tuple(dict.fromkeys(GROUPS.values()))

# How a trial ended.
KEPT, NO_GAIN, NOT_ALLOWED, NOT_TRIED = "kept", "no clear gain", "not allowed", "not tried"
FAILED, OUT_OF_MEMORY, DIFFERS, RECOMPILES = "failed", "out of memory", "results differ", "keeps recompiling"
_WIDTH = 100
_DRIFT = 1.1  # by more than this, a gain and the ratio of two rows seem to contradict each other


@dataclass(frozen=True, kw_only=True)
class Request:
    skip: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    budget_s: float = 300.0


def names_in(argument: str, given: str | Iterable[str], choices: tuple[str, ...]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    for name in names:
        if name not in choices:
            raise ValueError(f"{argument} takes {', '.join(choices)}, and not {name!r}")
    return names


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What is not known is None."""

    step_time_s: float | None = None
    mfu: float | None = None
    peak_memory_gib: float | None = None


@dataclass(frozen=True, kw_only=True)
class ChangeTrial(Figures):
    """One change, tried on top of those that were kept before it."""

    name: str  # as in `skip` or `allow`
    title: str
    status: str
    setting: Setting
    detail: str = ""
    line: str = ""  # that makes the change in a script
    speedup: float | None = None  # over the step without it
    saved_s: float = 0.0
    compile_s: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Tuning:
    model: Model
    device: str
    devices: int = 1
    tokens_per_device: float | None = None  # in a step
    before: Figures
    trials: list[ChangeTrial] = field(default_factory=list)
    kept: list[ChangeTrial] = field(default_factory=list)  # without those that a later one replaced
    speedup: float = 1.0
    seconds: float = 0.0
    notes: tuple[str, ...] = ()

    @property
    def changes(self) -> list[str]:
        return list(dict.fromkeys(trial.name for trial in self.kept))

    def recipe(self) -> Recipe:
        changes = tuple(trial.setting for trial in self.kept)
        return Recipe(model=self.model, device=self.device, speedup=round(self.speedup, 3), changes=changes)

    def __str__(self) -> str:
        paragraphs = [[_headline(self), *_offers(self), *_table(self)], _remarks(self), _lines_to_paste(self)]
        return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines), keep="\n")


def with_trial(tuning: Tuning, new: ChangeTrial) -> Tuning:
    """A change that is tried again has one row."""
    others = [trial for trial in tuning.trials if trial.setting.change != new.setting.change]
    return replace(tuning, trials=[*others, new])


def _headline(tuning: Tuning) -> str:
    found = f"no {'allowed ' if _offers(tuning) else ''}change clearly shortens the step"
    if count := len(tuning.kept):
        found = f"{tuning.speedup:.2f} times as fast with {count} change{'s' if count > 1 else ''}"
    return f"mfu-monitor: {found}. Tuned on {tuning.device} in {clock_time(tuning.seconds)}."


def _offers(tuning: Tuning) -> list[str]:
    """Names the gains that only need consent. Each was timed without the changes that were kept after it."""
    than = " as the step that it was tried on" if tuning.kept else ""
    return [
        f"{trial.name} would be {trial.speedup:.2f} times as fast{than}, but keeps fewer bits.\n"
        f'  To accept that, pass --allow {trial.name}, or allow=["{trial.name}"] in Python.'
        for trial in tuning.trials
        if trial.status == NOT_ALLOWED
    ]


def _has_drifted(tuning: Tuning) -> bool:
    """Whether a row's gain disagrees with its time, set against that of the row that it was tried on."""
    base_s = tuning.before.step_time_s
    for trial in tuning.trials:
        if base_s and trial.step_time_s and trial.speedup:
            ratio = base_s / trial.step_time_s / trial.speedup
            if max(ratio, 1 / ratio) > _DRIFT:
                return True
        if trial.status == KEPT:
            base_s = trial.step_time_s
    return False


def _table(tuning: Tuning) -> list[str]:
    def cells(figures: Figures) -> list[str]:
        return [
            duration(figures.step_time_s) if figures.step_time_s else "-",
            "-" if figures.mfu is None else percent(figures.mfu),
            "-" if figures.peak_memory_gib is None else f"{figures.peak_memory_gib:.2f}",
        ]

    rows = [["", "", "step time", "MFU", "peak GiB", "gain"], ["As it is", "", *cells(tuning.before), ""]]
    for trial in tuning.trials:
        status = "replaced" if trial.status == KEPT and trial not in tuning.kept else trial.status
        if status == NO_GAIN and (trial.speedup or 1) < 0.9:
            status = "slower"
        rows.append([trial.title, status, *cells(trial), f"{trial.speedup:.2f}x" if trial.speedup else "-"])
    return table(rows, left=2, indent="  ")


def _remarks(tuning: Tuning) -> list[str]:
    remarks = [f"{trial.title}: {trial.detail}" for trial in tuning.trials if trial.detail]
    compiled = [trial for trial in tuning.trials if trial.status == KEPT and trial.name == "compile"]
    if saved_s := sum(trial.saved_s for trial in compiled):
        cost_s = sum(trial.compile_s for trial in compiled if trial in tuning.kept)
        remarks.append(
            f"Compiling took {clock_time(cost_s)}, which has paid off after {math.ceil(cost_s / saved_s):,} steps."
        )
    if _has_drifted(tuning):
        remarks.append(
            "Step times drifted between the trials, so go by the gains: each is against the step timed again "
            "beside it."
        )
    indents = {"initial_indent": "  - ", "subsequent_indent": "    "}
    return [line for text in (*remarks, *tuning.notes) for line in textwrap.wrap(text, _WIDTH, **indents)]  # type: ignore[arg-type]


def _lines_to_paste(tuning: Tuning) -> list[str]:
    lines = [f"  {line}" for trial in tuning.kept for line in trial.line.splitlines()]
    return ["To make these changes in your script:", *lines] if lines else []
