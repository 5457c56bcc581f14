"""Counts one batch as it runs: eager operators by watching, compiled calls by a replay afterwards.

Inductor's own kernels and CUDA graphs pass no dispatch mode, and compiled recomputation looks like backward. So each
compiled call is recorded as a `Region`, and the numbers of its autograd nodes tell which backward work is its own.
"""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.flops.count import Trace
from mfu_monitor.flops.watching.autograd_graph import TooDeepError, edges, path_of
from mfu_monitor.flops.watching.hidden.cuda_graphs import follow_graphs
from mfu_monitor.flops.watching.hidden.functions import Functions
from mfu_monitor.flops.watching.hidden.threads import OTHER_THREAD, OtherThreads
from mfu_monitor.flops.watching.hidden.triton import follow_launches
from mfu_monitor.flops.watching.recording import Pass, Recording
from mfu_monitor.flops.watching.region import Region
from mfu_monitor.flops.watching.replay import replaying
from mfu_monitor.flops.watching.tally import Tally
from mfu_monitor.flops.watching.watcher import Watcher
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe
from mfu_monitor.schema.records import FORWARD, OPTIMIZER
from mfu_monitor.torch_compat import autograd, call_stack, dynamo, internals, modes
from mfu_monitor.torch_compat.patching import Patches, untraced

SOURCE = "operator formulas on a watched step"


class UnseenError(RuntimeError):
    """Compiled code did the training, and could be neither watched nor replayed."""

    def __init__(self, region: Region) -> None:
        obstacle = f", and a replay failed: {region.obstacle}" if region.obstacle else ""
        super().__init__(f"torch {torch.__version__} cannot watch compiled code{obstacle}")
        self.autocast = region.autocast
        self.trained = region.trained


class Place(NamedTuple):
    """How much of a batch has been seen."""

    entries: int
    regions: int


class WatchedBatch:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device | None,
        *,
        read_masks: bool = True,
        module_names: Mapping[int, str] | None = None,
    ) -> None:
        self._model = model
        self._device = device or torch.device("cpu")
        self._tally = Tally(
            device, read_masks, compiled_trace=self._compiled_trace, module_names=module_names
        )
        self._watcher = Watcher(self._tally)
        self._regions: list[Region] = []
        self._open: Region | None = None
        self._adopted: dict[int, Region] = {}  # nodes made during a region's backward
        self._is_too_deep = False  # the autograd graph, whose nodes must then not be held
        self._graphs_before = internals.graphs_compiled()
        self._patches = Patches()
        self._thread = threading.get_ident()
        self._blind = not internals.can_watch_compiled()  # so that a replay is all there is
        self._has_paused = False
        self._left_out: list[tuple[Place, Place]] = []
        self.replay_s = 0.0

    def start(self) -> None:
        """Begins to watch. `stop` must follow, also if this raises."""
        watcher = self._watcher
        patches = self._patches
        dynamo.on_compiled_call(patches, self._enter_region)
        autograd.on_backward(patches, lambda backward: self._tally.safely(self._see_backward, backward))
        modes.attach(watcher, patches)
        watcher.exemptions.attach(patches)
        Functions(watcher, patches)
        OtherThreads(self._tally, patches, self._follow_pause)
        follow_launches(watcher, patches)
        follow_graphs(watcher, patches)

    def stop(self) -> None:
        self._patches.remove()

    def pause(self, paused: bool) -> None:
        """What runs while paused, such as validation inside the step, is not the batch's work."""
        self._tally.paused = paused
        self._has_paused |= paused
        if not paused:
            self._follow_pause()

    @untraced
    def _follow_pause(self) -> None:
        """A pause may begin inside an operator, where the mode cannot step aside. It can at a module's call."""
        if self._has_paused:
            self._watcher.set_asleep(self._tally.paused)

    def place(self) -> Place:
        return Place(len(self._tally.trace.entries), len(self._regions))

    def flops_since(self, place: Place) -> float:
        """Returns the FLOPs that were seen outside compiled code since that place."""
        return sum(entry.flops for entry in self._tally.trace.entries[place.entries :])

    def leave_out(self, start: Place, end: Place) -> None:
        """The work between these is counted in another way. Any that has no formula is still named."""
        self._left_out.append((start, end))

    @property
    def replayed(self) -> bool:
        return any(region.replayed for region in self._regions)

    def _enter_region(self, call: dynamo.CompiledCall) -> None:
        if self._open is not None or self._tally.paused or not autograd.works_for(self._thread):
            return
        if owner := self._running_region():  # a checkpoint inside it is recomputing
            self._open = owner
            call.on_exit(lambda: setattr(self, "_open", None))
            if self._blind:
                owner.reruns.append(self._record(call))
            return
        region = self._record(call)

        def leave() -> None:
            region.end_node = autograd.next_node_number()
            self._open = None

        call.on_exit(leave)
        self._open = region
        bisect.insort(self._regions, region, key=lambda r: r.first_node)

    def _record(self, call: dynamo.CompiledCall) -> Region:
        region = Region(FORWARD, call.hides_kernels, autograd.next_node_number())
        try:
            is_optimizer = call_stack.is_optimizer_code(getattr(call.function, "__code__", None))
            region.phase = OPTIMIZER if is_optimizer else call_stack.current_phase()
            if len(self._regions) >= autograd.MOST_NODES:
                region.obstacle = "the step has too many compiled calls"
            elif region.phase != OPTIMIZER:
                region.autocast = internals.autocast_dtype(self._device)
                region.recording = Recording(call, self._model, self._device)
        except ours() as error:
            region.obstacle = describe(error)
        return region

    def _region_of(self, node: Any) -> Region | None:
        number = autograd.node_number(node)
        index = bisect.bisect_right(self._regions, number, key=lambda r: r.first_node) - 1
        if index >= 0 and number < self._regions[index].end_node:
            return self._regions[index]
        return self._adopted.get(number)

    def _running_region(self) -> Region | None:
        """The compiled call whose backward is running."""
        if not self._regions:
            return None
        node = self._tally.running_function() if self._is_too_deep else autograd.running_node()
        return self._region_of(node) if node else None

    def _compiled_trace(self) -> Trace | None:
        region = self._open or self._running_region()
        return region.seen if region else None

    def _see_backward(self, backward: autograd.Backward) -> None:
        if self._open is not None:  # a second run of it would step the optimizer or clear gradients
            self._open.forbid_replay("it runs backward itself")
            self._open.runs_backward = True
        elif self._regions:
            try:
                self._follow(backward)
            except TooDeepError:
                self._is_too_deep = True
                for region in self._regions:
                    region.forbid_replay("the step's autograd graph is too deep")
                    region.backward_passes += 1

    def _follow(self, backward: autograd.Backward) -> None:
        if self._watcher.joined > autograd.MOST_NODES:  # one step of a walk would take hold of them all
            raise TooDeepError
        if owner := self._running_region():  # a reentrant checkpoint inside it, which its replay has too
            inner = (edge.node for edge in edges(backward.roots) if not hasattr(edge.node, "variable"))
            self._adopted.update(dict.fromkeys(map(autograd.node_number, inner), owner))
            return
        path, wanted = path_of(backward)
        reached: dict[int, tuple[Region, Pass]] = {}
        for child, node, index in path:
            if region := self._region_of(node):
                _, through = reached.setdefault(id(region), (region, Pass(wanted)))
                if child is None or self._region_of(child) is not region:
                    through.note_gradient(node, index)
        for region, through in reached.values():
            region.backward_passes += 1
            if backward.creates_graph:  # the next pass enters it in the middle
                region.forbid_replay("its gradient is differentiated again")
            elif region.recording:
                region.recording.passes.append(through)

    def result(self, *, replay: bool = True) -> Trace:
        """The batch's trace, once `stop` was called. Raises what went wrong while watching."""
        if self._tally.error:
            raise self._tally.error
        trace = self._tally.trace
        while self._left_out:
            start, end = self._left_out.pop()
            del trace.entries[start.entries : end.entries]
            del self._regions[start.regions : end.regions]
        regions = [region for region in self._regions if region.phase != OPTIMIZER]
        recorded = [each for region in regions for each in (region, *region.reruns) if each.recording]
        if OTHER_THREAD in trace.gaps:  # which would find stand-ins for the weights
            for region in recorded:
                region.obstacle = "another thread may be using the model"
        elif replay and recorded:
            started = time.monotonic()
            self._replay(recorded)
            self.replay_s = time.monotonic() - started
        # While compiling, the compiler runs matmuls of its own to time them.
        trust_seen = internals.graphs_compiled() == self._graphs_before
        for region in regions:
            trace.extend(region.unwatched() if self._blind else region.watched(trust_seen=trust_seen))
        if self._blind:
            for region in regions:
                # A compiled loss or optimizer only leaves the count incomplete. Without the model there is none.
                if region.replayed is None and (region.trained or not trace.entries):
                    raise UnseenError(region)
        return trace

    def _replay(self, regions: list[Region]) -> None:
        recordings = [region.recording for region in regions if region.recording]
        try:
            with replaying(self._model, recordings, self._device, self._tally.read_masks) as run:
                for region, recording in zip(regions, recordings, strict=True):
                    try:
                        region.replayed = run(recording)
                    except ours() as error:
                        region.obstacle = describe(error)
        except ours() as error:
            for region in regions:
                region.obstacle = describe(error)
