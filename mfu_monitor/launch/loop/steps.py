"""Joins a loop's batches into steps, and keeps data that is used twice from counting twice.

A step is over once each optimizer has had its turn, so a GAN's two updates are one step, as are those of Muon and
AdamW. If one has a second turn first, as a critic may, the step was over after the update before that.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from mfu_monitor.core.meter import Meter


class Origin(NamedTuple):
    """How a batch began."""

    opener: Hashable
    has_fetched: bool  # since the batch before began
    weights: Hashable  # which changes when they do


class Steps:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._origins: list[Origin] = []  # of the meter's batches
        self._updated: set[Hashable] = set()  # in this step
        self._applied = 0  # how many of its batches came before its latest update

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

    def end(self) -> bool:
        """Ends the step at its latest update, and returns whether it had one. No batch may be open."""
        count, self._applied = self._applied, 0
        if not count:
            return False
        meter = self._meter
        origins, self._origins = self._origins[:count], self._origins[count:]
        meter.batches, later = meter.batches[:count], meter.batches[count:]
        self._updated.clear()
        first = origins[0]
        for batch, origin in zip(meter.batches[1:], origins[1:], strict=True):
            # A GAN's later phases, SAM's second pass and the closures of L-BFGS bring no new data.
            if not origin.has_fetched and (origin.opener, origin.weights) != (first.opener, first.weights):
                batch.tokens *= 0  # NaN stays NaN
                batch.samples = batch.real_tokens = 0.0
        meter.end_step()
        meter.batches = later
        return True
