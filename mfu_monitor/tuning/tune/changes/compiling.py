"""torch.compile, of the repeated blocks, of the loss, or of the whole model.

Blocks that are alike share one compilation, so they cost a fraction of the whole model's and gain nearly as much.
Modules are compiled in place, which leaves the names in a checkpoint as they are.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn import functional

from mfu_monitor.schema.recipe import Setting
from mfu_monitor.torch_compat.dynamo import route_calls
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.tune.changes.change import Change, as_code, outermost
from mfu_monitor.tuning.tune.survey import Shares, Survey

# Of blocks. Torch compiles a function at most 8 times, and other shapes will need some of those.
_MOST_KINDS = 3
_START_S, _LAYER_S = 10.0, 0.25  # a rough cost of compiling, to keep within the budget
_HUGGING_FACE_LOSSES = "transformers.loss.loss_utils"


class Compiling(Change):
    least_reach: ClassVar[float] = 0.05  # of the step, for the wait to be worth it

    def cost_s(self, setting: Setting) -> float:
        return _START_S

    def _compile(self, modules: list[nn.Module], undo: ExitStack) -> None:
        for module in modules:
            undo.callback(route_calls, module, route_calls(module, None))
            module.compile()
        # Each layer would be compiled for its own place in a cache that training never reads.
        for model in self.target.at(self._models_with_cache()):
            undo.callback(model.register_forward_pre_hook(_without_cache, with_kwargs=True).remove)

    def _models_with_cache(self) -> list[str]:
        """The innermost Hugging Face models that build a key-value cache by default."""
        paths = [
            path
            for path, module in self.target.modules.items()
            if getattr(vars(module).get("config"), "use_cache", False)
            and hasattr(type(module), "set_attn_implementation")
            and "use_cache" in inspect.signature(module.forward).parameters
        ]
        return [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]

    def _cache_lines(self) -> list[str]:
        return [f"{as_code(path)}.config.use_cache = False" for path in self._models_with_cache()]


def _without_cache(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    is_unasked = kwargs.get("use_cache") is None and kwargs.get("past_key_values") is None and len(args) < 2
    if is_unasked and model.training and torch.is_grad_enabled():
        return args, kwargs | {"use_cache": False}
    return None


def _layers_in(module: nn.Module) -> int:
    return sum(next(part.children(), None) is None for part in module.modules())


def _blocks_in(container: nn.Module) -> list[nn.Module]:
    """Its children that have layers of their own, and are not alone of their class."""
    if not isinstance(container, nn.ModuleList | nn.Sequential):
        return []
    children = [
        child
        for child in container.children()
        if _layers_in(child) > 1 and not isinstance(child, nn.ModuleList | nn.ModuleDict)
    ]
    counts = Counter(map(type, children))
    return [child for child in children if counts[type(child)] > 1]


def _kinds_of(blocks: list[nn.Module]) -> list[nn.Module]:
    """One block for each compilation."""
    return list({(type(b), *(weight.shape for weight in b.parameters())): b for b in blocks}.values())


class CompileBlocks(Compiling):
    name, title = "compile_blocks", "Compile the blocks"

    def _blocks(self, setting: Setting) -> list[nn.Module]:
        return [block for container in self.target.at(setting.places) for block in _blocks_in(container)]

    def offer(self, survey: Survey) -> Setting | None:
        modules = self.target.modules.items()
        setting = self.setting(places=outermost(path for path, module in modules if _blocks_in(module)))
        blocks = self._blocks(setting)
        are_alike = 0 < len(_kinds_of(blocks)) <= min(_MOST_KINDS, len(blocks) / 2)
        return setting if are_alike and not survey.is_compiled else None

    def reach(self, shares: Shares) -> float:
        return shares.other + shares.idle + shares.attention / 2

    def cost_s(self, setting: Setting) -> float:
        return _START_S + _LAYER_S * sum(map(_layers_in, _kinds_of(self._blocks(setting))))

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        self._compile(self._blocks(setting), undo)

    def line(self, setting: Setting) -> str:
        lines = [f"for block in {as_code(path)}: block.compile()" for path in setting.places]
        return "\n".join([*self._cache_lines(), *lines])


class CompileLoss(Compiling):
    """With `places`, Hugging Face's loss functions of these names. They copy the logits to fp32, which fuses too."""

    name, title = "compile_loss", "Compile the loss"

    def offer(self, survey: Survey) -> Setting | None:
        if _HUGGING_FACE_LOSSES in survey.loss_callers:
            models = [m for m in self.target.modules.values() if hasattr(type(m), "loss_function")]
            return self.setting(
                places=sorted({getattr(m, "loss_type", None) or "ForCausalLM" for m in models})
            )
        return self.setting() if survey.loss_callers else None

    def reach(self, shares: Shares) -> float:
        return min(2 * shares.loss, shares.eager_other)  # casts and a zeroed gradient go with the softmax

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        if not setting.places:
            compiled = torch.compile(functional.cross_entropy)

            def cross_entropy(original: Any, /, *args: Any, **kwargs: Any) -> Any:
                is_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
                return (compiled if is_training else original)(*args, **kwargs)

            undo.enter_context(Patches()).around(functional, "cross_entropy", cross_entropy)
            return
        # Not on the model, which could then no longer be pickled.
        losses = sys.modules[_HUGGING_FACE_LOSSES].LOSS_MAPPING
        before = {name: losses[name] for name in setting.places if name in losses}
        undo.callback(losses.update, before)
        losses.update({name: torch.compile(function) for name, function in before.items()})

    def line(self, setting: Setting) -> str:
        if not setting.places:
            return "cross_entropy = torch.compile(F.cross_entropy)  # and call that"
        modules = self.target.modules.items()
        models = map(as_code, outermost(path for path, m in modules if hasattr(type(m), "loss_function")))
        return "\n".join(f"{model}.loss_function = torch.compile({model}.loss_function)" for model in models)


class CompileModel(Compiling):
    name, title = "compile_model", "Compile the whole model"
    replaces = ("compile_blocks",)
    least_reach = 0.15

    def offer(self, survey: Survey) -> Setting | None:
        return None if survey.is_compiled or not survey.called else self.setting(places=survey.called)

    def reach(self, shares: Shares) -> float:
        return shares.eager_other + shares.idle

    def cost_s(self, setting: Setting) -> float:
        return _START_S + _LAYER_S * sum(map(_layers_in, self.target.at(setting.places)))

    def apply(self, setting: Setting, undo: ExitStack) -> None:
        self._compile(self.target.at(setting.places), undo)

    def line(self, setting: Setting) -> str:
        return "\n".join([*self._cache_lines(), *(f"{as_code(path)}.compile()" for path in setting.places)])
