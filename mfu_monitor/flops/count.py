"""What was counted: one entry per heavy operator, and their sum for a batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from mfu_monitor.schema.records import RECOMPUTE

# Beside the attention conventions: bounds on what the hardware executes, recomputation included.
LEAST, MOST = "least", "most"

Part = tuple[str, bool, str]  # attention convention or bound, whether it is recomputation, precision


class Method(Enum):
    """Where a count comes from. The values are those of the `estimator` argument."""

    OPERATORS = "operators"
    FORMULA = "formula"
    THOP = "thop"
    FVCORE = "fvcore"
    GIVEN = "flops_per_batch"


class Executed(NamedTuple):
    """Bounds on the work that a kernel gives the hardware, as multiples of what is counted."""

    least: float = 1.0
    most: float = 1.0


@dataclass(slots=True)
class Entry:
    operator: str
    phase: str
    precision: str
    flops: float
    kept: float = 1.0  # the share of query-key pairs that the attention mask keeps
    module: str = ""
    # Whether it is one rank's part of a tensor-parallel operator, if that was seen.
    split: bool | None = False
    sizes: tuple[int, ...] = ()  # M, K and N of a matmul
    executed: Executed = field(default_factory=Executed)

    def under(self, attention: str) -> float:
        return self.flops * self.kept if attention == "masked" else self.flops


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    masks_read: bool = True
    optimizer: list[Entry] = field(default_factory=list)  # no model FLOPs, but work for the hardware

    def flops(self, *phases: str) -> float:
        return sum(entry.flops for entry in self.entries if entry.phase in phases)

    def extend(self, other: Trace) -> None:
        self.entries += other.entries
        self.optimizer += other.optimizer
        self.missing |= other.missing
        self.masks_read &= other.masks_read


@dataclass(frozen=True, eq=False)
class Count:
    """The FLOPs of one batch. A precision of "" means that the estimator cannot tell it."""

    parts: Mapping[Part, float]
    source: str  # for people to read: decide by `method`
    missing: tuple[str, ...] = ()
    masks_read: bool = True  # if not, the "masked" parts are an upper bound
    label: str = ""  # how it was carried over to a batch that was not watched
    method: Method = Method.OPERATORS

    def by_precision(self, attention: str, *, recomputed: bool = False) -> dict[str, float]:
        return {p: flops for (a, r, p), flops in self.parts.items() if (a, r) == (attention, recomputed)}

    def total(self, attention: str, *, recomputed: bool = False) -> float:
        return sum(self.by_precision(attention, recomputed=recomputed).values())


def count_of(trace: Trace, source: str, tensor_ranks: int = 1) -> Count:
    """Of work that all `tensor_ranks` repeat, each counts an equal share."""
    return Count(_parts(trace, tensor_ranks), source, tuple(sorted(trace.missing)), trace.masks_read)


def _parts(trace: Trace, tensor_ranks: int) -> dict[Part, float]:
    parts: dict[Part, float] = defaultdict(float)
    for entry in trace.entries:
        copies = 1 if entry.split else tensor_ranks
        for attention in ("full", "masked"):
            parts[attention, entry.phase == RECOMPUTE, entry.precision] += entry.under(attention) / copies
        parts[LEAST, False, entry.precision] += entry.under("masked") * entry.executed.least
    for entry in (*trace.entries, *trace.optimizer):
        parts[MOST, False, entry.precision] += entry.flops * entry.executed.most
    return dict(parts)
