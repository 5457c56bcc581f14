"""A CUDA graph's kernels pass the dispatcher when it is recorded, and run when it is replayed."""

from __future__ import annotations

import copy
import weakref
from functools import partial
from typing import Any

import torch

from mfu_monitor.flops.count import Trace
from mfu_monitor.flops.watching.watcher import Watcher
from mfu_monitor.torch_compat.patching import Patches, untraced

UNSEEN_GRAPH = "a replayed CUDA graph, which was recorded outside the watched steps"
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
            tally.miss(UNSEEN_GRAPH)

    @untraced
    def method(action: Any, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        hear(action, graph)
        return original(graph, *args, **kwargs)

    @torch.compiler.disable
    def hear(action: Any, graph: Any) -> None:
        # The graphs of torch.compile are counted by the replay of their Python.
        if watcher.is_on() and tally.safely(lambda: tally.compiled_trace() is None):
            tally.safely(action, graph)

    for name, action in (("capture_begin", begin), ("capture_end", end), ("replay", replay)):
        patches.around(torch.cuda.CUDAGraph, name, partial(method, action))
