"""The result of a batch-size search, as the run log stores it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from mfu_monitor.schema.records import Amount, Share

OK, OUT_OF_MEMORY, OUT_OF_DATA = "ok", "out of memory", "out of data"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One batch size, on one device. What is not known is None."""

    batch_size: Annotated[int, Meta(gt=0, le=2**53)]
    status: str = OK
    step_time_s: Amount | None = None
    samples_per_s: Amount | None = None
    tokens_per_s: Amount | None = None
    mfu: Amount | None = None
    mamfu: Amount | None = None
    peak_memory_gib: Amount | None = None
    memory_fraction: Share | None = None  # of what this process can have
    noise: Amount | None = None  # the standard error of the step time, relative to it
    limited_by_validation: bool = False  # it was validation that ran out of memory, or that needed the most


@dataclass(frozen=True, kw_only=True)
class BatchSizes:
    batch_size: int
    largest_fit: int
    smallest_at_95_percent: int
    stopped_by: str  # "memory", "max_size", "dataset", "time" or "plateau"
    seconds: Amount
    trials: tuple[Trial, ...]  # by size
    noise: Amount | None = None  # the relative standard deviation of one trial's throughput
    indistinguishable: tuple[int, ...] = ()  # on a noisy machine, the sizes that cannot be told from the best
    limited_by_validation: bool = False  # whether it was validation's memory that stopped the search
