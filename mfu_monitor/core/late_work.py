"""Finishes a batch's work once the device has: a count that waited for values, and generation's FLOPs and times."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from math import nan
from typing import Any

import torch
from msgspec.structs import replace

from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.protocols import Batch
from mfu_monitor.core.provenance import Provenance
from mfu_monitor.flops.count import Count, Gap, GapKind, Method, count_of
from mfu_monitor.flops.listening.generation import Completion, Generation
from mfu_monitor.flops.listening.sums import Sums
from mfu_monitor.hardware.bandwidth import Bandwidth, peak_bandwidth
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import UNSEEN_GENERATION
from mfu_monitor.schema.summary import Summary
from mfu_monitor.timing.clock import Clock
from mfu_monitor.timing.timeline import Span

_UNSEEN = Gap(GapKind.OTHER, UNSEEN_GENERATION)


def _overrun_s(completion: Completion, seconds: Callable[[Any, Any], float]) -> float:
    """A last pass whose end was not heard is taken to be no longer than the mean of the others."""
    if completion.open_pass is None or completion.later_tokens < 2:
        return 0.0
    mean_s = seconds(completion.first_token, completion.open_pass) / (completion.later_tokens - 1)
    return max(seconds(completion.open_pass, completion.last_token) - mean_s, 0.0)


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
        """A second call for the same batch adds no work."""
        late_count, batch.late_count = batch.late_count, None
        generations, batch.generations = batch.generations, ()
        if late_count:
            batch.count = late_count()
            batch.work = self._ideal_time.work_of(batch.count)
        if generations:
            self._add_generation(batch, generations)
        self._provenance.add(batch.count)

    def _add_generation(self, batch: Batch, generations: Sequence[Generation]) -> None:
        times = self._times(batch, generations)
        sums = Sums()
        moved = sum(generation.add_to(sums) for generation in generations)
        training = batch.work
        generation_flops = generation_peak_s = nan  # a count that was given has them somewhere in it
        if batch.count and batch.count.method is not Method.GIVEN:
            batch.count = batch.count.plus(self._count(sums, generations, batch.count.source))
            batch.work = self._ideal_time.work_of(batch.count)
            generation_flops = batch.work.flops - training.flops
            generation_peak_s = batch.work.peak_s - training.peak_s
        batch.work = replace(
            batch.work,
            **times,
            generation_flops=generation_flops,
            generation_peak_s=generation_peak_s,
            generated_tokens=sum(each.tokens for each in generations),
            decode_bytes=moved,
            decode_peak_s=moved / (self._peak_gb_per_s() * 1e9) if moved else 0.0,
        )

    def _times(self, batch: Batch, generations: Sequence[Generation]) -> dict[str, float]:
        """Returns fields of `Work`."""
        seconds = partial(self._seconds, batch.span)
        times = dict.fromkeys(("generation_s", "prompts", "first_token_s", "later_tokens", "decode_s"), 0.0)
        for generation in generations:
            generation_s = seconds(generation.start, generation.end)
            for each in generation.completions:
                times["prompts"] += 1
                times["first_token_s"] += seconds(each.start, each.first_token)
                if each.later_tokens:
                    overrun_s = _overrun_s(each, seconds)
                    times["later_tokens"] += each.later_tokens
                    times["decode_s"] += seconds(each.first_token, each.last_token) - overrun_s
                    if not generation.is_announced:
                        generation_s -= overrun_s
            times["generation_s"] += generation_s
            if not generation.in_batch:
                batch.generated_before_s += generation_s
        return times

    def _seconds(self, span: Span, start: Any, end: Any) -> float:
        """Returns the batch's part of the time between two marks. A phase may begin before it, or span a pause."""
        between = self._clock.seconds
        total = between(start, end)
        left_out = max(between(start, span.since), 0.0)
        for pause in span.pauses:
            left_out += max(
                min(between(start, pause.end), total) - max(between(start, pause.begin), 0.0), 0.0
            )
        return max(total - left_out, 0.0)

    def _count(self, sums: Sums, generations: Sequence[Generation], source: str) -> Count:
        trace = sums.trace()
        if not sums.total() or any(each.is_hidden for each in generations):
            trace.gaps.add(_UNSEEN)
            message = f"the FLOP count is incomplete, so MFU is a lower bound: it lacks {_UNSEEN.text}."
            self._warn_once("generation", f"{message} That does not affect the training MFU.")
        count = count_of(trace, source)
        return dataclasses.replace(count, estimated=any(each.is_estimated for each in generations))

    def _peak_gb_per_s(self) -> float:
        if self._bandwidth is None:
            if given := self._options.peak_gb_per_s:
                self._bandwidth = Bandwidth(float(given), "peak_gb_per_s argument")
            else:
                self._bandwidth = peak_bandwidth(self._device, self._ideal_time.identity)
        return self._bandwidth.gb_per_s or nan

    def summarise(self, summary: Summary) -> Summary:
        if self._bandwidth is None:
            return summary
        peak, source = self._bandwidth
        return dataclasses.replace(summary, peak_gb_per_s=peak, peak_gb_per_s_source=source)
