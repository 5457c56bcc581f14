"""Times matmuls of exact shapes: dense, and grouped by expert as in a mixture-of-experts layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from mfu_monitor.bench.cases import Case, Row, Unsupported, refusals, require_precision
from mfu_monitor.bench.probes import add_timing
from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.hardware.matmul import DTYPES, Shape, exact_precision, random_matmul
from mfu_monitor.hardware.memory import require_room
from mfu_monitor.hardware.peaks import device_peak
from mfu_monitor.torch_compat.matmuls import grouped_matmul, has_grouped_matmul

ROUTINGS = ("even", "skewed")
_GROUPED_DTYPES = ("bf16", "fp16", "tf32", "fp32")


def group_sizes(rows: int, experts: int, skew: float) -> list[int]:
    """Zipf's law: each expert has one row, and expert i a share of the rest in proportion to 1 / i^skew."""
    weights = [rank**-skew for rank in range(1, experts + 1)]
    total = sum(weights)
    sizes = [1 + int((rows - experts) * weight / total) for weight in weights]
    left = rows - sum(sizes)
    return [size + 1 if index < left else size for index, size in enumerate(sizes)]


@dataclass(frozen=True, kw_only=True)
class MatmulSweep:
    device: torch.device
    skew: float = 1.0
    repeats: int | None = None
    _dense_s: dict[tuple[Shape, str], float] = field(default_factory=dict, init=False)

    def cases(
        self, shapes: Sequence[Shape], dtypes: Sequence[str], experts: Sequence[int], routings: Sequence[str]
    ) -> list[Case]:
        """Each shape's dense product comes first: it has the FLOPs of the grouped ones, and is their yardstick."""
        kinds = [("dense", None), *((routing, count) for count in experts for routing in routings)]
        return [
            Case(
                {"dtype": dtype, "routing": routing, **shape._asdict(), "experts": count},
                partial(self._measure, shape),
            )
            for shape, dtype, (routing, count) in itertools.product(shapes, dtypes, kinds)
        ]

    def _measure(self, shape: Shape, row: Row) -> None:
        device = self.device
        dtype = row["dtype"]
        m, n, k = shape
        require_precision(device, dtype)
        # A CPU may widen narrow operands to fp32, in a copy.
        require_room(device, 8 * (m * k + (row["experts"] or 1) * k * n + m * n))
        with exact_precision(device, dtype):
            with refusals():
                matmul = self._grouped(shape, row) if row["experts"] else random_matmul(shape, device, dtype)
                matmul()
            timing = benchmark(matmul, device=device, repeats=self.repeats, flops=shape.flops)
        row["flops"] = shape.flops
        add_timing(row, timing)
        if not row["experts"]:
            self._dense_s[shape, dtype] = timing.mean
        if (shape, dtype) in self._dense_s:
            row["relative"] = self._dense_s[shape, dtype] / timing.mean
        if peak := device_peak(device, dtype).theoretical_tflops:
            row |= {"peak_tflops": peak, "peak_fraction": row["tflops"] / peak}

    def _grouped(self, shape: Shape, row: Row) -> Callable[[], object]:
        experts = row["experts"]
        dtype = DTYPES[row["dtype"]]
        if not has_grouped_matmul():
            raise Unsupported(f"torch {torch.__version__} has no grouped matmul")
        if row["dtype"] not in _GROUPED_DTYPES:
            raise Unsupported(f"torch's grouped matmul has no {row['dtype']}")
        # Rows must start on 16 bytes. Groups are whole rows, so their sizes need no alignment.
        multiple = 16 // dtype.itemsize
        if shape.k % multiple or shape.n % multiple:
            raise Unsupported(f"a grouped matmul in {row['dtype']} needs N and K in multiples of {multiple}")
        if experts > shape.m:
            raise Unsupported("there are more experts than rows")
        sizes = group_sizes(shape.m, experts, self.skew if row["routing"] == "skewed" else 0.0)
        row["imbalance"] = max(sizes) * experts / shape.m
        generator = torch.Generator(self.device).manual_seed(0)
        draw = partial(torch.randn, dtype=dtype, device=self.device, generator=generator)
        tokens, weights = draw(shape.m, shape.k), draw(experts, shape.n, shape.k).mT  # as Linear layers lie
        ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=self.device)
        return grouped_matmul(tokens, weights, ends)
