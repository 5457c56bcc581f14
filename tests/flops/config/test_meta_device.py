"""Counts on the meta device against real steps, the closed formula and sums done by hand."""

import copy
import json
import logging
import random
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from mfu_monitor import config_flops, count_flops
from mfu_monitor.flops.config.meta.count import on_meta_device
from mfu_monitor.flops.config.meta.pairs import sum_of_lines
from mfu_monitor.flops.config.result import Request
from mfu_monitor.flops.config.sources import read_config
from mfu_monitor.flops.formulas.masks import share_allowed
from tests.support.helpers import cli, python

T = 24
BODY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
TEXT = BODY | {
    "vocab_size": 64,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
LLAMA = TEXT | {"model_type": "llama"}
EYES = BODY | {"image_size": 16, "patch_size": 4}
VIT = EYES | {"model_type": "vit", "architectures": ["ViTForImageClassification"], "num_labels": 5}
T5 = {
    "model_type": "t5",
    "vocab_size": 64,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 40,
    "num_layers": 2,
    "num_heads": 4,
}
WHISPER = {"model_type": "whisper", "d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
WHISPER |= {"max_source_positions": 10, "num_mel_bins": 8, "pad_token_id": 0, "eos_token_id": 2}
SPARSE = TEXT | {"model_type": "deepseek_v32", "num_key_value_heads": 4, "index_topk": 6, "index_n_heads": 2}
SPARSE |= {
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 12,
}
SPARSE |= {"head_dim": 4, "index_head_dim": 8, "first_k_dense_replace": 2}
DELTA = TEXT | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4}
MAMBA = {"model_type": "mamba", "vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
HYBRID = TEXT | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "num_hidden_layers": 3}
HYBRID |= {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4, "chunk_size": 5}
HYBRID |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
LLAMA4 = TEXT | {"model_type": "llama4_text", "num_local_experts": 4, "intermediate_size_mlp": 40}
LLAMA4 |= {"attention_chunk_size": 10}
MIXTRAL = TEXT | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA3 = {"model_type": "gemma3", "text_config": TEXT | {"sliding_window": 5}, "vision_config": EYES}
GEMMA3 |= {"mm_tokens_per_image": 4, "image_token_index": 63}
QWEN_VL = {"model_type": "qwen3_vl", "text_config": TEXT, "image_token_id": 63}
QWEN_VL["vision_config"] = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24}
QWEN_VL["vision_config"] |= {"patch_size": 4, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
LLAVA = {"model_type": "llava", "text_config": LLAMA, "image_token_index": 63}
LLAVA["vision_config"] = EYES | {"model_type": "clip_vision_model", "patch_size": 8}
CLIP = {"model_type": "clip", "text_config": TEXT, "vision_config": EYES}


def tokens(length=T):
    return torch.randint(3, 60, (1, length))


def skip_without(values):
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")


def without_angles(count):
    """An early transformers 5 gets the rotary angles from a small product, which a real step counts too."""
    assert count.by_part.get("embedding_projection", 0) <= 128
    return {part: flops for part, flops in count.by_part.items() if part != "embedding_projection"}


def build(values, count):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    return getattr(transformers, count.model_class)(config).train()


def real_step(model, batch):
    def step(batch):
        return [value for value in model(**batch).values() if torch.is_tensor(value)]

    return count_flops(model, batch, step=step).by_attention


def with_image(**more):
    ids = tokens()
    ids[:, 2:6] = 63
    return {"input_ids": ids} | {name: (ids == 63).long() if v is None else v for name, v in more.items()}


PIXELS = torch.ones(1, 3, 16, 16)
PATCHES = {"pixel_values": torch.ones(16, 96), "image_grid_thw": torch.tensor([[1, 4, 4]])}
STEPS = {
    "top-k attention": (SPARSE, {}, {"input_ids": tokens()}),
    "delta rule": (DELTA, {"seq_len": 333}, {"input_ids": tokens(333)}),
    "mamba": (MAMBA, {}, {"input_ids": tokens()}),
    "hybrid": (HYBRID, {}, {"input_ids": tokens()}),
    "chunks and dense experts": (LLAMA4, {}, {"input_ids": tokens()}),
    "text only": (QWEN_VL, {}, {"input_ids": tokens()}),
    "patches": (QWEN_VL, {"image_size": 16}, with_image(mm_token_type_ids=None, **PATCHES)),
    "two-sided image": (GEMMA3, {"image_size": 16}, with_image(token_type_ids=None, pixel_values=PIXELS)),
    "llava": (LLAVA, {"image_size": 16}, with_image(pixel_values=PIXELS)),
    "t5": (T5, {"decoder_seq_len": 7}, {"input_ids": tokens(), "decoder_input_ids": tokens(7)}),
    "whisper": (WHISPER, {}, {"input_features": torch.ones(1, 8, 20), "decoder_input_ids": tokens()}),
    "clip": (CLIP, {}, {"input_ids": tokens(), "pixel_values": PIXELS}),
    "resnet": (
        {"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8},
        {"seq_len": None, "image_size": 16},
        {"pixel_values": PIXELS},
    ),
}


@pytest.mark.parametrize(("values", "options", "batch"), STEPS.values(), ids=STEPS)
def test_equals_a_real_step(values, options, batch):
    skip_without(values)
    options = {"seq_len": T} | options
    counts = {name: config_flops(values, attention=name, **options) for name in ("full", "masked")}
    model = build(values, counts["full"])
    assert {name: count.flops_per_sample for name, count in counts.items()} == real_step(model, batch)
    count = counts["masked"]
    assert (count.method, count.parameters) == ("meta device", sum(p.numel() for p in model.parameters()))
    assert sum(count.by_part.values()) * (count.seq_len or 1) == pytest.approx(count.flops_per_sample)


@pytest.mark.parametrize(
    "values",
    [
        read_config("mistral-7b") | {"num_hidden_layers": 1},
        read_config("deepseek-v3") | {"num_hidden_layers": 4},
        MIXTRAL | {"model_type": "gpt_oss", "sliding_window": 128},
    ],
    ids=["window", "experts", "sinks"],
)
def test_equals_the_closed_formula_on_long_sequences(values):
    closed = config_flops(values, 20_000, attention="masked")
    meta = on_meta_device(values, Request(seq_len=20_000, attention="masked"))
    assert closed.method == "closed formula" and without_angles(meta) == pytest.approx(
        closed.by_part, rel=1e-12
    )
    assert (meta.parameters, meta.active_parameters) == (closed.parameters, closed.active_parameters)


def test_top_k_attention_by_hand():
    skip_without(SPARSE)
    long = 30_000
    pairs = sum(min(position + 1, 6) for position in range(long))
    sparse = config_flops(SPARSE, long, attention="masked")
    assert sparse.by_part["attention"] * long == pytest.approx(6 * 2 * 4 * (6 + 4 + 12) * pairs)


@pytest.mark.skipif(transformers.__version__ == "5.0.0", reason="its loop over positions cannot be shortened")
def test_a_long_scan_by_hand():
    # Forward reads each state once. Backward has two products, and the loop's writes are elementwise.
    scan = config_flops(MAMBA, 100_000)
    assert scan.by_part["scan"] == 2 * 6 * 32 * 4
    recurrence = scan.flops_per_token - scan.by_part["scan"] + 2 * 12 * 32 * 4
    assert f"{recurrence:,.0f}" in " ".join(scan.notes)


def test_figures_worked_by_hand():
    image = config_flops(VIT, None)
    layers = 2 * 17 * (6 * (4 * 32 * 32 + 2 * 32 * 40) + 12 * 32 * 17)
    assert image.flops_per_sample == layers + 4 * 16 * 48 * 32 + 6 * 32 * 5  # pixels get no gradient
    assert (image.unit, image.flops_per_token, image.image_size) == ("image", None, 16)

    dense = config_flops(LLAMA4, T)
    assert dense.parameters - dense.active_parameters == 2 * 3 * 3 * 32 * 40
    assert f"{dense.flops_per_token - 6 * 2 * 3 * 3 * 32 * 40:,.0f}" in " ".join(dense.notes)


@settings(max_examples=30, derandomize=True)
@given(st.integers(1, 3000), st.integers(200, 3000), st.booleans())
def test_rows_of_windows_and_chunks_are_summed_exactly(length, size, chunked):
    def keys(row):
        return row % size + 1 if chunked else min(row + 1, size)

    assert sum_of_lines(keys, length) == (sum(map(keys, range(length))), True)


def test_keys_that_no_query_picks_are_no_padding():
    first_two = torch.ones(6, 6).tril().bool() & (torch.arange(6) < 2)
    first_two[3, 1:3] = torch.tensor([False, True])
    assert share_allowed(first_two) == 11 / 36


@pytest.mark.parametrize(
    ("values", "targets"),
    [
        (LLAMA, "all-linear"),
        (LLAMA, ["layers.1.mlp.down_proj"]),
        (MIXTRAL, "all-linear"),
        (MAMBA, ["x_proj"]),
    ],
)
def test_lora_equals_a_real_peft_step(values, targets):
    count = config_flops(values, T, attention="masked", lora_rank=4, lora_targets=targets)
    model = peft.get_peft_model(build(values, count), peft.LoraConfig(r=4, target_modules=targets))
    assert count.flops_per_sample == real_step(model, {"input_ids": tokens()})["masked"]
    assert (count.trainable_parameters, count.parameters) == model.get_nb_trainable_parameters()
    plain = config_flops(values, T)
    assert count.active_parameters == plain.active_parameters + count.trainable_parameters


def test_lora_by_hand():
    """With one adapter at the very end, only it and the head have a backward pass."""
    count = config_flops(LLAMA, T, lora_rank=4, lora_targets="layers.1.mlp.down_proj")
    forward = config_flops(LLAMA, T).flops_per_token / 3
    assert sum(without_angles(count).values()) == forward + 2 * 32 * 64 + 4 * 40 * 4 + 6 * 4 * 32
    assert count.trainable_parameters == 4 * (40 + 32)


def test_an_installed_kernel_package_is_passed_over(monkeypatch):
    skip_without(DELTA)
    expected, name = config_flops(DELTA, T), "torch_chunk_gated_delta_rule"
    package = SimpleNamespace(fused=lambda *args, **kwargs: pytest.fail("it needs a GPU"))
    monkeypatch.setitem(sys.modules, "gpu_kernels", package)
    modeling = transformers.models.qwen3_5.modeling_qwen3_5
    prefer = transformers.integrations.hub_kernels.use_kernel_func_from_hub_with_fallback(
        "fused", "gpu_kernels"
    )
    original = getattr(modeling, name)

    def reference(query, key, value, g, beta, chunk_size=64, **more):
        return original(query, key, value, g, beta, chunk_size, **more)

    monkeypatch.setattr(modeling, name, prefer(reference))
    assert config_flops(DELTA, T) == expected


def test_whole_numbers_may_be_written_with_a_point():
    assert config_flops(MAMBA | {"vocab_size": 64.0, "num_hidden_layers": 2.0}, T) == config_flops(MAMBA, T)


def test_a_config_as_transformers_saves_it_may_hold_an_infinity(tmp_path):
    config = transformers.Mamba2Config(
        vocab_size=64, hidden_size=16, num_hidden_layers=1, num_heads=8, head_dim=4
    )
    config.save_pretrained(tmp_path)
    assert "Infinity" in (tmp_path / "config.json").read_text()
    assert config_flops(tmp_path, T) == config_flops(config, T)


def test_a_known_class_under_another_model_type():
    for values, name in ((LLAMA, "LlamaForCausalLM"), (MAMBA, "MambaForCausalLM")):
        count = config_flops(values | {"model_type": "mine", "architectures": [name]}, T)
        assert count.by_part == config_flops(values, T).by_part and "'mine'" in count.notes[0]


def test_no_code_of_the_config_runs_and_no_trace_is_left(tmp_path, monkeypatch, caplog):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.input", pytest.fail)
    monkeypatch.setattr("socket.socket.connect", lambda *args: pytest.fail("it used the network"))
    auto = dict.fromkeys(["AutoConfig", "AutoModel", "AutoModelForCausalLM"], "planted.Model")
    pointers = {
        "auto_map": auto,
        "quantization_config": {"quant_method": "fp8"},
        "_name_or_path": str(tmp_path),
    }
    pointers |= dict.fromkeys(
        ["attn_implementation", "_attn_implementation", "experts_implementation"], "a/planted"
    )
    values = GEMMA3 | pointers | {part: GEMMA3[part] | pointers for part in ("text_config", "vision_config")}
    (tmp_path / "config.json").write_text(json.dumps(values))
    expected = config_flops(GEMMA3, T)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(GEMMA3))

    def state():
        return config.to_dict(), json.dumps(values), torch.get_rng_state().tolist(), random.getstate()

    before = state()
    caplog.clear()
    with torch.no_grad():
        assert config_flops(tmp_path, T) == config_flops(values, T) == expected
        assert config_flops(config, T).by_part == expected.by_part
    assert state() == before and logging.root.manager.disable == 0 and not caplog.records
    assert "vision_tower" in expected.left_out[0]
    for unknown in (
        {"model_type": "planted", "architectures": ["Model"], "auto_map": auto},
        {"model_type": "detr", "backbone": "a/planted", "use_timm_backbone": False},
        {"model_type": "timm_wrapper", "architecture": "hf-hub:a/planted"},
    ):
        with pytest.raises(ValueError, match="count_flops"):
            config_flops(unknown, T)
    with pytest.raises(ValueError, match="for timm to load"):
        config_flops({"model_type": "gemma3n", "vision_config": {"architecture": "hf-hub:a/planted"}}, T)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("values", "flags", "cause"),
    [
        (GEMMA3 | {"text_config": {"num_hidden_layers": 10**9}}, "--seq-len 8", "limit of 1,000"),
        (MAMBA, "--seq-len 1e9", "limit of 4,194,304"),
        (MAMBA | {"hidden_size": "wide"}, "--seq-len 8", "wide"),
        (MAMBA | {"num_hidden_layers": -3}, "--seq-len 8", "1 or more"),
        (MAMBA, "", "--seq-len"),
        (MAMBA, "--seq-len 8 --decoder-seq-len 8", "no encoder-decoder"),
        (LLAMA, "--seq-len 8 --image-size 16", "an image"),
        (GEMMA3, "--seq-len 8 --image-size 32", "the config has 16"),
        (GEMMA3, "--seq-len 3 --image-size 16", "takes 4 tokens"),
        (VIT, "--tokens-per-s 5 --peak-tflops 1", "--samples-per-s"),
        (VIT, "--samples-per-s 5 --tokens 1", "both in samples"),
        (LLAMA, "--seq-len 8 --lora-targets q_proj", "needs --lora-rank"),
        (
            LLAMA,
            "--seq-len 8 --lora-rank 2 --lora-targets q_proj,vproj",
            "'vproj'; the choices are all-linear, ",
        ),
        (LLAMA, "--seq-len 8 --lora-rank 2 --lora-targets query", "q_proj, k_proj"),
    ],
)
def test_command_mistakes_are_one_line(capsys, tmp_path, values, flags, cause):
    (tmp_path / "config.json").write_text(json.dumps(values))
    status, out, err = cli(capsys, "flops", tmp_path, *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_command_speaks_of_images(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(VIT))
    flags = ["flops", tmp_path, "--samples-per-s", "1e5", "--peak-tflops", 1, "--samples", "1e6"]
    result = json.loads(cli(capsys, *flags, "--json")[1])
    assert (result["mfu"], result["time_s"]) == (pytest.approx(result["flops_per_sample"] / 1e7), 10)
    out = cli(capsys, *flags)[1]
    assert all(text in out for text in ("meta device", "FLOPs per image", "16 x 16")) and "token" not in out


def test_without_transformers():
    script = f"""
import sys
sys.modules["transformers"] = None
from mfu_monitor import config_flops
print(config_flops("gpt2", 8).parameters)
config_flops({MAMBA}, 8)
"""
    done = python("-c", script)
    assert done.stdout == "124439808\n" and "mfu-monitor[transformers]" in done.stderr.splitlines()[-1]
