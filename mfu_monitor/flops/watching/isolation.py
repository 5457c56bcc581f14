"""Runs a model for counting's sake, and puts back whatever that changed."""

from __future__ import annotations

import contextlib
import inspect
import random
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn

from mfu_monitor.flops.watching.snapshot import Snapshot
from mfu_monitor.torch_compat.autograd import works_for
from mfu_monitor.torch_compat.state import tensor_tables, wrap_parameter_table


def parts(objects: Iterable[Any]) -> list[Any]:
    """Each object, and every submodule of the modules among them."""
    found = (part for item in objects for part in (item.modules() if isinstance(item, nn.Module) else [item]))
    return list({id(part): part for part in found}.values())


class _OursAlone(MutableMapping[str, Any]):
    """A module's weights, whose stand-ins only this thread finds. Another may be saving a checkpoint."""

    def __init__(self, real: dict[str, Any]) -> None:
        self._real, self._ours, self._thread = real, dict(real), threading.get_ident()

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
def isolated(
    roots: Iterable[nn.Module],
    stand_in: Callable[[torch.Tensor], torch.Tensor],
    functions: Iterable[Any] = (),
    device: torch.device | None = None,
    *,
    this_thread_only: bool = False,
) -> Iterator[None]:
    """Swap the modules' tensors for stand-ins. Afterwards restore them, all attributes and the RNGs."""
    modules = parts(roots)
    snapshot = Snapshot(thorough=True)
    for module in modules:
        snapshot.add_attributes(module, 4)
        snapshot.add(inspect.getattr_static(type(module), "forward"), 3)
    for function in functions:
        snapshot.add(function, 3)

    stand_ins: dict[int, torch.Tensor] = {}  # tied weights stay tied
    devices = {device} if device else set()
    generators, swapped = [], []
    try:
        for module in modules:
            if this_thread_only:
                wrap_parameter_table(module, _OursAlone)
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
