"""Names a monitor so that its counterparts on the other ranks get the same name, without asking them.

A count of monitors would not do, since any rank may run one of its own. But ranks issue the same collectives
in the same order, so their number tells where in the job's program a monitor was opened.
"""

from __future__ import annotations

from collections import Counter

import torch

from mfu_monitor.distributed.layout import Layout
from mfu_monitor.torch_compat.distributed import collectives_issued

_named: Counter[tuple[int, bool]] = Counter()  # this process's monitors so far, by where they opened
_unnamed: set[RendezvousKey] = set()  # those that are open, and have not ended a step yet


class RendezvousKey:
    """Notes where in the job a monitor opens, and makes its name from that."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._device = device
        self._can_count = layout.pipeline == 1  # gloo counts sends too, and stages make different numbers
        self.mark_opening()
        _unnamed.add(self)

    def mark_opening(self) -> None:
        self._in_job, self._in_any_group = self._issued()

    def _issued(self) -> tuple[int, int]:
        return collectives_issued(self._device) if self._can_count else (0, 0)

    def name(self) -> str:
        """Returns the name. Call it only once, as the first step ends."""
        self.discard()
        _, in_any_group = self._issued()
        communicates = in_any_group != self._in_any_group  # a step that one rank runs alone does not
        _named[self._in_job, communicates] += 1
        number = _named[self._in_job, communicates]
        # Of two that were opened at one point on one rank only, neither can be told to be the job's.
        rivals = sum(other._in_job == self._in_job for other in _unnamed)
        return f"{self._in_job}-{communicates}-{number}-{rivals}"

    def discard(self) -> None:
        _unnamed.discard(self)
