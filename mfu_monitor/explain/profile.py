"""Sorts a trace's device time by what it was spent on: matmuls, attention, communication and so on.

A kernel is classed by the operator that launched it, or by its own name where there is none. Time in which kernels
overlap counts once, and each batch is weighted so that the totals are those of one step.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mfu_monitor.explain.capture import Recording
from mfu_monitor.explain.host_work import HostWork, host_work, syncs_by_operator, updates_between_batches
from mfu_monitor.explain.patterns import Patterns, find_patterns
from mfu_monitor.explain.patterns.calls import Call
from mfu_monitor.explain.signatures import Signature, Signatures, has_formula, shapes_of
from mfu_monitor.explain.trace import Operator, Stretch, Trace
from mfu_monitor.schema.records import FORWARD, OPTIMIZER, RECOMPUTE

MATMUL, ATTENTION, OTHER, COMMUNICATION, DATA = "matmul", "attention", "other", "communication", "data"

_ATTENTION = re.compile(r"attention|attn|flash|fmha|sdpa", re.IGNORECASE)
# For kernels that no known operator launched. The first match holds.
_BY_KERNEL_NAME = (
    (re.compile(r"triton_(poi|red|per|for)_"), OTHER),  # named after the operators around them, too
    (_ATTENTION, ATTENTION),
    (
        re.compile(  # FBGEMM is a library, mostly of kernels for embeddings
            r"(?<!fb)gemm|gemv|^bmm_|nvjet|xmma|cutlass|Cijk_|triton_tem_|matmul|splitKreduce|[dw]grad|fprop"
        ),
        MATMUL,
    ),
    (re.compile(r"Fused(Adam|Sgd|Optimizer)"), OPTIMIZER),
)
# Only the template parameters of these say what they do.
_GENERIC = re.compile(r"cutlass::|std::|.*multi_tensor_apply")
_WRAPPER = re.compile(r"^(void )?cutlass::(device_kernel|Kernel2?)<")  # the kernel proper is its parameter
_COLLECTIVE = re.compile(
    r"(void )?([nr]ccl|msccl|gloo:|_?c10d\w*::|\w*all_reduce|deep_ep::|dpsk::ep::|nvshmem)"
)
_BATCHED = ("aten::bmm", "aten::baddbmm")
_TRANSFER = re.compile(r"Memcpy (HtoD|DtoH)")


class Scores(NamedTuple):
    """Attention that is written out: `batch` matrices of queries x keys, from heads of `size`."""

    batch: int
    queries: int
    keys: int
    size: int
    precision: str


class Activity(NamedTuple):
    kind: str
    name: str
    phase: str
    signature: Signature = Signature()
    scores: Scores | None = None

    @property
    def part(self) -> str:
        """The part of the waterfall that this counts toward."""
        if self.phase in (OPTIMIZER, RECOMPUTE) and self.kind != COMMUNICATION:
            return self.phase
        return self.kind


@dataclass
class Usage:
    calls: float = 0.0
    seconds: float = 0.0  # without what is hidden behind other work, so that these add up
    own_seconds: float = 0.0  # from each kernel's start to its end
    flops: float = 0.0
    launches: float = 0.0

    def add(self, other: Usage) -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.own_seconds += other.own_seconds
        self.flops += other.flops
        self.launches += other.launches


@dataclass
class Profile:
    """Times and counts are per step. It is empty if the trace shows nothing on the device."""

    usage: dict[Activity, Usage] = field(default_factory=dict)
    idle_s: float = 0.0  # under the profiler, which slows the host
    between_batches_s: float = 0.0  # work that the monitor takes for a wait, and that is not for data
    graphed_s: float = 0.0
    launches: float = 0.0
    syncs: dict[str, float] = field(default_factory=dict)  # by the operator that waited for the device
    optimizers: tuple[str, ...] = ()
    compiled: bool = False
    host: HostWork = field(default_factory=HostWork)
    patterns: Patterns = field(default_factory=Patterns)

    def seconds(self, part: str | None = None) -> float:
        return sum(used.seconds for doing, used in self.usage.items() if part in (None, doing.part))

    def flops(self, part: str) -> float:
        return sum(used.flops for doing, used in self.usage.items() if doing.part == part)


class Spent(NamedTuple):
    """A stretch of the device's time, and what it adds to one step."""

    stretch: Stretch
    activity: Activity
    owner: Operator | None  # the operator whose calls are counted; a kernel without one is a call itself
    weight: float  # how many such stretches a step has
    usage: Usage  # already weighted; only an owner's first stretch has its call and its FLOPs
    between_batches: bool


def read_profile(text: str, recording: Recording) -> Profile:
    trace = Trace(text, recording)
    return profile_of(trace, list(time_spent(trace)))


def time_spent(trace: Trace) -> Iterator[Spent]:
    """Yields the stretches that count toward a step, in the order in which they began."""
    recording = trace.recording
    classifier = _Classifier(trace)
    stretches = sorted(trace.stretches, key=lambda stretch: stretch.start)
    counted: set[Operator] = set()
    for stretch, exposed in zip(stretches, _exposed(stretches), strict=True):
        batch, outside = trace.place(stretch.launched)
        if batch < 0 or not (weight := recording.weights[batch]):
            continue
        activity, owner = classifier.of(stretch)
        if recording.last_batch_only and activity.phase == OPTIMIZER:
            weight = 1.0
        if outside and activity.part == OTHER and (recording.on_cpu or "HtoD" in stretch.kernel):
            activity = activity._replace(kind=DATA)
        calls = 0.0 if owner in counted else weight  # an operator's several kernels are one call
        if owner:
            counted.add(owner)
        own_seconds = weight * (stretch.end - stretch.start) / 1e6
        flops, launches = calls * activity.signature.flops, 0.0 if stretch.graphed else weight
        usage = Usage(calls, weight * exposed / 1e6, own_seconds, flops, launches)
        yield Spent(stretch, activity, owner, weight, usage, outside)


def profile_of(trace: Trace, spent: Sequence[Spent]) -> Profile:
    recording = trace.recording
    usage: dict[Activity, Usage] = defaultdict(Usage)
    profile = Profile(optimizers=tuple(sorted(trace.optimizers)), compiled=trace.compiled)
    for one in spent:
        usage[one.activity].add(one.usage)
        if one.between_batches and one.activity.kind != DATA:
            profile.between_batches_s += one.usage.seconds
        if one.stretch.graphed:
            profile.graphed_s += one.usage.seconds
        profile.launches += one.usage.launches
    profile.usage = dict(usage)
    profile.between_batches_s = max(profile.between_batches_s, updates_between_batches(trace))
    # Without a batch before the first, the trace does not show how long the device waited for that one.
    profile.idle_s = math.inf if recording.weights[0] else max(0.0, elapsed_s(trace) - profile.seconds())
    profile.syncs = syncs_by_operator(trace)
    profile.host = host_work(trace)
    profile.patterns = find_patterns(_calls(trace, spent))
    return profile


def elapsed_s(trace: Trace) -> float:
    """A step's time on the device under the profiler, from the end of one batch's work to that of the next."""
    finished: dict[int, float] = {}
    for stretch in trace.stretches:
        batch, _ = trace.place(stretch.launched)
        finished[batch] = max(finished.get(batch, stretch.end), stretch.end)
    began = min((stretch.start for stretch in trace.stretches), default=0.0)
    return sum(
        weight * (finished[batch] - finished.get(batch - 1, began)) / 1e6
        for batch, weight in enumerate(trace.recording.weights)
        if batch in finished
    )


def _calls(trace: Trace, spent: Sequence[Spent]) -> list[Call]:
    calls: dict[Operator | int, Call] = {}
    for index, (stretch, activity, owner, weight, usage, _) in enumerate(spent):
        if activity.kind == COMMUNICATION:  # it runs beside the others, and not between two of them
            continue
        if (key := owner or index) not in calls:
            is_light = activity.kind == OTHER and activity.phase != OPTIMIZER
            batch, _ = trace.place(stretch.launched)
            calls[key] = Call(owner, batch, weight, is_light, activity.signature.product)
        calls[key].kernels.append((stretch.kernel, usage.seconds))
    return list(calls.values())


def _exposed(stretches: list[Stretch]) -> list[float]:
    """Splits the device's busy time among the stretches. Transfers get only what no computation covers."""
    background = [bool(_COLLECTIVE.match(s.kernel) or _TRANSFER.match(s.kernel)) for s in stretches]
    exposed = [0.0] * len(stretches)
    starts, ends, totals = [-math.inf], [-math.inf], [0.0]  # of computation; `totals` is up to each end

    def computed(until: float) -> float:
        index = bisect_right(starts, until) - 1
        return totals[index] - max(0.0, ends[index] - until)

    for in_background in (False, True):
        reached = -math.inf
        for index, stretch in enumerate(stretches):
            if background[index] != in_background or stretch.end <= reached:
                continue
            start, reached = max(stretch.start, reached), stretch.end
            exposed[index] = reached - start
            if in_background:
                exposed[index] = max(0.0, exposed[index] - computed(reached) + computed(start))
            else:
                starts.append(start)
                ends.append(reached)
                totals.append(totals[-1] + exposed[index])
    return exposed


class _Classifier:
    def __init__(self, trace: Trace) -> None:
        self._signatures = Signatures(trace.recording)
        # By the batch and the sorted sides: three for a product, and two for other work on the scores.
        self._scores: dict[tuple[int, ...], Scores] = {}
        for scores, value_size in self._find_scores(trace.operators):
            for more in ((), (scores.size,), (value_size,)):
                self._scores.setdefault(_sizes(scores.batch, scores.queries, scores.keys, *more), scores)

    def of(self, stretch: Stretch) -> tuple[Activity, Operator | None]:
        """Returns what a stretch was spent on, and the operator whose calls are counted for it."""
        operator = stretch.operator
        kernel = stretch.kernel
        phase = operator.phase if operator else FORWARD
        if _COLLECTIVE.match(kernel):
            return Activity(COMMUNICATION, _short(kernel), phase), None
        lineage = [found for found in operator.lineage() if found.is_kernel] if operator else []
        if owner := next((found for found in reversed(lineage) if has_formula(found.name)), None):
            signature = self._signatures.of(owner)
            scores = self._scores_of(owner, signature)
            kind = ATTENTION if scores or _ATTENTION.search(owner.name) else MATMUL
            return Activity(kind, owner.name, phase, signature, scores), owner
        scores = self._scores_of(operator, Signature()) if operator else None
        kind = ATTENTION if scores else OTHER
        if operator and operator.is_kernel and (operator.name.startswith("aten::") or not kernel):
            return Activity(kind, operator.name, phase, scores=scores), operator
        if not kernel:
            return Activity(OTHER, "compiled code", phase), operator
        if not scores:
            telling = kernel if _GENERIC.match(_short(kernel)) else _short(kernel)
            kind = next((found for pattern, found in _BY_KERNEL_NAME if pattern.search(telling)), OTHER)
        if kind == OPTIMIZER:
            kind, phase = OTHER, OPTIMIZER
        return Activity(kind, _short(_WRAPPER.sub("", kernel)), phase, scores=scores), None

    def _find_scores(self, operators: Iterable[Operator]) -> Iterator[tuple[Scores, int]]:
        """Finds a batched product, a softmax over its result, and a product that takes that, in this order.

        Each comes with the size of its values. Shapes alone would not do: while a model generates, the number of
        keys passes through every size, the head's among them.
        """
        given: dict[tuple[int, ...], Scores] = {}
        softmaxed: dict[tuple[int, ...], Scores] = {}
        for operator in operators:
            if operator.phase != FORWARD:
                continue
            if "softmax" in operator.name and "log_softmax" not in operator.name:
                shapes = {(math.prod(shape[:-2]), *shape[-2:]) for shape in shapes_of(operator)}
                softmaxed |= {shape: given.pop(shape) for shape in shapes if shape in given}
            elif operator.name in _BATCHED and (p := self._signatures.of(operator).product):
                if scores := softmaxed.pop((p.batch, p.m, p.k), None):
                    yield scores, p.n
                else:
                    given[p.batch, p.m, p.n] = Scores(p.batch, p.m, p.n, p.k, p.precision)

    def _scores_of(self, operator: Operator, signature: Signature) -> Scores | None:
        if product := signature.product:
            return self._scores.get(_sizes(product.batch, *product.sides))
        if signature.shape:
            return None
        keys = (_sizes(math.prod(shape[:-2]), *shape[-2:]) for shape in shapes_of(operator))
        return next((self._scores[key] for key in keys if key in self._scores), None)


def _sizes(batch: int, *sides: int) -> tuple[int, ...]:
    """Makes a key of a shape. The sides are sorted, since backward has them in other orders."""
    return batch, *sorted(sides)


def _short(kernel: str) -> str:
    """Strips a kernel's name of arguments, template parameters and the number that a compiler gives it."""
    if kernel.startswith("Mem"):
        return kernel
    name = re.split(r"[<>(]", kernel.removeprefix("void ").replace("(anonymous namespace)::", ""))[0]
    return re.sub(r"_\d+$", "", name) if name.startswith("triton_") else name or kernel
