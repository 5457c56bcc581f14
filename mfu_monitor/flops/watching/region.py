"""One call to compiled code, and what its replay and the watching add up to."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from math import inf, prod

import torch

from mfu_monitor.flops.count import Gap, GapKind, Trace
from mfu_monitor.flops.watching.recording import Recording
from mfu_monitor.schema.records import BACKWARD, FORWARD, RECOMPUTE
from mfu_monitor.torch_compat import dynamo

_OTHER_PATH = 1.05  # a forward pass that was seen to be this much larger is not the one that was replayed
_ROUNDING = 0.02  # a smaller excess over the replay is not taken for recomputation
_ALIGNMENT = 8  # Inductor may pad a product's sizes to multiples of this, or of half of it


@dataclass
class Region:
    """One outermost compiled call."""

    phase: str
    hides_kernels: bool
    first_node: int
    end_node: int = 0
    autocast: torch.dtype | None = None
    recording: Recording | None = None
    obstacle: str = ""  # why it was not replayed
    backward_passes: int = 0
    runs_backward: bool = False
    seen: Trace = field(default_factory=Trace)
    replayed: Trace | None = None
    reruns: list[Region] = field(default_factory=list)  # unwatched calls by a checkpoint during its backward

    @property
    def trained(self) -> bool:
        return self.runs_backward or self.backward_passes > 0

    def forbid_replay(self, obstacle: str) -> None:
        self.recording = None
        self.obstacle = obstacle

    def watched(self, *, trust_seen: bool) -> Trace:
        """The replay's trace, unless there is none or watching saw clearly more."""
        replayed = self.replayed
        seen = _without_padding(self.seen, replayed) if replayed else self.seen
        if replayed is None or (trust_seen and seen.flops(FORWARD) > _OTHER_PATH * replayed.flops(FORWARD)):
            if self._may_hide_work():
                self.seen.gaps.add(self._gap())
                self._find_recomputation()
            return self.seen

        trace = self._as_run(replayed)
        # The compiler may choose to recompute more than the code asks for.
        counted = trace.flops(FORWARD, BACKWARD, RECOMPUTE)
        excess = seen.flops(FORWARD, BACKWARD, RECOMPUTE) - counted
        if trust_seen and trace.entries and excess > _ROUNDING * counted:
            heaviest = max(trace.entries, key=lambda entry: entry.flops)
            trace.entries.append(dataclasses.replace(heaviest, phase=RECOMPUTE, flops=excess, kept=1.0))
        return trace

    def unwatched(self) -> Trace:
        """The trace on a torch that keeps the mode out of compiled code, so that the replay is all there is."""
        if self.replayed is None:
            return Trace(gaps={self._gap()})
        trace = self._as_run(self.replayed)
        if not self.replayed.flops(RECOMPUTE):  # so any checkpoint is around the call, not inside it
            trace.entries += [entry for entry in self.seen.entries if entry.phase == RECOMPUTE]
            for rerun in self.reruns:
                trace.extend(rerun.unwatched())
        return trace

    def _as_run(self, replayed: Trace) -> Trace:
        entries = [
            dataclasses.replace(entry, phase=self.phase) if entry.phase == FORWARD else entry
            for entry in replayed.entries
        ]
        return Trace(entries, replayed.gaps, replayed.masks_read)

    def _gap(self) -> Gap:
        why = self.obstacle or "it took another path"
        return Gap(GapKind.COMPILED, f"work hidden inside compiled code, which could not be replayed ({why})")

    def _find_recomputation(self) -> None:
        """Gradients cost at most twice the forward pass, so any more in a compiled backward pass is a checkpoint's."""
        forward, backward = self.seen.flops(FORWARD), self.seen.flops(BACKWARD)
        most = 2 * max(self.backward_passes, 1) * forward
        if self.runs_backward or self.hides_kernels or not 0 < (1 + _ROUNDING) * most < backward:
            return
        for entry in [entry for entry in self.seen.entries if entry.phase == BACKWARD]:
            again = entry.flops * (1 - most / backward)
            self.seen.entries.append(dataclasses.replace(entry, phase=RECOMPUTE, flops=again))
            entry.flops -= again

    def _may_hide_work(self) -> bool:
        """Whether watching alone may have missed kernels, or taken recomputation for gradients."""
        most = (2 + _ROUNDING) * max(self.backward_passes, 1) * self.seen.flops(FORWARD, RECOMPUTE)
        recomputes = self.seen.flops(BACKWARD) > most
        return self.hides_kernels or recomputes or dynamo.template_kernels_loaded()


def _without_padding(seen: Trace, replayed: Trace) -> Trace:
    """Each product that was seen, at the size that the code asked for."""
    asked = {_aligned(entry.sizes): prod(entry.sizes) for entry in replayed.entries}
    entries = []
    for entry in seen.entries:
        share = min(asked.get(_aligned(entry.sizes), inf) / prod(entry.sizes), 1)
        entries.append(dataclasses.replace(entry, flops=share * entry.flops))
    return Trace(entries)


def _aligned(sizes: tuple[int, ...]) -> tuple[int, ...]:
    """M, K and N are sorted, since a gradient's product has them in another order."""
    return *sizes[:-3], *sorted(size + -size % _ALIGNMENT for size in sizes[-3:])
