"""Matmuls in TF32 or bf16. They keep fewer bits, so they are chosen only when allowed."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.torch_compat.tf32 import allows_tf32, tf32_switched
from mfu_monitor.tuning.tune.changes.change import Change
from mfu_monitor.tuning.tune.survey import Shares, Survey

_LEAST_SHARE = 0.05  # of the FLOPs


class TensorFloat(Change):
    name, title = "tf32", "TF32"

    def offer(self, survey: Survey) -> Setting | None:
        device = self.target.device
        has_it = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        is_off = has_it and not allows_tf32("matmul")
        return self.setting() if is_off and survey.precisions.get("fp32", 0) >= _LEAST_SHARE else None

    def reach(self, shares: Shares) -> float:
        return shares.matmul + shares.attention

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        if not allows_tf32("matmul"):
            undo.enter_context(tf32_switched(torch.backends.cuda.matmul, True))

    def line(self, setting: Setting) -> str:
        return 'torch.set_float32_matmul_precision("high")'


class BrainFloat(Change):
    """The model runs under autocast, and hands fp32 on to a loss that expects it."""

    name, title = "bf16", "bf16 autocast"

    def offer(self, survey: Survey) -> Setting | None:
        share = survey.precisions.get("fp32", 0) + survey.precisions.get("tf32", 0)
        return self.setting(places=survey.called) if share > 0.5 and survey.called else None

    def reach(self, shares: Shares) -> float:
        return shares.matmul + shares.attention + shares.other

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        device_type = self.target.device.type

        def forward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device_type, torch.bfloat16):
                result = original(*args, **kwargs)
            return _in_fp32(result)

        patches = undo.enter_context(Patches())
        for module in self.target.at(setting.places):
            patches.around(module, "forward", forward)

    def line(self, setting: Setting) -> str:
        return f'with torch.autocast("{self.target.device.type}", torch.bfloat16): ...  # the forward pass'


def _in_fp32(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return result.float() if result.dtype == torch.bfloat16 else result
    if isinstance(result, dict):
        for key, value in result.items():
            result[key] = _in_fp32(value)
    elif type(result) in (tuple, list):
        return type(result)(map(_in_fp32, result))
    return result
