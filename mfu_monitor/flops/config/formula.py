"""A transformer's parameters and training FLOPs per token, from its config: 6N + 12LHQT (PaLM paper, appendix B).

A multiply-add is 2 FLOPs, and in training it happens three times: forward, and for the gradient of each operand. Each
of the N weights of the matrices that a token passes through does one multiply-add for it, which gives 6N. In each of L
layers and H heads of size Q, the token also meets T keys, at Q multiply-adds for the score and Q for the value. That
gives 6 x 2LHQT.

So N leaves out lookups, norms, biases and the experts that the token is not routed to, and has the output head even
if it is tied. Under the "masked" convention, T is the mean number of keys that the mask keeps.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from mfu_monitor.flops.config import heads, pairs, weights
from mfu_monitor.flops.config.architectures import ARCHITECTURES
from mfu_monitor.flops.config.fields import Fields
from mfu_monitor.flops.config.sources import read_config
from mfu_monitor.options import CONVENTIONS, check_choice, check_positive

_TRAINING_FLOPS = 6  # of one multiply-add

# Field -> the value that the formulas assume, and what any other value means.
_ASSUMED: Mapping[str, tuple[Any, str]] = {
    "is_encoder_decoder": (False, "an encoder-decoder model"),
    "add_cross_attention": (False, "cross-attention"),
    "text_config": (None, "a multimodal wrapper"),
    "vision_config": (None, "a multimodal wrapper"),
    "audio_config": (None, "a multimodal wrapper"),
    "per_layer_config": (None, "layers of different sizes"),
    "pruned_heads": (None, "pruned attention heads"),
    "layerdrop": (0, "layers that are skipped at random"),
    "moe_layer_freq": (1, "this spacing of expert layers"),
    "position_embedding_type": ("absolute", "relative position scores"),
}


@dataclass(frozen=True, kw_only=True)
class ConfigFlops:
    """FLOPs are for forward and backward with every weight trained, at 2 per multiply-add."""

    model_type: str
    model_class: str
    parameters: int
    active_parameters: int
    flops_per_token: float
    by_part: dict[str, float]


def config_flops(
    config: Any, seq_len: int, *, attention: str = "full", model_class: str | None = None
) -> ConfigFlops:
    """Count a transformer from its config. Raises ValueError for one that cannot be counted rightly.

    Args:
        config: A config.json or its folder, a preset, a hub name, a mapping or a transformers config.
        seq_len: Tokens in one sequence.
        attention: "full" counts every query-key pair; "masked" only those that each layer's mask keeps.
        model_class: Picks the head, as in "BertForMaskedLM". By default the config's first `architectures`
            entry, or else the language-modelling head.
    """
    check_positive("seq_len", seq_len, whole=True)
    check_choice("attention", attention, CONVENTIONS)
    if not isinstance(model_class, str | None):
        raise TypeError(f"model_class must be the name of a class, not {model_class!r}")
    seq_len = int(seq_len)  # a NumPy integer would overflow
    values = read_config(config)
    model_type = _model_type(values)
    a = ARCHITECTURES[model_type]
    c = Fields(values, a.defaults, a.spellings)
    model_class, head = heads.choose_class(a, c, model_class)
    pairs.layer_types(c)  # a layer of another kind is refused under either convention

    tally = weights.Tally(a, c)
    weights.add_embeddings(tally, a, c)
    per_pair = weights.add_attention(tally, a, c)
    counted = pairs.kept_pairs(a, c, seq_len) if attention == "masked" else c.layers * seq_len**2
    tally.multiply_adds["attention"] = Fraction(per_pair * counted, seq_len)
    weights.add_feed_forward(tally, a, c)
    heads.add_head(tally, a, c, head, seq_len)
    return ConfigFlops(
        model_type=model_type,
        model_class=model_class,
        parameters=tally.parameters,
        active_parameters=tally.parameters - tally.unrouted,
        flops_per_token=float(_TRAINING_FLOPS * sum(tally.multiply_adds.values())),
        by_part={part: float(_TRAINING_FLOPS * count) for part, count in tally.multiply_adds.items()},
    )


def _model_type(values: Mapping[str, Any]) -> str:
    given = values.get("model_type")
    known = ", ".join(sorted(ARCHITECTURES))
    if not given or not isinstance(given, str):
        raise ValueError(f"the config names no model_type; there are formulas for {known}")
    for key, (assumed, meaning) in _ASSUMED.items():
        if values.get(key) and values[key] != assumed:
            raise ValueError(f"no formula for {meaning}: this {given!r} config sets {key}")
    model_type = given.strip().lower()
    if model_type not in ARCHITECTURES:
        raise ValueError(f"no formula for model_type {given!r}; there are formulas for {known}")
    return model_type
