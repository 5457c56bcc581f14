"""Names a monitor so that its counterparts on the other ranks get the same name, without asking them.

A count of monitors would not do, since any rank may run one of its own. But ranks issue the same collectives
in the same order, so their number tells where in the job's program a monitor was opened.
"""

from __future__ import annotations

from collections import Counter

import torch

from mfu_monitor.distributed.layout import Layout
from mfu_monitor.torch_compat.distributed import collectives_issued

_named: Counter[tuple[int, bool]] = Counter()
_unnamed: set[RendezvousKey] = set()


class RendezvousKey:
    """Made when a monitor opens."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._device = device
        self._counts = layout.pipeline == 1  # gloo counts sends too, and stages make different numbers
        self.move_here()
        _unnamed.add(self)

    def move_here(self) -> None:
        self._in_job, self._in_any_group = self._issued()

    def _issued(self) -> tuple[int, int]:
        return collectives_issued(self._device) if self._counts else (0, 0)

    def name(self) -> str:
        """Ask once, as the first step ends."""
        self.leave()
        # Steps that a rank runs by itself have no collective.
        kind = self._in_job, self._issued()[1] != self._in_any_group
        _named[kind] += 1
        # Of two that were opened together on one rank only, neither can be told to be the job's.
        rivals = sum(other._in_job == self._in_job for other in _unnamed)
        return "-".join(map(str, (*kind, _named[kind], rivals)))

    def leave(self) -> None:
        _unnamed.discard(self)
