"""Makes a recipe's changes in a script, just before its training's first batch."""

from __future__ import annotations

import weakref
from contextlib import ExitStack

import torch
from msgspec.json import decode
from torch.optim import Optimizer

from mfu_monitor.hardware.devices import identify
from mfu_monitor.launch.loop.trained import find_trained
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn
from mfu_monitor.schema.recipe import Recipe
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.tuning.tune.changes.change import apply_all
from mfu_monitor.tuning.tune.target import Target


class Applying:
    """The script's first training must be the recipe's. A later one gets the changes if it has the same model."""

    def __init__(self, plan: Plan, recipe: str) -> None:
        self._plan = plan
        self._recipe = decode(recipe, type=Recipe)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_applied = False
        self._undo = ExitStack()

    def see_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def see_training(self) -> None:
        with torch.inference_mode(False):  # as the first call may be a validation's
            self._undo.close()  # a run that goes on may have a new optimizer
            trained = find_trained(None, self._optimizers)
            target = Target(trained.roots, trained.optimizers)
            if (model := target.identity()).fingerprint == self._recipe.model.fingerprint:
                self._apply(target)
            elif not self._has_applied:
                self._refuse(
                    f"the recipe was made for another model, {self._recipe.model}, and this script trains {model}. "
                    "Their weights differ in name or shape. Run `mfu-monitor tune` on it."
                )

    def _apply(self, target: Target) -> None:
        recipe = self._recipe
        try:
            target.refuse_unsafe()
            self._undo = apply_all(recipe.changes, target)
        except ours() as error:
            self._refuse(f"the recipe cannot be applied ({describe(error)})")
        self._has_applied = True
        self._plan.tell(Fact.APPLIED, ", ".join(setting.change for setting in recipe.changes) or "no change")
        if (device := str(identify(target.device))) != recipe.device and get_rank() == 0:
            warn(
                f"the recipe was made on {recipe.device}. On {device}, it may gain less or not fit into memory."
            )

    def _refuse(self, message: str) -> None:
        self._plan.tell(Fact.REFUSED, message)
        raise SystemExit(2)
