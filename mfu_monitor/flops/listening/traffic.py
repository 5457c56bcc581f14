"""The bytes that a pass of decoding must move: each weight that it multiplies, at its stored size, and the cache.

Both are read off the operands of the products that were heard, so a layer or an expert that did not run counts nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops.formulas.calls import Call
from mfu_monitor.flops.listening.sums import Sums
from mfu_monitor.torch_compat import internals

GATHERS = ("aten::index", "aten::index_select")  # with which some models pick their experts' weights
# The names under which models keep their numbers of query heads, and of key-value heads.
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "n_local_heads")

Sides = tuple[int, ...]  # of a matrix, whichever way round it is stored


class Traffic:
    def __init__(self, model: nn.Module) -> None:
        stored: dict[Sides, list[float]] = defaultdict(list)
        quantised: set[Sides] = set()
        for sides, size, is_quantised in _matrices(model):
            stored[sides].append(size)
            if is_quantised:
                quantised.add(sides)
        self._matrices = set(stored)
        # A quantised weight may reach the product as a wider copy.
        self._quantised = {sides: fmean(stored[sides]) for sides in quantised}
        self._experts = {_sides(weight) for weight in model.parameters() if weight.ndim == 3}
        self.has_experts = bool(self._experts)
        self._gathered: set[Sides] = set()
        heads, self._key_heads = next(filter(None, map(_heads, model.modules())), (1, 1))
        self._groups = heads // self._key_heads
        self.vector_bytes = sum(_bytes(weight) for weight in model.parameters() if weight.ndim == 1)

    def see_product(self, sums: Sums, left: torch.Tensor, right: torch.Tensor) -> None:
        if right.ndim == 2:
            is_left = _sides(right) not in self._matrices and _sides(left) in self._matrices
            self._add_weights(left if is_left else right, sums, 1)
        elif right.stride(0) == 0 and _sides(right) in self._matrices:  # one weight for the whole batch
            self._add_weights(right, sums, 1)
        elif experts := [each for each in (right, left) if _sides(each) in self._experts]:
            if _sides(experts[0]) not in self._gathered:
                self._add_weights(experts[0], sums, len(experts[0]))
        elif right.shape[1] > 1:  # attention that is written out; not a rotary embedding's outer product
            sums.cache_bytes += _bytes(right) / (self._groups if left.shape[1] == 1 else 1)

    def see_call(self, sums: Sums, name: str, call: Call) -> None:
        query, key, value = call.get("query", "q"), call.get("key", "k"), call.get("value", "v")
        if all(isinstance(each, torch.Tensor) for each in (query, key, value)):
            heads = -3 if "scaled_dot_product" in name else -2
            # The keys may be copies, one for each query head, from a smaller cache.
            is_repeated = query.shape[heads] == key.shape[heads] != self._key_heads
            sums.cache_bytes += (_bytes(key) + _bytes(value)) / (self._groups if is_repeated else 1)
        elif (offsets := call.get("offs")) is not None:
            self._add_routed(sums, call.args[1], sums.host_copy(offsets), _groups_with_rows)
        else:  # all but the activations: a packed weight and its scales, say
            sums.weight_bytes += sum(map(_bytes, internals.tensors_in(call.args[1:])))

    def see_gather(self, sums: Sums, args: tuple[Any, ...]) -> None:
        source, *indices = internals.tensors_in(args)
        if isinstance(source, nn.Parameter) and source.ndim == 3 and len(indices) == 1:
            self._gathered.add(_sides(source))
            self._add_routed(sums, source, sums.host_copy(indices[0]), _distinct)

    def _add_routed(self, sums: Sums, experts: torch.Tensor, routing: torch.Tensor, count: Any) -> None:
        one = torch.empty(experts.shape[-2:], dtype=experts.dtype, device="meta")
        add = partial(self._add_weights, one)
        sums.add_late((id(routing), one.shape), lambda sums, times: add(sums, times * count(routing)))

    def _add_weights(self, weight: torch.Tensor, sums: Sums, times: float) -> None:
        sides = _sides(weight)
        sums.weights += times * math.prod(sides)
        sums.weight_bytes += times * self._quantised.get(sides, math.prod(sides) * weight.element_size())


def _groups_with_rows(offsets: torch.Tensor) -> int:
    return len(set(offsets.tolist()) - {0})


def _distinct(ids: torch.Tensor) -> int:
    return len(set(ids.flatten().tolist()))


def _sides(matrix: torch.Tensor) -> Sides:
    return tuple(sorted(matrix.shape[-2:]))


def _bytes(tensor: torch.Tensor) -> int:
    """Returns its stored size, with the scales that bitsandbytes and torchao keep inside a weight."""
    if inner := internals.inner_tensors(tensor):
        return sum(map(_bytes, inner))
    scales = getattr(getattr(tensor, "quant_state", None), "absmax", getattr(tensor, "SCB", None))
    return tensor.numel() * tensor.element_size() + (0 if scales is None else _bytes(scales))


def _is_quantised(tensor: torch.Tensor) -> bool:
    if inner := internals.inner_tensors(tensor):
        return any(map(_is_quantised, inner))
    return tensor.element_size() == 1 or not tensor.is_floating_point() or hasattr(tensor, "quant_state")


def _matrices(model: nn.Module) -> Iterator[tuple[Sides, float, bool]]:
    """Each weight matrix's sides, its stored bytes, and whether it is quantised."""
    for module in model.modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        tensors = [tensor for name, tensor in own if name != "bias" and not nn.parameter.is_lazy(tensor)]
        sides = sorted(_number(vars(module), (name,)) for name in ("in_features", "out_features"))
        if tensors and all(sides):  # a linear layer, however it packs its weight
            yield tuple(sides), sum(map(_bytes, tensors)), any(map(_is_quantised, tensors))
        elif not isinstance(module, nn.Embedding):
            for tensor in (each for each in tensors if each.ndim in (2, 3) and each.numel()):
                yield _sides(tensor), _bytes(tensor) / math.prod(tensor.shape[:-2]), _is_quantised(tensor)


def _heads(module: nn.Module) -> tuple[int, int] | None:
    """Its numbers of query heads, and of key-value heads."""
    for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
        heads, key_heads = _number(settings, _HEADS), _number(settings, _KEY_VALUE_HEADS)
        if heads and key_heads:
            return heads, key_heads
    return None


def _number(settings: dict[str, Any], names: tuple[str, ...]) -> int:
    return next((settings[name] for name in names if isinstance(settings.get(name), int)), 0)
