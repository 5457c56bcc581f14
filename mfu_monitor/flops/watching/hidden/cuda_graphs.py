"""Counts CUDA graphs. Their kernels pass the dispatcher once, when recorded, and that trace is added at each replay."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from mfu_monitor.flops.count import GapKind, Trace
from mfu_monitor.flops.watching.watcher import Watcher
from mfu_monitor.torch_compat.dynamo import on_cuda_graph
from mfu_monitor.torch_compat.patching import Patches

_UNSEEN = "a replayed CUDA graph, which was recorded outside the watched steps"
_recorded: weakref.WeakKeyDictionary[Any, Trace] = weakref.WeakKeyDictionary()


def follow_graphs(watcher: Watcher, patches: Patches) -> None:
    tally = watcher.tally

    def begin(graph: Any) -> None:
        tally.capture = _recorded[graph] = Trace()

    def end(graph: Any) -> None:
        tally.capture = None

    def replay(graph: Any) -> None:
        if graph in _recorded:
            tally.target().extend(copy.deepcopy(_recorded[graph]))
        else:
            tally.miss(GapKind.COMPILED, _UNSEEN)

    def hear(action: Callable[[Any], None], graph: Any) -> None:
        # The graphs of torch.compile are counted by the replay of their Python.
        if watcher.is_on() and tally.safely(lambda: tally.compiled_trace() is None):
            tally.safely(action, graph)

    for method, action in (("capture_begin", begin), ("capture_end", end), ("replay", replay)):
        on_cuda_graph(patches, method, partial(hear, action))
