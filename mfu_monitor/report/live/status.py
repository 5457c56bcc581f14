"""Where a run stands at one moment: all that the screen and the Prometheus server show."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from mfu_monitor.report.cost import Cost
from mfu_monitor.report.live.window import Window
from mfu_monitor.schema.records import Header, RunWarning
from mfu_monitor.schema.summary import Summary


class State(Enum):
    WAITING = "waiting"  # for a log, or its first step
    RUNNING = "running"
    STALLED = "stalled"  # which a killed run is too: its log looks the same
    ENDED = "ended"


@dataclass(frozen=True, kw_only=True)
class Status:
    """It does not change once it is made, so another thread may read it."""

    name: str
    problem: str = ""  # why the log cannot be read just now
    header: Header | None = None
    window: Window | None = None
    summary: Summary | None = None
    cost: Cost | None = None
    resumed_at: int = 0
    warnings: tuple[RunWarning, ...] = ()  # the latest
    warning_count: int = 0
    damaged_lines: int = 0
    started: str = ""  # when the log was begun
    counts: Mapping[str, float] = field(default_factory=dict)  # the log's tokens, samples and FLOPs
    last_step_at: float = 0.0  # by this process's `time.monotonic`
    stall_after_s: float = 0.0
    clock_gap_s: float = 0.0  # how much later the file changed than its last line says, while that matters

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self.last_step_at

    @property
    def state(self) -> State:
        """Is worked out when asked for, so that a hung file system does not leave a run "running"."""
        if self.summary:
            return State.ENDED
        if self.window is None:
            return State.WAITING
        return State.STALLED if self.silent_s > self.stall_after_s else State.RUNNING
