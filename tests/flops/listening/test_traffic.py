"""The bytes of a pass of decoding, against sums by hand."""

from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn

from mfu_monitor import Monitor
from tests.support.features import needs_grouped_matmul

WIDTH, INNER, HEADS, ROWS, LENGTH, NEW = 32, 48, 4, 3, 10, 8
PROMPT = torch.arange(1, ROWS * LENGTH + 1).view(ROWS, LENGTH)


def language_model(kind=hf.LlamaConfig, attention="eager", experts="eager", **settings):
    sizes = {"vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    config = kind(**sizes | heads | settings, pad_token_id=0, eos_token_id=None)
    return hf.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation=experts
    ).eval()


def generate(model, tokens, prompt=PROMPT):
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens)


@torch.no_grad()
def decode(model, tokens):
    ids, cache = PROMPT, hf.DynamicCache()
    for _ in range(tokens):
        ids = model(ids, past_key_values=cache).logits[:, -1:].argmax(-1)


def weight_bytes(model):
    """Of the table of embeddings, a pass reads next to nothing."""
    return sum(weight.nbytes for name, weight in model.named_parameters() if "embed_tokens" not in name)


def cache_bytes(rows=ROWS, heads=HEADS):
    """The mean pass reads the keys and values so far, and writes one more."""
    return 2 * rows * heads * (WIDTH // HEADS) * 4 * (LENGTH + NEW / 2 + 1)


@pytest.fixture
def moves(clock):
    def check(model, run, expected, tolerance=1e-9):
        """A pass takes a second, and the peak is 1 GB/s."""
        model.lm_head.register_forward_hook(lambda *_: clock.advance(1))
        rows, peaks = [], {"peak_tflops": 1, "mamf_tflops": 1, "peak_gb_per_s": 1}
        with Monitor(model, log=lambda row, _: rows.append(row), **peaks) as monitor:
            for _ in range(3):
                with monitor.step(PROMPT, accumulating=False):
                    run()
        assert [row["perf/mbu"] * 1e9 for row in rows] == pytest.approx([expected] * 3, rel=tolerance)

    return check


@pytest.mark.parametrize("run", [generate, decode])
def test_weights_and_cache(moves, run):
    model = language_model()
    moves(model, partial(run, model, NEW), weight_bytes(model) + cache_bytes())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("padding", [0, 3])
def test_query_heads_that_share_their_keys(moves, attention, padding):
    model, mask = language_model(attention=attention, num_key_value_heads=2), torch.ones_like(PROMPT)
    mask[0, :padding] = 0
    run = partial(model.generate, PROMPT, attention_mask=mask, max_new_tokens=NEW)
    moves(model, run, weight_bytes(model) + cache_bytes(heads=2))


@pytest.mark.parametrize(
    "experts", ["eager", pytest.param("grouped_mm", marks=needs_grouped_matmul), "batched_mm"]
)
def test_only_the_experts_that_were_routed_to(moves, experts):
    model = language_model(hf.MixtralConfig, experts=experts, num_local_experts=8, num_experts_per_tok=2)
    unused = 6 * 3 * WIDTH * INNER * 4
    moves(
        model, partial(generate, model, NEW, PROMPT[:1]), weight_bytes(model) - unused + cache_bytes(rows=1)
    )


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter((100 * linear.weight).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype)) / 100


def quantised(convert):
    model = language_model()
    mlp = model.model.layers[0].mlp
    for name in ("gate_proj", "up_proj", "down_proj"):
        setattr(mlp, name, convert(getattr(mlp, name)))
    return model


def test_a_weight_that_is_widened_for_its_product_counts_at_its_stored_size(moves):
    model = quantised(Int8Linear)
    moves(model, partial(generate, model, NEW), weight_bytes(model) + cache_bytes())


def test_four_bit_weights_count_with_their_scales(moves):
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def convert(linear):
        sizes = linear.in_features, linear.out_features
        return bitsandbytes.nn.Linear4bit(*sizes, bias=False, compress_statistics=False).to("cpu")

    model = quantised(convert)
    scales = 3 * WIDTH * INNER / 64 * 4
    moves(model, partial(generate, model, NEW), weight_bytes(model) + scales + cache_bytes(), tolerance=0.01)
