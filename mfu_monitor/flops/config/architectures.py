"""How each model_type differs from a Llama without biases, as transformers 5 builds it.

An optional size is read only where `defaults` names it; None there means "derived from the other sizes".
Core sizes have no default on purpose: a config that lacks one is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mfu_monitor.flops.config.fields import Fields, Switch


@dataclass(frozen=True)
class Experts:
    width: str = "moe_intermediate_size"
    in_layer: Callable[[Fields, int], bool] = lambda c, i: True
    shared_width: Callable[[Fields], int] = lambda c: 0
    shared_gate: bool = False
    bias: bool = False  # of the router and the routed experts


@dataclass(frozen=True)
class Architecture:
    prefix: str  # of its class names
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    encoder: bool = False
    causal_switch: Switch = False  # what makes an encoder causal
    has_two_sided_mask: bool = False  # for a decoder's use_bidirectional_attention
    gated: bool = True
    qkv_bias: Switch = False
    out_bias: Switch = False
    mlp_bias: Switch = False
    lm_head_bias: Switch = False
    second_lm_head_bias: bool = False  # which only tying merges with the first
    transform_bias: Switch = True  # of the dense layer in an encoder's head
    norm_weight: Switch = True
    norm_bias: Switch = False
    norms: Callable[[Fields], int] = lambda c: 2 * c.layers + 1  # those of the model's width
    qk_norm: Switch = False
    qk_norm_over: Literal["head", "all heads"] = "head"
    kv_heads: Callable[[Fields], int | None] = lambda c: c.optional_size("num_key_value_heads")
    latent: bool = False
    sinks: bool = False
    extra_positions: int = 0
    windowed: Callable[[Fields, int], bool] = lambda c, i: False  # for a config without layer_types
    window_switch: Switch = True
    experts: Experts | None = None

    def but(self, prefix: str, defaults: Mapping[str, Any] | None = None, **changes: Any) -> Architecture:
        return replace(self, prefix=prefix, defaults={**self.defaults, **(defaults or {})}, **changes)


def _biases(attention: Switch, mlp: Switch = False) -> dict[str, Any]:
    return {"qkv_bias": attention, "out_bias": attention, "mlp_bias": mlp}


def _has_window(c: Fields, layer: int) -> bool:
    return c.get("sliding_window") is not None


def _qwen_window(c: Fields, layer: int) -> bool:
    return _has_window(c, layer) and layer >= c.size("max_window_layers", least=0)


def _smollm_window(c: Fields, layer: int) -> bool:
    rope = c.items("no_rope_layers", int, length=c.layers)  # despite its name, 1 marks a layer with RoPE
    has_rope = rope[layer] if rope else (layer + 1) % c.size("no_rope_layer_interval")
    return _has_window(c, layer) and not has_rope


def _qwen_sparse(c: Fields, layer: int) -> bool:
    dense = c.items("mlp_only_layers", int) or ()
    return layer not in dense and (layer + 1) % c.size("decoder_sparse_step") == 0


def _falcon_kv_heads(c: Fields) -> int | None:
    if c.on("new_decoder_architecture"):
        return c.optional_size("num_kv_heads")
    return 1 if c.on("multi_query") else None


def _falcon_norms(c: Fields) -> int:
    parallel = c.optional_size("num_ln_in_parallel_attn") or (2 if c.on("new_decoder_architecture") else 1)
    return c.layers * (parallel if c.on("parallel_attn") else 2) + 1


def _opt_norms(c: Fields) -> int:
    has_final_norm = c.on("do_layer_norm_before") and not c.on("_remove_final_layer_norm")
    return 2 * c.layers + 1 if has_final_norm else 2 * c.layers


_TIED = {"tie_word_embeddings": True}
_GPT_NAMES = {
    "hidden_size": ("n_embd", "hidden_size"),
    "num_hidden_layers": ("n_layer", "num_hidden_layers"),
    "num_attention_heads": ("n_head", "num_attention_heads"),
    "max_position_embeddings": ("n_positions", "max_position_embeddings"),
    "intermediate_size": ("n_inner",),
}
_BLOOM_WIDTH = {"hidden_size": ("hidden_size", "n_embed")}
_EXPERT_NAMES = {"num_experts": ("num_experts", "num_local_experts")}
_QWEN_WINDOW = {"sliding_window": 4096, "max_window_layers": 28, "layer_types": None}

_CLASSIC = Architecture("", gated=False, norm_bias=True, **_biases(True, True))
_MODERN = Architecture("", {"num_key_value_heads": None, "head_dim": None})
_LLAMA = _MODERN.but("Llama", **_biases("attention_bias", "mlp_bias"))
_OLMO2 = _MODERN.but("Olmo2", qk_norm=True, qk_norm_over="all heads", **_biases("attention_bias"))
_QWEN2 = _MODERN.but(
    "Qwen2",
    {"num_key_value_heads": 32, **_QWEN_WINDOW},
    qkv_bias=True,
    windowed=_qwen_window,
    window_switch="use_sliding_window",
)
_GEMMA = _MODERN.but(
    "Gemma", {"num_key_value_heads": 16, "head_dim": 256, **_TIED}, **_biases("attention_bias")
)
_GEMMA2 = _GEMMA.but(
    "Gemma2",
    {"num_key_value_heads": 4, "sliding_window": 4096, "layer_types": None},
    norms=lambda c: 4 * c.layers + 1,
    windowed=lambda c, i: i % 2 == 0,
)
_DEEPSEEK = Architecture(
    "",
    {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    | {"v_head_dim": 128},
    {"num_experts": ("n_routed_experts", "num_experts", "num_local_experts")},
    latent=True,
    experts=Experts(
        in_layer=lambda c, i: i >= c.size("first_k_dense_replace", least=0),
        shared_width=lambda c: c.size("moe_intermediate_size") * c.size("n_shared_experts", least=0),
    ),
    **_biases("attention_bias"),
)
_BERT = _CLASSIC.but(
    "Bert",
    {"max_position_embeddings": 512, "type_vocab_size": 2, **_TIED},
    encoder=True,
    causal_switch="is_decoder",
    lm_head_bias=True,
    second_lm_head_bias=True,
)

ARCHITECTURES: Mapping[str, Architecture] = {
    "gpt2": _CLASSIC.but(
        "GPT2", {"max_position_embeddings": 1024, "intermediate_size": None, **_TIED}, spellings=_GPT_NAMES
    ),
    "gpt_neox": _CLASSIC.but("GPTNeoX", {"attention_bias": True}, **_biases("attention_bias", True)),
    "gptj": _CLASSIC.but(
        "GPTJ",
        {"intermediate_size": None},
        spellings=_GPT_NAMES,
        norms=lambda c: c.layers + 1,
        lm_head_bias=True,
        **_biases(False, True),
    ),
    "opt": _CLASSIC.but(
        "OPT",
        {"max_position_embeddings": 2048, "embedding_size": None, **_TIED}
        | dict.fromkeys(["enable_bias", "do_layer_norm_before", "layer_norm_elementwise_affine"], True),
        spellings={"intermediate_size": ("ffn_dim",), "embedding_size": ("word_embed_proj_dim",)},
        norm_weight="layer_norm_elementwise_affine",
        norm_bias="layer_norm_elementwise_affine",
        norms=_opt_norms,
        extra_positions=2,
        **_biases("enable_bias", "enable_bias"),
    ),
    "bloom": _CLASSIC.but(
        "Bloom",
        {"intermediate_size": None, **_TIED},
        spellings=_GPT_NAMES | _BLOOM_WIDTH | {"intermediate_size": ("",)},  # always four times the width
        norms=lambda c: 2 * c.layers + 2,
    ),
    "falcon": _CLASSIC.but(
        "Falcon",
        dict.fromkeys(["intermediate_size", "num_kv_heads", "num_ln_in_parallel_attn"])
        | {"multi_query": True, "parallel_attn": True, **_TIED},
        spellings=_BLOOM_WIDTH | {"intermediate_size": ("ffn_hidden_size",)},
        norms=_falcon_norms,
        kv_heads=_falcon_kv_heads,
        **_biases("bias", "bias"),
    ),
    "phi": _CLASSIC.but(
        "Phi", _MODERN.defaults, norms=lambda c: c.layers + 1, qk_norm="qk_layernorm", lm_head_bias=True
    ),
    "starcoder2": _CLASSIC.but(
        "Starcoder2",
        {"num_key_value_heads": 2, "head_dim": None, "use_bias": True, **_TIED},
        windowed=_has_window,
        **_biases("use_bias", "use_bias"),
    ),
    "phi3": _MODERN.but("Phi3", windowed=_has_window),
    "llama": _LLAMA,
    "granite": _LLAMA.but("Granite"),
    "smollm3": _LLAMA.but(
        "SmolLM3",
        {"num_key_value_heads": 4, "no_rope_layer_interval": 4, "layer_types": None, **_TIED},
        windowed=_smollm_window,
        window_switch="use_sliding_window",
    ),
    "mistral": _MODERN.but(
        "Mistral", {"num_key_value_heads": 8, "sliding_window": 4096}, windowed=_has_window
    ),
    "mixtral": _MODERN.but(
        "Mixtral",
        {"num_key_value_heads": 8},
        spellings={"num_experts": ("num_local_experts", "num_experts")},
        windowed=_has_window,
        experts=Experts("intermediate_size"),
    ),
    "qwen2": _QWEN2,
    "qwen3": _QWEN2.but("Qwen3", {"head_dim": 128}, qk_norm=True, **_biases("attention_bias")),
    "qwen2_moe": _QWEN2.but(
        "Qwen2Moe",
        {"num_key_value_heads": 16, "qkv_bias": True, "decoder_sparse_step": 1},
        qkv_bias="qkv_bias",
        windowed=lambda c, i: i % 2 == 0 and i < c.size("max_window_layers", least=0),
        experts=Experts(
            in_layer=_qwen_sparse,
            shared_width=lambda c: c.size("shared_expert_intermediate_size", least=0),
            shared_gate=True,
        ),
    ),
    "qwen3_moe": _MODERN.but(
        "Qwen3Moe",
        {"num_key_value_heads": 4, "sliding_window": 4096, "decoder_sparse_step": 1},
        spellings=_EXPERT_NAMES,
        qk_norm=True,
        windowed=_has_window,
        window_switch="use_sliding_window",
        experts=Experts(in_layer=_qwen_sparse),
        **_biases("attention_bias"),
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2.but(
        "Gemma3",
        {"sliding_window_pattern": 6},
        has_two_sided_mask=True,
        qk_norm=True,
        windowed=lambda c, i: (i + 1) % c.size("sliding_window_pattern") != 0,
    ),
    "olmo": _MODERN.but("Olmo", norm_weight=False, **_biases("attention_bias")),
    "olmo2": _OLMO2,
    "olmoe": _OLMO2.but("Olmoe", spellings=_EXPERT_NAMES, experts=Experts("intermediate_size")),
    "gpt_oss": _MODERN.but(
        "GptOss",
        {"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
        | {"sliding_window": 128, "layer_types": None},
        spellings={"num_experts": ("num_local_experts", "num_experts")},
        sinks=True,
        windowed=lambda c, i: i % 2 == 0,
        experts=Experts("intermediate_size", bias=True),
        **_biases("attention_bias"),
    ),
    "deepseek_v2": _DEEPSEEK.but(
        "DeepseekV2", {"first_k_dense_replace": 0, "n_shared_experts": 2}, mlp_bias="mlp_bias"
    ),
    "deepseek_v3": _DEEPSEEK.but("DeepseekV3", {"first_k_dense_replace": 3, "n_shared_experts": 1}),
    "bert": _BERT,
    "roberta": _BERT.but("Roberta"),
    "xlm-roberta": _BERT.but("XLMRoberta"),
    "electra": _BERT.but(
        "Electra", {"embedding_size": 128}, norms=lambda c: 2 * c.layers, second_lm_head_bias=False
    ),
    "distilbert": replace(
        _BERT,
        prefix="DistilBert",
        causal_switch=False,
        second_lm_head_bias=False,
        defaults={"max_position_embeddings": 512, **_TIED},
        spellings={
            "hidden_size": ("dim", "hidden_size"),
            "num_hidden_layers": ("n_layers", "num_hidden_layers"),
            "num_attention_heads": ("n_heads", "num_attention_heads"),
            "intermediate_size": ("hidden_dim",),
        },
    ),
    "modernbert": Architecture(
        "ModernBert",
        {"local_attention": 128, "global_attn_every_n_layers": 3, "layer_types": None}
        | {"decoder_bias": True, **_TIED},
        encoder=True,
        norm_bias="norm_bias",
        lm_head_bias="decoder_bias",
        transform_bias="classifier_bias",
        windowed=lambda c, i: i % c.size("global_attn_every_n_layers") != 0,
        **_biases("attention_bias", "mlp_bias"),
    ),
}
