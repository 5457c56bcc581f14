"""Puts each batch in an NVTX range, which Nsight shows on its timeline."""

from __future__ import annotations

import torch

from mfu_monitor.core.protocols import Batch, Observer, Step


class NvtxRanges(Observer):
    def __init__(self) -> None:
        self._step = self._batch = self._range = 0

    def start_batch(self, batch: Batch) -> None:
        self._range = torch.cuda.nvtx.range_start(f"step {self._step} batch {self._batch}")

    def end_batch(self, batch: Batch) -> None:
        torch.cuda.nvtx.range_end(self._range)
        self._batch += 1

    def abandon_batch(self, batch: Batch) -> None:
        torch.cuda.nvtx.range_end(self._range)

    def end_step(self, step: Step) -> None:
        self._step += 1
        self._batch = 0
