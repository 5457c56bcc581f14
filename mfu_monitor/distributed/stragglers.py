"""Finds the rank that the others wait for.

Step times cannot tell, since collectives make every rank's the same. But ranks leave a step's last collective at the
same moment. From then each times its way to a few points of the next step, such as the end of forward. Waiting can
only even those times out, so the widest spread at any point is a rank's own delay.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from math import nan
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from mfu_monitor.core.protocols import Batch, Observer, Step
from mfu_monitor.distributed.hooks import QuietHook, can_hook
from mfu_monitor.schema.records import StepRecord, Straggler
from mfu_monitor.timing.clock import Clock
from mfu_monitor.torch_compat.distributed import after_backward, before_collectives
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.patching import Patches, weakly

_MODULES = 3  # each has three points: forward begins, forward ends, backward begins
_COLLECTIVES = 6  # the first few that Python code calls: a trainer's own, or the user's for a metric
_BATCH_BEGINS, _GRADIENTS_READY, _FIRST_MODULE = 0, 1, 2
_FIRST_COLLECTIVE = _FIRST_MODULE + 3 * _MODULES
POINTS = _FIRST_COLLECTIVE + _COLLECTIVES


class _Marks(NamedTuple):
    step: Step
    start: Any  # the clock's mark of a moment that all ranks have in common
    points: dict[int, Any]  # its mark of each point that was passed


class StragglerProbe(Observer):
    """Times this rank's way to each point, as `StepRecord.arrivals`. Rank 0 compares them in `widest_spread`."""

    def __init__(self, model: nn.Module, device: torch.device, clock: Clock) -> None:
        self._clock = clock
        self._on_cuda = device.type == "cuda"
        self._start = self._next_start = None
        self._marks: dict[int, Any] = {}
        self._collectives: list[Any] = []  # since the start
        self._next_collectives: list[Any] = []  # and since the next one
        self._thread = threading.get_ident()
        self._in_batch = self._in_backward = False
        self._unhooked: nn.Module | None = model  # until the first step ends
        self._unfinished: deque[_Marks] = deque()
        self._undo = ExitStack()
        weights = [p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p)]
        if weights and weights[-1].is_leaf:
            hook = QuietHook(self._backward_runs)
            self._undo.enter_context(weights[-1].register_post_accumulate_grad_hook(hook))

    def _hook(self, model: nn.Module) -> None:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        for index, module in enumerate(islice(_spine(model), _MODULES)):
            point = _FIRST_MODULE + 3 * index
            begins = QuietHook(partial(self._mark_once, point))
            ends = QuietHook(partial(self._forward_ends, point + 1))
            # Prepended, to come before FSDP's own hooks, which wait.
            self._undo.enter_context(module.register_forward_pre_hook(begins, prepend=True))
            self._undo.enter_context(module.register_forward_hook(ends, prepend=True))
        before_collectives(self._undo.enter_context(Patches()), QuietHook(weakly(self._collective_begins)))

    def _collective_begins(self) -> None:
        """A collective after the end of backward is a point of this step, and of the next one too."""
        latest = self._collectives if self._next_start is None else self._next_collectives
        if len(latest) >= _COLLECTIVES or threading.get_ident() != self._thread or self._is_capturing():
            return
        mark = self._clock.mark()
        if len(self._collectives) < _COLLECTIVES:
            self._collectives.append(mark)
        if latest is not self._collectives:
            latest.append(mark)

    def _is_capturing(self) -> bool:
        return self._on_cuda and torch.cuda.is_current_stream_capturing()

    def _may_mark(self) -> bool:
        return self._in_batch and not self._is_capturing()

    def _mark_once(self, point: int, *_: Any) -> None:
        if point not in self._marks:
            self._mark(point)

    def _mark(self, point: int) -> None:
        if self._may_mark():
            self._marks[point] = self._clock.mark()

    def _forward_ends(self, point: int, module: nn.Module, args: Any, output: Any) -> None:
        self._mark(point)
        for part in _first_parts(output):
            if self._in_batch and isinstance(part, torch.Tensor) and part.grad_fn is not None:
                part.register_hook(torch.utils.hooks.unserializable_hook(self._backward_begins(point + 1)))
                return

    def _backward_begins(self, point: int) -> Any:
        def hook(_: torch.Tensor) -> None:
            if not torch.compiler.is_compiling():
                self._mark(point)
                self._backward_runs()

        return hook

    def _backward_runs(self, *_: Any) -> None:
        if self._may_mark() and not self._in_backward:
            self._in_backward = True
            after_backward(self._gradients_ready)

    def _gradients_ready(self) -> None:
        self._mark(_GRADIENTS_READY)
        after_backward(self._backward_ends)  # this runs after DDP has waited for the other ranks

    def _backward_ends(self) -> None:
        self._next_start = self._clock.mark()
        self._next_collectives = []
        self._in_backward = False

    def start_batch(self, batch: Batch) -> None:
        self._in_batch = True
        self._in_backward = False
        self._mark_once(_BATCH_BEGINS)

    def end_batch(self, batch: Batch) -> None:
        self._in_batch = False

    abandon_batch = end_batch

    def interrupt(self) -> None:
        """Ranks do not come out of validation or a save at the same moment, so this step tells nothing."""
        self._start = None

    def end_step(self, step: Step) -> None:
        # Only after a step is it known that nothing is compiled. A hooked block would need a graph of its own.
        model, self._unhooked = self._unhooked, None
        if model is not None and not graphs_compiled():
            self._hook(model)
        self._marks.update(enumerate(self._collectives, _FIRST_COLLECTIVE))
        self._unfinished.append(_Marks(step, self._start, self._marks))
        self._marks = {}
        self._collectives, self._next_collectives = self._next_collectives, []
        self._start, self._next_start = self._next_start, None
        if self._start is None:
            self._start = self._clock.mark()

    def finish_step(self, step: Step, record: StepRecord) -> None:
        times = [nan] * POINTS
        while self._unfinished and self._unfinished[0].step.number < step.number:  # Ctrl-C has cost that one
            self._unfinished.popleft()
        if self._unfinished and self._unfinished[0].step is step:
            marks = self._unfinished.popleft()
            if marks.start is not None and self._clock.is_ready(marks.start):
                for point, mark in marks.points.items():
                    if self._clock.is_ready(mark):  # one on another stream may not be
                        times[point] = self._clock.seconds(marks.start, mark)
        record.arrivals = tuple(times)

    def close(self) -> None:
        self._in_batch = False
        self._undo.close()


def _first_parts(output: Any) -> Iterable[Any]:
    if not isinstance(output, dict | tuple | list):
        return [output]
    return islice(output.values() if isinstance(output, dict) else output, 4)


def _spine(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the model, its largest part, that part's largest part, and so on."""
    if can_hook(module):
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield module
        if children := list(module.children()):
            yield from _spine(max(children, key=_size))


def _size(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))


def widest_spread(arrivals: np.ndarray, ranks: np.ndarray) -> Straggler | None:
    """`arrivals` has a row for each of these ranks, with its seconds to each point."""
    spreads = arrivals.max(axis=0) - arrivals.min(axis=0)  # NaN where a rank did not pass the point
    if len(arrivals) < 2 or np.isnan(spreads).all():
        return None
    point = np.nanargmax(spreads)
    return Straggler(float(spreads[point]), int(ranks[arrivals[:, point].argmax()]))
