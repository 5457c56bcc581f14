"""Counts one batch as it runs: eager operators by watching, compiled calls by a replay afterwards."""

from __future__ import annotations

import bisect
import dataclasses
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops import internals, registry
from mfu_monitor.flops.count import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE, Trace
from mfu_monitor.flops.replay import Recording, replaying
from mfu_monitor.flops.watcher import Watcher
from mfu_monitor.notices import describe

HIDDEN = "work hidden inside compiled code"
_MODE_SENSITIVE = (
    "ProdBackward",
    "CumprodBackward",
)  # under any mode these take a path that rounds otherwise


@dataclass
class _Region:
    """One outermost compiled call."""

    phase: str
    hides_kernels: bool
    first_node: int
    end_node: int = 0
    recording: Recording | None = None
    obstacle: str = ""  # why it was not replayed
    backward_passes: int = 0
    seen: Trace = field(default_factory=Trace)
    replayed: Trace | None = None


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
        self._regions: list[_Region] = []
        self._open: _Region | None = None
        self._adopted: dict[int, _Region] = {}  # nodes made during a region's backward
        self._custom_nodes: dict[int, str] = {}
        self._graphs_before = internals.graphs_compiled()
        self._stack = ExitStack()
        self.replay_s = 0.0

    def start(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(internals.on_compiled_call(self._enter_region))
            stack.enter_context(internals.on_backward(self._see_backward))
            stack.enter_context(self._watcher)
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

    def _enter_region(self, call: internals.CompiledCall) -> None:
        if self._open is not None or self._watcher.paused:
            return
        if owner := self._running_region():  # a checkpoint inside it is recomputing
            self._open = owner
            call.on_exit(lambda: setattr(self, "_open", None))
            return
        region = _Region(FORWARD, call.hides_kernels, internals.next_node_number())
        try:
            region.phase = internals.current_phase()
            if region.phase != OPTIMIZER:
                region.recording = Recording(call, self._device or torch.device("cpu"))
        except Exception as error:
            region.obstacle = describe(error)

        def leave() -> None:
            region.end_node, self._open = internals.next_node_number(), None

        call.on_exit(leave)
        self._open = region
        bisect.insort(self._regions, region, key=lambda r: r.first_node)

    def _region_of(self, node: Any) -> _Region | None:
        number = internals.node_number(node)
        index = bisect.bisect_right(self._regions, number, key=lambda r: r.first_node) - 1
        if index >= 0 and number < self._regions[index].end_node:
            return self._regions[index]
        return self._adopted.get(number)

    def _running_region(self) -> _Region | None:
        """The one whose backward is running."""
        node = internals.running_node() if self._regions else None
        return self._region_of(node) if node else None

    def _divert(self) -> Trace | None:
        region = self._open or self._running_region()
        return region.seen if region else None

    def _see_backward(self, roots: tuple[Any, ...], _: bool) -> None:
        try:
            if self._open is not None:  # a second run of it would step the optimizer or clear gradients
                self._open.recording, self._open.obstacle = None, "it runs backward itself"
                return
            if owner := self._running_region():  # a reentrant checkpoint inside it, which its replay has too
                inner = (node for _, node, _ in _edges(roots) if not hasattr(node, "variable"))
                self._adopted.update(dict.fromkeys(map(internals.node_number, inner), owner))
                return
            reached = {}
            for child, node, index in _edges(roots):
                if region := self._region_of(node):
                    reached[id(region)] = region
                    if region.recording and (child is None or self._region_of(child) is not region):
                        region.recording.note_gradient(node, index)
                elif node.name().startswith(_MODE_SENSITIVE):
                    internals.run_unwatched(node, self._watcher)
                elif internals.is_custom_node(node) and _hides_product(node):
                    self._custom_nodes[internals.node_number(node)] = node.name().removesuffix("Backward")
            for region in reached.values():
                region.backward_passes += 1
        except Exception as error:
            self._watcher.error = error

    def result(self, *, replay: bool = True) -> Trace:
        """To be called after `stop`. Raises what went wrong while watching."""
        if self._watcher.error:
            raise self._watcher.error
        trace = self._watcher.trace
        busy = self._watcher.busy_nodes
        counted = {name for number, name in self._custom_nodes.items() if number in busy}
        trace.missing |= {f"autograd function {name}" for name in set(self._custom_nodes.values()) - counted}
        regions = [region for region in self._regions if region.phase != OPTIMIZER]
        if replay and (recorded := [region for region in regions if region.recording]):
            started = time.monotonic()
            self._replay(recorded)
            self.replay_s = time.monotonic() - started
        for region in regions:
            trace.extend(self._account(region))
        return trace

    def _replay(self, regions: list[_Region]) -> None:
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

    def _account(self, region: _Region) -> Trace:
        seen, replayed = region.seen, region.replayed
        # While compiling, the compiler runs matmuls of its own to time them.
        trust_seen = not self.compiled
        if replayed is None or (trust_seen and seen.flops(FORWARD) > 1.05 * replayed.flops(FORWARD)):
            if _may_hide_work(region):
                seen.missing.add(
                    f"{HIDDEN}, which could not be replayed ({region.obstacle or 'it took another path'})"
                )
            return seen

        trace = Trace([], replayed.missing, replayed.masks_read)
        for entry in replayed.entries:
            if entry.phase == FORWARD:
                trace.entries.append(dataclasses.replace(entry, phase=region.phase))
            else:
                trace.entries += [entry] * region.backward_passes
        # The compiler may choose to recompute more than the code asks for.
        counted = trace.flops(FORWARD, BACKWARD, RECOMPUTE)
        excess = seen.flops(FORWARD, BACKWARD, RECOMPUTE) - counted
        if trust_seen and trace.entries and excess > 0.02 * counted:
            heaviest = max(trace.entries, key=lambda entry: entry.flops)
            trace.entries.append(dataclasses.replace(heaviest, phase=RECOMPUTE, flops=excess, kept=1.0))
        return trace


def _may_hide_work(region: _Region) -> bool:
    """Whether watching alone may have missed kernels, or taken recomputation for gradients."""
    recomputes = region.seen.flops(BACKWARD) > 2.02 * region.seen.flops(FORWARD, RECOMPUTE)
    return region.hides_kernels or recomputes or internals.template_kernels_loaded()


def _edges(roots: tuple[Any, ...]) -> Iterator[tuple[Any, Any, int]]:
    """Each way by which a gradient reaches a node: from where, the node, and for which of its outputs."""
    pending = [
        (None, getattr(root, "grad_fn", None) or getattr(root, "node", None), root.output_nr)
        for root in roots
    ]
    seen = set()
    while pending:
        child, node, index = pending.pop()
        if node is not None:
            yield child, node, index
            if node not in seen:
                seen.add(node)
                pending += [(node, *edge) for edge in node.next_functions]


def _hides_product(node: Any) -> bool:
    """A Triton or C++ kernel called from an autograd function passes no dispatch mode, so go by its looks."""
    name = node.name().removesuffix("Backward")
    inputs = [getattr(parent, "variable", None) for parent, _ in node.next_functions]
    weights = [tuple(t.shape) for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1]
    # One that returns the weight's own shape only transforms it, as a quantiser does.
    takes_weights = len(inputs) > 1 and bool(set(weights) - set(internals.output_shapes(node)))
    return registry.sounds_heavy(name) or (takes_weights and not registry.sounds_light(name))
