"""What was counted. Watching a batch gives a `Trace`, with an `Entry` for each heavy operator and a `Gap` for any
work that was noticed but not counted. `count_of` sums that into a `Count`, which is all that the monitor keeps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from mfu_monitor.schema.records import RECOMPUTE

# Beside the attention conventions: bounds on what the hardware executes, recomputation included.
LEAST, MOST = "least", "most"


class Part(NamedTuple):
    """What one of a count's sums covers."""

    convention: str  # an attention convention, or LEAST or MOST
    recomputed: bool
    precision: str  # "" if the estimator cannot tell it


class Method(Enum):
    """Where a count comes from. The values are those of the `estimator` argument."""

    OPERATORS = "operators"
    FORMULA = "formula"
    THOP = "thop"
    FVCORE = "fvcore"
    GIVEN = "flops_per_batch"


class GapKind(Enum):
    NO_FORMULA = auto()  # for an operator, an autograd function or a Triton kernel
    FORMULA_FAILED = auto()
    COMPILED = auto()  # inside compiled code or a CUDA graph, where the config formula can stand in
    OTHER_THREAD = auto()
    OTHER = auto()


class Gap(NamedTuple):
    """Work that a count lacks."""

    kind: GapKind
    text: str  # for people to read: decide by `kind`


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
    sizes: tuple[int, ...] = ()  # M, K and N of a matmul, after the batch size of a batched one
    executed: Executed = field(default_factory=Executed)

    def under(self, attention: str) -> float:
        return self.flops * self.kept if attention == "masked" else self.flops


@dataclass
class Trace:
    entries: list[Entry] = field(default_factory=list)
    gaps: set[Gap] = field(default_factory=set)
    masks_read: bool = True
    optimizer: list[Entry] = field(default_factory=list)  # no model FLOPs, but work for the hardware

    def flops(self, *phases: str) -> float:
        return sum(entry.flops for entry in self.entries if entry.phase in phases)

    def extend(self, other: Trace) -> None:
        self.entries += other.entries
        self.optimizer += other.optimizer
        self.gaps |= other.gaps
        self.masks_read &= other.masks_read


@dataclass(frozen=True, eq=False)
class Count:
    """The FLOPs of one batch."""

    parts: Mapping[Any, float]  # by `Part`, or by a plain tuple of its fields
    source: str  # for people to read: decide by `method`
    missing: tuple[str, ...] = ()  # the text of each gap
    masks_read: bool = True  # if not, the "masked" parts are an upper bound
    estimated: bool = False  # neither seen nor derived exactly
    method: Method = Method.OPERATORS
    gap_kinds: frozenset[GapKind] = frozenset()

    def by_precision(self, attention: str, *, recomputed: bool = False) -> dict[str, float]:
        return {p: flops for (a, r, p), flops in self.parts.items() if (a, r) == (attention, recomputed)}

    def total(self, attention: str, *, recomputed: bool = False) -> float:
        return sum(self.by_precision(attention, recomputed=recomputed).values())

    def full_with_recomputation(self) -> float:
        return self.total("full") + self.total("full", recomputed=True)

    def plus(self, other: Count) -> Count:
        parts = {
            part: self.parts.get(part, 0.0) + other.parts.get(part, 0.0)
            for part in {*self.parts, *other.parts}
        }
        return replace(
            self,
            parts=parts,
            missing=tuple(sorted({*self.missing, *other.missing})),
            estimated=self.estimated or other.estimated,
            gap_kinds=self.gap_kinds | other.gap_kinds,
        )


def count_of(trace: Trace, source: str, method: Method = Method.OPERATORS, tensor_ranks: int = 1) -> Count:
    """Sums a trace. Of work that all `tensor_ranks` repeat, each counts an equal share."""
    return Count(
        _parts(trace, tensor_ranks),
        source,
        missing=tuple(sorted(gap.text for gap in trace.gaps)),
        masks_read=trace.masks_read,
        method=method,
        gap_kinds=frozenset(gap.kind for gap in trace.gaps),
    )


def _parts(trace: Trace, tensor_ranks: int) -> dict[Part, float]:
    parts: dict[Part, float] = defaultdict(float)
    for entry in trace.entries:
        copies = 1 if entry.split else tensor_ranks
        for attention in ("full", "masked"):
            part = Part(attention, entry.phase == RECOMPUTE, entry.precision)
            parts[part] += entry.under(attention) / copies
        parts[Part(LEAST, False, entry.precision)] += entry.under("masked") * entry.executed.least
    for entry in (*trace.entries, *trace.optimizer):
        parts[Part(MOST, False, entry.precision)] += entry.flops * entry.executed.most
    return dict(parts)
