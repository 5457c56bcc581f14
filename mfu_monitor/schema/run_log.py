"""The run log's records as they are stored. A field that is absent has its default, and an unknown one is skipped."""

from __future__ import annotations

from math import nan
from typing import Annotated, Literal

from msgspec import Meta, Struct

from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import Amount, Share

FORMAT = "mfu-monitor-run-log"
VERSION = 1
FILE_NAME = "mfu_run.jsonl"

_BARE = ("type", "step", "kind")


class Step(Struct, gc=False, rename=lambda name: name if name in _BARE else f"perf/{name}"):
    """Only what a report uses, since the rest of a line is skipped much faster than it is parsed."""

    type: Literal["step"]
    kind: str
    step: Annotated[int, Meta(ge=0, le=2**53)]
    step_time_s: Amount
    mfu: Amount = nan
    mamfu: Amount = nan
    hfu: Amount = nan
    tflops: Amount = nan
    tokens_per_s: Amount = nan
    samples_per_s: Amount = nan
    data_wait_fraction: Share = nan
    padding_fraction: Share = nan
    step_flops: Amount = nan
    total_flops: Amount = nan
    peak_memory_gib: Amount = nan
    power_w: Amount = nan
    sm_clock_mhz: Amount = nan
    straggler_spread: Share = nan
    slowest_rank: Amount = nan
    ofu: Amount = nan
    dram_active: Amount = nan
    flops_incomplete: Amount = 0.0
    flops_contradicted: Amount = 0.0
    # Of these only the latest value matters.
    goodput: Share = nan
    validation_fraction: Share = nan
    checkpoint_fraction: Share = nan
    startup_fraction: Share = nan
    other_fraction: Share = nan
    energy_kwh: Amount = nan


COLUMNS = Step.__struct_fields__[2 : Step.__struct_fields__.index("goodput")]  # kept for every step
COUNTERS = ("ofu", "dram_active")  # the GPU's own readings, which some steps may lack


class Peak(Struct, frozen=True):
    device: str = ""
    dtype: str = ""
    theoretical_tflops: Amount | None = None
    theoretical_source: str = ""
    mamf_tflops: Amount | None = None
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
    tokens_per_s: Amount | None = None
    samples_per_s: Amount | None = None
    tflops: Amount | None = None
    mfu: Amount | None = None
    mamfu: Amount | None = None
    hfu: Amount | None = None
    ofu: Amount | None = None
    dram_active: Amount | None = None
    hardware_check: str = ""
    hardware_note: str = ""
    attention: str = "full"
    mfu_by_attention: dict[str, Amount] = {}
    tflops_by_attention: dict[str, Amount] = {}
    step_time_median_s: Amount | None = None
    step_time_p10_s: Amount | None = None
    step_time_p90_s: Amount | None = None
    data_wait_fraction: Share | None = None
    padding_fraction: Share | None = None
    peak_memory_gib: Amount | None = None
    goodput: Share | None = None
    time_outside_steps: dict[str, Share] = {}
    energy_kwh: Amount | None = None
    layout: str = ""
    straggler_spread: Share | None = None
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
    batch_size: Annotated[int, Meta(gt=0, le=2**53)]
    status: str = "ok"
    step_time_s: Amount | None = None
    samples_per_s: Amount | None = None
    tokens_per_s: Amount | None = None
    mfu: Amount | None = None
    mamfu: Amount | None = None
    peak_memory_gib: Amount | None = None
    memory_fraction: Share | None = None


class BatchSizes(Struct):
    batch_size: int
    largest_fit: int
    smallest_at_95_percent: int
    stopped_by: str
    seconds: Amount
    trials: tuple[Trial, ...]
