"""Joins a loop's batches into steps, and keeps data that is used twice from counting twice.

A step is over once each optimizer has had its turn, so a GAN's two updates are one step, as are those of Muon and
AdamW. If one has a second turn first, as a critic may, or if new text comes, the step was over at its latest update.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import isnan
from typing import NamedTuple

from mfu_monitor.core.meter import Meter
from mfu_monitor.core.protocols import Batch


class Origin(NamedTuple):
    """How a batch began."""

    opener: Hashable
    has_fetched: bool  # since the batch before began
    weights: Hashable  # which changes when they do
    is_activation: bool  # what its first call was given has a gradient


class Steps:
    def __init__(self, meter: Meter, *, has_one_model: bool) -> None:
        self.latest_length = 0  # in batches
        self._meter = meter
        self._has_one_model = has_one_model
        self._origins: list[Origin] = []  # of the meter's batches
        self._updated: set[Hashable] = set()  # in this step
        self._applied = 0  # how many of its batches came before its latest update

    @property
    def has_update(self) -> bool:
        return self._applied > 0

    def add(self, origin: Origin) -> None:
        """A batch is training. It may still be open."""
        self._origins.append(origin)

    def repeats(self, updated: set[Hashable]) -> bool:
        return len(self._origins) > self._applied and not self._updated.isdisjoint(updated)

    def update(self, updated: set[Hashable], everyone: set[Hashable]) -> bool:
        """Returns whether the step is complete. A wrapper's update, right after its optimizer's, changes nothing."""
        if not self._origins:
            return False
        self._updated |= updated
        self._applied = len(self._origins)
        return self._updated >= everyone

    def assume_update(self) -> None:
        self._applied = len(self._origins)

    def end(self) -> None:
        """Ends the step at its latest update. No batch may be open."""
        meter = self._meter
        count, self._applied = self._applied, 0
        origins, self._origins = self._origins[:count], self._origins[count:]
        meter.batches, later = meter.batches[:count], meter.batches[count:]
        self._updated.clear()
        self.latest_length = count
        if count > 1:
            self._count_data_once(meter.batches, origins)
        meter.end_step()
        meter.batches = later

    def _count_data_once(self, batches: list[Batch], origins: list[Origin]) -> None:
        has_tokens = not all(isnan(batch.tokens) for batch in batches)
        for index, (batch, origin) in enumerate(zip(batches, origins, strict=True)):
            lacks_tokens = has_tokens and isnan(batch.tokens)  # as a chunk of the head's loss does
            if lacks_tokens or (index and not self._is_new_data(origin, origins[0])):
                batch.samples = 0.0
                if has_tokens:
                    batch.tokens = batch.real_tokens = 0.0

    def _is_new_data(self, origin: Origin, first: Origin) -> bool:
        """A GAN's later phases, SAM's second pass and the closures of L-BFGS bring none."""
        if origin.has_fetched:
            return True
        if origin.weights != first.weights or (origin.is_activation and not first.is_activation):
            return False
        return self._has_one_model or origin.opener == first.opener
