"""Hears of the calls of `generate()`: Hugging Face's, and that of any class among the model's parts."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.torch_compat.patching import Patches, untraced


class Made(NamedTuple):
    sequences: int
    tokens: int  # that were added to each


def follow_generate(
    model: nn.Module,
    patches: Patches,
    *,
    begin: Callable[[nn.Module], None],
    end: Callable[[Made | None], None],
    around_own: Callable[[bool], None],
) -> None:
    """Hugging Face's calls go to `begin` and `end`. Another class's `generate` may do anything, so `around_own`
    only hears that it starts or stops, and its passes must show that it decodes."""
    calls = _Calls()
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if mixin is not None:
        ending = torch.compiler.disable(lambda *call: end(_made(*call)))
        patches.around(mixin, "generate", partial(calls.run, torch.compiler.disable(begin), ending))
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        method = vars(kind).get("generate")
        is_theirs = kind.__module__.startswith(("transformers.", "peft."))
        if inspect.isfunction(method) and not (
            is_theirs or inspect.isgeneratorfunction(inspect.unwrap(method))
        ):
            start, stop = (torch.compiler.disable(lambda *_, on=on: around_own(on)) for on in (True, False))
            patches.around(kind, "generate", partial(_Calls().run, start, stop))


class _Calls:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._is_running = False  # an assistant model's calls are a part of the outer one

    @untraced
    def run(self, begin: Any, end: Any, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or threading.get_ident() != self._thread:
            return original(model, *args, **kwargs)
        result = None
        try:
            self._is_running = True
            begin(model)
            result = original(model, *args, **kwargs)
            return result
        finally:
            self._is_running = False
            end(model, args, kwargs, result)


def _made(model: Any, args: Any, kwargs: Any, result: Any) -> Made | None:
    with ignored():
        sequences, length = getattr(result, "sequences", result).shape
        prompt = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
        if model.config.is_encoder_decoder:
            prompt = kwargs.get("decoder_input_ids")
        if prompt is not None:
            return Made(sequences, length - prompt.shape[1])
        # The result begins with a start token, unless the prompt was given as embeddings.
        has_start = model.config.is_encoder_decoder or kwargs.get("inputs_embeds") is None
        return Made(sequences, length - 1 if has_start else length)
    return None
