"""`find_batch_size`, and the search that the Lightning callback and the command share with it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.core.batch_size_curves import remember
from mfu_monitor.flops.watching.objects import with_submodules
from mfu_monitor.hardware.devices import find_device, release_cached_memory, selected
from mfu_monitor.options import check_choice, check_positive
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn
from mfu_monitor.schema.batch_sizes import OK, OUT_OF_DATA, BatchSizes, Trial
from mfu_monitor.text import number, percent, table
from mfu_monitor.torch_compat.distributed import unsynchronised
from mfu_monitor.torch_compat.dynamo import fresh_compiler_afterwards
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.batch_size.plan import GOOD_ENOUGH, Plan
from mfu_monitor.tuning.batch_size.trials import Steps, Trials
from mfu_monitor.tuning.preserve import preserved, warn_of_one_shot

OBJECTIVES = ("throughput", "largest")
Progress = Callable[[Trial], object]


class DoesNotFitError(torch.OutOfMemoryError, ValueError):
    """Even the smallest size runs out of memory."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    min_size: int = 1
    max_size: int = 4096
    objective: str = "throughput"
    headroom: float = 0.1
    budget_s: float | None = None

    def __post_init__(self) -> None:
        check_positive("min_size", self.min_size, whole=True)
        check_positive("max_size", self.max_size, whole=True)
        if self.min_size > self.max_size:
            raise ValueError(f"min_size, {self.min_size}, is above max_size, {self.max_size}")
        check_choice("objective", self.objective, OBJECTIVES)
        if not isinstance(self.headroom, int | float) or not 0 <= self.headroom < 1:
            raise ValueError(f"headroom must be a fraction from 0 to below 1, not {self.headroom!r}")
        if self.budget_s is not None:
            check_positive("budget_s", self.budget_s)

    @property
    def sizes(self) -> range:
        return range(self.min_size, self.max_size + 1)


class _Column(NamedTuple):
    header: str
    field: str
    show: Callable[[float], str]

    def cell(self, trial: Trial) -> str:
        value = getattr(trial, self.field)
        return "-" if value is None else self.show(value)


_COLUMNS = (
    _Column("samples/s", "samples_per_s", number),
    _Column("tokens/s", "tokens_per_s", number),
    _Column("MFU", "mfu", percent),
    _Column("MAMFU", "mamfu", percent),
    _Column("peak GiB", "peak_memory_gib", "{:.2f}".format),
)


@dataclass(frozen=True, kw_only=True)
class BatchSizeResult(BatchSizes):
    def table(self) -> tuple[list[str], list[list[str]]]:
        """Returns the headers and the rows of the trials. A column that no trial has is left out."""
        columns = [c for c in _COLUMNS if any(getattr(trial, c.field) is not None for trial in self.trials)]
        rows = [[str(t.batch_size), *(c.cell(t) for c in columns), self._remark(t)] for t in self.trials]
        return ["batch", *(column.header for column in columns), ""], rows

    def _remark(self, trial: Trial) -> str:
        if trial.batch_size == self.batch_size:
            return "chosen"
        if trial.status == OK:
            return ""
        return f"{trial.status} in validation" if trial.limited_by_validation else trial.status

    def conclusion(self) -> str:
        nearly = (
            "" if self.indistinguishable else f"{self.smallest_at_95_percent} reaches 95% of the best, and "
        )
        text = (
            f"batch size {self.batch_size}; {nearly}the largest that fit was {self.largest_fit}. "
            f"Stopped by {self.stopped_by} after {self.seconds:.1f} s."
        )
        if self.limited_by_validation:
            text += (
                " Validation limits the size: give it a batch size of its own, and training can go higher."
            )
        if self.indistinguishable:
            *others, last = map(str, self.indistinguishable)
            text += (
                f" Timings vary by {self.noise:.0%} here, so sizes {', '.join(others)} and {last} cannot be told "
                "apart, and the smallest is taken."
            )
        return text

    def __str__(self) -> str:
        headers, rows = self.table()
        return "\n".join([f"mfu-monitor: {self.conclusion()}", *table([headers, *rows], left=0, indent="  ")])


def find_batch_size(
    run_step: Callable[[int], Any],
    min_size: int = 1,
    max_size: int = 4096,
    objective: str = "throughput",
    preserve: Iterable[Any] = (),
    *,
    headroom: float = 0.1,
    budget_s: float | None = None,
    worst_case: Callable[[int], Any] | None = None,
    validation_step: Callable[[int], Any] | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> BatchSizeResult:
    """Find the smallest batch size that is within 1% of the highest throughput and leaves memory to spare.

    Args:
        run_step: `run_step(batch_size)` runs one whole training step. If it returns its batch, tokens are counted.
        objective: Or "largest", for the largest size that fits.
        preserve: The model, optimizer, scheduler, scaler and the like, to be put back as they were.
        headroom: The share of memory that the answer leaves free.
        budget_s: No trial starts after this many seconds.
        worst_case: Like `run_step`, but on the longest data there is. It runs once at each size, for memory.
        validation_step: Runs one validation step of a size, if validation shares it. Likewise for memory.
        device: By default that of the preserved model, or else the machine's accelerator.
        progress: Called with each trial. A size may be timed more than once.
    """
    settings = Settings(
        min_size=min_size, max_size=max_size, objective=objective, headroom=headroom, budget_s=budget_s
    )
    if not callable(run_step) or not all(f is None or callable(f) for f in (worst_case, validation_step)):
        raise TypeError("run_step, worst_case and validation_step must be functions of the batch size")
    objects = _as_list(preserve)
    modules = with_submodules(objects)
    distributed.refuse_unsafe(modules)
    weight = next((p for module in modules for p in module.parameters(recurse=False)), None)
    device = find_device(weight.device if device is None and weight is not None else device)

    def prepare(size: int) -> Steps:
        saved.schedulers.restore()
        return Steps(
            usual=partial(run_step, size),
            worst=partial(worst_case, size) if worst_case else None,
            validation=partial(validation_step, size) if validation_step else None,
        )

    try:
        with unsynchronised(modules), preserved(objects, device) as saved:
            roots = [item for item in objects if isinstance(item, nn.Module)]
            trials = Trials(prepare, roots, device, saved.tidy, finds_data_end=True)
            result = search(trials, settings, settings.sizes, device, progress)
        remember(roots, result)
        warn_of_one_shot(saved)
        if trials.trained and not objects:
            warn("the trials ran backward, and nothing was put back. Pass preserve=[model, optimizer].")
        return result
    finally:
        release_cached_memory(device)


def _as_list(preserve: Any) -> list[Any]:
    if isinstance(preserve, dict):
        return list(preserve.values())
    is_one_object = hasattr(preserve, "state_dict") or not isinstance(preserve, Iterable)
    return [preserve] if is_one_object else list(preserve)


def search(
    trials: Trials,
    settings: Settings,
    sizes: Sequence[int],
    device: torch.device,
    progress: Progress | None = None,
) -> BatchSizeResult:
    plan = Plan(sizes, settings.objective, settings.headroom, may_overflow=device.type != "cpu")
    started = time.monotonic()
    stopped_by = None
    with selected(device), fresh_compiler_afterwards():
        while (size := plan.next_size()) is not None:
            trial, seconds = _run_on_all_ranks(trials, size, settings, started)
            if not plan.trials:
                plan.fixed_memory = min(distributed.from_all_ranks(trials.fixed_memory))
            plan.add(trial)
            if progress:
                progress(trial)
            if not plan.ran and trial.status == OUT_OF_DATA:
                raise ValueError(f"the training data does not fill one batch of the smallest size, {size}")
            if not plan.ran:
                cause = trials.first_failure
                where = f"{device} ({describe(cause)})" if cause else "another rank"
                if trial.limited_by_validation:
                    where += " in validation"
                raise DoesNotFitError(
                    f"even the smallest batch size, {size}, does not fit in the memory of {where}"
                ) from cause
            if settings.budget_s and seconds > settings.budget_s and plan.next_size() is not None:
                stopped_by = "time"
                break
    if not plan.eligible:
        warn(f"even a batch of {plan.ran[0]} leaves less than {settings.headroom:.0%} of the memory free")
    if trials.shapes_varied:
        warn("the trial batches varied in shape, so a longer one may not fit at this size. Pass worst_case=.")
    return BatchSizeResult(
        batch_size=plan.answer(),
        largest_fit=plan.ran[-1],
        smallest_at_95_percent=plan.within(GOOD_ENOUGH)[0],
        stopped_by=stopped_by or plan.limit,
        seconds=time.monotonic() - started,
        trials=tuple(plan.trials[size] for size in sorted(plan.trials)),
        noise=plan.noise,
        indistinguishable=tuple(plan.indistinguishable),
        limited_by_validation=plan.limited_by_validation,
    )


def _run_on_all_ranks(trials: Trials, size: int, settings: Settings, started: float) -> tuple[Trial, float]:
    """The slowest rank's trial with the fullest rank's memory, and the longest that any has been searching."""
    try:
        # The exact limit is found by trying, so it needs no margin for fragmentation.
        outcome: Trial | str = trials.run(size, with_fragmentation=settings.objective != "largest")
    except ours() as error:
        distributed.from_all_ranks((describe(error), 0.0))  # the others are waiting for this rank's word
        raise
    reports = distributed.from_all_ranks((outcome, time.monotonic() - started))
    measured = []
    for rank, (report, _) in enumerate(reports):
        if isinstance(report, str):
            raise RuntimeError(f"the batch-size search failed on rank {rank} ({report})")
        measured.append(report)
    worst = min(measured, key=lambda trial: (trial.status == OK, trial.samples_per_s or 0))
    if worst.status == OK:
        fullest = max(measured, key=lambda trial: trial.memory_fraction or 0)
        worst = dataclasses.replace(
            worst,
            peak_memory_gib=fullest.peak_memory_gib,
            memory_fraction=fullest.memory_fraction,
            limited_by_validation=fullest.limited_by_validation,
        )
    return worst, max(seconds for _, seconds in reports)
