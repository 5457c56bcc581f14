"""Notices a forward pass on another thread. A dispatch mode belongs to one thread, so that work is not counted."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from mfu_monitor.flops.count import Gap, GapKind
from mfu_monitor.flops.watching.tally import Tally
from mfu_monitor.torch_compat import autograd, dynamo, internals
from mfu_monitor.torch_compat.patching import Patches, untraced

OTHER_THREAD = Gap(GapKind.OTHER_THREAD, "a forward pass on another thread")


class OtherThreads:
    """Listens for calls of modules, except while any compiled call runs. `on_own` hears of the step's own."""

    def __init__(self, tally: Tally, patches: Patches, on_own: Callable[[], None]) -> None:
        self._tally = tally
        self._on_own = on_own
        self._thread = threading.get_ident()
        self._listener = Patches()
        self._lock = threading.RLock()
        self._absences = 1
        patches.on_remove(self._leave)
        dynamo.on_compiled_call(patches, self._see_compiled)
        self._come_back()

    def _leave(self) -> None:
        with self._lock:
            self._absences += 1
            self._listener.remove()

    def _come_back(self) -> None:
        with self._lock:
            self._absences -= 1
            if not self._absences:
                dynamo.on_module_call(self._listener, self._see_module)

    def _see_compiled(self, call: dynamo.CompiledCall) -> None:
        self._leave()
        call.on_exit(self._come_back)
        if not autograd.works_for(self._thread):
            self._tally.safely(self._note, internals.tensors_in((call.args, call.kwargs)))

    @untraced
    def _see_module(self, module: nn.Module) -> None:
        if not autograd.works_for(self._thread):
            self._tally.safely(self._note, _multiplied_weights(module))
        else:
            self._on_own()

    def _note(self, tensors: Any) -> None:
        """A loader's thread may run transforms, which have no weights, or a model on another device."""
        device = self._tally.device
        gaps = self._tally.trace.gaps
        if OTHER_THREAD not in gaps and any(
            internals.is_matrix(t) and device in (None, t.device) for t in tensors
        ):
            gaps.add(OTHER_THREAD)


def _multiplied_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    for part in module.modules():
        if not isinstance(part, (nn.Embedding, nn.EmbeddingBag)):
            yield from part.parameters(recurse=False)
