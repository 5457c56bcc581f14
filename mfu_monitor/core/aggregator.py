"""Keeps a run's books: totals, steady-state figures and what is published, from one record per step."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.publisher import Publisher
from mfu_monitor.core.steady import SteadyState
from mfu_monitor.core.totals import Totals
from mfu_monitor.core.wall_time import WallTime
from mfu_monitor.distributed.exchange import ONE_DEVICE_ONLY, Collector, Reporter
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.rendezvous import RendezvousKey
from mfu_monitor.flops.count import Count
from mfu_monitor.hardware.devices import peak_memory_bytes
from mfu_monitor.hardware.environment import environment
from mfu_monitor.observers.hardware_check import UNCOUNTED, HardwareCheck
from mfu_monitor.observers.slowdown import Slowdown
from mfu_monitor.observers.telemetry import Telemetry
from mfu_monitor.options import Options
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.explanation import Explanation
from mfu_monitor.schema.records import FAILED, OTHER, TOO_LOW, StepRecord
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.buffered import Sink
from mfu_monitor.torch_compat.distributed import rank_and_world_size

_JOULES_PER_KWH = 3.6e6


class Ledger:
    def __init__(
        self,
        device: torch.device,
        ideal_time: IdealTime,
        options: Options,
        warn_once: WarnOnce,
        *,
        sinks: Mapping[str, Sink],
        run_log: Path | None,
        totals: Totals,
        layout: Layout | None,
        total_steps: int | None,
    ) -> None:
        self._device, self._ideal_time, self._options, self._warn_once = (
            device,
            ideal_time,
            options,
            warn_once,
        )
        self._rank, self._world_size = rank_and_world_size()
        self.totals = totals
        self._publisher = Publisher(sinks, options.log_every_n_steps, run_log, self._header, warn_once)
        self._steady = SteadyState()
        self._sources: dict[str, dict[str, str]] = {}
        self._missing: set[str] = set()
        self._last_count: Count | None = None
        self._explanation: Explanation | None = None
        self._wall_time = WallTime(total_steps)
        self._slowdown: Slowdown | None = Slowdown()
        self._layout, self._energy_j = layout, math.nan
        self._collector: Collector | None = None
        self._reporter: Reporter | None = None
        self._place: RendezvousKey | None = None
        if layout:
            with self._own_figures_on_failure():
                self._place = RendezvousKey(layout, device)
        self._telemetry = Telemetry(device, warn_once)
        # Rank 0 speaks for the job, so only its device is asked.
        self.check = HardwareCheck(
            device if self._rank == 0 else torch.device("cpu"), ideal_time.identity, warn_once
        )

    @contextmanager
    def _own_figures_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ours() as error:
            message = f"the ranks' work is not added up ({describe(error)})."
            self._warn_once("ranks", f"{message} {ONE_DEVICE_ONLY}")

    def opens_here(self) -> None:
        """For the pairing of ranks, as if the monitor were opened now."""
        if self._place:
            self._place.move_here()

    def meet_ranks(self) -> None:
        """As the first step ends, by the host's time."""
        place, self._place = self._place, None
        if place and self._layout:
            with self._own_figures_on_failure():
                name, device = place.name(), str(self._ideal_time.identity)
                if self._rank:
                    self._reporter = Reporter(name, self._rank, self._layout, device, self._warn_once)
                else:
                    self._collector = Collector(
                        name, self.totals.steps, self._layout, device, self._warn_once
                    )

    def note_count(self, count: Count | None) -> None:
        if count is not None:
            self._last_count = count
            self._missing.update(count.missing)
            labels = self._sources.setdefault(count.source, {})
            if count.label:
                labels[count.label.split()[0]] = count.label  # the latest of each sort

    def note(self, kind: str, fields: Mapping[str, Any]) -> None:
        if self._rank == 0:
            self._publisher.note(kind, fields)

    def note_explanation(self, explanation: Explanation) -> None:
        self._explanation = explanation
        self.note("explain", dataclasses.asdict(explanation))

    def add_outside(self, parts: Iterable[tuple[str, float]]) -> None:
        self._wall_time.add_outside(parts)

    def add_idle(self, parts: Iterable[tuple[str, float]]) -> None:
        """Time outside this rank's own steps, some of which was booked as the steps of other ranks."""
        outside: defaultdict[str, float] = defaultdict(float)
        for cause, seconds in parts:
            outside[cause] += seconds
        if self._collector:
            outside[OTHER] = max(outside[OTHER] - self._collector.take_idle_s(), 0.0)
        self.add_outside(outside.items())

    def add(self, record: StepRecord) -> None:
        if self._world_size == 1:
            self._book(record, self._telemetry.energy_j)
            return
        record = replace(record, energy_j=self._telemetry.energy_j)
        if self._collector:
            self._collector.put(record)
            return
        if self._reporter:
            self._reporter.put(record)
        self._book_all([replace(record, whole_job=False)])

    def collect(self, *, wait: bool) -> None:
        if self._collector:
            self._book_all(self._collector.catch_up() if wait else self._collector.finished())
        elif self._reporter and wait:
            self._reporter.hurry()
        self._publisher.write_out()

    def before_gap(self) -> None:
        if self._collector:
            self._book_all(self._collector.before_gap())
        elif self._reporter:
            self._reporter.hurry()
        self._publisher.write_out()

    def join(self, *, everyone: bool) -> None:
        """Under DDP's `join()`, this rank is out of batches, or `everyone` is."""
        self.meet_ranks()
        if self._collector:
            self._book_all(self._collector.next_round() if everyone else self._collector.run_out())
            self._drop_short_totals()
        elif self._reporter and not everyone:
            self._reporter.run_out()
        elif self._reporter and not self._reporter.next_round():
            self._reporter = None
        self._publisher.write_out()

    def _drop_short_totals(self) -> None:
        if self._collector and self._collector.lacks_steps:
            self.totals.forget()

    def _book_all(self, records: Iterable[StepRecord]) -> None:
        for record in records:
            self._book(record, record.energy_j if record.whole_job else math.nan)

    def _book(self, record: StepRecord, energy_j: float) -> None:
        self.totals.add(record)
        if record.kind == FAILED:
            self.add_outside([*record.outside, (OTHER, record.work.seconds)])
            return
        self._steady.add(record)
        levels = self._wall_time.add(record)
        if self._rank:  # rank 0 speaks for the job
            return
        self._energy_j, sensors = energy_j, self._telemetry.latest
        levels.update(self.totals.metrics())
        levels.update(sensors)
        levels.update(self.check.gauges)
        if energy_j > 0:
            levels["perf/energy_kwh"] = energy_j / _JOULES_PER_KWH
        if record.straggler and record.work.seconds > 0:
            levels["perf/straggler_spread"] = record.straggler.seconds / record.work.seconds
            levels["perf/slowest_rank"] = float(record.straggler.rank)
        metrics = self._publisher.publish(record, levels)
        if metrics.get("perf/mfu", 0) > 1 or metrics.get("perf/mamfu", 0) > 1:
            self._explain_excess(metrics, record.step)
        if self._slowdown and (warning := self._slowdown.add(record, sensors)):
            self._slowdown = None
            self._warn_once("slowdown", warning)

    def _explain_excess(self, metrics: Mapping[str, float], step: int) -> None:
        name = "mfu" if metrics.get("perf/mfu", 0) > 1 else "mamfu"
        options = self._options
        causes = []
        if (options.peak_tflops if name == "mfu" else options.mamf_tflops) is not None:
            causes.append(f"the {'peak' if name == 'mfu' else 'mamf'}_tflops that was given is too low")
        elif name == "mamfu":
            causes.append("the MAMF figure is below this device's best (`mfu-monitor mamf` measures it anew)")
        else:
            causes.append("the device runs faster than the clock that its peak assumes")
        count = self._last_count
        if count and "flops_per_batch" in count.source:
            causes.append("flops_per_batch is too high")
        elif count and options.attention == "full" and count.total("masked") < 0.99 * count.total("full"):
            causes.append(
                'attention="full" counts masked pairs that the kernels skip (see attention="masked")'
            )
        self._warn_once(
            "above 100%",
            f"{name.upper()} is above 100% ({metrics[f'perf/{name}']:.0%} at step {step}) and is logged "
            f"as it is. Likely causes: {'; '.join(causes)}.",
        )

    def _header(self) -> dict[str, Any]:
        count, attention = self._last_count, self._options.attention
        return {
            "environment": environment(),
            "device": str(self._ideal_time.identity),
            "world_size": self._world_size,
            "layout": self._layout_text(),
            "attention": attention,
            "estimator": self._options.estimator,
            "flops_source": count.source if count else None,
            "batch_flops_by_dtype": count.by_precision(attention) if count else {},
            "peaks": [dataclasses.asdict(peak) for peak in self._ideal_time.used.values()],
        }

    def _layout_text(self) -> str:
        devices = self._collector.devices if self._collector else {}
        mix = ", ".join(f"{number} x {name}" for name, number in sorted(devices.items()))
        return f"{self._layout or ''}{f'; {mix}' * (len(devices) > 1)}"

    def summary(self) -> Summary:
        memory = peak_memory_bytes(self._device)
        figures: dict[str, Any] = self._steady.figures(self._options.attention) | self._wall_time.figures()
        devices = self._collector.devices if self._collector and figures.get("devices", 1) > 1 else ()
        missing = self._missing | {UNCOUNTED} if self.check.alarm == TOO_LOW else self._missing
        figures |= self.check.figures(complete=not missing)
        return Summary(
            **figures,
            device=" and ".join(sorted(devices)) or str(self._ideal_time.identity),
            layout=self._layout_text(),
            energy_kwh=self._energy_j / _JOULES_PER_KWH if self._energy_j > 0 else None,
            peak_memory_gib=None if memory is None else memory / 2**30,
            flops_source="; ".join(
                ", ".join([method, *labels.values()]) for method, labels in self._sources.items()
            ),
            missing=tuple(sorted(missing)),
            peaks=tuple(self._ideal_time.used.values()),
            warnings=self._warn_once.messages,
            explanation=self._explanation,
        )

    def check_totals(self) -> None:
        if self._collector and self._collector.is_behind:
            message = "the saved totals lack the last steps, which other ranks had not reported yet."
            self._warn_once("totals", f"{message} Ask for the state on every rank.")

    def close(self, *, failed: bool) -> Summary:
        try:
            self._telemetry.close()
            self.check.close()
            if self._world_size == 1:
                self._energy_j = self._telemetry.energy_j
            if self._place:
                self._place.leave()
            if self._collector:
                self._book_all(self._collector.close())
                self._drop_short_totals()
            self._publisher.flush()
            summary = self.summary()
            fields = dataclasses.asdict(summary)
            del fields["explanation"]  # it has a record of its own
            self.note("summary", fields)
            return summary
        finally:
            if failed:  # training goes on uncounted
                self.totals.forget()
            self._publisher.close()
            if self._reporter:
                self._reporter.close(failed=failed)
