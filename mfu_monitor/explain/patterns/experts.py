"""Finds a Python loop over a mixture's experts.

Each expert gets another number of tokens. So one batch multiplies many different numbers of rows by weights of one
shape, which no dense layer does. The loop is whatever runs between such products.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from mfu_monitor.explain.patterns.calls import Call
from mfu_monitor.schema.records import FORWARD

_FEWEST_SIZES = 4  # an encoder and a decoder, or a few crops of an image, also differ in their rows
_ROUTING = ("aten::topk", "aten::nonzero")


class ExpertLoop(NamedTuple):
    products: float = 0.0
    launches: float = 0.0
    seconds: float = 0.0
    # Of kernels that go over all tokens or all experts' weights once for each expert, mostly to add up gradients.
    repeated_s: float = 0.0
    passes: float = 0.0  # how often a step runs such a loop, forward or backward


def expert_loop(calls: Sequence[Call]) -> tuple[ExpertLoop, set[Call]]:
    """Returns what the loops cost, and their calls."""
    rows = _rows_of_experts(calls)
    sides = {(batch, *sorted((m, n, k))) for (batch, n, k), sizes in rows.items() for m in sizes}
    uneven = set().union(*rows.values())

    def is_experts(index: int) -> bool:
        call = calls[index]
        return call.product is not None and (call.batch, *sorted(call.product.sides)) in sides

    def takes_own_tokens(call: Call) -> bool:
        # The stacked weights have a third side, and an expert may get as many tokens as there are experts.
        return any(len(shape) < 3 and shape[0] in uneven for shape in call.shapes)

    loop: list[Call] = []
    passes = 0.0
    heavy = [index for index, call in enumerate(calls) if not call.is_light]
    for found, group in groupby(heavy, key=is_experts):
        indices = list(group)
        if found and len(indices) >= _FEWEST_SIZES:
            loop += calls[indices[0] : indices[-1] + 1]
            passes += calls[indices[0]].weight
    repeated = [call for call in loop if call.is_light and not takes_own_tokens(call)]
    cost = ExpertLoop(
        products=sum(call.weight for call in loop if call.product),
        launches=sum(call.launches for call in loop),
        seconds=sum(call.seconds for call in loop),
        repeated_s=sum(call.seconds for call in repeated),
        passes=passes,
    )
    return cost, set(loop)


def _rows_of_experts(calls: Sequence[Call]) -> dict[tuple[int, int, int], set[int]]:
    """For each batch and shape of an expert's weight, returns the numbers of rows that it was multiplied by."""
    if not any(call.is_inside(name) for call in calls for name in _ROUTING):
        return {}
    routers = [call for call in calls if call.name in ("aten::topk", "aten::_softmax") and call.shapes]
    all_tokens = {math.prod(call.shapes[0][:-1]) for call in routers}
    rows: dict[tuple[int, int, int], set[int]] = defaultdict(set)
    for call in calls:
        product = call.product
        is_forward = call.operator is not None and call.operator.phase == FORWARD
        if product and is_forward and product.batch == 1 and product.m not in all_tokens:
            rows[call.batch, product.n, product.k].add(product.m)
    return {weight: sizes for weight, sizes in rows.items() if len(sizes) >= _FEWEST_SIZES}
