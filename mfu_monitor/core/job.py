"""What the meter asks of the ranks that train together. This is the answer for one device.

distributed/job.py has the one for several. Records that are returned are the whole job's, as they become known.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mfu_monitor.core.protocols import Batch
from mfu_monitor.core.totals import Totals
from mfu_monitor.schema.records import Outside, StepRecord


class Job:
    rank = 0
    world_size = 1

    @property
    def layout(self) -> str:
        return ""

    def device_names(self) -> list[str]:
        """Returns the devices of all ranks, if their work is added up."""
        return []

    def opens_here(self) -> None:
        """Pairs the ranks' monitors as if this one were opened now."""

    def meet(self, totals: Totals) -> None:
        """The first step has been launched."""

    def cut(self, batches: list[Batch]) -> Sequence[list[Batch]]:
        """The steps among the batches since the last update. After an error there may be several, or none yet."""
        return (batches,)

    def held_back(self) -> Sequence[list[Batch]]:
        """The steps that `cut` has not given yet."""
        return ()

    def add(self, record: StepRecord) -> Sequence[StepRecord]:
        """Takes this rank's next step."""
        return (record,)

    def collect(self, *, wait: bool) -> Sequence[StepRecord]:
        return ()

    def before_gap(self) -> Sequence[StepRecord]:
        return ()

    def join(self, *, everyone: bool) -> Iterable[StepRecord]:
        """Under DDP's `join()`, this rank is out of batches, or `everyone` is."""
        return ()

    def without_others_steps(self, idle: Outside) -> Outside:
        """Of the time in which this rank ran no step, the part in which no other rank did."""
        return idle

    def check_totals(self) -> None:
        """Warns if the totals lack steps that other ranks have yet to report."""

    def finish(self) -> Iterable[StepRecord]:
        """Returns the steps that have not been returned yet."""
        return ()

    def close(self, *, failed: bool) -> None:
        """`failed` tells the other ranks that this one trains on, unmonitored."""
