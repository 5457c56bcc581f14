import csv

import lightning
import pytest
import torch

from mfu_monitor import MFUCallback, count_flops
from mfu_monitor.workloads.demo import LanguageModel
from models import zoo
from tests.support.helpers import FIXTURES, PEAKS, fit

KNOWN = {
    name: int(flops)
    for name, flops in list(csv.reader((FIXTURES / "known_flops.csv").read_text().splitlines()))[1:]
}


def expected(name):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    return KNOWN.get(name) or zoo.reference_flops(name)


def train(name, callback, device="cpu", **options):
    model, batch = zoo.build(name)
    rows = fit(callback, LanguageModel(model), [batch] * 3, accelerator=device, **options)
    return rows, (model.state_dict(), torch.get_rng_state())


@pytest.mark.parametrize("name", zoo.CASES)
def test_the_callback_counts_it_and_changes_no_bit(name):
    flops = expected(name)
    callback = MFUCallback(**PEAKS)
    rows, state = train(name, callback)
    assert rows.values("perf/step_flops") == pytest.approx([flops] * 3, rel=1e-3)
    assert callback.summary().warnings == ()
    assert (rows.values("perf/hfu")[-1] > rows.values("perf/mfu")[-1]) == ("checkpointed" in name)
    torch.testing.assert_close(state, train(name, lightning.Callback())[1], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", zoo.CASES)
def test_on_the_gpu(name, precision):
    flops = expected(name)
    callback = MFUCallback(**PEAKS)
    rows, _ = train(name, callback, "cuda", precision=precision)
    assert rows.values("perf/step_flops") == pytest.approx([flops] * 3, rel=1e-2)
    assert callback.summary().warnings == ()


def test_vision_flops_follow_the_images_and_text_flops_do_not():
    one, four = (count_flops(*zoo.build("llava", pictures=n)).by_module for n in (1, 4))
    assert four["model.vision_tower"] == 4 * one["model.vision_tower"] > 0
    assert four["model.language_model"] == one["model.language_model"] > 0


def test_a_routed_expert_costs_the_same_however_many_there_are():
    def by_module(experts):
        config = zoo.hf.MixtralConfig(**zoo.DECODER, num_local_experts=experts, num_experts_per_tok=2)
        return count_flops(*zoo.decoder(config, plain=False)).by_module

    eight = by_module(8)
    sixteen = by_module(16)
    tokens = zoo.ROWS * zoo.LENGTH
    assert eight["model.layers.1.mlp.experts"] == tokens * 6 * (8 * 3 * 64 * 160) / 4
    assert sixteen[""] - eight[""] == 2 * tokens * 6 * 64 * 8  # the two routers


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_costs_the_same_tied_or_not_and_the_lookup_nothing(tied):
    config = zoo.hf.LlamaConfig(**zoo.DECODER | {"vocab_size": 1000}, tie_word_embeddings=tied)
    by_module = count_flops(*zoo.decoder(config, plain=False)).by_module
    assert by_module["lm_head"] == 384_000 * zoo.ROWS * zoo.LENGTH and "model.embed_tokens" not in by_module
