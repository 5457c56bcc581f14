"""What a run's figures rest on: the workload, the device, its peaks and the sources of the FLOP counts."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from dataclasses import replace

from mfu_monitor.batches import BatchInfo
from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.job import Job
from mfu_monitor.flops.count import Count
from mfu_monitor.hardware.environment import environment
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Header, Origin, Workload
from mfu_monitor.schema.summary import Summary


class Provenance:
    def __init__(
        self,
        options: Options,
        warn_once: WarnOnce,
        ideal_time: IdealTime,
        job: Job,
        stage: str,
        describe: Callable[[BatchInfo, int, Count | None], Workload],
    ) -> None:
        self.stage = stage
        self.origin = Origin()
        self._describe = describe
        self._workload: Workload | None = None
        self.latest_count: Count | None = None
        self._options = options
        self._warn_once = warn_once
        self._ideal_time = ideal_time
        self._job = job
        self._sources: dict[str, None] = {}  # in the order of their first use
        self._missing: set[str] = set()

    def add(self, count: Count | None) -> None:
        if count is not None:
            self.latest_count = count
            self._missing.update(count.missing)
            self._sources[count.source] = None

    def see_first_step(self, batch: BatchInfo, batches: int) -> None:
        self._workload = self._describe(batch, batches, self.latest_count)

    def header(self) -> Header:
        count, attention = self.latest_count, self._options.attention
        return Header(
            stage=self.stage,
            started=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
            environment=environment(),
            device=str(self._ideal_time.identity),
            world_size=self._job.world_size,
            layout=self._job.layout,
            attention=attention,
            estimator=self._options.estimator,
            flops_source=count.source if count else None,
            batch_flops_by_dtype=count.by_precision(attention) if count else {},
            peaks=tuple(self._ideal_time.used.values()),
            workload=self._workload,
            origin=self.origin,
        )

    def summarise(self, summary: Summary) -> Summary:
        devices = self._job.device_names() if summary.devices > 1 else []
        return replace(
            summary,
            stage=self.stage,
            device=" and ".join(devices) or str(self._ideal_time.identity),
            layout=self._job.layout,
            flops_source="; ".join(self._sources),
            missing=tuple(sorted(self._missing)),
            peaks=tuple(self._ideal_time.used.values()),
            workload=self._workload,
            warnings=self._warn_once.messages,
        )
