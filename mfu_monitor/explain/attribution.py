"""Tells which module each stretch of the device's time was for, and how many bytes it moved.

Forward work, and its recomputation, belongs to the innermost module whose range it was launched in. Backward has no
such ranges. But each of its nodes has the sequence number of the forward operator that made it, and so its module.

The time that the device is idle goes to the module that the host is in meanwhile, as that is what holds it up.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mfu_monitor.explain.module_names import module_of
from mfu_monitor.explain.profile import COMMUNICATION, DATA, Activity, Spent, Usage
from mfu_monitor.explain.trace import NODE, Operator, Trace
from mfu_monitor.explain.traffic import bytes_moved, input_bytes
from mfu_monitor.schema.records import FORWARD, OPTIMIZER

# In place of a module's path.
UPDATE, OUTSIDE = "(optimizer)", "(outside modules)"

_ACCUMULATE = "torch::autograd::AccumulateGrad"


class Piece(NamedTuple):
    """Calls that are alike: of one kind, at one size, in one module. Times are per step, as profiled."""

    module: str
    activity: Activity
    bytes_per_call: float | None
    usage: Usage
    idle_s: float  # the device's, just before them


@dataclass
class Times:
    """What one profiled batch adds to a module's time in a step."""

    busy_s: float = 0.0
    idle_s: float = 0.0


@dataclass(frozen=True)
class Attribution:
    pieces: list[Piece]
    batches: list[dict[str, Times]]  # by module
    classes: dict[str, str]  # by module. It is empty if the trace has no ranges of modules
    gradient_bytes: float  # of all the weights that are trained

    def idle_s(self, modules: Iterable[str] | None = None) -> float:
        names = None if modules is None else set(modules)
        return sum(
            t.idle_s for batch in self.batches for name, t in batch.items() if names is None or name in names
        )


class _Span(NamedTuple):
    end: float
    module: str
    in_node: bool  # of the backward pass


class _Timeline:
    """The module that the host works for at each moment. Forward and backward take turns, so one serves all threads."""

    def __init__(self, trace: Trace) -> None:
        self.classes: dict[str, str] = {}
        self._times = [-math.inf]
        self._modules = [OUTSIDE]
        self._open: list[_Span] = []
        events: list[tuple[float, float, str | Operator]] = []
        for event in trace.annotations:
            if named := module_of(event["name"]):
                module, kind = named
                self.classes[module] = kind
                events.append((event["ts"], event["ts"] + event["dur"], module))
        for operator in trace.operators:
            if operator.name.startswith(NODE) or _is_numbered_in_forward(operator):
                events.append((operator.start, operator.end, operator))
        self._sweep(sorted(events, key=lambda event: (event[0], -event[1])))

    def _sweep(self, events: list[tuple[float, float, str | Operator]]) -> None:
        # Each thread has numbers of its own. Nodes that a recomputation makes also run inside a node.
        made_by: dict[tuple[int, bool], str] = {}
        of_last_node = OUTSIDE
        for start, end, what in events:
            self._close(start)
            in_node = bool(self._open) and self._open[-1].in_node
            if isinstance(what, str):
                self._enter(start, end, what, in_node)
                continue
            number = what.args.get("Sequence number", -1)
            if not what.name.startswith(NODE):
                # An operator that makes no node has the number of the next, so the last with a number made it.
                made_by[number, in_node] = self._modules[-1]
                continue
            if number >= 0:  # a weight's accumulation has none, and runs right after the node that feeds it
                of_last_node = made_by.get((number, in_node), made_by.get((number, not in_node), OUTSIDE))
            self._enter(start, end, of_last_node, True)
        self._close(math.inf)

    def _enter(self, start: float, end: float, module: str, in_node: bool) -> None:
        self._open.append(_Span(end, module, in_node))
        self._change(start, module)

    def _close(self, until: float) -> None:
        while self._open and self._open[-1].end <= until:
            end = self._open.pop().end
            self._change(end, self._open[-1].module if self._open else OUTSIDE)

    def _change(self, moment: float, module: str) -> None:
        self._times.append(max(moment, self._times[-1]))  # times are rounded
        self._modules.append(module)

    def at(self, moment: float) -> str:
        return self._modules[bisect_right(self._times, moment) - 1]

    def between(self, start: float, end: float) -> Iterator[tuple[str, float]]:
        """Yields each module of this span, with its microseconds."""
        index = bisect_right(self._times, start)
        while start < end:
            until = min(end, self._times[index]) if index < len(self._times) else end
            yield self._modules[index - 1], until - start
            start = until
            index += 1


def _is_numbered_in_forward(operator: Operator) -> bool:
    return operator.args.get("Sequence number", -1) >= 0 and not operator.args.get("Fwd thread id")


def attribute(trace: Trace, spent: Sequence[Spent]) -> Attribution:
    timeline = _Timeline(trace)
    usage: dict[tuple[str, Activity, float | None], Usage] = defaultdict(Usage)
    idle_before: dict[tuple[str, Activity, float | None], float] = defaultdict(float)
    batches: dict[int, dict[str, Times]] = defaultdict(lambda: defaultdict(Times))
    sizes: dict[Operator, float | None] = {}
    reached, last_batch = math.inf, -1
    for one in spent:
        stretch, activity = one.stretch, one.activity
        batch, _ = trace.place(stretch.launched)
        gap, is_first = (reached, stretch.start), batch != last_batch
        reached = stretch.end if reached == math.inf else max(reached, stretch.end)
        last_batch = batch
        if activity.kind in (DATA, COMMUNICATION):
            continue
        module = UPDATE if activity.phase == OPTIMIZER else timeline.at(stretch.launched)
        operator = one.owner or stretch.operator
        if operator and operator not in sizes:
            sizes[operator] = bytes_moved(operator)
        key = module, activity, sizes[operator] if operator else None
        usage[key].add(one.usage)
        batches[batch][module].busy_s += one.usage.seconds
        for host_in, microseconds in timeline.between(*gap):
            if host_in == OUTSIDE and is_first:
                continue  # it may be the wait for data
            # Between two nodes, the engine is preparing the next.
            blamed = module if host_in == OUTSIDE and activity.phase != FORWARD else host_in
            batches[batch][blamed].idle_s += one.weight * microseconds / 1e6
            idle_before[key] += one.weight * microseconds / 1e6
    pieces = [Piece(*key, used, idle_before[key]) for key, used in usage.items()]
    return Attribution(pieces, list(map(dict, batches.values())), timeline.classes, _gradient_bytes(trace))


def _gradient_bytes(trace: Trace) -> float:
    """Each backward pass hands every trained weight its gradient once."""
    by_batch: dict[int, float] = defaultdict(float)
    for operator in trace.operators:
        if operator.name == _ACCUMULATE:
            by_batch[trace.place(operator.start)[0]] += input_bytes(operator)
    return max((total for batch, total in by_batch.items() if batch >= 0), default=0.0)
