"""Keeps a run's books: totals, steady-state figures and what is published, from one record per step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from mfu_monitor import ranks
from mfu_monitor.flops.count import Count
from mfu_monitor.hardware.devices import peak_memory_bytes
from mfu_monitor.hardware.telemetry import Telemetry
from mfu_monitor.notices import Notices, describe
from mfu_monitor.options import Options
from mfu_monitor.pricing import Pricer
from mfu_monitor.records import StepRecord, Totals
from mfu_monitor.reporting.publisher import Publisher, Sink
from mfu_monitor.reporting.run_log import environment
from mfu_monitor.summary import SteadyState, Summary
from mfu_monitor.tuning.explain.result import Explanation


class Ledger:
    def __init__(
        self,
        device: torch.device,
        pricer: Pricer,
        options: Options,
        notices: Notices,
        *,
        sinks: Mapping[str, Sink],
        run_log: Path | None,
        totals: Totals,
        data_parallel: bool,
    ) -> None:
        self._device, self._pricer, self._options, self._notices = device, pricer, options, notices
        self._rank, self._world_size = ranks.rank_and_world_size()
        self.totals = totals
        self._publisher = Publisher(sinks, options.log_every_n_steps, run_log, self._header, notices)
        self._steady = SteadyState()
        self._sources: dict[str, dict[str, str]] = {}
        self._missing: set[str] = set()
        self._last_count: Count | None = None
        self._explanation: Explanation | None = None
        self._telemetry = Telemetry(device, notices) if self._rank == 0 else None
        self._exchange: ranks.Exchange | None = None
        if self._world_size > 1:
            reason = "only data parallelism over all ranks can be accounted for"
            try:
                self._exchange = ranks.Exchange(notices) if data_parallel else None
            except Exception as error:
                reason = describe(error)
            if self._exchange is None:
                notices.once("ranks", f"the ranks' work is not added up ({reason}). {ranks.ONE_DEVICE_ONLY}")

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

    def add(self, record: StepRecord) -> None:
        if self._exchange is None:
            self._book(record if self._world_size == 1 else record._replace(whole_job=False))
            return
        self._exchange.put(record)
        if self._rank:
            self._steady.add(record._replace(whole_job=False))

    def collect(self, *, wait: bool) -> None:
        for record in self._exchange.finished(wait=wait) if self._exchange else ():
            self._book(record)
        self._publisher.write_out()

    def _book(self, record: StepRecord) -> None:
        self.totals.add(record)
        self._steady.add(record)
        if self._telemetry is None:  # rank 0 speaks for the job
            return
        metrics = self._publisher.publish(record, {**self.totals.metrics(), **self._telemetry.latest})
        if metrics.get("perf/mfu", 0) > 1 or metrics.get("perf/mamfu", 0) > 1:
            self._explain_excess(metrics, record.step)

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
        self._notices.once(
            "above 100%",
            f"{name.upper()} is above 100% ({metrics[f'perf/{name}']:.0%} at step {step}) and is logged "
            f"as it is. Likely causes: {'; '.join(causes)}.",
        )

    def _header(self) -> dict[str, Any]:
        count, attention = self._last_count, self._options.attention
        return {
            "environment": environment(),
            "device": str(self._pricer.identity),
            "world_size": self._world_size,
            "attention": attention,
            "estimator": self._options.estimator,
            "flops_source": count.source if count else None,
            "batch_flops_by_dtype": count.by_precision(attention) if count else {},
            "peaks": [dataclasses.asdict(peak) for peak in self._pricer.used.values()],
        }

    def summary(self) -> Summary:
        memory = peak_memory_bytes(self._device)
        figures: dict[str, Any] = self._steady.figures(self._options.attention)
        return Summary(
            **figures,
            device=str(self._pricer.identity),
            peak_memory_gib=None if memory is None else memory / 2**30,
            flops_source="; ".join(
                ", ".join([method, *labels.values()]) for method, labels in self._sources.items()
            ),
            missing=tuple(sorted(self._missing)),
            peaks=tuple(self._pricer.used.values()),
            warnings=self._notices.messages,
            explanation=self._explanation,
        )

    def close(self) -> Summary:
        try:
            self._publisher.flush()
            summary = self.summary()
            fields = dataclasses.asdict(summary)
            del fields["explanation"]  # it has a record of its own
            self.note("summary", fields)
            self._publisher.close()
            return summary
        finally:
            if self._exchange:
                self._exchange.close()
            if self._telemetry:
                self._telemetry.close()
