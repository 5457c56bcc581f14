"""Sorts a step's products into the parts of a model, and finds the weights that a token does not meet.

Parts are told from the names of modules and their classes. They split the total, and never change it.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from functools import cache, partial
from typing import Any

from torch import nn

from mfu_monitor.flops.config.meta.step import Product, Step
from mfu_monitor.torch_compat.internals import storage_ids, tensors_in

# The first that matches a module's description decides. See `Parts._describe`.
_TOWERS = {"vision": r"/(vision|visual|embed_vision|multi_modal_projector|connector)", "audio": r"/audio"}
_RULES = {
    "shared_experts": r"/shared_(expert|mlp)",
    "router": r"router|/gate:[^/]*$",
    "experts": r"/experts:|experts(/|$)",
    "indexer": r"indexer",
    "scan": r"/(mamba|linear_attn):|mamba\w*mixer|deltanet|(delta|lightning)attention|recurrentblock",
    "feed_forward": r"mlp|ffn|feed_?forward|densereludense",
    "attention": r"att(entio)?n(?!_hc)",
}


def _inside(path: str, module: str) -> bool:
    return f"{path}.".startswith(f"{module}.")


class Parts:
    """Make it before the step runs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = dict(model.named_modules())
        self._tokens: dict[str, int] = defaultdict(int)  # that reached each block of routed experts
        self._describe = cache(self._description)
        for name in self._modules:
            parent = name.rpartition(".")[0]
            if self._rule(name) == "experts" and self._rule(parent) != "experts":
                self._tokens[name] = 0
                self._modules[parent].register_forward_pre_hook(partial(self._see, name), with_kwargs=True)

    def _see(self, experts: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._tokens[experts] += math.prod(tensors_in((args, kwargs))[0].shape[:-1])

    def _description(self, path: str) -> str:
        """Each module on the way to this one, as in "/layers:modulelist/0:llamadecoderlayer/mlp:llamamlp"."""
        if not path:
            return ""
        parent, _, name = path.rpartition(".")
        return f"{self._describe(parent)}/{name}:{type(self._modules[path]).__name__}".lower()

    def _rule(self, path: str) -> str | None:
        return next((part for part, rule in _RULES.items() if re.search(rule, self._describe(path))), None)

    def name(self, product: Product, *, has_text: bool) -> str:
        description, part = self._describe(product.module), self._rule(product.module)
        if product.is_adapter:
            return "adapters"
        if has_text:
            for tower, rule in _TOWERS.items():
                if re.search(rule, description):
                    return tower
        is_layer = product.has_weight or "bmm" not in product.operator
        if product.in_scan:
            return "scan"
        if part in ("attention", "scan") and is_layer:
            return f"{part}_projections"
        if ":modulelist" not in description and ":sequential" not in description and "embed" in description:
            return "embedding_projection"
        if "convolution" in product.operator and not part:
            return "convolutions"
        if ":modulelist" not in description and part in (None, "feed_forward"):
            return "head"
        return part or ("feed_forward" if is_layer and "_hc" not in description else "other")

    def unrouted(self, step: Step) -> tuple[int, float]:
        """The parameters of the experts that a token is not routed to, and any FLOPs spent on them all the same."""
        parameters, wasted = 0, 0.0
        for path, tokens in self._tokens.items():
            named = self._modules[path].named_parameters()
            weights = {name: weight for name, weight in named if "lora_" not in name}
            products = [p for p in step.products if _inside(p.module, path) and not p.is_adapter]
            matrices = sum(w.numel() for name, w in weights.items() if w.ndim > 1 and "bias" not in name)
            if not tokens or not matrices:
                continue
            forward = sum(p.forward for p in products if self._rule(p.module) == "experts")
            share = min(1.0, forward / (2 * tokens * matrices))
            block = self._modules[path.rpartition(".")[0]]
            if share == 1 and hasattr(block, "top_k") and hasattr(block, "num_experts"):
                share = block.top_k / block.num_experts
                wasted += (1 - share) * sum(p.flops for p in products)
            parameters += round((1 - share) * sum(weight.numel() for weight in weights.values()))
            step.used |= storage_ids(list(weights.values()))
        return parameters, wasted

    def idle(self, step: Step) -> dict[str, int]:
        """The parameters of each outermost module that took no part. Numbered layers are given as one."""
        found: dict[str, int] = defaultdict(int)
        seen = set(step.used)

        def visit(path: str, module: nn.Module) -> None:
            weights = list(module.parameters())
            if storage_ids(weights).isdisjoint(step.used):
                if size := sum(weight.numel() for weight in weights if not storage_ids(weight) <= seen):
                    found[re.sub(r"\.\d+(?=\.|$)", ".*", path)] += size
                seen.update(storage_ids(weights))
            else:
                for name, child in module.named_children():
                    visit(f"{path}.{name}".lstrip("."), child)

        visit("", self._model)
        return found
