"""Less activation checkpointing: `amount` of `out_of` layers keep their activations.

Hugging Face's layers have a flag each. Any other model has its calls of `torch.utils.checkpoint` bypassed.
"""

from __future__ import annotations

import itertools
import sys
from contextlib import ExitStack
from typing import Any

from mfu_monitor.safety.instances import instances_of
from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.checkpoints import bypass_checkpoints
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.tune.changes.change import Change, as_code, assign, outermost
from mfu_monitor.tuning.tune.survey import Shares, Survey


def _is_checkpointed_layer(module: Any) -> bool:
    is_layer = any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)
    return is_layer and bool(module.gradient_checkpointing)


def _is_turned_on_by_trainer() -> bool:
    module = sys.modules.get("transformers.trainer")
    trainers = instances_of(module.Trainer) if module else []
    names = "activation_checkpointing", "gradient_checkpointing"  # it has been renamed
    return any(getattr(trainer.args, name, False) for trainer in trainers for name in names)


class LessCheckpointing(Change):
    name, title = "checkpointing", "Less checkpointing"

    def offer(self, survey: Survey) -> Setting | None:
        modules = self.target.modules.items()
        layers = outermost(path for path, module in modules if _is_checkpointed_layer(module))
        count = len(layers) or survey.checkpoints
        return self.setting(amount=count, out_of=count, places=layers) if count else None

    def reach(self, shares: Shares) -> float:
        return shares.recompute

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        if setting.places:
            # The models keep their own flag, under which they build no key-value cache in training.
            for layer in self.target.at(setting.places[: setting.amount]):
                assign(undo, layer, "gradient_checkpointing", False)
            return
        # Spread evenly, so that any run of calls has its share, wherever a batch begins.
        calls = itertools.count()
        amount, out_of = setting.amount, max(setting.out_of, 1)
        bypass_checkpoints(undo.enter_context(Patches()), lambda: next(calls) * amount % out_of < amount)

    def line(self, setting: Setting) -> str:
        if not setting.places:
            which = (
                "" if setting.amount == setting.out_of else f", in {setting.amount} of {setting.out_of} calls"
            )
            return f"x = block(x)  # in place of checkpoint(block, x){which}"
        lists = itertools.groupby(setting.places[: setting.amount], lambda path: path.rpartition(".")[0])
        lines = [
            f"for layer in {as_code(path)}[:{len(list(layers))}]: layer.gradient_checkpointing = False"
            for path, layers in lists
        ]
        if _is_turned_on_by_trainer():
            lines = [
                "class LessCheckpointing(transformers.TrainerCallback):  # since train() turns it on again",
                "    def on_train_begin(self, *args, model, **kwargs):",
                *(f"        {line}" for line in lines),
                "trainer.add_callback(LessCheckpointing())",
            ]
        return "\n".join(lines)
