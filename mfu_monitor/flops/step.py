"""Counts one batch as it runs: eager operators by watching, compiled calls by a replay afterwards."""

from __future__ import annotations

import bisect
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops import dynamo, internals, modes
from mfu_monitor.flops.autograd_graph import edges, hides_product, path_of
from mfu_monitor.flops.count import FORWARD, OPTIMIZER, Trace
from mfu_monitor.flops.recording import Pass, Recording, autocast_dtype
from mfu_monitor.flops.region import Region
from mfu_monitor.flops.replay import replaying
from mfu_monitor.flops.watcher import Watcher
from mfu_monitor.notices import describe

SOURCE = "operator formulas on a watched step"
# Under any mode these take a path that rounds otherwise.
_MODE_SENSITIVE = ("ProdBackward", "CumprodBackward")


class UnseenError(RuntimeError):
    """Compiled code did the training, and could be neither watched nor replayed."""

    def __init__(self, region: Region) -> None:
        obstacle = f", and a replay failed: {region.obstacle}" if region.obstacle else ""
        super().__init__(f"torch {torch.__version__} cannot watch compiled code{obstacle}")
        self.autocast, self.trained = region.autocast, region.trained


class WatchedBatch:
    def __init__(
        self,
        model: nn.Module,
        device: torch.device | None,
        *,
        read_masks: bool = True,
        module_names: Mapping[int, str] | None = None,
    ) -> None:
        self._model, self._device, self._read_masks = model, device, read_masks
        self._watcher = Watcher(device, read_masks=read_masks, divert=self._divert, module_names=module_names)
        self._regions: list[Region] = []
        self._open: Region | None = None
        self._adopted: dict[int, Region] = {}  # nodes made during a region's backward
        self._custom_nodes: dict[int, str] = {}
        self._graphs_before = internals.graphs_compiled()
        self._stack = ExitStack()
        self._blind = not internals.can_watch_compiled()
        self.replay_s = 0.0

    def start(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(dynamo.on_compiled_call(self._enter_region))
            stack.enter_context(internals.on_backward(self._see_backward))
            stack.enter_context(modes.watching(self._watcher))
            self._stack = stack.pop_all()

    def stop(self) -> None:
        self._stack.close()

    def pause(self, paused: bool) -> None:
        """What runs while paused, such as validation inside the step, is not the batch's work."""
        self._watcher.paused = paused

    @property
    def replayed(self) -> bool:
        return any(region.replayed for region in self._regions)

    @property
    def compiled(self) -> bool:
        return internals.graphs_compiled() != self._graphs_before

    def _enter_region(self, call: dynamo.CompiledCall) -> None:
        if self._open is not None or self._watcher.paused:
            return
        if owner := self._running_region():  # a checkpoint inside it is recomputing
            self._open = owner
            call.on_exit(lambda: setattr(self, "_open", None))
            if self._blind:
                owner.reruns.append(self._record(call))
            return
        region = self._record(call)

        def leave() -> None:
            region.end_node, self._open = internals.next_node_number(), None

        call.on_exit(leave)
        self._open = region
        bisect.insort(self._regions, region, key=lambda r: r.first_node)

    def _record(self, call: dynamo.CompiledCall) -> Region:
        region = Region(FORWARD, call.hides_kernels, internals.next_node_number())
        try:
            region.phase = internals.current_phase()
            if region.phase != OPTIMIZER:
                device = self._device or torch.device("cpu")
                region.autocast = autocast_dtype(device)
                region.recording = Recording(call, self._model, device)
        except Exception as error:
            region.obstacle = describe(error)
        return region

    def _region_of(self, node: Any) -> Region | None:
        number = internals.node_number(node)
        index = bisect.bisect_right(self._regions, number, key=lambda r: r.first_node) - 1
        if index >= 0 and number < self._regions[index].end_node:
            return self._regions[index]
        return self._adopted.get(number)

    def _running_region(self) -> Region | None:
        """The one whose backward is running."""
        node = internals.running_node() if self._regions else None
        return self._region_of(node) if node else None

    def _divert(self) -> Trace | None:
        region = self._open or self._running_region()
        return region.seen if region else None

    def _see_backward(self, backward: internals.Backward) -> None:
        try:
            if self._open is not None:  # a second run of it would step the optimizer or clear gradients
                self._open.recording, self._open.obstacle = None, "it runs backward itself"
                self._open.runs_backward = True
            elif owner := self._running_region():
                # A reentrant checkpoint inside it, which its replay has too.
                inner = (node for _, node, _ in edges(backward.roots) if not hasattr(node, "variable"))
                self._adopted.update(dict.fromkeys(map(internals.node_number, inner), owner))
            else:
                self._follow(backward)
        except Exception as error:
            self._watcher.error = error

    def _follow(self, backward: internals.Backward) -> None:
        path, wanted = path_of(backward)
        self._watcher.repeats.expect(path)
        reached: dict[int, tuple[Region, Pass]] = {}
        for child, node, index in path:
            if region := self._region_of(node):
                _, through = reached.setdefault(id(region), (region, Pass(wanted)))
                if child is None or self._region_of(child) is not region:
                    through.note_gradient(node, index)
            elif node.name().startswith(_MODE_SENSITIVE):
                internals.run_unwatched(node, self._watcher)
            elif internals.is_custom_node(node) and hides_product(node):
                self._custom_nodes[internals.node_number(node)] = node.name().removesuffix("Backward")
        for region, through in reached.values():
            region.backward_passes += 1
            if backward.creates_graph:  # the next pass enters it in the middle
                region.recording, region.obstacle = None, "its gradient is differentiated again"
            elif region.recording:
                region.recording.passes.append(through)

    def result(self, *, replay: bool = True) -> Trace:
        """To be called after `stop`. Raises what went wrong while watching."""
        if self._watcher.error:
            raise self._watcher.error
        trace = self._watcher.trace
        busy = self._watcher.busy_nodes
        counted = {name for number, name in self._custom_nodes.items() if number in busy}
        trace.missing |= {f"autograd function {name}" for name in set(self._custom_nodes.values()) - counted}
        regions = [region for region in self._regions if region.phase != OPTIMIZER]
        recorded = [each for region in regions for each in (region, *region.reruns) if each.recording]
        if replay and recorded:
            started = time.monotonic()
            self._replay(recorded)
            self.replay_s = time.monotonic() - started
        for region in regions:
            # While compiling, the compiler runs matmuls of its own to time them.
            trace.extend(region.unwatched() if self._blind else region.watched(trust_seen=not self.compiled))
        if self._blind:
            self._check_seen([region for region in regions if region.replayed is None], trace)
        return trace

    def _check_seen(self, lost: list[Region], trace: Trace) -> None:
        """A compiled loss or optimizer only leaves the count incomplete. Without the model there is none."""
        for region in lost:
            if region.trained or not trace.entries:
                raise UnseenError(region)

    def _replay(self, regions: list[Region]) -> None:
        recordings = [region.recording for region in regions if region.recording]
        try:
            with replaying(
                self._model, recordings, self._device or torch.device("cpu"), self._read_masks
            ) as run:
                for region, recording in zip(regions, recordings, strict=True):
                    try:
                        region.replayed = run(recording)
                    except Exception as error:
                        region.obstacle = describe(error)
        except Exception as error:
            for region in regions:
                region.obstacle = describe(error)
