"""Finishes a batch's work once the device has: a count that waited for values, and generation's FLOPs and times."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from math import nan

import torch
from msgspec.structs import replace

from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.protocols import Batch
from mfu_monitor.core.provenance import Provenance
from mfu_monitor.flops.count import Count, Gap, GapKind, Method, count_of
from mfu_monitor.flops.listening.generation import Generation
from mfu_monitor.flops.listening.sums import Sums
from mfu_monitor.hardware.bandwidth import Bandwidth, peak_bandwidth
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.summary import Summary
from mfu_monitor.timing.clock import Clock

_UNSEEN = Gap(GapKind.OTHER, "generation that was not seen, as in another process or in compiled code")


class LateWork:
    def __init__(
        self,
        device: torch.device,
        options: Options,
        warn_once: WarnOnce,
        *,
        clock: Clock,
        ideal_time: IdealTime,
        provenance: Provenance,
    ) -> None:
        self._device = device
        self._options = options
        self._warn_once = warn_once
        self._clock = clock
        self._ideal_time = ideal_time
        self._provenance = provenance
        self._bandwidth: Bandwidth | None = None  # until the run decodes

    def finish(self, batch: Batch) -> None:
        """It may be called again."""
        late_count, batch.late_count = batch.late_count, None
        generations, batch.generations = batch.generations, ()
        if late_count:
            batch.count = late_count()
            batch.work = self._ideal_time.work_of(batch.count)
        if generations:
            self._add_generation(batch, generations)
        self._provenance.add(batch.count)

    def _add_generation(self, batch: Batch, generations: Sequence[Generation]) -> None:
        seconds = self._clock.seconds
        sums, moved = Sums(), 0.0
        for generation in generations:
            moved += generation.add_to(sums)
        completions = [each for generation in generations for each in generation.completions]
        training = batch.work
        if batch.count and batch.count.method is not Method.GIVEN:
            batch.count = batch.count.plus(self._count(sums, generations, batch.count.source))
            batch.work = self._ideal_time.work_of(batch.count)
        is_divided = (
            batch.work is not training
        )  # a count that was given has generation's FLOPs somewhere in it
        batch.generated_before_s = sum(seconds(g.start, g.end) for g in generations if not g.in_batch)
        batch.work = replace(
            batch.work,
            generation_s=sum(seconds(each.start, each.end) for each in generations),
            generation_flops=batch.work.flops - training.flops if is_divided else nan,
            generation_peak_s=batch.work.peak_s - training.peak_s if is_divided else nan,
            generated_tokens=sum(each.tokens for each in generations),
            prompts=len(completions),
            first_token_s=sum(seconds(each.start, each.first_token) for each in completions),
            later_tokens=sum(each.later_tokens for each in completions),
            decode_s=sum(
                seconds(each.first_token, each.last_token) for each in completions if each.later_tokens
            ),
            decode_bytes=moved,
            decode_peak_s=moved / (self._peak_gb_per_s() * 1e9) if moved else 0.0,
        )

    def _count(self, sums: Sums, generations: Sequence[Generation], source: str) -> Count:
        trace = sums.trace()
        if not sums.total() or any(each.is_hidden for each in generations):
            trace.gaps.add(_UNSEEN)
            message = f"the FLOP count is incomplete, so MFU is a lower bound: it lacks {_UNSEEN.text}."
            self._warn_once("generation", f"{message} perf/training_mfu does not depend on that.")
        count = count_of(trace, source)
        return dataclasses.replace(count, estimated=any(each.is_estimated for each in generations))

    def _peak_gb_per_s(self) -> float:
        if self._bandwidth is None:
            given = self._options.peak_gb_per_s
            found = Bandwidth(float(given), "peak_gb_per_s argument") if given else None
            self._bandwidth = found or peak_bandwidth(self._device, self._ideal_time.identity)
        return self._bandwidth.gb_per_s or nan

    def summarise(self, summary: Summary) -> Summary:
        if self._bandwidth is None:
            return summary
        peak, source = self._bandwidth
        return dataclasses.replace(summary, peak_gb_per_s=peak, peak_gb_per_s_source=source)
