"""Beside the trace, all that an explanation is made from. It is plain data, which any machine can analyse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from mfu_monitor.schema.records import DevicePeak, Work

# The marks that the explainer leaves in a trace.
BATCH_START = "mfu_monitor: batch start"
BATCH_END = "mfu_monitor: batch end"
STEP_END = "mfu_monitor: step end"


class Timing(NamedTuple):
    """The seconds of one call as the step makes it, and after a change."""

    before_s: float
    after_s: float


Retimings = dict[str, Timing]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The circumstances of a trace. FLOPs are the monitor's count for a step of such batches."""

    device_type: str
    device_index: int = 0
    weights: tuple[float, ...]  # for each batch of the trace, how many of a step's batches it stands for
    steps: int = 1
    flops: float = 0.0
    masked_out_flops: float = 0.0  # what attention masks leave out of the "full" count
    recomputed_flops: float | None = None  # None if the count cannot tell
    attention: str = "full"
    tf32: bool = False
    peak_memory_bytes: int | None = None
    memory_bytes: int | None = None
    with_generation: bool = False  # whether the trace has the generation too, and not only what lies between
    began_in_batch: bool = False  # after that batch's generation
    last_batch_only: bool = False  # then that stands for all of a step's batches, and its update for one
    # The user's "file:line", or "file:line (in library/file:line)", and its waits in a step. The most come first.
    sync_lines: tuple[tuple[str, float], ...] = ()
    stays_attached: bool = False  # whether the profiler leaves launches slower for the rest of the process

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"


@dataclass(frozen=True, kw_only=True)
class Capture:
    recording: Recording
    retimings: Retimings
    steady: tuple[Work, ...]  # of steps that were not profiled, in order
    host_s: float | None = None  # what the host needs to launch such a step, outside generation
    is_listened: bool = False  # all of those steps were, which slows the host
    generating_share: float | None = None  # of all steps, where the steady ones may not tell
    gc_s: float = 0.0  # a steady step's mean time in Python's garbage collector
    allocator_retries: float = 0.0  # in a steady step, how often the allocator freed its cache to find room
    peaks: tuple[DevicePeak, ...] = ()  # of the dtypes that the step runs in
    peak_gb_per_s: float | None = None
    peak_gb_per_s_source: str = ""  # or why there is no figure
    loader_workers: int | None = None  # that suit the process's cores, which a saved trace does not tell
