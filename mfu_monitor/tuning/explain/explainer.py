"""Profiles a few steady steps of a monitored run. The meter tells it where batches and steps end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.count import Count
from mfu_monitor.notices import Notices
from mfu_monitor.options import Options
from mfu_monitor.pricing import Pricer
from mfu_monitor.records import StepRecord, Work
from mfu_monitor.tuning.explain.result import Explanation


class Explainer:
    """No method raises: a failure costs one warning and the explanation."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        options: Options,
        notices: Notices,
        pricer: Pricer,
        deliver: Callable[[Explanation], None],
    ) -> None:
        raise NotImplementedError

    def start_batch(self, batch: Any, *, watched: bool) -> None:
        """The batch has arrived, and its work is about to begin."""

    def end_batch(self, kind: str, count: Count | None, priced: Work) -> str:
        """Returns the batch's kind: PROFILED if we slowed it."""
        return kind

    def end_step(self) -> bool:
        """Returns whether time was spent here that belongs to no step."""
        return False

    def see_record(self, record: StepRecord) -> None:
        """This rank's finished steps, in order and on a GPU late."""

    def interrupt(self) -> None:
        """Validation, a checkpoint or an abandoned batch came, or comes, between two batches."""

    def close(self) -> None:
        """The run is over, and every record has been seen."""
