"""One call of an operator with its kernels, which is the unit that the patterns are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from mfu_monitor.explain.signatures import Product, shapes_of
from mfu_monitor.explain.trace import Operator


@dataclass(eq=False, slots=True)
class Call:
    operator: Operator | None  # None for a kernel that no known operator launched
    batch: int
    weight: float  # how many such calls a step has
    is_light: bool  # not a matmul, attention, a collective, the optimizer's or the loader's
    product: Product | None
    kernels: list[tuple[str, float]] = field(default_factory=list)  # names, and weighted seconds

    @property
    def name(self) -> str:
        return self.operator.name if self.operator else ""

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.kernels)

    @property
    def launches(self) -> float:
        return self.weight * len(self.kernels)

    @property
    def shapes(self) -> list[list[int]]:
        return shapes_of(self.operator) if self.operator else []

    @property
    def elements(self) -> int:
        """The size of its largest input, or 0 if the trace has no shapes."""
        return max(map(math.prod, self.shapes), default=0)

    def ran(self, text: str) -> bool:
        return any(text in name for name, _ in self.kernels)

    def seconds_in(self, text: str) -> float:
        return sum(seconds for name, seconds in self.kernels if text in name)

    def is_inside(self, text: str) -> bool:
        return self.operator is not None and any(text in found.name for found in self.operator.lineage())
