"""The tokens and samples that the model was really given, for a batch that does not tell them or tells too few.

A GRPO batch holds prompts as text, and the tokens are made inside the step. A loop like nanoGPT's fetches more
micro-batches inside it. Tokens show as lookups in the model's table of token embeddings, and the call of the outermost
module, which is still on the call stack then, has the padding mask and the documents' positions. Data that passes
through the model several times, as with SAM, counts once.
"""

from __future__ import annotations

import re
import weakref
from math import isnan, nan
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.batches import BatchInfo
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat import call_stack
from mfu_monitor.torch_compat.dispatch import quietly
from mfu_monitor.torch_compat.internals import version_of

_OTHER_TABLES = re.compile(r"pos|wpe|type|segment|time|bias|rel|class|label|y_emb")


def token_tables(model: nn.Module) -> set[torch.Size]:
    """Returns the shapes of the token embeddings. A reference model's have them too, as do gathered shards."""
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


class _Pass(NamedTuple):
    """A forward pass over data that is new in this batch."""

    sizes: Sizes
    rows: int
    trains: bool
    is_micro_batch: bool  # it may be one, as the batch's first pass or the first after a backward pass


class Inputs:
    def __init__(self, model: nn.Module) -> None:
        self.counts_every_pass = False  # where a batch is only what its first pass was given
        self._model_ids = id(model), id(getattr(model, "_orig_mod", model))
        trained = next((weight for weight in model.parameters() if weight.requires_grad), None)
        self._weight = (lambda: None) if trained is None else weakref.ref(trained)
        self._weight_version = -1
        self.begin(batches.info_of(None))

    def begin(self, info: BatchInfo) -> None:
        self.read_values = False
        self.knows_nothing = isnan(info.samples)  # and has not looked yet
        self._info = info
        self._passes: list[_Pass] = []
        self._seen = batches.SeenRows()

    def see_ids(self, ids: torch.Tensor, is_new_round: bool, *, generated: bool) -> None:
        """A pass over these tokens has begun. It is not one of decoding."""
        if self._info.is_not_text:
            return
        if is_new_round and torch.is_grad_enabled() and (self._is_accumulating() or generated):
            self._seen.clear()  # PPO, too, trains on a rollout several times
        is_another = self.counts_every_pass and any(each.trains for each in self._passes)
        if (is_another or isnan(self._info.tokens)) and self._see_calls_with(ids, is_new_round):
            return
        if ids.shape[1] > 1:  # or they are class labels
            self._add(Sizes(ids.numel(), len(ids)), ids, is_new_round)

    def _is_accumulating(self) -> bool:
        """Then the same tokens count again. SAM, which also takes them twice, moves the weights in between."""
        weight, before = self._weight(), self._weight_version
        self._weight_version = -1 if weight is None else version_of(weight)
        return before == self._weight_version != -1

    def _see_calls_with(self, ids: torch.Tensor, is_new_round: bool) -> bool:
        """Returns whether a running module's arguments account for these tokens."""
        for _, args, kwargs in call_stack.module_calls():
            info, arrays = batches.inspect(tensors_of(args, kwargs))
            if info.first_tokens is None or len(info.token_shapes) > 1:
                continue
            given = arrays[info.first_tokens]
            if self._has_seen(given):  # so these are a decoder's, which a batch's tokens leave out too
                return True
            if given.shape == ids.shape and ids.shape[1] > 1:
                self.read_values |= info.has_values_to_count
                sizes = Sizes(info.tokens, *quietly(batches.count_values, info, arrays))
                self._add(sizes, given, is_new_round)
                return True
        return False

    def see_first_product(self) -> None:
        """Takes the samples from the running modules' arguments, for a model that has taken no tokens."""
        self.knows_nothing = False
        for module, args, kwargs in call_stack.module_calls():
            if self.see_call(module, args, kwargs):
                return

    def see_call(self, module: nn.Module | None, args: Any, kwargs: Any) -> bool:
        """Returns whether this call tells its samples."""
        # Several calls of the model's parts, as by a GAN, say nothing of how many batches there were.
        if id(module) not in self._model_ids and (self._passes or not isnan(self._info.samples)):
            return False
        tensors = tensors_of(args, kwargs)
        info = batches.info_of(tensors)
        if isnan(info.samples):
            return False
        data = max(tensors.values(), key=torch.Tensor.numel)
        # Neither a generator's noise nor an adversary's attempt is another micro-batch.
        is_like_the_batch = info.elements == self._info.elements and not data.requires_grad
        self._add(Sizes(nan, info.samples), data, is_like_the_batch)
        return True

    def _add(self, sizes: Sizes, data: torch.Tensor, is_micro_batch: bool) -> None:
        self.knows_nothing = False
        if not self._has_seen(data):
            trains = torch.is_grad_enabled()
            self._seen.add(data, trains)
            self._passes.append(
                _Pass(sizes, data.size(0) if data.ndim else 1, trains, trains and is_micro_batch)
            )

    def _has_seen(self, data: torch.Tensor) -> bool:
        """A teacher's pass does not use up the student's data."""
        return self._seen.has(data, torch.is_grad_enabled())

    def sizes(self, *, generated: float, trained: bool) -> Sizes | None:
        """Returns what the model was given, or None where the batch's own sizes hold. `generated` counts sequences."""
        info = self._info
        training = [each for each in self._passes if each.trains and trained]
        passes = training or (_last(self._passes, generated) if generated else self._passes)
        given = [each.sizes for each in passes]
        text = [sizes for sizes in given if not isnan(sizes.tokens)]
        if text and self.counts_every_pass and training and (total := _total(text)).tokens != info.tokens:
            return total
        if text and (isnan(info.tokens) or (generated and training)):  # then the batch held only prompts
            total = _total(text)
            return total if generated or isnan(info.samples) else total._replace(samples=info.samples)
        if given and isnan(info.samples):
            return _total(given)
        micro_batches = [each.sizes for each in training if each.is_micro_batch]
        if len(micro_batches) < 2:
            return None
        total = _total(micro_batches)  # which is no more than the batch, if that was only cut into pieces
        is_more = total.samples > info.samples if isnan(info.tokens) else total.tokens > info.tokens
        return total if is_more else None


def _last(passes: list[_Pass], sequences: float) -> list[_Pass]:
    """The latest passes that cover so many sequences. An evaluation takes each as a prompt, and again to score it."""
    kept: list[_Pass] = []
    for each in reversed(passes):
        if sequences > 0:
            kept.append(each)
            sequences -= each.rows
    return kept


def _total(sizes: list[Sizes]) -> Sizes:
    return Sizes(*map(_sum, zip(*sizes, strict=True)))


def _sum(parts: tuple[Any, ...]) -> Any:
    return _Sum(parts) if any(isinstance(part, torch.Tensor) for part in parts) else sum(parts)


class _Sum:
    """A sum of numbers that may still be on their way from the device."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._parts = parts

    def __float__(self) -> float:
        return sum(map(float, self._parts))
