"""The fused kernel of one of torch's optimizers, which is what `fused=True` would have set up."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import optim

from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.state import tell_scaler_of_fusion
from mfu_monitor.tuning.tune.changes.change import Change
from mfu_monitor.tuning.tune.survey import Shares, Survey

_FUSABLE = (optim.Adam, optim.AdamW, optim.SGD)
_FUSED = {"fused": True, "foreach": None}


def _can_fuse(optimizer: optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    is_plain = not any(
        group.get(key) for group in groups for key in ("fused", "differentiable", "capturable")
    )
    weights = (weight for group in groups for weight in group["params"])
    return type(optimizer) in _FUSABLE and is_plain and all(weight.is_floating_point() for weight in weights)


class FusedOptimizer(Change):
    name, title = "fused_optimizer", "Fused optimizer"
    alters_model = False

    def offer(self, survey: Survey) -> Setting | None:
        kinds = sorted({type(each).__name__ for each in self.target.optimizers if _can_fuse(each)})
        has_sparse = any(vars(module).get("sparse") is True for module in self.target.modules.values())
        return self.setting(places=kinds) if kinds and not has_sparse else None

    def reach(self, shares: Shares) -> float:
        return shares.optimizer

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        for optimizer in filter(_can_fuse, self.target.optimizers):
            before = {key: optimizer.param_groups[0].get(key) for key in _FUSED}
            undo.callback(_configure, before, optimizer)
            _configure(_FUSED, optimizer)
            # A checkpoint is saved as the unchanged script would have, and either kind can be loaded.
            undo.callback(optimizer.register_state_dict_post_hook(partial(_as_saved, before)).remove)
            undo.callback(optimizer.register_load_state_dict_post_hook(partial(_configure, _FUSED)).remove)

    def line(self, setting: Setting) -> str:
        return "\n".join(f"optimizer = torch.optim.{kind}(..., fused=True)" for kind in setting.places)


def _configure(options: dict[str, Any], optimizer: optim.Optimizer) -> None:
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.update(options)
    tell_scaler_of_fusion(optimizer, bool(options["fused"]))
    for weight, state in optimizer.state.items():
        if torch.is_tensor(state.get("step")):  # a fused kernel counts on the device
            state["step"] = state["step"].to(weight.device if options["fused"] else "cpu")


def _as_saved(options: dict[str, Any], optimizer: optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    states = {
        key: {name: value.cpu() if name == "step" else value for name, value in state.items()}
        for key, state in saved["state"].items()
    }
    return saved | {"state": states, "param_groups": [group | options for group in saved["param_groups"]]}
