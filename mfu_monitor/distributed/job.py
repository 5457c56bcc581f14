"""The `Job` that the meter gets when several ranks train together.

Once the first step has been launched, rank 0 opens a `Collector` and every other rank a `StepSender`. This class
passes each call of the meter to whichever of the two this rank has. core/job.py says what the calls mean.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from mfu_monitor.core.job import Job
from mfu_monitor.core.protocols import Batch
from mfu_monitor.core.totals import Totals
from mfu_monitor.distributed.exchange import ONE_DEVICE_ONLY, Collector, StepSender
from mfu_monitor.distributed.failures import StepCutter
from mfu_monitor.distributed.rank_state import RankState
from mfu_monitor.distributed.rendezvous import RendezvousKey
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import OTHER, Outside, StepRecord
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size


class DistributedJob(Job):
    """Until the ranks have met, and wherever they cannot, each step is this rank's alone."""

    def __init__(self, state: RankState, device: torch.device, device_name: str, warn_once: WarnOnce) -> None:
        self.rank = get_rank()
        self.world_size = get_world_size()
        self._state = state
        self._device_name = device_name
        self._warn_once = warn_once
        self._cutter = StepCutter()
        self._totals = Totals()
        self._collector: Collector | None = None  # on rank 0
        self._sender: StepSender | None = None  # on the others
        self._key: RendezvousKey | None = None
        if state.layout:
            with self._alone_on_failure():
                self._key = RendezvousKey(state.layout, device)

    @contextmanager
    def _alone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ours() as error:
            self._warn_once(
                "ranks", f"the ranks' work is not added up ({describe(error)}). {ONE_DEVICE_ONLY}"
            )

    @property
    def layout(self) -> str:
        text = str(self._state.layout or "")
        if self._collector and len(devices := self._collector.devices) > 1:
            text += "; " + ", ".join(f"{number} x {name}" for name, number in sorted(devices.items()))
        return text

    def device_names(self) -> list[str]:
        return sorted(self._collector.devices) if self._collector else []

    def opens_here(self) -> None:
        if self._key:
            self._key.mark_opening()

    def meet(self, totals: Totals) -> None:
        self._totals = totals
        key, self._key = self._key, None
        layout = self._state.layout
        if key is None or layout is None:
            return
        with self._alone_on_failure():
            name = key.name()
            if self.rank == 0:
                self._collector = Collector(name, totals.steps, layout, self._device_name, self._warn_once)
            else:
                self._sender = StepSender(name, self.rank, layout, self._device_name, self._warn_once)

    def cut(self, batches: list[Batch]) -> Sequence[list[Batch]]:
        return self._cutter.add(batches, self._state.collectives())

    def held_back(self) -> Sequence[list[Batch]]:
        return self._cutter.flush()

    def add(self, record: StepRecord) -> Sequence[StepRecord]:
        if self._collector:
            self._collector.put(record)
            return ()
        if self._sender:
            self._sender.put(record)
        return (replace(record, whole_job=False),)

    def collect(self, *, wait: bool) -> Sequence[StepRecord]:
        if self._collector:
            return self._collector.catch_up() if wait else self._collector.finished()
        if self._sender and wait:
            self._sender.hurry()
        return ()

    def before_gap(self) -> Sequence[StepRecord]:
        if self._sender:
            self._sender.hurry()
        return self._collector.before_gap() if self._collector else ()

    def join(self, *, everyone: bool) -> Iterator[StepRecord]:
        if self._collector:
            yield from self._collector.next_round() if everyone else self._collector.run_out()
            self._forget_short_totals(self._collector)
        elif self._sender:
            if not everyone:
                self._sender.run_out()
            elif not self._sender.next_round():  # rank 0 no longer listens
                self._sender = None

    def _forget_short_totals(self, collector: Collector) -> None:
        if collector.lacks_steps:
            self._totals.forget()

    def without_others_steps(self, idle: Outside) -> Outside:
        by_cause: defaultdict[str, float] = defaultdict(float)
        for cause, seconds in idle:
            by_cause[cause] += seconds
        if self._collector:
            by_cause[OTHER] = max(by_cause[OTHER] - self._collector.take_idle_s(), 0.0)
        return tuple(by_cause.items())

    def check_totals(self) -> None:
        if self._collector and self._collector.is_behind:
            message = "the saved totals lack the last steps, which other ranks had not reported yet."
            self._warn_once("totals", f"{message} Ask for the state on every rank.")

    def finish(self) -> Iterator[StepRecord]:
        if self._key:
            self._key.discard()
        if self._collector:
            yield from self._collector.close()
            self._forget_short_totals(self._collector)

    def close(self, *, failed: bool) -> None:
        if self._sender:
            self._sender.close(failed=failed)
