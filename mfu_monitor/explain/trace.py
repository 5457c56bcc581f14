"""Reads a profiler trace into operators, and the stretches of device time that each of them caused."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Recording
from mfu_monitor.schema.records import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE

Event = dict[str, Any]

ON_DEVICE = {"kernel", "gpu_memcpy", "gpu_memset"}
NODE = "autograd::engine::evaluate_function"
_FUSED_UPDATE = re.compile(r"aten::_fused_(adam|sgd|adagrad)")
_SYNC = re.compile(r"(cuda|hip)(Stream|Device|Event)Synchronize|(cuda|hip)Memcpy(WithStream)?$")
_COMPILED = re.compile(r"CompiledFunction|Torch-Compiled Region|## Call CompiledFxGraph")
_DISPATCH_US = 5.0  # on a CPU, a shorter stretch inside an operator is the cost of calling it


@dataclass(eq=False, slots=True)
class Operator:
    """A call on the host, to an operator or to the device's driver. Times are microseconds on the host."""

    name: str
    start: float
    end: float
    args: dict[str, Any]
    thread: int | str
    parent: Operator | None = None
    phase: str = FORWARD
    children: list[Operator] = field(default_factory=list)

    @property
    def is_kernel(self) -> bool:
        """Whether it is an operator of some library, and not a range around others."""
        return "::" in self.name and "autograd::" not in self.name and " " not in self.name

    @property
    def is_compiled(self) -> bool:
        return any(_COMPILED.match(operator.name) for operator in self.lineage())

    def lineage(self) -> Iterator[Operator]:
        operator: Operator | None = self
        while operator:
            yield operator
            operator = operator.parent


class Stretch(NamedTuple):
    """A span of the device's time: a kernel, or on a CPU the time that an operator spends in itself."""

    start: float
    end: float
    kernel: str  # empty on a CPU
    operator: Operator | None
    launched: float
    graphed: bool = False


class Trace:
    def __init__(self, source: str | list[Event], recording: Recording) -> None:
        """Takes a trace's text, or those of its events that have a duration."""
        events = _spans(source) if isinstance(source, str) else source
        self.operators: list[Operator] = []
        self.syncs: list[Operator] = []
        self.driver_calls: list[Operator] = []
        self.batches: list[tuple[float, float]] = []  # the start and the end of each
        self.optimizers: set[str] = set()
        self.annotations: list[Event] = []  # the ranges of `record_function`, on the host
        self.recording = recording
        self._by_id: dict[int, Operator] = {}
        self._launches: dict[int, Operator] = {}
        threads: dict[Any, list[Event]] = defaultdict(list)
        marks, collectives, updates = [], [], []
        for event in events:
            category, name = event.get("cat", ""), event["name"]
            if category == "user_annotation":
                self.annotations.append(event)
                if name in (BATCH_START, BATCH_END, STEP_END):
                    marks.append(event)
                elif name.startswith("Optimizer.step#"):
                    updates.append(event)
            if name.startswith("gloo:") and category != "gpu_user_annotation":
                collectives.append(event)  # it runs on a thread of its own, and launches no kernel
            elif category == "cpu_op" or category.endswith(("_runtime", "_driver")):
                threads[event["tid"]].append(event)
        nested = {thread: self._nest(found) for thread, found in threads.items()}
        self._find_updates(updates, marks)
        self.updates = [(event["ts"], event["dur"]) for event in updates]
        self._cut(marks)
        self._launch_order = sorted(self._launches)
        self.compiled = any(_COMPILED.match(operator.name) for operator in self.operators)
        if recording.on_cpu:
            # Other threads load data or communicate, unless backward runs on them.
            training = [
                operator
                for thread, found in nested.items()
                if (marks and thread == marks[0]["tid"]) or any(one.phase == BACKWARD for one in found)
                for operator in found
            ]
            self.stretches = list(_own_times(training))
        else:
            self.stretches = list(map(self._kernel, self._on_own_device(events)))
        if self.stretches:
            self.stretches += [
                Stretch(e["ts"], e["ts"] + e["dur"], e["name"], None, e["ts"]) for e in collectives
            ]

    def _on_own_device(self, events: list[Event]) -> list[Event]:
        """CUDA numbers its GPUs as torch does. ROCm can call a lone one 2 or 9, so there the busiest is ours."""
        own = self.recording.device_index
        devices: dict[int, list[Event]] = defaultdict(list)
        for event in events:
            if event.get("cat") in ON_DEVICE:
                devices[event.get("args", {}).get("device", own)].append(event)
        is_rocm = any(launch.name.startswith("hip") for launch in self._launches.values())
        if own in devices and not is_rocm:
            return devices[own]
        return max(devices.values(), key=lambda found: sum(event["dur"] for event in found), default=[])

    def _nest(self, events: list[Event]) -> list[Operator]:
        """Returns one thread's operators, each with its parent and its phase."""
        operators: list[Operator] = []
        stack: list[Operator] = []
        may_recompute = self.recording.recomputed_flops != 0
        for event in sorted(events, key=lambda e: (e["ts"], -e["dur"])):
            args = event.get("args", {})
            operator = Operator(event["name"], event["ts"], event["ts"] + event["dur"], args, event["tid"])
            while stack and stack[-1].end <= (operator.start + operator.end) / 2:  # times are rounded
                stack.pop()
            if stack:
                operator.parent, operator.phase = stack[-1], stack[-1].phase
            if event["cat"] != "cpu_op":
                self._launches[args.get("correlation", -1)] = operator
                self.driver_calls.append(operator)
                if _SYNC.match(operator.name):
                    self.syncs.append(operator)
                continue
            if operator.name.startswith(NODE):
                operator.phase = BACKWARD
            elif operator.phase == BACKWARD and "Sequence number" in args and not args.get("Fwd thread id"):
                # Only what autograd records has a number. That may also be a second derivative.
                operator.phase = RECOMPUTE if may_recompute else BACKWARD
            elif _FUSED_UPDATE.match(operator.name):
                operator.phase = OPTIMIZER
            if stack:
                stack[-1].children.append(operator)
            stack.append(operator)
            operators.append(operator)
            self._by_id[args.get("External id", -1)] = operator
        self.operators += operators
        return operators

    def _find_updates(self, updates: list[Event], marks: list[Event]) -> None:
        """Lightning runs forward and backward inside `Optimizer.step`, so the update is what follows them."""
        nodes = [operator.end for operator in self.operators if operator.name.startswith(NODE)]
        self.optimizers.update(event["name"].partition("#")[2].removesuffix(".step") for event in updates)
        ranges = [(event["ts"], event["ts"] + event["dur"]) for event in updates]
        if self.recording.began_in_batch and len(self.recording.weights) == 1:
            end = min(mark["ts"] for mark in marks if mark["name"] == BATCH_END)
            if any(moment < end for moment in nodes) and not any(began < end for began, _ in ranges):
                ranges.append((0.0, end))  # the trace began inside `Optimizer.step`, and so lacks its range
        for began, end in ranges:
            start = max([began, *(moment for moment in nodes if moment < end)])
            for operator in self.operators:
                if start <= operator.start < end and operator.phase == FORWARD:
                    operator.phase = OPTIMIZER

    def _cut(self, marks: list[Event]) -> None:
        """A batch has the gap before it. A step's last batch also has what follows it within the step."""
        self._ends: list[float] = []
        self._places: list[tuple[int, bool]] = []
        batch = -1
        for mark in sorted(marks, key=lambda e: e["ts"]):
            if mark["name"] == BATCH_END and self._ends:
                self.batches.append((self._ends[-1], mark["ts"]))
            self._ends.append(mark["ts"])
            if mark["name"] == BATCH_START:
                batch += 1
            self._places.append((batch, mark["name"] != BATCH_END))

    def place(self, moment: float) -> tuple[int, bool]:
        """The batch that a moment on the host belongs to, or -1, and whether it lies outside the batch itself."""
        index = bisect_right(self._ends, moment)
        batch, outside = self._places[index] if index < len(self._places) else (-1, True)
        return batch if batch < len(self.recording.weights) else -1, outside

    def _kernel(self, event: Event) -> Stretch:
        args = event.get("args", {})
        launch = self._launches.get(args.get("correlation", -2))
        operator = self._by_id.get(args.get("External id", -2))
        # The id rests on no clock, so it comes first. It may be missing, or only repeat the launch's own.
        if operator is None or args["External id"] == args.get("correlation"):
            operator = launch.parent if launch else None
        cause = operator or launch
        graphed = launch is not None and "GraphLaunch" in launch.name
        if cause is None and self._launch_order:
            # The device runs behind the host, so the launch before the missing one tells the batch best.
            before = bisect_right(self._launch_order, args.get("correlation", 0)) - 1
            cause = self._launches[self._launch_order[max(before, 0)]]
        launched = cause.start if cause else event["ts"]
        start, end = event["ts"], event["ts"] + event["dur"]
        return Stretch(start, end, event["name"], None if graphed else operator, launched, graphed)


def _spans(text: str) -> list[Event]:
    return [event for event in json.loads(text, strict=False)["traceEvents"] if event.get("ph") == "X"]


def _own_times(operators: list[Operator]) -> Iterator[Stretch]:
    """A CPU's work is the time in an operator, or in compiled code, that is not in one that it calls."""
    for operator in operators:
        if operator.is_kernel or _COMPILED.match(operator.name):
            starts = [operator.start, *(child.end for child in operator.children)]
            ends = [*(child.start for child in operator.children), operator.end]
            for start, end in zip(starts, ends, strict=True):
                if end - start > _DISPATCH_US:
                    yield Stretch(start, end, "", operator, start)
