"""What the launcher says at the end: the summary and the report's path, or else why there is none.

It is all read from the run log, so it is there however the script ended.
"""

from __future__ import annotations

import os
import re
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.report.files import write_report
from mfu_monitor.report.runs import Run, read_runs
from mfu_monitor.schema.run_log import FILE_NAME

_MOST_SUMMARIES = 3
_USE_MONITOR = "Wrap each batch in `monitor.step(batch)` of a `mfu_monitor.Monitor`."
# By the furthest that any process came. `{}` is what it told.
_WHY_NO_STEP = {
    Fact.FAILED: "monitoring failed: {}",
    Fact.OWN_MONITOR: "the script has a monitor of its own, which saw none.",
    Fact.TRAINER: "a trainer ran, and ended no training step. Any warning above may say why.",
    Fact.BACKWARD: "a backward pass ran, but no weights changed after it. If the script ended before its first "
    f"optimizer step, let it run longer. Or else: {_USE_MONITOR}",
    Fact.MODEL: "a model ran, but no backward pass followed on that thread. To measure inference, or a step that "
    f"another thread finishes: {_USE_MONITOR}",
    Fact.OPTIMIZER: "an optimizer was made, but no `nn.Module` with weights was called after that. If the script "
    f"trains without calling one: {_USE_MONITOR}",
    Fact.NO_PACKAGE: "it could not attach to {}. Install mfu-monitor in that environment too.",
    Fact.TORCH: f"torch was imported, but nothing was trained with it. To measure inference: {_USE_MONITOR}",
    Fact.PYTHON: "no Python that the command started imported torch. If the training runs in a container, on another "
    "machine or with a PYTHONPATH that is set anew, put `mfu-monitor run` directly before its own command.",
}
_NEVER_ATTACHED = (
    "it could not attach to any Python. It does so through PYTHONPATH, which `python -I`, `-E` and `-S` ignore, and "
    "which may not reach a container or another machine. Put `mfu-monitor run` directly before the script."
)


def outcome(plan: Plan, status: int | None = None, price: float | None = None) -> str:
    """`status` is the command's. Without one this is a notebook, which has shown its earlier trainings already."""
    facts = plan.facts()
    if Fact.RUN not in facts:
        return f"mfu-monitor: {why_no_step(facts, status)}"
    try:
        runs = runs_of(plan)
    except (OSError, ValueError) as error:
        return f"mfu-monitor: there is no summary, since the run log cannot be read ({error})"
    shown = runs[-1:] if status is None or len(runs) > _MOST_SUMMARIES else runs
    texts = [_text_of(run, status, price) for run in shown]
    if len(runs) > 1:
        texts = [f"== {run.name} ==\n{text}" for run, text in zip(shown, texts, strict=True)]
    lines = ["\n\n".join(texts), ""]
    if len(shown) < len(runs):
        lines.append(f"That is the last of {len(runs)} trainings, and the report has them all.")
    if status is not None and (argument := re.search(r"\b[Pp]ass ([a-z_]+)=", lines[0])):
        lines.append(f"Here, {argument[1]}= is the flag --{argument[1].replace('_', '-')}.")
    if Fact.OWN_MONITOR in facts:
        lines.append("The script has a monitor of its own, so these are its figures, under its own options.")
    if plan.recipe:
        applied = facts.get(Fact.APPLIED)
        lines.append(f"From the recipe: {applied[0]}." if applied else "The recipe was not applied.")
    if Fact.STOPPED in facts:
        lines.append(
            f"The script was ended after {plan.steps} step{'s' if plan.steps != 1 else ''}, as asked."
        )
    logs = ", ".join(dict.fromkeys(_short(run.path) for run in runs))
    return "\n".join([*lines, f"Each step is in {logs}", _report(runs, Path(plan.run_log), price)])


def _text_of(run: Run, status: int | None, price: float | None) -> str:
    notes = run.notes
    if status and not run.finished:  # of which the first note says that it is going on or was killed
        notes = [
            f"The script {how_it_ended(status)}, so the steps of its last moment are missing.",
            *notes[1:],
        ]
    return replace(run, notes=notes).text(price)


def how_it_ended(status: int) -> str:
    if status > 0:
        return f"ended with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def runs_of(plan: Plan) -> list[Run]:
    """A log may hold earlier runs too."""
    counts = Counter(plan.facts().get(Fact.RUN, ()))
    runs = read_runs(map(Path, counts)) if counts else []
    return [run for log, n in counts.items() for run in [r for r in runs if str(r.path) == log][-n:]]


def _report(runs: list[Run], log: Path, price: float | None) -> str:
    page = log.with_name("report.html" if log.name == FILE_NAME else f"{log.stem}_report.html")
    try:
        write_report(runs, page, price)
    except (OSError, ValueError) as error:
        return f"There is no report: {error}"
    return f"Open the report in a browser: {_short(page)}"


def _short(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))


def why_no_step(facts: dict[Fact, list[str]], status: int | None) -> str:
    if Fact.STEP in facts and "0" not in facts[Fact.STEP]:
        return "the job's rank 0 writes the run log and the summary, and it ran elsewhere."
    if Fact.STEP in facts and Fact.FAILED not in facts:
        return "the script was ended before its first step could be logged."
    fact = next((fact for fact in _WHY_NO_STEP if fact in facts), None)
    if status and fact not in (None, Fact.FAILED, Fact.NO_PACKAGE):
        return f"no training step was seen: the command {how_it_ended(status)} before one was over."
    why = _NEVER_ATTACHED if fact is None else _WHY_NO_STEP[fact].format(facts[fact][0])
    if status is not None and fact in (None, Fact.PYTHON, Fact.TORCH):
        why += " If the command leaves the training in the background, end it with `wait`."
    return f"no training step was seen: {why}"
