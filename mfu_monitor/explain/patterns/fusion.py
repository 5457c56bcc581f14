"""Works out what a compiler would leave of the elementwise, norm and loss kernels.

Such kernels take as long as moving their tensors through memory does. A compiler joins those that follow each other
on tensors of one size, so that what lies between them is never written. The joined kernel then moves about as much
as the heaviest of them did alone. A matmul, or any other kernel from a library, ends the chain.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from itertools import groupby
from typing import NamedTuple

from mfu_monitor.explain.patterns.calls import Call

# A compiler calls the same kernels for these as eager mode does.
_KEPT = re.compile(
    r"embedding_(dense|bag)|index_(put|add)|scatter|sort|topk|nonzero|unique|_foreach|rnn|lstm|gru|ctc|fft|cdist"
    r"|linalg_(?!vector_norm)|conv|attention"
)
_MOVES = ("aten::copy_", "aten::fill_")  # casts and zeros become part of the kernel that makes or uses them
_LOSSES = ("log_softmax", "nll_loss")


class Fusable(NamedTuple):
    seconds: float = 0.0
    launches: float = 0.0
    fused_seconds: float = 0.0
    fused_launches: float = 0.0


def in_loss(calls: Sequence[Call]) -> set[Call]:
    """Returns the calls of a cross-entropy, with the casts and copies of its logits."""
    named = {call for call in calls if call.is_light and any(name in call.name for name in _LOSSES)}
    logits = {(call.shapes[0][-1], call.elements) for call in named if "softmax" in call.name and call.shapes}

    def takes_logits(call: Call) -> bool:
        # They may have a position more than the loss takes.
        sides = {shape[-1] for shape in call.shapes}
        return any(classes in sides and size <= call.elements < 2 * size for classes, size in logits)

    found: set[Call] = set()
    for is_light, group in groupby(calls, key=lambda call: call.is_light):
        chain = list(group)
        if is_light and not named.isdisjoint(chain):
            found.update(call for call in chain if call in named or takes_logits(call))
    return found


def fusable(calls: Sequence[Call], among: Set[Call]) -> Fusable:
    joined: dict[tuple[int, int, int], list[Call]] = defaultdict(list)
    chain = 0
    for call in calls:
        if not _can_fuse(call):
            chain += 1
        elif call in among:
            joined[call.batch, chain, call.elements].append(call)
    before = [call for group in joined.values() for call in group]
    after = [_what_stays(group) for group in joined.values()]
    return Fusable(
        seconds=sum(call.seconds for call in before),
        launches=sum(call.launches for call in before),
        fused_seconds=sum(call.seconds for call in after),
        fused_launches=sum(call.weight for call in after),
    )


def _what_stays(group: list[Call]) -> Call:
    computing = [call for call in group if call.name not in _MOVES]
    if computing:
        return max(computing, key=lambda call: call.seconds)
    return min(group, key=lambda call: call.seconds)


def _can_fuse(call: Call) -> bool:
    if not (call.is_light and call.operator and call.name.startswith("aten::")) or _KEPT.search(call.name):
        return False
    if call.is_inside("AccumulateGrad"):  # autograd and DDP go over each weight after any compiled graph
        return False
    return not (call.ran("HtoD") or call.ran("DtoH") or call.operator.is_compiled)
