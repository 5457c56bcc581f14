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
from fractions import Fraction
from typing import Any

from mfu_monitor.flops.config import heads, pairs, weights
from mfu_monitor.flops.config.architectures import ARCHITECTURES
from mfu_monitor.flops.config.fields import Fields, named_class
from mfu_monitor.flops.config.result import (
    FORMULA,
    ConfigFlops,
    NoFormulaError,
    Request,
    UncountableError,
    counted_as,
)

_TRAINING_FLOPS = 6  # of one multiply-add

# Fields that add something to the model that the formulas lack.
_BEYOND = ["text_config", "vision_config", "audio_config", "is_encoder_decoder", "add_cross_attention"]
_BEYOND += ["per_layer_config", "layerdrop"]
# Field -> the only value that transformers builds for these models, and what any other value means.
_IGNORED: Mapping[str, tuple[Any, str]] = {
    "pruned_heads": (None, "pruned attention heads"),
    "moe_layer_freq": (1, "this spacing of expert layers"),
    "position_embedding_type": ("absolute", "relative position scores"),
}


def by_formula(values: Mapping[str, Any], request: Request) -> ConfigFlops:
    model_type = _model_type(values, request.model_class)
    a = ARCHITECTURES[model_type]
    c = Fields(values, a.defaults, a.spellings)
    model_class, head = heads.choose_class(a, c, request.model_class)
    pairs.layer_types(c)  # a layer of another kind is refused under either convention
    seq_len = request.tokens()

    tally = weights.Tally(a, c)
    weights.add_embeddings(tally, a, c)
    per_pair = weights.add_attention(tally, a, c)
    counted = pairs.kept_pairs(a, c, seq_len) if request.attention == "masked" else c.layers * seq_len**2
    tally.multiply_adds["attention"] = Fraction(per_pair * counted, seq_len)
    weights.add_feed_forward(tally, a, c)
    heads.add_head(tally, a, c, head, seq_len)
    per_token = _TRAINING_FLOPS * sum(tally.multiply_adds.values())
    return ConfigFlops(
        model_type=model_type,
        model_class=model_class,
        parameters=tally.parameters,
        active_parameters=tally.parameters - tally.unrouted,
        trainable_parameters=tally.parameters,
        flops_per_token=float(per_token),
        flops_per_sample=float(per_token * seq_len),
        by_part={part: float(_TRAINING_FLOPS * count) for part, count in tally.multiply_adds.items()},
        method=FORMULA,
        unit="token",
        seq_len=seq_len,
        notes=counted_as(values.get("model_type"), model_type, model_class),
    )


def _model_type(values: Mapping[str, Any], model_class: str | None) -> str:
    """The config's own if there is a formula for it, or else that of the class which it names."""
    given = values.get("model_type")
    model_type = given.strip().lower() if isinstance(given, str) else ""
    if model_type not in ARCHITECTURES:
        named = (model_class or named_class(values) or "").strip().lower()
        owners = (kind for kind, a in ARCHITECTURES.items() if named in map(str.lower, heads.classes(a)))
        model_type = next(owners, "")
        if not model_type and not named and not (given and isinstance(given, str)):
            raise UncountableError("the config names no model_type")
        if not model_type:
            raise NoFormulaError(f"no formula for model_type {given!r}")
    for key in _BEYOND:
        if values.get(key):
            raise NoFormulaError(f"no formula for a {given!r} config that sets {key}")
    for key, (assumed, meaning) in _IGNORED.items():
        if values.get(key) and values[key] != assumed:
            raise UncountableError(f"no formula for {meaning}: this {given!r} config sets {key}")
    return model_type
