"""Runs a model once more for counting's sake, and puts back whatever that changed.

The modules get stand-ins for their tensors, so that no weight, buffer or gradient is touched. Python state near the
model and the random generators are restored afterwards. draws.py finds what could not be restored.
"""

from __future__ import annotations

import contextlib
import inspect
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from mfu_monitor.flops.watching.objects import with_submodules
from mfu_monitor.flops.watching.snapshot import Snapshot
from mfu_monitor.safety.interrupts import handlers_deferred
from mfu_monitor.torch_compat.autograd import works_for
from mfu_monitor.torch_compat.dispatch import others_set_aside, unprofiled
from mfu_monitor.torch_compat.state import tensor_tables, wrap_parameter_table

_DEPTH = 3  # levels below a module's attributes or a function's closure that are put back


class _ThisThreadsWeights(MutableMapping[str, Any]):
    """A module's weights, whose stand-ins only this thread finds. Another may be saving a checkpoint."""

    def __init__(self, real: dict[str, Any]) -> None:
        self._real = real
        self._ours = dict(real)
        self._thread = threading.get_ident()

    def _weights(self) -> dict[str, Any]:
        return self._ours if works_for(self._thread) else self._real

    def __getitem__(self, name: str) -> Any:
        return self._weights()[name]

    def __setitem__(self, name: str, weight: Any) -> None:
        self._weights()[name] = weight

    def __delitem__(self, name: str) -> None:
        del self._weights()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights())

    def __len__(self) -> int:
        return len(self._weights())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._weights(),)


def _ignore(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.zeros(())


def _mute(module: nn.Module) -> None:
    """Cut a LightningModule off from its trainer and loggers, and make a torchmetrics metric a no-op."""
    own = vars(module)
    if "_trainer" in own:
        own.update(_trainer=None, _fabric=None, log=_ignore, log_dict=_ignore)
    if "_update_count" in own:
        own.update(forward=_ignore, update=_ignore)


@contextlib.contextmanager
def same_randomness(devices: set[torch.device]) -> Iterator[None]:
    """Puts back the global generators of `random`, NumPy and torch."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    kind = accelerators[0].type if accelerators else "cpu"
    try:
        with torch.random.fork_rng(accelerators, device_type=kind):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """Hides a second run of the user's code from their signal handlers, modes, profiler and compiler."""
    with (
        handlers_deferred(),
        others_set_aside(),
        unprofiled(),
        warnings.catch_warnings(),
        torch.compiler.set_stance("force_eager"),
    ):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def isolated(
    roots: Iterable[nn.Module],
    stand_in: Callable[[torch.Tensor], torch.Tensor],
    functions: Iterable[Any] = (),
    device: torch.device | None = None,
    *,
    this_thread_only: bool = False,
) -> Iterator[None]:
    """Swap the modules' tensors for stand-ins. Afterwards restore them, all attributes and the RNGs."""
    modules = with_submodules(roots)
    snapshot = Snapshot()
    for module in modules:
        snapshot.add(module, _DEPTH + 1)
        snapshot.add(inspect.getattr_static(type(module), "forward"), _DEPTH)
    for function in functions:
        snapshot.add(function, _DEPTH)

    stand_ins: dict[int, torch.Tensor] = {}  # tied weights stay tied
    devices = {device} if device else set()
    generators = []
    swapped = []
    try:
        for module in modules:
            if this_thread_only:
                wrap_parameter_table(module, _ThisThreadsWeights)
            for holder in tensor_tables(module):
                for name, value in list(holder.items()):
                    if isinstance(value, torch.Tensor):
                        if id(value) not in stand_ins:
                            stand_ins[id(value)] = stand_in(value)
                            devices.add(value.device)
                        swapped.append((holder, name, value))
                        holder[name] = stand_ins[id(value)]
                    elif isinstance(value, torch.Generator):
                        generators.append((value, value.get_state()))
            _mute(module)
        with same_randomness(devices):
            yield
    finally:
        for holder, name, value in swapped:  # a scripted module keeps these where no snapshot sees them
            holder[name] = value
        snapshot.restore()
        for generator, state in generators:
            generator.set_state(state)
