"""`config_flops`: by the closed formula where there is one, and otherwise from the model built on the meta device."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mfu_monitor.flops.config.closed import by_formula
from mfu_monitor.flops.config.result import ConfigFlops, NoFormulaError, Request, UncountableError
from mfu_monitor.flops.config.sources import read_config
from mfu_monitor.options import CONVENTIONS, check_choice, check_positive

_INSTEAD = "You can also build the model yourself, and count a step of it with mfu_monitor.count_flops"


def config_flops(
    config: Any,
    seq_len: int | None,
    *,
    attention: str = "full",
    model_class: str | None = None,
    decoder_seq_len: int | None = None,
    image_size: int | None = None,
    lora_rank: int | None = None,
    lora_targets: str | Sequence[str] | None = None,
) -> ConfigFlops:
    """Count a model from its config. Raises ValueError for one that cannot be counted rightly.

    Args:
        config: A config.json or its folder, a preset, a hub name, a mapping or a transformers config.
        seq_len: Tokens in one sequence, with those of its image. For a vision model, pass None.
        attention: "full" counts every query-key pair; "masked" only those that each layer's mask keeps.
        model_class: Picks the head, as in "BertForMaskedLM". By default the config's first `architectures`
            entry, or else the language-modelling head, or none if the model has no such head.
        decoder_seq_len: Tokens in the target of an encoder-decoder. By default as many as `seq_len`.
        image_size: The side of one square image, in pixels. Without it a multimodal model is counted on text
            alone, and a vision model at the size in its config.
        lora_rank: Freezes the model, and trains LoRA adapters of this rank.
        lora_targets: The layers that get adapters: their names, "all-linear" or a regular expression, as for
            peft's `target_modules`. By default those that peft chooses.
    """
    check_choice("attention", attention, CONVENTIONS)
    if not isinstance(model_class, str | None):
        raise TypeError(f"model_class must be the name of a class, not {model_class!r}")
    if lora_targets is not None and lora_rank is None:
        raise ValueError("lora_targets needs lora_rank")
    request = Request(
        seq_len=_size("seq_len", seq_len),
        attention=attention,
        model_class=model_class,
        decoder_seq_len=_size("decoder_seq_len", decoder_seq_len),
        image_size=_size("image_size", image_size),
        lora_rank=_size("lora_rank", lora_rank),
        lora_targets=_targets(lora_targets),
    )
    values = read_config(config)
    try:
        return _count(values, request)
    except UncountableError as error:
        raise ValueError(f"{error}. {_INSTEAD}") from error


def _count(values: Mapping[str, Any], request: Request) -> ConfigFlops:
    try:
        count = by_formula(values, request)  # which also finds the mistakes in a config that it knows
    except NoFormulaError as error:
        reason = str(error)
    else:
        if request.image_size or request.decoder_seq_len:
            raise ValueError(f"{count.model_class} takes neither an image nor a decoder's sequence")
        if request.lora_rank is None:
            return count
        reason = "no formula for LoRA"
    try:
        import transformers  # noqa: F401
    except ImportError:
        extra = "pip install 'mfu-monitor[transformers]'"
        raise UncountableError(f"{reason}, and to count it on the meta device needs `{extra}`") from None
    from mfu_monitor.flops.config.meta.count import on_meta_device

    return on_meta_device(values, request)


def _size(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    check_positive(name, value, whole=True)
    return int(value)  # a NumPy integer would overflow


def _targets(given: str | Sequence[str] | None) -> str | tuple[str, ...] | None:
    """Returns a tuple of names, or as a string "all-linear" or a regular expression."""
    if given is None or (isinstance(given, str) and re.search(r"[*+?|(\[\\^$]", given)):
        return given
    names = given.replace(",", " ").split() if isinstance(given, str) else list(given)
    if not names or not all(name and isinstance(name, str) for name in names):
        raise ValueError(f'lora_targets must be names of layers or "all-linear", not {given!r}')
    return "all-linear" if names == ["all-linear"] else tuple(names)
