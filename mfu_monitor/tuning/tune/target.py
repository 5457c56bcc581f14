"""The models and optimizers that changes are made to."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from mfu_monitor.hardware.devices import find_device
from mfu_monitor.schema.recipe import Model
from mfu_monitor.torch_compat.dynamo import is_compiled, uncompiled_name, unwrap_compiled
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.feeds import Feeds


class Target:
    """`feeds` stand in for the loaders during trials. Without them a change is made for good."""

    def __init__(
        self, roots: Sequence[nn.Module], optimizers: Iterable[Optimizer], feeds: Feeds | None = None
    ) -> None:
        self.roots = list(roots)
        self.optimizers = list(optimizers)
        self.feeds = feeds
        models = {id(model): model for root in roots for model in _unwrapped(root)}
        ordered = sorted(models.values(), key=_layout)  # a script's are found in no fixed order
        self.models = {
            "model" if len(ordered) == 1 else f"model{n}": each for n, each in enumerate(ordered, 1)
        }
        # Paths that are the same with and without DDP or torch.compile.
        self.modules: dict[str, nn.Module] = {}
        for prefix, model in self.models.items():
            for path, module in model.named_modules(prefix=prefix):
                self.modules[uncompiled_name(path)] = module
        devices = {weight.device for weight in self.weights()}
        accelerators = sorted((device for device in devices if device.type != "cpu"), key=str)
        self._is_spread = len(accelerators) > 1 or any(device.type == "meta" for device in devices)
        self.device = find_device(next((device for device in accelerators if device.type != "meta"), "cpu"))

    def weights(self) -> list[torch.Tensor]:
        return list(
            {id(weight): weight for model in self.models.values() for weight in model.parameters()}.values()
        )

    def has_compiled_parts(self) -> bool:
        return any(is_compiled(module) for root in self.roots for module in root.modules())

    def path_of(self, module: nn.Module) -> str | None:
        module = unwrap_compiled(module)
        return next((path for path, each in self.modules.items() if each is module), None)

    def at(self, paths: Iterable[str]) -> list[nn.Module]:
        if missing := [path for path in paths if path not in self.modules]:
            raise ValueError(f"the model has no module {missing[0]!r}")
        return [self.modules[path] for path in paths]

    def identity(self) -> Model:
        layouts = [_layout(model) for model in self.models.values()]
        return Model(
            name=" and ".join(type(model).__name__ for model in self.models.values()),
            parameters=sum(weight.numel() for weight in self.weights()),
            fingerprint=hashlib.sha256(repr(layouts).encode()).hexdigest()[:16],
        )

    def refuse_unsafe(self) -> None:
        modules = [module for root in self.roots for module in root.modules()]
        distributed.refuse_unsafe(modules)
        if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in modules):
            raise ValueError("nn.DataParallel copies the model in each step, so it cannot be tuned. Use DDP.")
        if self._is_spread:
            raise ValueError("a model whose weights are spread over several devices cannot be tuned")
        if any(type(each).__name__ == "DeepSpeedEngine" for each in modules) or any(
            type(each).__name__ == "ZeroRedundancyOptimizer" for each in self.optimizers
        ):
            raise ValueError("an optimizer whose state is sharded or kept by DeepSpeed cannot be tuned")


def _unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    is_wrapper = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | nn.ModuleList)
    if is_wrapper or unwrap_compiled(module) is not module or type(module).__name__ == "_FabricModule":
        for child in module.children():
            yield from _unwrapped(child)
    else:
        yield module


def _layout(model: nn.Module) -> tuple[str, list[tuple[str, tuple[int, ...]]]]:
    shapes = [(uncompiled_name(name), tuple(weight.shape)) for name, weight in model.named_parameters()]
    return type(model).__name__, shapes
