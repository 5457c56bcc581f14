"""Measures what a change would gain, by timing the step's own matmuls and attention with and without it.

The shapes, layouts and dtypes are the step's. The data is random, from a generator of our own, so the run's random
numbers are untouched.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from mfu_monitor.explain.capture import Recording, Retimings, Timing
from mfu_monitor.explain.profile import Profile, Scores
from mfu_monitor.explain.signatures import Product
from mfu_monitor.hardware.devices import selected
from mfu_monitor.hardware.matmul import DTYPES, exact_precision
from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.schema.records import BACKWARD
from mfu_monitor.timing.runs import flush_buffer, time_runs

BUDGET_S = 3.0  # nothing is begun after this
MAX_SHAPES = 16  # the heaviest, for each change
FASTER_PRECISION = {"fp32": "tf32", "tf32": "bf16"}
_WORTH_TIMING = 0.04  # of the device's time, for all the shapes that one change touches
_REPEATS = 3


class Change(NamedTuple):
    before: Product
    after: Product
    seconds: float  # that the step spends on `before`

    @property
    def key(self) -> str:
        return " -> ".join(f"{p} {p.precision} {p.transposed}" for p in (self.before, self.after))


def aligned(size: int) -> int:
    """Tensor cores want rows of whole 16 bytes. A multiple of 64 also fills their tiles, and costs little."""
    unit = 64 if size >= 512 else 8
    return size if size % 8 == 0 or size < 16 else -(-size // unit) * unit


def _products(profile: Profile) -> list[tuple[Product, float]]:
    seconds: dict[Product, float] = defaultdict(float)
    for activity, used in profile.usage.items():
        product = activity.signature.product
        if product and product.precision in DTYPES and product.precision not in ("fp8", "int8"):
            seconds[product] += used.seconds
    return sorted(seconds.items(), key=lambda item: -item[1])


def _worthwhile(changes: list[Change], profile: Profile) -> bool:
    return sum(change.seconds for change in changes) > _WORTH_TIMING * profile.seconds()


def alignments(profile: Profile) -> dict[int, list[Change]]:
    """For each awkward size, the products that have it, the heaviest first."""
    found: dict[int, list[Change]] = defaultdict(list)
    for product, seconds in _products(profile):
        for size in dict.fromkeys(side for side in product.sides if aligned(side) != side):
            m, n, k = (aligned(side) if side == size else side for side in product.sides)
            found[size].append(Change(product, product._replace(m=m, n=n, k=k), seconds))
    return {size: changes for size, changes in found.items() if _worthwhile(changes, profile)}


def precisions(profile: Profile, recording: Recording) -> dict[str, list[Change]]:
    """For each slow precision, its products in the next faster one."""
    found: dict[str, list[Change]] = defaultdict(list)
    for product, seconds in _products(profile):
        if recording.device_type == "cuda" and (faster := FASTER_PRECISION.get(product.precision)):
            found[product.precision].append(Change(product, product._replace(precision=faster), seconds))
    return {name: changes for name, changes in found.items() if _worthwhile(changes, profile)}


class Fusion(NamedTuple):
    """Attention that writes out its scores, and could be one fused kernel."""

    scores: Scores
    causal: bool
    backward: bool
    passes: float  # in a step, each with its backward if there is one
    seconds: float

    @property
    def key(self) -> str:
        return f"{self.scores} causal={self.causal}"


def fusions(profile: Profile, recording: Recording) -> list[Fusion]:
    seconds: dict[Scores, float] = defaultdict(float)
    flops: dict[Scores, float] = defaultdict(float)
    trained: set[Scores] = set()
    for activity, used in profile.usage.items():
        if activity.scores:
            seconds[activity.scores] += used.seconds
            flops[activity.scores] += used.flops
            if activity.phase == BACKWARD:
                trained.add(activity.scores)
    if sum(seconds.values()) <= _WORTH_TIMING * profile.seconds():
        return []
    # A trace does not show the mask. One that hides about half of the pairs is taken to be causal.
    halved = 0.35 < recording.masked_out_flops / (sum(flops.values()) or 1) < 0.55
    found = []
    for s, spent in sorted(seconds.items(), key=lambda item: -item[1]):
        products = 6 if s in trained else 2  # two forward and four backward
        passes = flops[s] / (products * 2 * s.batch * s.queries * s.keys * s.size)
        if passes:  # on a CPU, a product can be too short for the profile to hold it
            found.append(Fusion(s, halved and s.queries == s.keys, s in trained, passes, spent))
    return found


def retime(profile: Profile, recording: Recording, device: torch.device) -> Retimings:
    """Times the heaviest candidates first. What does not fit in memory or in the budget is left out."""
    deadline = time.perf_counter() + BUDGET_S
    groups = [*alignments(profile).values(), *precisions(profile, recording).values()]
    candidates: list[Change | Fusion] = [change for group in groups for change in group[:MAX_SHAPES]]
    candidates += fusions(profile, recording)[:MAX_SHAPES]
    found: Retimings = {}
    with selected(device), torch.inference_mode(False):
        timer = _Timer(device)
        for one in sorted(candidates, key=lambda one: -one.seconds):
            if time.perf_counter() > deadline:
                break
            try:
                found[one.key] = timer.change(one) if isinstance(one, Change) else timer.fusion(one)
            except ours(RuntimeError) as error:
                if not is_out_of_memory(error) and "No available kernel" not in str(error):
                    raise
    return found


class _Timer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def _random(self, precision: str, *shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=DTYPES[precision], device=self._device)
        return values.uniform_(-1, 1, generator=self._generator)

    def _seconds(self, fn: Callable[[], object]) -> float:
        return min(time_runs(fn, self._device, _REPEATS, warmup=1, flush=flush_buffer(self._device)).seconds)

    def _product(self, product: Product) -> float:
        batch = (product.batch,) if product.batch > 1 else ()

        def factor(rows: int, columns: int, transposed: bool) -> torch.Tensor:
            if transposed:
                return self._random(product.precision, *batch, columns, rows).mT
            return self._random(product.precision, *batch, rows, columns)

        a = factor(product.m, product.k, product.transposed[0])
        b = factor(product.k, product.n, product.transposed[1])
        out = a.new_empty(*batch, product.m, product.n)
        with exact_precision(self._device, product.precision):
            return self._seconds(lambda: (torch.bmm if batch else torch.mm)(a, b, out=out))

    def change(self, change: Change) -> Timing:
        return Timing(self._product(change.before), self._product(change.after))

    def fusion(self, fusion: Fusion) -> Timing:
        """The written-out form is many operators, so its time is the profile's."""
        batch, queries, keys, size, precision = fusion.scores
        q, k, v, gradient = (
            self._random(precision, 1, batch, length, size) for length in (queries, keys, keys, queries)
        )
        inputs = [tensor.requires_grad_(fusion.backward) for tensor in (q, k, v)]

        def attend() -> None:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=fusion.causal)
            if fusion.backward:
                torch.autograd.grad(mixed, inputs, gradient)

        with exact_precision(self._device, precision), torch.enable_grad():
            return Timing(fusion.seconds / fusion.passes, self._seconds(attend))
