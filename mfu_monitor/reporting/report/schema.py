"""The run log's records as they are stored. A field that is absent has its default, and an unknown one is skipped."""

from __future__ import annotations

from math import nan
from typing import Annotated, Literal

from msgspec import Meta, Struct

from mfu_monitor.tuning.explain.result import Explanation

_BARE = ("type", "step", "kind")


class Step(Struct, gc=False, rename=lambda name: name if name in _BARE else f"perf/{name}"):
    """Only what a report uses, since the rest of a line is skipped much faster than it is parsed."""

    type: Literal["step"]
    kind: str
    step: Annotated[int, Meta(ge=0, le=2**53)]
    step_time_s: Annotated[float, Meta(ge=0)]
    mfu: float = nan
    mamfu: float = nan
    hfu: float = nan
    tflops: float = nan
    tokens_per_s: float = nan
    samples_per_s: float = nan
    data_wait_fraction: float = nan
    padding_fraction: float = nan
    step_flops: float = nan
    total_flops: float = nan
    peak_memory_gib: float = nan
    power_w: float = nan
    sm_clock_mhz: float = nan
    straggler_spread: float = nan
    slowest_rank: float = nan
    flops_incomplete: float = 0.0
    # Of these only the latest value matters.
    goodput: float = nan
    validation_fraction: float = nan
    checkpoint_fraction: float = nan
    startup_fraction: float = nan
    other_fraction: float = nan
    energy_kwh: float = nan


COLUMNS = Step.__struct_fields__[2 : Step.__struct_fields__.index("goodput")]  # kept for every step


class Peak(Struct, frozen=True):
    device: str = ""
    dtype: str = ""
    theoretical_tflops: float | None = None
    theoretical_source: str = ""
    mamf_tflops: float | None = None
    mamf_source: str = ""


class Header(Struct):
    started: str = ""
    environment: dict[str, str] = {}
    device: str = ""
    world_size: int = 1
    layout: str = ""
    attention: str = "full"
    flops_source: str = ""
    peaks: tuple[Peak, ...] = ()


class StoredSummary(Struct):
    """The fields of `Summary`, whose module needs torch."""

    steps: int = 0
    steady_steps: int = 0
    left_out: dict[str, int] = {}
    device: str = ""
    devices: int = 1
    tokens_per_s: float | None = None
    samples_per_s: float | None = None
    tflops: float | None = None
    mfu: float | None = None
    mamfu: float | None = None
    hfu: float | None = None
    attention: str = "full"
    mfu_by_attention: dict[str, float] = {}
    tflops_by_attention: dict[str, float] = {}
    step_time_median_s: float | None = None
    step_time_p10_s: float | None = None
    step_time_p90_s: float | None = None
    data_wait_fraction: float | None = None
    padding_fraction: float | None = None
    peak_memory_gib: float | None = None
    goodput: float | None = None
    time_outside_steps: dict[str, float] = {}
    energy_kwh: float | None = None
    layout: str = ""
    straggler_spread: float | None = None
    slowest_rank: int | None = None
    flops_source: str = ""
    missing: tuple[str, ...] = ()
    peaks: tuple[Peak, ...] = ()
    warnings: tuple[str, ...] = ()
    explanation: Explanation | None = None

    def __post_init__(self) -> None:
        if self.tflops_by_attention and self.attention not in self.tflops_by_attention:
            raise ValueError("the summary has no figures under its own attention convention")


class Trial(Struct):
    batch_size: Annotated[int, Meta(gt=0)]
    status: str = "ok"
    step_time_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    mamfu: float | None = None
    peak_memory_gib: float | None = None
    memory_fraction: float | None = None


class BatchSizes(Struct):
    batch_size: int
    largest_fit: int
    smallest_at_95_percent: int
    stopped_by: str
    seconds: float
    trials: tuple[Trial, ...]
