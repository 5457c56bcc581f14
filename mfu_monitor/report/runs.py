"""Turns run logs into runs, each with its summary and its curves.

A run that ended in one piece has its summary in the log. For one that was killed or resumed, the summary is worked
out from the logged steps.
"""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mfu_monitor.report.cost import Cost, Spent, cost_lines, cost_of
from mfu_monitor.report.curves import Curve, Points, curves, extremes
from mfu_monitor.report.reader import EVALUATION, Reader, candidates_below, is_run_log
from mfu_monitor.report.resumes import group_by_run, last_tries
from mfu_monitor.report.segments import AVERAGED, Segment
from mfu_monitor.report.steps import Blocks, Steps, take_steps
from mfu_monitor.schema.batch_sizes import BatchSizes
from mfu_monitor.schema.metrics import READING
from mfu_monitor.schema.records import (
    CAUSES,
    COMPILE,
    CONFIRMED,
    STEADY,
    TOO_HIGH,
    TOO_LOW,
    Drop,
    Header,
)
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.schema.summary import Summary, fastest_step_note, has_rates

_LEFT_OUT_BUCKETS = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    path: Path
    header: Header
    summary: Summary
    batch_sizes: BatchSizes | None
    finished: bool
    first_step: int
    last_step: int
    resumed_at: list[int]
    notes: list[str]  # about the log, where the summary's warnings are about the run
    curves: dict[str, Curve]
    left_out: dict[str, Points]  # the times of steps that are not steady, by kind
    blocks: Blocks  # of the steps that its rates are of
    recompiling: float  # the share of the later half of its steps' time that went to steps which compiled
    spent: Spent
    drop: Drop | None

    def cost(self, price: float) -> Cost:
        return cost_of(
            price,
            self.header.world_size,
            self.spent,
            vars(self.summary),
            stage=self.summary.stage,
            drop=self.drop,
            explanation=self.summary.explanation,
        )

    def text(self, price: float | None) -> str:
        """The summary and the notes, and with a price the cost."""
        cost = ["", *cost_lines(self.cost(price))] if price else []
        return "\n".join([str(self.summary), *self.notes, *cost])

    @property
    def lower_bound(self) -> bool:
        """Whether the FLOP count is incomplete, so that all figures made from it are lower bounds."""
        return bool(self.summary.missing)


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """A folder stands for the run logs in and below it."""
    logs = list({os.path.abspath(log): log for path in paths for log in _logs_at(path)}.values())
    runs = []
    for log, name in zip(logs, run_names(logs), strict=True):
        reader = Reader(log)
        groups = group_by_run(reader.segments)
        for number, group in enumerate(groups, 1):
            with np.errstate(all="ignore"):  # what is not finite is left out
                runs.append(_run(f"{name} #{number}" if len(groups) > 1 else name, log, group, reader.kinds))
    return runs


def _logs_at(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.is_dir():
        return [path]
    found = [file for file in candidates_below(path) if file.name == FILE_NAME or is_run_log(file)]
    if not found:
        raise FileNotFoundError(f"the folder {path} has no {FILE_NAME} or other run log in or below it")
    trainings = [log for log in found if not (log.name.startswith("mfu_") and EVALUATION.fullmatch(log.name))]
    return sorted(trainings or found, key=lambda log: (len(str(log)), log))  # version_9 before version_10


def run_names(logs: Sequence[Path]) -> list[str]:
    """Names logs by the shortest ends of the paths that tell them apart."""
    paths = [Path(os.fsencode(os.path.abspath(log)).decode(errors="replace")) for log in logs]
    parts = [(path.parent if path.name == FILE_NAME else path.with_suffix("")).parts for path in paths]
    shortest = 2 if len(logs) == 1 and parts[0][-1].startswith("version_") else 1  # which alone says little
    for length in range(shortest, max(map(len, parts)) + 1):
        names = [str(Path(*own[-length:])) for own in parts]
        if len(set(names)) == len(names):
            return names
    return list(map(str, paths))


def _run(name: str, path: Path, group: list[Segment], kinds: Mapping[str, int]) -> Run:
    last = group[-1]
    resumed_at = [int(segment["step"][0]) for segment in group[1:]]
    numbers = [segment["step"] for segment in group]
    kept = last_tries(numbers) if resumed_at else slice(None)
    spent = _spent(group)  # while the segments have their steps, those that were done again too
    steps = take_steps(group, kept)
    of_kind = {kind: own for kind, code in kinds.items() if (own := steps["kind"] == code).any()}
    steady = of_kind.pop(STEADY, np.zeros(len(steps["step"]), bool))
    summary = last.summary
    if summary is None or resumed_at:
        summary = Summary(
            steps=len(steady),
            steady_steps=int(steady.sum()),
            left_out={kind: int(own.sum()) for kind, own in of_kind.items()},
            attention=last.header.attention,
            **_figures(steps, steady, last.header),
            **_whole_run_figures(steps, group),
        )
    if not has_rates(summary):
        summary = dataclasses.replace(summary, **_fastest_figures(steps, of_kind, last.header))
    if summary.estimated_fraction is None:
        summary = dataclasses.replace(summary, estimated_fraction=_estimated_fraction(steps))
    if summary.decode_gb_per_s and not (summary.peak_gb_per_s or summary.peak_gb_per_s_source):
        peak = _known(summary.decode_gb_per_s / (summary.mbu or math.nan))
        source = "worked out from the logged steps" if peak else "the logged steps have no MBU"
        summary = dataclasses.replace(summary, peak_gb_per_s=peak, peak_gb_per_s_source=source)
    missing = summary.missing
    if not missing and (steps["flops_incomplete"] > 0).any():
        missing = ("operators that this log does not name",)
    explanation = next((own.explanation for own in reversed(group) if own.explanation), None)
    if explanation and missing:  # the first release did not mark its explanations
        explanation = dataclasses.replace(explanation, flops_incomplete=True)
    notes = _notes(group, resumed_at, sum(map(len, numbers)) - len(steady), numbers)
    if len(contradicted := steps["step"][steps["flops_contradicted"] > 0]):
        notes.append(
            f"The GPU's counters contradicted the FLOP count in {len(contradicted):,} of {len(steady):,} steps, "
            f"first at step {contradicted.min():,.0f}."
        )
    return Run(
        name=name,
        path=path,
        header=group[0].header,
        summary=dataclasses.replace(summary, missing=missing, explanation=explanation),
        batch_sizes=next((own.batch_sizes for own in reversed(group) if own.batch_sizes), None),
        finished=last.summary is not None,
        first_step=int(steps["step"].min()) if len(steady) else 0,
        last_step=int(steps["step"].max(initial=0)),
        resumed_at=resumed_at,
        notes=notes,
        curves=curves(steps, steady),
        left_out={
            kind: extremes(Points(steps["step"][own], steps["step_time_s"][own]), _LEFT_OUT_BUCKETS)
            for kind, own in of_kind.items()
        },
        blocks=steps.blocks(_rated(steps, steady)),
        recompiling=_late_share(steps, of_kind[COMPILE]) if COMPILE in of_kind and steady.any() else 0.0,
        spent=spent,
        drop=last.drop,
    )


def _rated(steps: Steps, steady: np.ndarray) -> np.ndarray:
    """Returns the places of the steady steps, or else of the fastest."""
    timed = np.flatnonzero(steps["step_time_s"] > 0)
    return timed[steady[timed]] if steady[timed].any() or not len(timed) else np.array([steps.fastest(timed)])


def _late_share(steps: Steps, chosen: np.ndarray) -> float:
    later = slice(len(chosen) // 2, None)
    seconds = steps["step_time_s"][later]
    return _known(seconds[chosen[later]].sum() / seconds.sum()) or 0.0


def _spent(group: list[Segment]) -> Spent:
    spent = Spent()
    for own in group:
        if own.last_step:
            goodput = own.summary.goodput if own.summary else None
            spent = spent.then(float(own["step_time_s"].sum()), own.last_step, own.header.world_size, goodput)
    return spent


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _fastest_figures(steps: Steps, of_kind: Mapping[str, np.ndarray], header: Header) -> dict[str, Any]:
    timed = np.flatnonzero(steps["step_time_s"] > 0)
    if not len(timed):
        return {}
    fastest = np.arange(len(steps["step"])) == steps.fastest(timed)
    kind = next((kind for kind, own in of_kind.items() if own[fastest].any()), None)
    if kind is None:  # it is steady, whatever the stored summary says
        return {}
    return _figures(steps, fastest, header) | {"rates_note": fastest_step_note(kind)}


def _estimated_fraction(steps: Steps) -> float | None:
    if not (steps["flops_estimated"] > 0).any():
        return None
    counted = np.flatnonzero(steps["tflops"] * steps["step_time_s"] > 0)
    if not len(counted):
        return None
    work = steps.work(counted)
    return _known(work.estimated_flops / work.flops)


def _figures(steps: Steps, chosen: np.ndarray, header: Header) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if not chosen.any():
        return figures
    timed = np.flatnonzero(chosen & (steps["step_time_s"] > 0))
    rates = steps.rates(timed)
    for metric in AVERAGED:
        figures[metric.name] = _known(rates.get(metric.key, math.nan))
        if metric.aggregate is READING and len(read := timed[np.isfinite(steps[metric.name][timed])]):
            figures[metric.name] = steps.mean(metric, read)
    for name in ("mfu", "tflops"):
        figures[f"{name}_by_attention"] = {} if figures[name] is None else {header.attention: figures[name]}
    quantiles = np.quantile(steps["step_time_s"][chosen], [0.1, 0.5, 0.9])
    for name, value in zip(("p10", "median", "p90"), quantiles, strict=True):
        figures[f"step_time_{name}_s"] = float(value)
    # These keys are logged only where the ranks' work is added up.
    whole_job = any(np.isfinite(steps[name][timed]).any() for name in ("samples_per_s", "step_flops"))
    figures["devices"] = header.world_size if whole_job else 1
    figures["slowest_rank"] = steps.slowest_rank(timed)
    return figures


def _whole_run_figures(steps: Steps, group: list[Segment]) -> dict[str, Any]:
    summaries = [segment.summary for segment in group if segment.summary]
    described = [segment.summary or segment.header for segment in group]
    memory = [np.fmax.reduce(steps["peak_memory_gib"], initial=0), *(s.peak_memory_gib for s in summaries)]
    latest = [segment.summary or segment.last_step for segment in group]
    energy = [own.energy_kwh if own and own.energy_kwh is not None else math.nan for own in latest]
    warnings = [text for own in group for text in (own.summary.warnings if own.summary else own.warnings)]
    figures: dict[str, Any] = {
        "stage": described[-1].stage,
        "validation": next((s.validation for s in reversed(summaries) if s.validation), None),
        "device": described[-1].device,
        "layout": described[-1].layout,
        "workload": described[-1].workload,
        "peak_memory_gib": max(map(float, filter(None, memory)), default=None),
        "energy_kwh": _known(sum(energy)),
        "flops_source": "; ".join(dict.fromkeys(own.flops_source for own in described if own.flops_source)),
        "missing": tuple(sorted({name for summary in summaries for name in summary.missing})),
        "hardware_check": _hardware_check(steps, group),
        "peaks": tuple(dict.fromkeys(peak for own in described for peak in own.peaks)),
        "warnings": tuple(dict.fromkeys(warnings)),
    }
    if decoding := [s for s in summaries if s.peak_gb_per_s_source]:
        figures["peak_gb_per_s"] = decoding[-1].peak_gb_per_s
        figures["peak_gb_per_s_source"] = decoding[-1].peak_gb_per_s_source
    if len(group) == 1 and (step := group[0].last_step):  # the wall time between resumes is not known
        shares = {cause: _known(getattr(step, f"{cause}_fraction")) for cause in CAUSES}
        figures["time_outside_steps"] = {cause: share for cause, share in shares.items() if share}
        figures["goodput"] = _known(step.goodput)
    return figures


def _hardware_check(steps: Steps, group: list[Segment]) -> str:
    """One part can contradict a run's count. To confirm it takes the summaries of all."""
    verdicts = [segment.summary.hardware_check if segment.summary else "" for segment in group]
    if all(verdict == CONFIRMED for verdict in verdicts):
        return CONFIRMED
    if against := [verdict for verdict in verdicts if verdict in (TOO_HIGH, TOO_LOW)]:
        return against[-1]
    excess = np.nansum((steps["hfu"] - steps["ofu"])[steps["flops_contradicted"] > 0])
    if not excess:
        return ""
    return TOO_HIGH if excess > 0 else TOO_LOW


def _notes(group: list[Segment], resumed_at: list[int], repeated: int, steps: list[np.ndarray]) -> list[str]:
    notes = []
    if group[-1].summary is None:
        notes.append("The run is still going, or was killed. Its figures are from the steps logged so far.")
    if resumed_at:
        times = f" {len(resumed_at):,} times, last" if len(resumed_at) > 1 else ""
        again = f" Steps that were done again, {repeated:,} in all, count once." if repeated else ""
        notes.append(f"Resumed{times} at step {resumed_at[-1]:,}. The figures cover all parts.{again}")
        if any(segment.summary and segment.summary.validation for segment in group):
            notes.append("The figures of validation are those of the last part that reported any.")
    if damaged := [segment for segment in group if segment.damaged_lines]:
        count, first = sum(own.damaged_lines for own in damaged), damaged[0].first_damaged_line
        lines = f"Line {first:,}" if count == 1 else f"{count:,} lines, from line {first:,} on,"
        notes.append(f"{lines} could not be read and {'was' if count == 1 else 'were'} skipped.")
    if any((np.diff(own) < 0).any() for own in steps):
        notes.append(
            "Step numbers go backwards. If two runs wrote to this file at once, they are mixed here."
        )
    return notes
