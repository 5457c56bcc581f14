"""The faster kernels that Hugging Face's and timm's models have a switch for."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from mfu_monitor.schema.recipe import Setting
from mfu_monitor.tuning.tune.changes.change import Change, as_code, assign, outermost
from mfu_monitor.tuning.tune.survey import Shares, Survey


def _implementation(module: Any, kind: str) -> str | None:
    """Reads a Hugging Face model's own setting. A wrapper such as PEFT's passes attributes on, and gives None."""
    if hasattr(type(module), f"set_{kind}_implementation"):
        return getattr(module.config, f"_{kind}_implementation", None)
    return None


def _switch(undo: ExitStack, model: Any, kind: str, implementation: str) -> None:
    # A setter reaches the parts of a model too, and each may have had its own.
    configs = [module.config for module in model.modules() if _implementation(module, kind)]
    configs += [getattr(config, name) for config in configs for name in config.sub_configs]
    field = f"_{kind}_implementation_internal"
    for config in filter(None, configs):
        assign(undo, config, field, getattr(config, field, None))
    getattr(model, f"set_{kind}_implementation")(implementation)


class FusedAttention(Change):
    name, title = "attention", "Fused attention"
    avoids_cudnn = False

    def offer(self, survey: Survey) -> Setting | None:
        on_cuda = self.target.device.type == "cuda"
        if self.avoids_cudnn != (survey.batches_vary and on_cuda and torch.backends.cuda.cudnn_sdp_enabled()):
            return None
        modules = self.target.modules.items()
        models = outermost(
            path
            for path, module in modules
            if _implementation(module, "attn") == "eager" and getattr(module, "_supports_sdpa", False)
        )
        has_flags = any(vars(module).get("fused_attn") is False for _, module in modules)
        return self.setting(places=models) if models or has_flags else None

    def reach(self, shares: Shares) -> float:
        return shares.attention

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        for model in self.target.at(setting.places):
            _switch(undo, model, "attn", "sdpa")
        for module in self.target.modules.values():
            if vars(module).get("fused_attn") is False:
                assign(undo, module, "fused_attn", True)

    def line(self, setting: Setting) -> str:
        lines = [f'{as_code(path)}.set_attn_implementation("sdpa")' for path in setting.places]
        return "\n".join(lines) or "timm.layers.set_fused_attn(True)  # before the model is made"


class FusedAttentionWithoutCudnn(FusedAttention):
    """cuDNN makes a plan for each new shape. That can take longer than a step, and a timing of one batch misses it."""

    name, title = "attention_without_cudnn", "Fused attention"
    avoids_cudnn = True

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        super().apply(setting, undo)
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)

    def line(self, setting: Setting) -> str:
        return f"{super().line(setting)}\ntorch.backends.cuda.enable_cudnn_sdp(False)  # it is slow on each new shape"


class GroupedExperts(Change):
    name, title = "experts", "Grouped experts"

    def offer(self, survey: Survey) -> Setting | None:
        models = outermost(
            path
            for path, module in self.target.modules.items()
            if _implementation(module, "experts") in ("eager", "batched_mm")
            and any("experts" in name and weight.ndim == 3 for name, weight in module.named_parameters())
        )
        return self.setting(places=models) if models else None

    def reach(self, shares: Shares) -> float:
        return shares.idle + shares.other + shares.matmul

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        for model in self.target.at(setting.places):
            _switch(undo, model, "experts", "grouped_mm")

    def line(self, setting: Setting) -> str:
        return "\n".join(
            f'{as_code(path)}.set_experts_implementation("grouped_mm")' for path in setting.places
        )
