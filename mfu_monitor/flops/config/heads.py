"""What a model class puts on top of the body."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction

from mfu_monitor.flops.config.architectures import Architecture
from mfu_monitor.flops.config.fields import Fields
from mfu_monitor.flops.config.weights import Tally, embedding_width

_DECODER = {
    "ForCausalLM": "vocabulary",
    "Model": "",
    "ForSequenceClassification": "scores",
    "ForTokenClassification": "labels",
    "ForQuestionAnswering": "span",
}
_ENCODER = {
    "ForMaskedLM": "transform vocabulary",
    "Model": "",
    "ForSequenceClassification": "pooler class",
    "ForTokenClassification": "labels",
    "ForQuestionAnswering": "span",
}
_ROBERTA = _ENCODER | {"Model": "pooler", "ForCausalLM": "transform vocabulary"}

# Class name after the architecture's prefix -> its layers. The first is the default.
_HEADS: Mapping[str, Mapping[str, str]] = {
    "GPT2": {"LMHeadModel": "vocabulary"} | _DECODER,
    "Gemma3": {"ForCausalLM": "vocabulary", "TextModel": "", "TextForSequenceClassification": "scores"},
    "Bert": _ENCODER
    | {
        "Model": "pooler",
        "LMHeadModel": "transform vocabulary",
        "ForPreTraining": "transform vocabulary pooler next_sentence",
        "ForNextSentencePrediction": "pooler next_sentence",
    },
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "Electra": _ENCODER | {"ForCausalLM": "transform vocabulary", "ForPreTraining": "discriminator"},
    "ModernBert": _ENCODER
    | {
        "ForSequenceClassification": "pooled_transform class",
        "ForTokenClassification": "transform labels",
        "ForQuestionAnswering": "transform span",
    },
}


def choose_class(a: Architecture, c: Fields, model_class: str | None) -> tuple[str, list[str]]:
    """The class's name as transformers spells it, and the layers of its head."""
    heads = _HEADS.get(a.prefix, _ENCODER if a.encoder else _DECODER)
    classes = {a.prefix + suffix: layers.split() for suffix, layers in heads.items()}
    if model_class is None:
        model_class = (c.items("architectures", str) or list(classes))[0]
    for name, layers in classes.items():
        if name.lower() == model_class.strip().lower():
            return name, layers
    raise ValueError(f"no formula for the model class {model_class!r}; this config fits {', '.join(classes)}")


def add_head(tally: Tally, a: Architecture, c: Fields, layers: list[str], seq_len: int) -> None:
    narrow, once = embedding_width(c), Fraction(1, seq_len)
    width = c.width if a.encoder else narrow
    for layer in layers:
        match layer:
            case "vocabulary":
                _add_vocabulary(tally, a, c)
            case "transform" | "pooled_transform":
                bias = a.prefix != "ModernBert" or c.on("classifier_bias")
                tally.linear("head", width, narrow, bias, uses=1 if layer == "transform" else once)
                tally.norm(narrow)
            case "pooler":
                tally.linear("head", width, width, True, uses=once)
            case "class" | "next_sentence":
                tally.linear("head", width, _labels(c) if layer == "class" else 2, True, uses=once)
            case "scores":  # a decoder scores every position, then keeps the last
                tally.linear("head", width, _labels(c), False)
            case "labels" | "span":
                tally.linear("head", width, _labels(c) if layer == "labels" else 2, True)
            case "discriminator":
                tally.linear("head", width, width, True)
                tally.linear("head", width, 1, True)


def _add_vocabulary(tally: Tally, a: Architecture, c: Fields) -> None:
    if c.on("sparse_prediction"):
        raise ValueError("with sparse_prediction the head's FLOPs depend on each batch's labels")
    width, vocabulary = embedding_width(c), c.size("vocab_size")
    tally.linear("head", width, vocabulary, c.on(a.lm_head_bias))
    if c.on("tie_word_embeddings"):
        tally.parameters -= width * vocabulary
    elif a.prefix in ("Bert", "Roberta", "XLMRoberta"):
        tally.parameters += vocabulary  # these keep a second bias, which only tying merges with the first


def _labels(c: Fields) -> int:
    if c.get("num_labels") is not None:
        return c.size("num_labels")
    names = c.get("id2label")
    if names is not None and not (isinstance(names, Mapping) and names):
        raise ValueError("the config's id2label must map each label's number to its name")
    return len(names) if names else 2
