"""Run logs in, runs out: the figures and curves of each run, over all of its parts."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mfu_monitor.report.curves import Curve, Points, curves, extremes
from mfu_monitor.report.reader import Reader, Segment
from mfu_monitor.report.resumes import group_by_run, last_tries
from mfu_monitor.schema.metrics import RATES
from mfu_monitor.schema.records import CAUSES, CONFIRMED, STEADY, TOO_HIGH, TOO_LOW
from mfu_monitor.schema.run_log import COLUMNS, COUNTERS, FILE_NAME, BatchSizes, Header, StoredSummary

_LEFT_OUT_BUCKETS = 25


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    path: Path
    header: Header
    summary: StoredSummary
    batch_sizes: BatchSizes | None
    finished: bool
    steps: tuple[int, int]  # the first and the last
    resumed_at: list[int]
    notes: list[str]  # about the log, where the summary's warnings are about the run
    curves: dict[str, Curve]
    left_out: dict[str, Points]  # the times of steps that are not steady, by kind

    @property
    def lower_bound(self) -> bool:
        """Whether the FLOP count is incomplete, so that all figures made from it are lower bounds."""
        return bool(self.summary.missing)


def read_runs(paths: Iterable[Path]) -> list[Run]:
    """A folder stands for the run logs in and below it."""
    logs = list({os.path.abspath(log): log for path in paths for log in _logs_at(path)}.values())
    runs = []
    for log, name in zip(logs, _names(logs), strict=True):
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
    if found := sorted(path.rglob(FILE_NAME), key=lambda log: (len(str(log)), log)):  # version_9 before _10
        return found
    raise FileNotFoundError(f"the folder {path} has no {FILE_NAME} in or below it")


def _names(logs: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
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
    columns = {key: np.concatenate([own.take(key) for own in group])[kept] for key in (*COLUMNS, "kind")}
    of_kind = {kind: own for kind, code in kinds.items() if (own := columns["kind"] == code).any()}
    steady = of_kind.pop(STEADY, np.zeros(len(columns["step"]), bool))
    summary = last.summary
    if summary is None or resumed_at:
        summary = StoredSummary(
            steps=len(steady),
            left_out={kind: int(own.sum()) for kind, own in of_kind.items()},
            **_steady_figures(columns, steady, last.header),
            **_whole_run_figures(columns, group),
        )
    missing = summary.missing
    if not missing and columns["flops_incomplete"].any():
        missing = ("operators that this log does not name",)
    explanation = next((own.explanation for own in reversed(group) if own.explanation), None)
    if explanation and missing:  # the first release did not mark its explanations
        explanation = dataclasses.replace(explanation, flops_incomplete=True)
    notes = _notes(group, resumed_at, sum(map(len, numbers)) - len(steady), numbers)
    if len(contradicted := columns["step"][columns["flops_contradicted"] > 0]):
        notes.append(
            f"The GPU's counters contradicted the FLOP count in {len(contradicted):,} of {len(steady):,} steps, "
            f"first at step {contradicted.min():,.0f}."
        )
    return Run(
        name=name,
        path=path,
        header=group[0].header,
        summary=msgspec.structs.replace(summary, missing=missing, explanation=explanation),
        batch_sizes=next((own.batch_sizes for own in reversed(group) if own.batch_sizes), None),
        finished=last.summary is not None,
        steps=(int(columns["step"].min()), int(columns["step"].max())) if len(steady) else (0, 0),
        resumed_at=resumed_at,
        notes=notes,
        curves=curves(columns, steady),
        left_out={
            kind: extremes(columns["step"][own], columns["step_time_s"][own], _LEFT_OUT_BUCKETS)
            for kind, own in of_kind.items()
        },
    )


def _known(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _steady_figures(columns: Mapping[str, np.ndarray], steady: np.ndarray, header: Header) -> dict[str, Any]:
    """A step's rate times its time is its work. As in the monitor, one unknown makes the sum unknown."""
    figures: dict[str, Any] = {"steady_steps": int(steady.sum()), "attention": header.attention}
    if not steady.any():
        return figures
    timed = steady & (columns["step_time_s"] > 0)
    seconds = columns["step_time_s"][timed]
    for name in RATES:
        figures[name] = _known((columns[name][timed] * seconds).sum() / seconds.sum())
    for name in COUNTERS:
        read = np.isfinite(values := columns[name][timed])
        figures[name] = _known((values[read] * seconds[read]).sum() / seconds[read].sum())
    tokens = columns["tokens_per_s"][timed] * seconds
    figures["padding_fraction"] = _known((columns["padding_fraction"][timed] * tokens).sum() / tokens.sum())
    for name in ("mfu", "tflops"):
        figures[f"{name}_by_attention"] = {} if figures[name] is None else {header.attention: figures[name]}
    quantiles = np.quantile(columns["step_time_s"][steady], [0.1, 0.5, 0.9])
    for name, value in zip(("p10", "median", "p90"), quantiles, strict=True):
        figures[f"step_time_{name}_s"] = float(value)
    # These keys are logged only where the ranks' work is added up.
    whole_job = any(np.isfinite(columns[name][timed]).any() for name in ("samples_per_s", "step_flops"))
    return figures | {"devices": header.world_size if whole_job else 1} | _stragglers(columns, timed)


def _stragglers(columns: Mapping[str, np.ndarray], steady: np.ndarray) -> dict[str, Any]:
    compared = steady & np.isfinite(columns["straggler_spread"]) & np.isfinite(columns["slowest_rank"])
    if not compared.any():
        return {}
    seconds = columns["step_time_s"][compared]
    late_s = columns["straggler_spread"][compared] * seconds
    ranks, which = np.unique(columns["slowest_rank"][compared], return_inverse=True)
    slowest = ranks[np.bincount(which, late_s).argmax()]
    return {"straggler_spread": _known(late_s.sum() / seconds.sum()), "slowest_rank": int(slowest)}


def _whole_run_figures(columns: Mapping[str, np.ndarray], group: list[Segment]) -> dict[str, Any]:
    summaries = [segment.summary for segment in group if segment.summary]
    described = [segment.summary or segment.header for segment in group]
    memory = [np.fmax.reduce(columns["peak_memory_gib"], initial=0), *(s.peak_memory_gib for s in summaries)]
    latest = [segment.summary or segment.last_step for segment in group]
    energy = [own.energy_kwh if own and own.energy_kwh is not None else math.nan for own in latest]
    figures: dict[str, Any] = {
        "device": described[-1].device,
        "layout": described[-1].layout,
        "peak_memory_gib": max(map(float, filter(None, memory)), default=None),
        "energy_kwh": _known(sum(energy)),
        "flops_source": "; ".join(dict.fromkeys(own.flops_source for own in described if own.flops_source)),
        "missing": tuple(sorted({name for summary in summaries for name in summary.missing})),
        "hardware_check": _hardware_check(columns, group),
        "peaks": tuple(dict.fromkeys(peak for own in described for peak in own.peaks)),
        "warnings": tuple(dict.fromkeys(message for summary in summaries for message in summary.warnings)),
    }
    if len(group) == 1 and (step := group[0].last_step):  # the wall time between resumes is not known
        shares = {cause: _known(getattr(step, f"{cause}_fraction")) for cause in CAUSES}
        figures["time_outside_steps"] = {cause: share for cause, share in shares.items() if share}
        figures["goodput"] = _known(step.goodput)
    return figures


def _hardware_check(columns: Mapping[str, np.ndarray], group: list[Segment]) -> str:
    """One part can contradict a run's count. To confirm it takes the summaries of all."""
    verdicts = [segment.summary.hardware_check if segment.summary else "" for segment in group]
    if all(verdict == CONFIRMED for verdict in verdicts):
        return CONFIRMED
    if against := [verdict for verdict in verdicts if verdict in (TOO_HIGH, TOO_LOW)]:
        return against[-1]
    excess = np.nansum((columns["hfu"] - columns["ofu"])[columns["flops_contradicted"] > 0])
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
    if damaged := [segment for segment in group if segment.damaged_lines]:
        count, first = sum(own.damaged_lines for own in damaged), damaged[0].first_damaged_line
        lines = f"Line {first:,}" if count == 1 else f"{count:,} lines, from line {first:,} on,"
        notes.append(f"{lines} could not be read and {'was' if count == 1 else 'were'} skipped.")
    if any((np.diff(own) < 0).any() for own in steps):
        notes.append(
            "Step numbers go backwards. If two runs wrote to this file at once, they are mixed here."
        )
    return notes
