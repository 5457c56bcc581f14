"""Keeps track of the batches in one trace, and weights them so that they stand for a whole step.

A step may accumulate gradients over more batches than a trace can hold, so a few of them speak for the rest.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import psutil
import torch

from mfu_monitor.explain.capture import Recording
from mfu_monitor.flops.count import Count, Method
from mfu_monitor.flops.formulas.registry import fp32_matmul_precision
from mfu_monitor.hardware.devices import peak_memory_bytes, properties

WANTED = 3  # batches, after one in which the profiler settles
MOST = 12  # a trace takes megabytes for each


@dataclass
class _Batch:
    count: Count | None
    steady: bool
    ends_step: bool = False


@dataclass
class Window:
    device: torch.device
    batches_per_step: int
    with_generation: bool = False
    batches: list[_Batch] = field(default_factory=list)
    tf32: bool = False
    began_in_batch: bool = False

    def add(self, count: Count | None, *, steady: bool) -> None:
        self.batches.append(_Batch(count, steady))
        self.tf32 = fp32_matmul_precision(self.device) == "tf32"

    def end_step(self) -> None:
        if self.batches:
            self.batches[-1].ends_step = True

    def _weights(self, skipped: int) -> list[float]:
        """A step is one batch that ends in the update, and any number that only add to the gradients."""
        weights = [0.0] * len(self.batches)
        for ends_step, needed in ((True, 1), (False, self.batches_per_step - 1)):
            alike = [
                index
                for index, batch in enumerate(self.batches)
                if index >= skipped and batch.steady and batch.ends_step == ends_step
            ]
            if needed and not alike:
                return []
            for index in alike:
                weights[index] = needed / len(alike)
        return weights

    @property
    def is_complete(self) -> bool:
        return sum(weight > 0 for weight in self._weights(skipped=1)) >= WANTED

    def recording(self, attention: str, *, cut_by_generation: bool = False) -> Recording | None:
        """Describes the trace, or returns None if the batches do not make a step."""
        weights = self._weights(skipped=1) or self._weights(skipped=0)
        # Where every batch generates, there is never more than one between two generations.
        is_alone = cut_by_generation and len(self.batches) == 1
        last_batch_only = not weights and is_alone and self.batches[0].steady and self.batches[0].ends_step
        if last_batch_only:
            weights = [float(self.batches_per_step)]
        if not weights:
            return None
        used = [(weight, batch) for weight, batch in zip(weights, self.batches, strict=True) if weight]
        counts = [(weight, batch.count) for weight, batch in used if batch.count]

        def flops(convention: str, *, recomputed: bool = False) -> float:
            return sum(weight * count.total(convention, recomputed=recomputed) for weight, count in counts)

        watched = bool(counts) and all(count.method is Method.OPERATORS for _, count in counts)
        memory = getattr(properties(self.device), "total_memory", None)
        return Recording(
            device_type=self.device.type,
            device_index=self.device.index or 0,
            weights=tuple(weights),
            steps=sum(batch.ends_step for _, batch in used),
            flops=flops(attention) if len(counts) == len(used) and not self.with_generation else 0.0,
            masked_out_flops=flops("full") - flops("masked") if watched else 0.0,
            recomputed_flops=flops(attention, recomputed=True) if watched else None,
            attention=attention,
            tf32=self.tf32,
            peak_memory_bytes=peak_memory_bytes(self.device),
            memory_bytes=psutil.virtual_memory().total if self.device.type == "cpu" else memory,
            with_generation=self.with_generation,
            began_in_batch=self.began_in_batch,
            last_batch_only=last_batch_only,
        )
