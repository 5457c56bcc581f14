"""Finds the kernels that a known change would remove or fuse, from their order, their operators and their shapes.

A pattern only says what is in the trace. The rules in `advice` turn that into a gain.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mfu_monitor.explain.patterns.calls import Call
from mfu_monitor.explain.patterns.experts import ExpertLoop, expert_loop
from mfu_monitor.explain.patterns.fusion import Fusable, fusable, in_loss
from mfu_monitor.explain.patterns.layout import Layout, layout

_REDUCES = re.compile(r"::(linalg_vector_norm|_foreach_norm|norm|sum|mean|std|a?max|a?min|any|all)$")


class Patterns(NamedTuple):
    """Times are the device's seconds in a step."""

    elementwise: Fusable = Fusable()  # without the loss
    loss: Fusable = Fusable()
    experts: ExpertLoop = ExpertLoop()
    layout: Layout = Layout()
    pageable_s: float = 0.0  # copies to the device from memory that is not pinned
    read_back_s: float = 0.0  # copies to the host, and the reductions that make their values


def find_patterns(calls: Sequence[Call]) -> Patterns:
    """Takes the calls in the order in which the device ran them."""
    loss = in_loss(calls)
    experts, in_loop = expert_loop(calls)
    read_back = {call for call in calls if call.ran("DtoH")}
    read_back |= {
        before for before, call in pairwise(calls) if call in read_back and _REDUCES.search(before.name)
    }
    # A compiler's graph ends wherever the host needs a value, as it does for each expert.
    return Patterns(
        elementwise=fusable(calls, set(calls) - loss - in_loop - read_back),
        loss=fusable(calls, loss),
        experts=experts,
        layout=layout(calls),
        pageable_s=sum(call.seconds_in("HtoD (Pageable") for call in calls),
        read_back_s=sum(call.seconds for call in read_back),
    )
