"""Measures batches that train nothing: validation, a test or prediction. Each batch is a step.

An evaluation has a meter of its own, so that nothing of it reaches a training's figures. Its batches come in rounds.
Inside a training there is a round for each validation, and the meter is kept between them, so that only its first
batches are watched. It speaks to no other rank, since ranks need not have equal numbers of batches, or any.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mfu_monitor.core.meter import Meter
from mfu_monitor.core.protocols import Observer
from mfu_monitor.core.session import Session
from mfu_monitor.hardware.devices import peak_memory_bytes
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe, warn
from mfu_monitor.schema.records import OTHER
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size
from mfu_monitor.torch_compat.patching import Patches


class Evaluation(Session):
    """Inside a training its warnings are only in its summary, as they would be taken for the training's."""

    def __init__(self, stage: str, *, in_training: bool) -> None:
        super().__init__(quiet=in_training)
        self.stage = stage
        self.in_training = in_training
        self.in_round = False
        self.patches = Patches()  # which last for a round
        self._has_failed = False
        self._build: Callable[[WarnOnce], Meter] | None = None

    def start_round(self, build: Callable[[WarnOnce], Meter]) -> None:
        """The meter is built when the first batch comes: only then is the model on its device."""
        self.in_round = True
        self._build = build
        self.call(Meter.skip_gap, OTHER)

    def fetched(self, seconds: float) -> None:
        if meter := self.meter:
            meter.fetched(seconds)

    def start_batch(self, batch: Any) -> None:
        if not self.opened and self._build:
            self.open(self._build)
        try:
            if meter := self.meter:
                meter.start_batch(batch)
        except ours() as error:
            self.fail(error)

    def end_batch(self) -> None:
        try:
            if meter := self.meter:
                meter.end_batch()
                meter.end_step()
        except ours() as error:
            self.fail(error)

    def end_round(self) -> None:
        if self.in_round:
            self.in_round = False
            self._build = None  # which holds the model
            self.patches.remove()
            self.call(Meter.abandon_batch)
            self.call(Meter.before_gap)

    def close(self) -> None:
        self.end_round()
        super().close()

    def summary(self) -> Summary:
        return dataclasses.replace(super().summary(), stage=self.stage)

    def warn_of_failure(self, error: Exception) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        self.opened = True
        scope = f"This concerns only the {self.stage} figures."
        message = f"monitoring has stopped, and training goes on ({describe(error)}). {scope}"
        self.warn_once("failure", message)
        if self.in_training and get_rank() == 0:
            warn(message)


def evaluation_options(options: Options, evaluation: Evaluation) -> Options:
    """What the user said of a training batch does not hold here, and only watching counts a forward pass alone."""
    return dataclasses.replace(
        options,
        flops_per_batch=None,
        tokens_per_batch=options.tokens_per_batch if callable(options.tokens_per_batch) else None,
        estimator="operators",
        nvtx=options.nvtx and not evaluation.in_training,
        explain=False,
        dashboard=False,
    )


def evaluation_log(training_log: Path | None, stage: str) -> Path | None:
    """It lies beside the training's: mfu_test.jsonl for mfu_run.jsonl, and run_test.jsonl for run.jsonl."""
    if training_log is None or (training_log.exists() and not training_log.is_file()):  # a pipe, say
        return None
    stem = "mfu" if training_log.name == FILE_NAME else training_log.stem
    return training_log.with_name(f"{stem}_{stage}{training_log.suffix}")


class EvaluationScope(Observer):
    """Says what an evaluation's summary is of, and takes out the figures that are not its own."""

    def __init__(self, evaluation: Evaluation, device: torch.device) -> None:
        self._in_training = evaluation.in_training
        self._earlier_peak_gib = (peak_memory_bytes(device) or 0) / 2**30
        ranks = get_world_size()
        self._layout = f"only rank {get_rank()} of {ranks}: the ranks are not added up" if ranks > 1 else ""

    def summarise(self, summary: Summary) -> Summary:
        summary = dataclasses.replace(summary, layout=self._layout)
        if (summary.peak_memory_gib or 0) <= self._earlier_peak_gib:  # the mark is never reset
            summary = dataclasses.replace(summary, peak_memory_gib=None)
        if self._in_training:  # the time between its rounds is the training's
            summary = dataclasses.replace(summary, goodput=None, time_outside_steps={})
        return summary


class ValidationBeside(Observer):
    """Puts the summary of a training's validation rounds into the training's own."""

    def __init__(self, validation: Evaluation) -> None:
        self._validation = validation

    def summarise(self, summary: Summary) -> Summary:
        if not self._validation.opened:
            return summary
        validation = self._validation.summary()
        own = tuple(message for message in validation.warnings if message not in summary.warnings)
        return dataclasses.replace(summary, validation=dataclasses.replace(validation, warnings=own))
