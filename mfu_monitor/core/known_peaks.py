"""Lets a training and its evaluations share their peaks, so that none measures a MAMF that another has."""

from __future__ import annotations

import torch

from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import DevicePeak

KnownPeaks = dict[tuple[torch.device, str], DevicePeak]  # by device and precision


class SharingIdealTime(IdealTime):
    """The saved calibration would not do: a measurement that was disturbed, or that failed, is not saved."""

    def __init__(
        self, device: torch.device, options: Options, warn_once: WarnOnce, known: KnownPeaks
    ) -> None:
        super().__init__(device, options, warn_once)
        self._known = known

    def prepare(self, precision: str) -> DevicePeak:
        key = self._device, precision
        if key not in self._known:
            self._known[key] = super().prepare(precision)
        return self._known[key]
