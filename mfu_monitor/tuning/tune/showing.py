"""Shows how far `tune` has come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mfu_monitor.schema.tuning import ChangeTrial, Request, Tuning
from mfu_monitor.text import duration
from mfu_monitor.tuning.progress import progress_bar


@contextmanager
def showing_progress(
    request: Request, *, enabled: bool, as_lines: bool = False
) -> Iterator[Callable[[Tuning, ChangeTrial | None], None]]:
    def show(tuning: Tuning, beginning: ChangeTrial | None) -> None:
        if beginning and tuning.before.step_time_s:
            so_far = (
                f"{duration(tuning.before.step_time_s / tuning.speedup)} a step, {tuning.speedup:.2f}x so far"
            )
            update(
                f"mfu-monitor: {so_far}. Trying: {beginning.title}", min(tuning.seconds / request.budget_s, 1)
            )

    with progress_bar(enabled=enabled, as_lines=as_lines) as update:
        update("mfu-monitor: measuring the step as it is", 0)
        yield show
