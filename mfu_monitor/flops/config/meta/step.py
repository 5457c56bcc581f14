"""Applies the operator formulas to one training step on the meta device, and notes in which module each product ran."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.flops.config.meta.pairs import share_kept
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.formulas.calls import Call, Cost
from mfu_monitor.flops.watching.objects import tensors_within
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.torch_compat import autograd, call_stack, internals
from mfu_monitor.torch_compat.dispatch import quietly
from mfu_monitor.torch_compat.meta_mode import MetaMode, TooManyOperatorsError

MOST_PRODUCTS = 5 * autograd.MOST_NODES  # backward is asked for the node of each
_BATCHED = ("aten::bmm", "aten::baddbmm")
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")


@dataclass
class Product:
    """One operator of the forward pass, with its gradients."""

    operator: str
    module: str
    has_weight: bool
    times: int  # how often it stands for itself: see scans.py
    in_scan: bool
    is_adapter: bool = False
    forward: float = 0.0
    backward: float = 0.0
    kept: float = 1.0

    @property
    def flops(self) -> float:
        return self.times * round((self.forward + self.backward) * self.kept)


class _Stretch(NamedTuple):
    first_node: int
    times: int
    in_scan: bool


class Step:
    def __init__(self, model: nn.Module, mode: MetaMode, *, masked: bool) -> None:
        self.products: list[Product] = []
        self.notes: list[str] = []
        self.uncounted: set[str] = set()  # operators that may multiply matrices, and have no formula
        self.used: set[int | None] = set()  # the storages of the weights that took part
        self._stretches = [_Stretch(0, times=1, in_scan=False)]
        self._model, self._mode, self._masked = model, mode, masked
        self._names = {id(module): name for name, module in model.named_modules()}
        self._weights = internals.storage_ids(list(model.parameters()))
        self._adapters = internals.storage_ids([w for name, w in model.named_parameters() if "lora_" in name])
        self._by_node: dict[int, Product] = {}
        self._scores: tuple[Product, torch.Size] | None = None  # the latest batched product, and its shape
        self._share_kept = cache(share_kept)
        self._kind = cache(_kind)

    def run(self, inputs: dict[str, Any]) -> None:
        self._mode.listener, self._mode.on_guess = self._see, self._see_guess
        output = self._model(**inputs)
        # What is nested in the output, such as a tower's hidden states, is no part of the loss.
        plain = list(filter(torch.is_tensor, output.values())) if isinstance(output, Mapping) else []
        roots = [t for t in plain or tensors_within(output) if t.requires_grad]
        torch.autograd.backward(roots, [torch.ones_like(t) for t in roots])

    def count_next(self, times: int, *, in_scan: bool) -> None:
        """What runs from now on counts so many times, and so do its gradients."""
        self._stretches.append(_Stretch(autograd.next_node_number(), times, in_scan))

    def _see_guess(self) -> None:
        where = type(call_stack.current_module() or self._model).__name__
        self.notes.append(f"{where} decides by its data what to run, so a real step's count may differ")

    def _see(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        name, formula, is_suspect = self._kind(func)
        is_forward = autograd.backward_pass() == -1
        weights = internals.storage_ids(args) & self._weights if is_forward else set()
        self.used |= weights
        if formula is None:
            if is_suspect and registry.is_heavy(name, internals.tensors_in(args)):
                self.uncounted.add(name)
            elif self._masked and is_forward and name in _SOFTMAXES:
                self._see_softmax(args[0])
            return
        call = Call(args, kwargs, internals.bind(func, args, kwargs), out, may_read=False, read_masks=False)
        cost = formula(call)
        flops = cost.flops if isinstance(cost, Cost) else cost
        flops *= registry.arithmetic_of(name, call).real_products
        if not is_forward:
            node = autograd.node_number(autograd.running_node())
            # Only the gradient may be a product, as for a triangular solve.
            (self._by_node.get(node) or self._add(name, node, has_weight=False)).backward += flops
            return
        product = self._add(name, autograd.next_node_number(), has_weight=bool(weights))
        product.forward = flops
        product.is_adapter = not self._adapters.isdisjoint(weights)
        if internals.tracks_gradient(args):
            self._by_node[autograd.next_node_number() - 1] = product
        if name in _BATCHED and self._scores and _is_like(args[0].shape, self._scores[1]):
            product.kept = self._scores[0].kept
        # One that has taken over a mask is the values' product, and ends its attention.
        self._scores = (product, out.shape) if name in _BATCHED and product.kept == 1 else None

    def _add(self, operator: str, node: int, *, has_weight: bool) -> Product:
        if len(self.products) >= MOST_PRODUCTS:
            raise TooManyOperatorsError
        running = (self._names.get(id(module)) for module, _, _ in reversed(call_stack.module_calls()))
        module = next(filter(None, running), "")
        stretch = self._stretches[bisect_right(self._stretches, node, key=lambda s: s.first_node) - 1]
        self.products.append(Product(operator, module, has_weight, stretch.times, stretch.in_scan))
        return self.products[-1]

    def _see_softmax(self, scores: torch.Tensor) -> None:
        view = self._mode.view(scores)
        if self._scores is None or view.recipe is None:
            return
        product, shape = self._scores
        keys = shape[-1]
        has_sink = scores.shape[-2:] == (shape[-2], keys + 1)  # a column that is dropped afterwards
        if not _is_like((*scores.shape[:-1], keys) if has_sink else scores.shape, shape):
            return
        try:
            product.kept, is_exact = quietly(self._share_kept, view, keys)
        except ours(RuntimeError):
            self.notes.append("an attention mask could not be worked out, so all of its pairs are counted")
            return
        if not is_exact:
            self.notes.append("the pairs that a mask keeps are interpolated between some of its rows")
        if view.recipe.is_choice:
            self.notes.append(
                "attention picks its keys by score; as many are counted as it picks among equal scores"
            )


def _is_like(shape: tuple[int, ...], scores: tuple[int, ...]) -> bool:
    """Whether these have the same rows and keys, however the heads are laid out."""
    return len(shape) > 1 and (math.prod(shape), shape[-1]) == (math.prod(scores), scores[-1])


def _kind(func: Any) -> tuple[str, Any, bool]:
    name = internals.operator_name(func)
    return name, registry.find(func, name), registry.may_be_heavy(name)
