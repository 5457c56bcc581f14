"""The tokens and samples that the model was really given, for a batch that does not tell them or tells too few.

A GRPO batch holds prompts as text, and the tokens are made inside the step. A loop like nanoGPT's fetches more
micro-batches inside it. Tokens show as lookups in the model's table of token embeddings, and the call of the outermost
module, which is still on the call stack then, has the padding mask and the documents' positions.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterator
from math import isnan, nan
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.batches import BatchInfo
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat import call_stack
from mfu_monitor.torch_compat.dispatch import quietly

_OTHER_TABLES = re.compile(r"pos|wpe|type|segment|time|bias|rel|class|label|y_emb")


def token_tables(model: nn.Module) -> set[torch.Size]:
    """By shape, which a reference model's table has too, and a sharded one's once it is gathered."""
    named = []
    for module in model.modules():
        if callable(getattr(type(module), "get_input_embeddings", None)):  # Hugging Face's
            with ignored():
                named.append(module.get_input_embeddings())  # type: ignore[operator]
    if not named:
        tables = (each for name, each in model.named_modules() if not _OTHER_TABLES.search(name.lower()))
        named = [each for each in tables if isinstance(each, nn.Embedding)][:1]
    tables = (part for each in named if isinstance(each, nn.Module) for part in each.modules())
    return {torch.Size((t.num_embeddings, t.embedding_dim)) for t in tables if isinstance(t, nn.Embedding)}


def tensors_of(args: Any, kwargs: Any) -> dict[Any, torch.Tensor]:
    """A call's arguments as a batch. A cache or a module among them is not looked into."""
    given = (*enumerate(args), *kwargs.items())
    return {name: value for name, value in given if isinstance(value, torch.Tensor)}


class Sizes(NamedTuple):
    """Samples and real tokens are as `batches.count_values` gives them."""

    tokens: float
    samples: Any
    real_tokens: Any = nan


class _Given(NamedTuple):
    sizes: Sizes
    trains: bool
    is_new_round: bool  # it is the first pass of the batch, or after a backward pass, and its data is new


class Inputs:
    def __init__(self, model: nn.Module) -> None:
        self._model_ids = id(model), id(getattr(model, "_orig_mod", model))
        self.begin(batches.info_of(None))

    def begin(self, info: BatchInfo) -> None:
        self.read_values = False
        self.knows_nothing = isnan(info.samples)  # and has not looked yet
        self._info = info
        self._given: list[_Given] = []
        self._seen: list[tuple[weakref.ref[torch.Tensor], tuple[Any, ...]]] = []

    def see_ids(self, ids: torch.Tensor, is_new_round: bool) -> None:
        """A pass over these tokens has begun. It is not one of decoding."""
        if self._info.is_not_text:
            return
        self.knows_nothing = False
        sizes = Sizes(ids.numel(), len(ids))
        if isnan(self._info.tokens):
            calls = (tensors_of(args, kwargs) for _, args, kwargs in call_stack.module_calls())
            sizes = next(self._sizes_of(calls, ids), sizes)
        self._add(sizes, ids, is_new_round)

    def _sizes_of(self, calls: Iterator[Any], ids: torch.Tensor) -> Iterator[Sizes]:
        for info, arrays in map(batches.inspect, calls):
            if info.token_shapes == (ids.shape,) and info.has_values_to_count:
                self.read_values = True
                yield Sizes(info.tokens, *quietly(batches.count_values, info, arrays))

    def see_first_product(self) -> None:
        """For a model that has taken no tokens."""
        self.knows_nothing = False
        for module, args, kwargs in call_stack.module_calls():
            if self.see_call(module, args, kwargs):
                return

    def see_call(self, module: nn.Module | None, args: Any, kwargs: Any) -> bool:
        """Returns whether this call tells its samples."""
        # Several calls of the model's parts, as by a GAN, say nothing of how many batches there were.
        if id(module) not in self._model_ids and (self._given or not isnan(self._info.samples)):
            return False
        tensors = tensors_of(args, kwargs)
        samples = batches.info_of(tensors).samples
        if not isnan(samples):
            self._add(Sizes(nan, samples), next(iter(tensors.values())), is_new_round=True)
        return not isnan(samples)

    def _add(self, sizes: Sizes, data: torch.Tensor, is_new_round: bool) -> None:
        trains = torch.is_grad_enabled()
        self._given.append(_Given(sizes, trains, trains and is_new_round and self._is_new(data)))

    def _is_new(self, data: torch.Tensor) -> bool:
        """Some optimizers, such as SAM, run forward and backward twice on one batch."""
        whole = data if data._base is None else data._base
        part = (0 if data.is_inference() else data._version, data.storage_offset(), data.size(0))
        if any(reference() is whole and seen == part for reference, seen in self._seen):
            return False
        self._seen.append((weakref.ref(whole), part))
        return True

    def sizes(self, *, generated: bool, trained: bool) -> Sizes | None:
        """None where the batch's own sizes hold."""
        info = self._info
        given = [each for each in self._given if each.trains or not trained]
        text = [each.sizes for each in given if not isnan(each.sizes.tokens)]
        if text and (isnan(info.tokens) or (generated and trained)):  # then the batch held only prompts
            total = _total(text)
            return total if generated or isnan(info.samples) else total._replace(samples=info.samples)
        if given and isnan(info.samples):
            return _total([each.sizes for each in given])
        rounds = [each.sizes for each in given if each.is_new_round]
        if len(rounds) < 2:
            return None
        total = _total(rounds)  # which is no more than the batch, if that was only cut into pieces
        is_more = float(total.samples) > info.samples if isnan(info.tokens) else total.tokens > info.tokens
        return total if is_more else None


def _total(sizes: list[Sizes]) -> Sizes:
    if len(sizes) == 1:
        return sizes[0]
    tokens, samples, real_tokens = zip(*sizes, strict=True)
    return Sizes(sum(tokens), _Sum(samples), _Sum(real_tokens))


class _Sum:
    """Of numbers that may still be on their way from the device."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __float__(self) -> float:
        return sum(map(float, self._parts))
