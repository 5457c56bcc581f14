"""The memory layout of convolutions, and cuDNN's search for their algorithms."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from mfu_monitor.flops.watching.objects import map_leaves
from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.torch_compat.safetensors import save_any_layout
from mfu_monitor.torch_compat.tf32 import allows_tf32, tf32_switched
from mfu_monitor.tuning.tune.changes.change import Change, assign
from mfu_monitor.tuning.tune.survey import Shares, Survey

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
_WITH_LAYOUTS = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d


def _weights_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    convolutions = (each for each in modules if isinstance(each, _WITH_LAYOUTS))
    return [weight for each in convolutions for weight in each.parameters() if weight.ndim in _LAYOUTS]


class ChannelsLast(Change):
    name, title = "channels_last", "channels_last"

    def _weights(self) -> list[Tensor]:
        return _weights_in(self.target.modules.values())

    def offer(self, survey: Survey) -> Setting | None:
        is_done = all(weight.is_contiguous(memory_format=_LAYOUTS[weight.ndim]) for weight in self._weights())
        return None if is_done else self.setting()

    def reach(self, shares: Shares) -> float:
        return shares.matmul + shares.other

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        """A convolution with such weights converts its input itself."""
        for weight in self._weights():
            undo.callback(self._restride, weight, weight.stride())
            self._restride(weight, torch.empty_like(weight, memory_format=_LAYOUTS[weight.ndim]).stride())
        # A fused optimizer needs its state in the layout of the weights, wherever that state is loaded.
        for optimizer in self.target.optimizers:
            undo.callback(optimizer.register_state_dict_post_hook(_with_plain_layout).remove)
            undo.callback(optimizer.register_load_state_dict_post_hook(self._match_state).remove)
        save_any_layout(undo.enter_context(Patches()))

    def _restride(self, weight: Tensor, strides: tuple[int, ...]) -> None:
        def convert(tensor: Tensor) -> Tensor:
            if tensor.shape != weight.shape or tensor.stride() == strides:
                return tensor
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())

        weight.data = convert(weight.data)
        if weight.grad is not None:
            weight.grad = convert(weight.grad)
        for optimizer in self.target.optimizers:
            state = optimizer.state.get(weight, {})
            state.update({key: convert(value) for key, value in state.items() if isinstance(value, Tensor)})

    def _match_state(self, optimizer: Any) -> None:
        for weight in self._weights():
            self._restride(weight, weight.stride())

    def line(self, setting: Setting) -> str:
        lines = []
        for name, model in self.target.models.items():
            ranks = sorted({weight.ndim for weight in _weights_in(model.modules())})
            if ranks == [4]:
                lines.append(
                    f"{name}.to(memory_format=torch.channels_last)  # before the optimizer's first step"
                )
            else:
                lines += [
                    f"nn.utils.convert_conv{rank - 2}d_weight_memory_format({name}, {_LAYOUTS[rank]})"
                    for rank in ranks
                ]
        return "\n".join(lines)


def _plain(tensor: Tensor) -> Tensor:
    is_converted = tensor.ndim in _LAYOUTS and tensor.is_contiguous(memory_format=_LAYOUTS[tensor.ndim])
    return tensor.clone(memory_format=torch.contiguous_format) if is_converted else tensor


def _with_plain_layout(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(state, Tensor, _plain)


class CudnnBenchmark(Change):
    """cuDNN keeps the algorithm that it first chose for a shape, whatever this switch says later.

    It does choose anew when TF32 is switched, which means nothing in half precision. A trial uses that, and so also
    leaves the run's own choices as they were.
    """

    name, title = "cudnn_benchmark", "cudnn.benchmark"

    def offer(self, survey: Survey) -> Setting | None:
        cudnn = torch.backends.cudnn
        is_off = cudnn.enabled and not cudnn.benchmark and self.target.device.type == "cuda"
        must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        has_any = any(isinstance(each, _WITH_LAYOUTS | nn.Conv1d) for each in self.target.modules.values())
        return self.setting() if is_off and has_any and not must_repeat else None

    def reach(self, shares: Shares) -> float:
        return shares.matmul

    def obstacle(self, survey: Survey) -> str | None:
        if survey.batches_vary:
            return "the batches vary in shape, and it would search again for each shape."
        if survey.precisions.get("bf16", 0) + survey.precisions.get("fp16", 0) > 0.99:
            return None
        return (
            "in fp32, cuDNN keeps the algorithms that it has chosen, so only a new process can show the gain."
        )

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        assign(undo, torch.backends.cudnn, "benchmark", True)
        if self.target.feeds:
            undo.enter_context(tf32_switched(torch.backends.cudnn, not allows_tf32("conv")))

    def line(self, setting: Setting) -> str:
        return "torch.backends.cudnn.benchmark = True  # it only affects shapes that have not run yet"
