"""Config formulas against real transformers models, published figures and sums done by hand."""

import json
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import config_flops
from mfu_monitor.flops.config.architectures import ARCHITECTURES
from tests.support.helpers import ROOT, cli, python

T = 9
CORE = {"vocab_size": 53, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
MLP = CORE | {"intermediate_size": 40}
GROUPED = MLP | {"num_key_value_heads": 2}
LLAMA = GROUPED | {"model_type": "llama"}
MOE = GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSEEK = MLP | {"num_key_value_heads": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK |= {"moe_intermediate_size": 24, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 14}
BIASED = {"attention_bias": True, "mlp_bias": True, "head_dim": 12}
WINDOW = {"sliding_window": 4}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
MIXED = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}

# model_type -> the sizes it must be given, then variations on them.
MODELS = {
    "gpt2": (CORE, {"n_inner": 40}),
    "gpt_neox": (MLP, {"attention_bias": False}),
    "gptj": (CORE | {"rotary_dim": 4}, {"n_inner": 40}),
    "opt": (
        CORE | {"ffn_dim": 40},
        {"word_embed_proj_dim": 16, "do_layer_norm_before": False},
        {"enable_bias": False, "layer_norm_elementwise_affine": False},
    ),
    "bloom": (CORE, {"n_inner": 40}),
    "falcon": (
        CORE,
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        {"multi_query": False, "parallel_attn": False, "bias": True, "ffn_hidden_size": 40},
    ),
    "phi": (GROUPED, {"qk_layernorm": True}),
    "phi3": (GROUPED, WINDOW | BIASED),
    "llama": (GROUPED, BIASED | WINDOW),
    "mistral": (GROUPED, WINDOW | BIASED),
    "mixtral": (MOE, WINDOW),
    "qwen2": (GROUPED, QWEN_WINDOW, QWEN_WINDOW | MIXED, QWEN_WINDOW | {"use_sliding_window": False}),
    "qwen3": (GROUPED, QWEN_WINDOW | BIASED),
    "qwen2_moe": (
        MOE | {"shared_expert_intermediate_size": 20},
        QWEN_WINDOW | {"decoder_sparse_step": 2, "qkv_bias": False},
    ),
    "qwen3_moe": (MOE, QWEN_WINDOW | BIASED | {"mlp_only_layers": [1]}),
    "gemma": (GROUPED, BIASED),
    "gemma2": (GROUPED, WINDOW | BIASED),
    "gemma3_text": (
        GROUPED,
        WINDOW | {"sliding_window_pattern": 2},
        {"sliding_window": 5, "use_bidirectional_attention": True} | MIXED,
    ),
    "olmo": (GROUPED, BIASED),
    "olmo2": (GROUPED, BIASED),
    "olmoe": (MOE, {"attention_bias": True}),
    "granite": (GROUPED, BIASED),
    "starcoder2": (GROUPED, WINDOW | {"use_bias": False}),
    "smollm3": (GROUPED, QWEN_WINDOW | BIASED | {"no_rope_layer_interval": 2}),
    "gpt_oss": (
        GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
        WINDOW | {"attention_bias": False},
    ),
    "deepseek_v2": (DEEPSEEK | LATENT, {"q_lora_rank": None, "attention_bias": True, "mlp_bias": True}),
    "deepseek_v3": (
        DEEPSEEK | LATENT,
        {"q_lora_rank": 12, "first_k_dense_replace": 1, "attention_bias": True},
    ),
    "bert": (MLP, {"is_decoder": True}),
    "roberta": (MLP, {"type_vocab_size": 1}),
    "xlm-roberta": (MLP, {"max_position_embeddings": 20}),
    "distilbert": (CORE | {"hidden_dim": 40}, {"sinusoidal_pos_embds": True}),
    "modernbert": (MLP, {"local_attention": 5, "norm_bias": True, "classifier_bias": True, "mlp_bias": True}),
    "electra": (MLP, {"embedding_size": 32}),
}
CASES = [
    pytest.param({"model_type": name} | base | change, id=f"{name}-{index}")
    for name, (base, *changes) in MODELS.items()
    for index, change in enumerate(changes)
]


def build(values, model_class=None):
    config = transformers.AutoConfig.for_model(**values, pad_token_id=0)
    config._attn_implementation = config._experts_implementation = "eager"
    if model_class:
        return getattr(transformers, model_class)(config)
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    auto = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    model.tie_weights()  # which an early transformers 5 leaves out on the meta device
    return model


def parameters(model):
    return sum(p.numel() for p in model.parameters())


def run(model):
    """Training FLOPs per token by torch's own counter, and the attention weights."""
    with FlopCounterMode(display=False) as counter:
        output = model.eval()(torch.randint(1, 53, (1, T)), output_attentions=True)
        ends = [value for key, value in output.items() if key.endswith(("logits", "state", "pooler_output"))]
        sum(end.sum() for end in ends).backward()
    # Rotary angles are an outer product, which some versions of transformers write as a matmul.
    counts = counter.get_flop_counts()
    angles = sum(sum(ops.values()) for name, ops in counts.items() if name.endswith("rotary_emb"))
    return (counter.get_total_flops() - angles) / T, output.attentions


def test_every_architecture_is_checked():
    assert set(MODELS) == set(ARCHITECTURES)


@pytest.mark.parametrize("values", CASES)
def test_matches_the_real_model(values):
    model = build(values)
    flops, weights = run(model)
    kept_share = sum((layer > 0).sum().item() for layer in weights) / sum(layer.numel() for layer in weights)
    saved = json.loads(model.config.to_json_string())
    window, reloaded = (
        getattr(c, "sliding_window", 0) for c in (model.config, model.config.from_dict(dict(saved)))
    )
    # Older transformers halve a two-sided window at each load, so what they save is another model.
    for config in (values, model.config, *[saved] * (window == reloaded)):
        full, masked = config_flops(config, T), config_flops(config, T, attention="masked")
        assert full.parameters == parameters(model)
        assert full.flops_per_token == pytest.approx(flops, rel=1e-9)
        assert masked.by_part["attention"] == pytest.approx(full.by_part["attention"] * kept_share)


@pytest.mark.parametrize("name", MODELS)
def test_absent_fields_default_as_in_transformers(name):
    optional = {"num_key_value_heads", *LATENT}
    values = {key: value for key, value in MODELS[name][0].items() if key not in optional}
    values |= {"model_type": name, "hidden_size": 256, "num_attention_heads": 32, "num_hidden_layers": 7}
    with torch.device("meta"):
        model = build(values)
    count = config_flops(values, 5000, attention="masked")
    assert count.parameters == parameters(model)
    assert count == config_flops(model.config, 5000, attention="masked", model_class=type(model).__name__)


@pytest.mark.parametrize("name", ["gpt2", "gptj", "opt", "bloom", "llama", "gemma3_text", *list(MODELS)[-6:]])
def test_heads(name):
    base, change, *_ = MODELS[name]
    values = {"model_type": name} | base | (change if name == "opt" else {}) | {"num_hidden_layers": 1}
    values |= {"tie_word_embeddings": name in ("gptj", "llama")}
    module = sys.modules[type(build(values)).__module__]
    left_out = ("PreTrainedModel", "MultipleChoice", "DoubleHeadsModel", "Layer")
    for model_class in module.__all__:
        if model_class.endswith(left_out) or (name == "gemma3_text" and "Text" not in model_class):
            continue
        values["num_labels"] = 2 if "Question" in model_class else 5
        model = build(values, model_class)
        count = config_flops(values, T, model_class=model_class)
        assert count.parameters == parameters(model), model_class
        assert count.flops_per_token == pytest.approx(run(model)[0], rel=1e-9), model_class
        assert count == config_flops(model.config.to_dict() | {"architectures": [model_class]}, T)


@given(st.integers(1, 40), st.integers(1, 50), st.booleans())
def test_masked_pairs_equal_a_brute_force_mask(length, window, causal):
    offsets = [query - key for query in range(length) for key in range(length)]
    if causal:
        config = {"model_type": "mistral"}
        kept = sum(0 <= offset < window for offset in offsets)
    else:
        config = {"model_type": "modernbert", "layer_types": ["sliding_attention"] * 3}
        kept = sum(abs(offset) <= window // 2 for offset in offsets)
    config |= GROUPED | {"sliding_window": window, "local_attention": window}
    count = config_flops(config, length, attention="masked")
    assert count.by_part["attention"] * length == pytest.approx(12 * 3 * 32 * kept)
    assert sum(count.by_part.values()) == pytest.approx(count.flops_per_token)


def test_figures_worked_by_hand():
    sizes = {"vocab_size": 10_000, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    swiglu = config_flops({"model_type": "llama", "num_attention_heads": 12} | sizes, 1024)
    assert swiglu.parameters == swiglu.active_parameters == 128_625_408
    assert swiglu.by_part["attention"] == 12 * 12 * 12 * 64 * 1024

    small = LLAMA | {"vocab_size": 1000, "hidden_size": 64}
    tied, untied = (config_flops(small | {"tie_word_embeddings": tie}, T) for tie in (True, False))
    assert tied.by_part == untied.by_part and tied.by_part["head"] == 384_000

    eight, sixteen = (config_flops(MOE | {"model_type": "mixtral", "num_experts": n}, T) for n in (8, 16))
    assert eight.by_part["experts"] == 3 * 8 * 6 * 3 * 32 * 40 / 4
    assert sixteen.by_part == eight.by_part | {"router": 3 * 6 * 32 * 16}


PUBLISHED = {
    "bert-base": pytest.approx(110e6, rel=0.005),
    "deepseek-v3": pytest.approx(671e9, rel=0.001),
    "gemma-2-9b": 9_241_705_984,
    "gpt2": pytest.approx(124e6, rel=0.005),
    "gpt2-medium": pytest.approx(350e6, rel=0.015),
    "gpt2-large": pytest.approx(774e6, rel=0.001),
    "gpt2-xl": pytest.approx(1558e6, rel=0.001),
    "llama-2-7b": 6_738_415_616,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.2-1b": 1_235_814_400,
    "mistral-7b": 7_241_732_096,
    "mixtral-8x7b": pytest.approx(46.7e9, rel=0.001),
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-30b-a3b": 30_532_122_624,
}


def test_presets_have_their_published_size_and_are_packaged():
    folder = ROOT / "mfu_monitor/flops/config/presets"  # a wheel takes all that is inside the package
    names = [path.parent.name for path in folder.glob("*/config.json")]
    assert {name: config_flops(name, 1).parameters for name in names} == PUBLISHED
    assert config_flops("Mixtral-8x7B", 1).active_parameters == pytest.approx(12.9e9, rel=0.004)
    for name in names:
        with torch.device("meta"):
            model = build(json.loads((folder / name / "config.json").read_text()))
        assert config_flops(name, 1).parameters == parameters(model), name


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "abacus"}, "'abacus'.*count_flops"),
        ({"model_type": None}, "no model_type"),
        ({"pruned_heads": {0: [1]}}, "pruned.*count_flops"),
        ({"architectures": ["LlavaLlamaForCausalLM"]}, "LlavaLlamaForCausalLM.*count_flops"),
        ({"hidden_size": None}, "no hidden_size"),
        *(({"vocab_size": bad}, "vocab_size must") for bad in (0, -1, 2.5, "53", True, float("nan"))),
        ({"num_hidden_layers": 10**12}, "limit"),
        ({"num_attention_heads": 6}, "does not divide"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"attention_bias": "false"}, "true or false"),
        ({"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "1 entries for 3 layers"),
        (MIXED, "do not follow"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gpt2", "n_embd": 64}, "disagree"),
        (MOE | {"model_type": "mixtral", "num_experts_per_tok": 5}, "only 4 experts"),
    ],
)
def test_refusals_name_the_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        config_flops(LLAMA | change, T, attention="masked")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = json.dumps(LLAMA | {"model_type": "LLaMA", "note": "café"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    for config in (tmp_path, str(tmp_path), "config.json", "."):
        assert config_flops(config, T) == config_flops(LLAMA, T)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "not valid"), (b"[]", "one JSON object"), (b"\x80\x02}", "not JSON"), (b" " * 2**21, "1 MiB")],
    ids=["empty", "list", "binary", "large"],
)
def test_files_that_are_no_config(tmp_path, data, cause):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        config_flops(tmp_path, T)


def test_hub_names(monkeypatch, tmp_path):
    def offline(*args, **kwargs):
        raise ConnectionError

    def cached(name, file, local_files_only=False):
        assert local_files_only
        return tmp_path / file if name == "owner/cached" else offline()

    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", offline)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", cached)
    assert config_flops("owner/cached", T) == config_flops(LLAMA, T)
    with pytest.raises(ValueError, match="asking the hub failed"):
        config_flops("owner/other", T)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", lambda *args, **kwargs: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: tmp_path / file)
    assert config_flops("owner/other", T) == config_flops(LLAMA, T)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ValueError, match=r"mfu-monitor\[transformers\]"):
        config_flops("owner/other", T)


GPT2_FLOPS = 6 * (12 * 12 * 768**2 + 768 * 50257) + 12 * 12 * 768 * 1024


def test_command_gives_mfu_and_time(capsys):
    def result(*flags):
        return json.loads(cli(capsys, "flops", "gpt2", "--seq-len", 1024, "--json", *flags)[1])

    rate = result("--tokens-per-s", "1e6", "--device", "NVIDIA A100-SXM4-80GB", "--device-count", 8)
    assert (rate["flops_per_token"], rate["active_parameters"]) == (GPT2_FLOPS, 124_439_808)
    assert rate["mfu"] == pytest.approx(1e6 * GPT2_FLOPS / (8 * 312e12))
    assert rate["mamfu"] == pytest.approx(rate["mfu"] * 312 / rate["mamf_tflops"])
    plan = result("--mfu", 0.5, "--tokens", "1e12", "--peak-tflops", 100, "--device-count", 4)
    assert plan["time_s"] == pytest.approx(1e12 * GPT2_FLOPS / 200e12) and "mamfu" not in plan
    assert result("--tokens-per-s", 50, "--tokens", 1000)["time_s"] == 20
    # A billion tokens take 8 devices 10,000 s, and a device-second costs a thousandth.
    cost = result("--tokens-per-s", 1e5, "--tokens", 1e9, "--device-count", 8, "--price", 3.6)
    assert (cost["cost"], cost["cost_per_million_tokens"]) == pytest.approx((80, 0.08))
    cost = result("--mfu", 0.5, "--peak-tflops", 100, "--price", 3.6)
    assert cost["cost_per_million_tokens"] == pytest.approx(1e6 * GPT2_FLOPS / 50e12 / 1000)


def test_command_prints_text_and_does_not_clip(capsys):
    flags = ["--seq-len", 1024, "--tokens-per-s", "1e6", "--peak-tflops", 100, "--tokens", "864e9"]
    status, out, err = cli(capsys, "flops", "gpt2", *flags)
    assert status == 0 and "over 100%" in err
    assert all(text in out for text in (f"{GPT2_FLOPS:,}", "854.4%", "10 days", "feed forward"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lama-2-7b", "did you mean llama-2-7b"),
        ("runs/config.json", "cannot read"),
        ("gpt2 --seq-len 0", "--seq-len"),
        ("gpt2 --attention causal", "--attention"),
        ("gpt2 --tokens-per-s nan --tokens 1", "positive"),
        ("gpt2 --tokens-per-s 5", "needs --device"),
        ("gpt2 --tokens-per-s 5 --device Abacus", "--peak-tflops"),
        ("gpt2 --tokens-per-s 5 --mfu 0.4", "not both"),
        ("gpt2 --mfu 0.4 --peak-tflops 9", "needs --tokens"),
        ("gpt2 --price 2", "--price needs --tokens-per-s or --mfu"),
        ("gpt2 --mfu 40", "pass 0.4"),
        ("gpt2 --tokens 1e9", "needs --tokens-per-s or --mfu"),
    ],
)
def test_command_mistakes_are_one_line(capsys, arguments, cause):
    status, out, err = cli(capsys, "flops", "--seq-len", 8, *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_command_imports_no_framework():
    done = python("-X", "importtime", "-m", "mfu_monitor", "flops", "gpt2", "--seq-len", 8)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and not imported & {"torch", "transformers", "huggingface_hub"}
