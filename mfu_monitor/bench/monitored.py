"""Trains one of the packaged models under a `Monitor`, as `mfu-monitor explain` does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mfu_monitor.monitor import Monitor
from mfu_monitor.schema.summary import Summary
from mfu_monitor.workloads.training import Batch, Training


def monitored(training: Training, batches: Iterable[Batch], **options: Any) -> Summary:
    """Runs one step for each batch. `options` are `Monitor`'s."""
    with training.context(), Monitor(training.model, **options) as monitor:
        for batch in batches:
            with monitor.step(batch):
                training.step(batch)
    return monitor.summary()
