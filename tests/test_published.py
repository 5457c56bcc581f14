"""Is it good? The published runs, and which runs are set beside them."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from mfu_monitor import config_flops, device_peak
from mfu_monitor.schema.published import PEAKS, published_runs
from mfu_monitor.schema.records import DevicePeak, Workload
from mfu_monitor.schema.summary import Summary, standing
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from tests.support.helpers import FIXTURES, cli, monitored
from tests.support.run_logs import explain, header, steps, write

DECODER = Workload(family="decoder", device_type="cuda", parameters=10, trained_parameters=10)
# A model of 1.3B at 2,048 tokens, as near to MPT-1b as can be.
RUN = Summary(
    steps=50,
    steady_steps=48,
    device="NVIDIA H100 80GB HBM3",
    mfu=0.23,
    tflops=0.23 * 989.4,
    tokens_per_s=25_000,
    samples_per_s=25_000 / 2048,
    peaks=(DevicePeak(dtype="bf16"),),
    workload=DECODER,
)


def published(model, gpu, sequence):
    return next(
        run for run in published_runs() if (run.model, run.gpu, run.sequence) == (model, gpu, sequence)
    )


@pytest.mark.parametrize(
    ("run", "attention", "stated"),
    [
        (("MPT-7b", "H100", 2048), "full", 0.4644),
        (("MPT-1b", "H100", 32768), "full", 0.3354),
        (("Llama-2-13B", "A100", 4096), "full", 0.61),
        (("d32 (1.9B)", "H100", 2048), "full", 0.5092),
        (("GPT-2-1558M", "H100", 1024), "masked", 0.473),
    ],
)
def test_under_its_authors_convention_a_run_has_the_mfu_that_they_state(run, attention, stated):
    assert published(*run).mfu(attention) == pytest.approx(stated, rel=0.02)


@pytest.mark.parametrize("attention", ["full", "masked"])
def test_the_count_is_the_monitors_own(attention):
    own = config_flops("llama-2-7b", 4096, attention=attention).flops_per_token
    assert published("Llama-2-7B", "H100", 4096).flops_per_token(attention) == own


def test_only_the_blocks_of_an_fp8_run_are_held_to_the_fp8_peak():
    run = published("Llama-3-8B", "H100", 8192)
    assert run.flops_per_token("masked") * run.tokens_per_gpu_s == pytest.approx(
        744e12, rel=0.002
    )  # as stated
    blocks = 6 * 6.979e9 * run.tokens_per_gpu_s
    assert run.mfu("masked") == pytest.approx(blocks / 1978.9e12 + (744e12 - blocks) / 989.4e12, rel=0.002)


def test_the_peaks_are_the_device_tables():
    names = {"A100": "A100 SXM 80GB", "H100": "H100 SXM"}
    assert {(gpu, dtype): device_peak(names[gpu], dtype).theoretical_tflops for gpu, dtype in PEAKS} == PEAKS


def test_the_nearest_runs_are_given_under_the_runs_own_convention():
    full = standing(RUN)
    assert "23.0% is below" in full.text and not full.remarks
    assert full.nearest[0].run == "MPT-1b by llm-foundry, 8 x H100, 2,048 tokens"
    masked = standing(dataclasses.replace(RUN, attention="masked"))
    attention_share = 12 * 24 * 2048 * 2048 / (6 * 1.311e9 + 12 * 24 * 2048 * 2048)
    assert masked.nearest[0].mfu == pytest.approx(full.nearest[0].mfu * (1 - attention_share / 2), rel=0.001)
    assert all(own.source in str(RUN) and own.run in str(RUN) for own in full.nearest)
    assert "A100" in standing(dataclasses.replace(RUN, device="NVIDIA A100-SXM4-80GB")).nearest[0].run
    assert "Mind the GPU" in str(dataclasses.replace(RUN, device="NVIDIA L4"))
    assert "only a lower bound" in standing(dataclasses.replace(RUN, missing=("a kernel",))).text


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"generation_fraction": 0.5}, "that generates"),
        ({"stage": "test"}, "without training"),
        ({"peaks": (DevicePeak(dtype="tf32"),)}, "in more than 16 bits"),
        ({"tokens_per_s": 2.5e7}, "near this size"),
        ({"hardware_check": "count too high"}, "in doubt"),
        ({"workload": dataclasses.replace(DECODER, device_type="cpu")}, "on such a device"),
    ],
)
def test_a_run_that_is_unlike_them_is_not_compared(change, said):
    found = standing(dataclasses.replace(RUN, **change))
    assert said in found.text and not found.nearest


def hugging_face(kind, **more):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=32, **sizes, **more)
    )


def lora():
    return peft.get_peft_model(hugging_face("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"]))


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: GPT(GPTConfig(layers=1, width=16, heads=2, vocab=32)), "near this size"),
        (lambda: hugging_face("llama"), "near this size"),
        (lora, "as under LoRA"),
        (lambda: hugging_face("bert"), "an encoder"),
        (lambda: hugging_face("mixtral", num_key_value_heads=2), "mixture of experts"),
        (lambda: nn.Sequential(nn.Embedding(32, 8), nn.Conv1d(8, 8, 1)), "with convolutions"),
        (lambda: nn.Sequential(nn.Embedding(32, 8), nn.LSTM(8, 8)), "recurrent"),
        (lambda: nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8)), "not seen to be a causal"),
    ],
)
def test_the_kind_of_a_real_model_is_recognised(build, said):
    model, ids = build(), torch.randint(32, (2, 8))

    def step(ids):
        output = model(ids, ids) if isinstance(model, GPT) else model(ids)[0]
        output.sum().backward()

    _, summary = monitored(model, [ids] * 6, step)
    on_gpu = dataclasses.replace(summary.workload, device_type="cuda")
    assert said in standing(dataclasses.replace(summary, workload=on_gpu, peaks=RUN.peaks)).text


def test_the_fingerprint_follows_shapes_and_freezing_but_not_wrapping():
    def fingerprint(model):
        return monitored(model, [None], lambda _: None, flops_per_batch=1)[1].workload.fingerprint

    plain = fingerprint(nn.Linear(4, 8))
    assert plain == fingerprint(nn.Sequential(nn.Linear(4, 8), nn.ReLU()).double())
    lazy = nn.LazyLinear(8)
    assert plain == monitored(lazy, [torch.ones(2, 4)], lazy)[1].workload.fingerprint
    assert len({plain, fingerprint(nn.Linear(8, 4)), fingerprint(nn.Linear(4, 8).requires_grad_(False))}) == 3


def test_a_log_of_the_first_release_is_compared_with_a_caveat(capsys):
    log = FIXTURES / "run_log_v1_h100.jsonl"
    found = json.loads(cli(capsys, "report", log, "--json")[1])["runs"][0]["published"]
    assert found["nearest"][0]["run"].startswith("GPT-2-124M") and "names no model" in found["remarks"][0]
    cli(capsys, "report", log, "--output", "page.html")
    assert all(own["source"] in Path("page.html").read_text(encoding="utf-8") for own in found["nearest"])


def test_the_ceiling_stands_beside_them(capsys):
    log = write(header(), *steps(0, 5), explain())
    assert "ceiling      50.0% MFU" in cli(capsys, "report", log)[1]
    cli(capsys, "report", log, "--output", "page.html")
    assert "all overhead gone</th><td>50.0%" in Path("page.html").read_text(encoding="utf-8")
