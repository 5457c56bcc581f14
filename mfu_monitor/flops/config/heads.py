"""The layers that a model class, such as BertForMaskedLM, puts on top of the body."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Flag, auto
from fractions import Fraction

from mfu_monitor.flops.config.architectures import Architecture
from mfu_monitor.flops.config.fields import Fields, named_class
from mfu_monitor.flops.config.result import NoFormulaError, UncountableError
from mfu_monitor.flops.config.weights import Tally, embedding_width


class Head(Flag):
    NONE = 0
    VOCABULARY = auto()
    TRANSFORM = auto()  # a dense layer and a norm
    POOLED_TRANSFORM = auto()  # the same, once a sequence
    POOLER = auto()
    CLASS = auto()
    NEXT_SENTENCE = auto()
    SCORES = auto()  # a decoder's classifier scores every position, then keeps the last
    LABELS = auto()
    SPAN = auto()
    DISCRIMINATOR = auto()


_ENCODER_LM = Head.TRANSFORM | Head.VOCABULARY
_ANY = {"Model": Head.NONE, "ForSequenceClassification": Head.SCORES}
_ANY |= {"ForTokenClassification": Head.LABELS, "ForQuestionAnswering": Head.SPAN}
_DECODER = {"ForCausalLM": Head.VOCABULARY} | _ANY
_ENCODER = {"ForMaskedLM": _ENCODER_LM} | _ANY | {"ForSequenceClassification": Head.POOLER | Head.CLASS}
_ROBERTA = _ENCODER | {"Model": Head.POOLER, "ForCausalLM": _ENCODER_LM}

# Class name after the architecture's prefix -> its layers. The first is the default.
_HEADS: Mapping[str, Mapping[str, Head]] = {
    "GPT2": {"LMHeadModel": Head.VOCABULARY} | _DECODER,
    "Gemma3": {
        "ForCausalLM": Head.VOCABULARY,
        "TextModel": Head.NONE,
        "TextForSequenceClassification": Head.SCORES,
    },
    "Bert": _ENCODER
    | {
        "Model": Head.POOLER,
        "LMHeadModel": _ENCODER_LM,
        "ForPreTraining": _ENCODER_LM | Head.POOLER | Head.NEXT_SENTENCE,
        "ForNextSentencePrediction": Head.POOLER | Head.NEXT_SENTENCE,
    },
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "Electra": _ENCODER | {"ForCausalLM": _ENCODER_LM, "ForPreTraining": Head.DISCRIMINATOR},
    "ModernBert": _ENCODER
    | {
        "ForSequenceClassification": Head.POOLED_TRANSFORM | Head.CLASS,
        "ForTokenClassification": Head.TRANSFORM | Head.LABELS,
        "ForQuestionAnswering": Head.TRANSFORM | Head.SPAN,
    },
}


def classes(a: Architecture) -> dict[str, Head]:
    heads = _HEADS.get(a.prefix, _ENCODER if a.encoder else _DECODER)
    return {a.prefix + suffix: head for suffix, head in heads.items()}


def choose_class(a: Architecture, c: Fields, model_class: str | None) -> tuple[str, Head]:
    """Returns the class's name as transformers spells it, and its head."""
    known = classes(a)
    if model_class is None:
        model_class = named_class(c.values) or next(iter(known))
    for name, head in known.items():
        if name.lower() == model_class.strip().lower():
            return name, head
    raise NoFormulaError(
        f"no formula for the model class {model_class!r}; this config fits {', '.join(known)}"
    )


def add_head(tally: Tally, a: Architecture, c: Fields, head: Head, seq_len: int) -> None:
    narrow = embedding_width(c)
    width = c.width if a.encoder else narrow
    once = Fraction(1, seq_len)  # a layer that runs once a sequence is spread over its tokens
    if head & (Head.TRANSFORM | Head.POOLED_TRANSFORM):
        uses = 1 if Head.TRANSFORM in head else once
        tally.linear("head", width, narrow, c.on(a.transform_bias), uses=uses)
        tally.norm(narrow)
    if Head.VOCABULARY in head:
        _add_vocabulary(tally, a, c)
    if Head.POOLER in head:
        tally.linear("head", width, width, True, uses=once)
    if head & (Head.CLASS | Head.NEXT_SENTENCE):
        tally.linear("head", width, _labels(c) if Head.CLASS in head else 2, True, uses=once)
    if head & (Head.SCORES | Head.LABELS):
        tally.linear("head", width, _labels(c), bias=Head.LABELS in head)
    if Head.SPAN in head:
        tally.linear("head", width, 2, True)
    if Head.DISCRIMINATOR in head:
        tally.linear("head", width, width, True)
        tally.linear("head", width, 1, True)


def _add_vocabulary(tally: Tally, a: Architecture, c: Fields) -> None:
    if c.on("sparse_prediction"):
        raise UncountableError("with sparse_prediction the head's FLOPs depend on each batch's labels")
    width, vocabulary = embedding_width(c), c.size("vocab_size")
    tally.linear("head", width, vocabulary, c.on(a.lm_head_bias))
    if c.on("tie_word_embeddings"):
        tally.parameters -= width * vocabulary
    elif a.second_lm_head_bias:
        tally.parameters += vocabulary


def _labels(c: Fields) -> int:
    if c.get("num_labels") is not None:
        return c.size("num_labels")
    names = c.get("id2label")
    if names is not None and not (isinstance(names, Mapping) and names):
        raise ValueError("the config's id2label must map each label's number to its name")
    return len(names) if names else 2
