"""Beside the trace, all that an explanation is made from. It is plain data, which any machine can analyse."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mfu_monitor.schema.records import Work

BATCH_START, BATCH_END, STEP_END = (
    "mfu_monitor: batch start",
    "mfu_monitor: batch end",
    "mfu_monitor: step end",
)

Retimings = dict[str, tuple[float, float]]  # seconds of one call as it is, and after the change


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

    @property
    def on_cpu(self) -> bool:
        return self.device_type == "cpu"


@dataclass(frozen=True, kw_only=True)
class Capture:
    recording: Recording
    retimings: Retimings
    steady: tuple[Work, ...]  # of steps that were not profiled, in order
    host_s: float | None = None  # what the host needs to launch such a step

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Capture:
        """From what `json` made of `dataclasses.asdict`."""
        return cls(
            recording=Recording(**fields["recording"]),
            retimings={key: (before, after) for key, (before, after) in fields["retimings"].items()},
            steady=tuple(Work(*work) for work in fields["steady"]),
            host_s=fields["host_s"],
        )
