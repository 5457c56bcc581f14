"""From CUDA traces to the explanation. Times are in microseconds."""

import dataclasses
import json
import re
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor.explain import retiming
from mfu_monitor.explain.advice import RULES, Suggestion, rule
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import Capture
from mfu_monitor.schema.records import Work
from tests.support.traces import (
    BF16,
    ELEMENTWISE,
    FP32,
    NCCL,
    NVJET,
    explained,
    gains,
    parts,
    traced,
    tuned,
)


def whole_step(cuda):
    """As under Lightning, where the optimizer's range holds everything."""
    with cuda.op("Optimizer.step#AdamW.step", cat="user_annotation"):
        with cuda.op("aten::linear", (1000, 1000), (3000, 1000)):
            cuda.run("aten::copy_", 50, (3000, 1000))
            with cuda.op("aten::addmm", (3000,), (1000, 1000), (1000, 3000)):
                cuda.kernel("Memset (Device)", 10, cat="gpu_memset")
                cuda.kernel(NVJET, 590, linked=False)
        with cuda.op("aten::_scaled_dot_product_cudnn_attention", *[(5, 8, 500, 100)] * 3):
            cuda.kernel("cudnn_generated_fort_native_sdpa_sm90_flash_fprop", 500)
        cuda.kernel(NVJET, 0, device=1)
        with cuda.backward():
            cuda.mm(1000, 1000, 1000, 200, args={"Sequence number": 9, "Fwd thread id": 0})
            cuda.mm(1000, 1000, 3000, 600)
            cuda.run("aten::gelu_backward", 250)
            cuda.kernel(NCCL, 400, beside=300)
        cuda.device += 900  # the profiler holds the host up
        cuda.run("aten::_foreach_norm", 20)
        cuda.run("aten::_fused_adamw_", 80)


def test_every_part_of_the_step_is_found():
    # 12 GFLOP of matmuls and 4 of attention share the 800 us at MAMF as 600 and 200.
    explanation = explained(
        traced(whole_step), 3000, peak_us=640, mamf_us=800, wait_us=400, tokens=8, real_tokens=6
    )
    assert parts(explanation) == {
        "ideal": 640,
        "mamf_gap": 160,
        "matmul": 600,
        "attention": 300,
        "other": 300,
        "optimizer": 100,
        "recompute": 200,
        "communication": 100,
        "data": 400,
        "host": 200,
    }
    assert explanation.waterfall[0].name == "ideal"
    assert (explanation.mfu, explanation.padding_fraction) == pytest.approx((640 / 3000, 0.25))
    rates = {m.shape: (m.dtype, m.calls, round(m.tflops)) for m in explanation.matmuls}
    assert rates == dict.fromkeys(
        ("1000 x 3000 x 1000", "1000 x 1000 x 3000", "1000 x 1000 x 1000"), ("bf16", 1, 10)
    )
    heaviest = explanation.kernels[0]
    assert "cudnn_attention" in heaviest.name
    assert (heaviest.time_share, heaviest.flops_share) == pytest.approx((500 / 3000, 4 / 18))
    # Of 2200 us of kernels, 10 launches keep 2 us each. Between an eighth and a quarter of the rest goes.
    assert gains(explanation) == [("padding", round(2180 * 3 / 16)), ("recompute", 200)]
    assert all(
        text in str(explanation) for text in ("21.3% MFU", "25.0% is wasted", "gradient_checkpointing")
    )


@given(st.floats(100, 1e5), st.floats(0, 1), st.floats(0, 2), st.sampled_from([1.0, 1.3, float("nan")]))
def test_the_parts_add_up(step_us, waited, mfu, mamf):
    peak_us = step_us * mfu
    explanation = explained(
        traced(whole_step), step_us, wait_us=step_us * waited, peak_us=peak_us, mamf_us=peak_us * mamf
    )
    assert sum(part.seconds for part in explanation.waterfall) == pytest.approx(step_us / 1e6)
    assert all(0 < advice.saved_s <= step_us / 1e6 * 1.001 for advice in explanation.advice)
    assert json.dumps(dataclasses.asdict(explanation), allow_nan=False) and str(explanation)


def test_an_incomplete_count_makes_the_mfu_a_lower_bound():
    whole, short = (explained(traced(whole_step), 3000, peak_us=600, incomplete=own) for own in (0.0, 1.0))
    assert (whole.flops_incomplete, short.flops_incomplete) == (False, True)
    assert whole.mfu == short.mfu == pytest.approx(600 / 3000)
    for text in ("MFU of at least 20.0%", "MFU left, at least", "lower bound", "of counted FLOPs"):
        assert text in str(short) and text not in str(whole)


def test_a_tuned_run_gets_no_advice_even_if_its_kernels_ran_faster_under_the_profiler():
    explanation = explained(traced(tuned), 12500)
    assert explanation.advice == ()
    assert parts(explanation)["host"] == 100
    assert any("scaled to fit" in note for note in explanation.notes)


def test_work_is_scaled_to_the_mean_batch_and_a_stall_is_left_out():
    profile, recording = traced(
        lambda cuda: (tuned(cuda), setattr(cuda, "device", cuda.device + 9000)), flops=2.0
    )
    steady = tuple(Work(1.0, 0.0, 0.0, seconds=seconds) for seconds in (0.006, 0.5, 0.006))
    explanation = analyse(profile, Capture(recording=recording, retimings={}, steady=steady))
    assert parts(explanation) == {"matmul": 2500, "other": 2350, "optimizer": 100, "host": 1050}


def awkward(cuda, gap=0):
    cuda.mm(4096, 50257, 768, 4000)
    with cuda.backward():
        cuda.mm(50257, 768, 4096, 2000, args={"Input Strides": [[1, 50257], [768, 1]]})
    cuda.mm(4096, 768, 768, 4000)
    cuda.device += gap


def test_an_awkward_size_gains_what_its_retiming_shows():
    found = traced(awkward)
    forward, backward = retiming.alignments(found[0])[50257]
    assert (forward.after.sides, backward.after.sides) == ((4096, 50304, 768), (50304, 768, 4096))
    assert backward.after.transposed == (True, False)
    explanation = explained(found, 10000, {forward.key: (8.0, 2.0), backward.key: (4.0, 2.0)})
    assert gains(explanation) == [("alignment", 3000 + 1000)]
    assert explanation.advice[0].measured and "50304" in explanation.advice[0].change
    assert explanation.advice[0].predicted_step_time_s == pytest.approx(0.006)
    assert explained(found, 10000, {forward.key: (8.0, 7.5), backward.key: (4.0, 4.0)}).advice == ()
    assert "could not be tried" in explained(found, 10000).notes[0]

    host_bound = explained(traced(lambda cuda: awkward(cuda, 30000)), 20000, {forward.key: (8.0, 2.0)})
    assert gains(host_bound) == [("host", 10000)]
    assert any("Once the host keeps up" in note for note in host_bound.notes)


@pytest.mark.parametrize(
    ("tf32", "faster", "change"), [(False, "tf32", '"high"'), (True, "bf16", "bf16-mixed")]
)
def test_fp32_matmuls_are_retimed_in_the_next_precision(tf32, faster, change):
    found = traced(lambda cuda: cuda.mm(1024, 1024, 1024, 1000, dtype=FP32), tf32=tf32)
    ((wanted,),) = retiming.precisions(*found).values()
    assert wanted.after.precision == faster
    explanation = explained(found, 1000, {wanted.key: (5.0, 1.0)})
    assert gains(explanation) == [("precision", 800)] and change in explanation.advice[0].change


def test_written_out_attention_is_told_from_other_batched_products():
    def step(cuda):
        scores = (2, 4, 512, 512)
        cuda.run("aten::bmm", 100, (8, 512, 64), (8, 64, 512))
        cuda.run("aten::masked_fill_", 200, scores)
        cuda.run("aten::_softmax", 300, scores)
        cuda.run("aten::bmm", 100, (8, 512, 512), (8, 512, 64))
        cuda.run("aten::bmm", 500, (8, 512, 64), (8, 64, 256))
        cuda.run("aten::_log_softmax", 100, (1024, 512))
        with cuda.backward():
            for a, b in [((8, 512, 512), (8, 512, 64))] * 2 + [((8, 64, 512), (8, 512, 512))] * 2:
                cuda.run("aten::bmm", 100, a, b)

    found = traced(step, masked_out_flops=6 * 8 * 512 * 512 * 64)
    (fusion,) = retiming.fusions(*found)
    assert (fusion.scores[:4], fusion.causal, fusion.passes) == ((8, 512, 512, 64), True, 1)
    explanation = explained(found, 1700, {fusion.key: (0.0, 150e-6)})
    assert parts(explanation) == {"matmul": 500, "attention": 1100, "other": 100}
    assert gains(explanation) == [("attention", 950)]


def decode(cuda, keys, size=16, values=16):
    cuda.run("aten::bmm", 100, (8, 1, size), (8, size, keys))
    cuda.run("aten::_softmax", 50, (2, 4, 1, keys))
    cuda.run("aten::bmm", 100, (8, 1, keys), (8, keys, values))


@pytest.mark.parametrize("values", [16, 12])
def test_each_length_of_a_generation_is_one_forward_pass_also_where_it_equals_the_heads_size(values):
    found = retiming.fusions(*traced(lambda cuda: [decode(cuda, keys, 16, values) for keys in range(14, 20)]))
    assert sorted(fusion.scores[:4] for fusion in found) == [(8, 1, keys, 16) for keys in range(14, 20)]
    assert [(f.backward, f.passes, f.seconds) for f in found] == [
        (False, pytest.approx((16 + values) / 32), pytest.approx(250e-6))
    ] * 6


def test_attention_whose_products_are_too_short_to_see_is_not_retimed():
    def step(cuda):
        with cuda.op("aten::bmm", (8, 1, 16), (8, 16, 20)):
            pass
        cuda.run("aten::_softmax", 50, (8, 1, 20))
        with cuda.op("aten::bmm", (8, 1, 20), (8, 20, 16)):
            pass

    profile, recording = traced(step)
    assert profile.seconds("attention") == pytest.approx(50e-6)
    assert retiming.retime(profile, recording, torch.device("cpu")) == {}


@pytest.mark.parametrize(
    ("launch", "index", "ours", "other", "other_us"),
    [
        ("hipExtModuleLaunchKernel", 0, 2, None, 0),
        ("hipLaunchKernel", 0, 9, None, 0),
        ("hipLaunchKernel", 2, 4, 2, 10),  # torch's GPU 2 is 4 here, and 2 is its GPU 0
        ("cudaLaunchKernel", 1, 1, 0, 5000),
    ],
)
def test_the_kernels_of_the_runs_own_gpu_are_kept_whatever_its_number(launch, index, ours, other, other_us):
    def step(cuda):
        with cuda.op("aten::mm", (1000, 1000), (1000, 1000)):
            cuda.kernel("Cijk_made_up", 700, correlation=cuda.call(launch), linked=False, device=ours)
        with cuda.op("aten::gelu"):
            cuda.kernel(ELEMENTWISE, 300, correlation=cuda.call(launch), device=ours)
            if other is not None:
                cuda.kernel(ELEMENTWISE, other_us, correlation=cuda.call(launch), device=other)

    assert parts(explained(traced(step, device_index=index), 1000)) == {"matmul": 700, "other": 300}


def test_a_sync_is_named_as_the_reason_for_an_idle_device():
    def step(cuda):
        cuda.mm(64, 64, 64, 1000)
        with cuda.op("aten::item"), cuda.op("aten::_local_scalar_dense"):
            cuda.call("cudaStreamSynchronize")
        cuda.device += 900

    (advice,) = explained(traced(step, sync_lines=(("train.py:41", 1.0),)), 1300).advice
    # Of 300 us idle, one gap of 1 us stays. It shrinks as the stall does: the host saves 100 us of its 300, and so
    # half of that third of the 200 us in which it catches up.
    stays_us = (300 - 200 / 3 / 2) / 300
    assert (advice.name, advice.saved_s) == ("sync", pytest.approx((300 - stays_us) / 1e6))
    assert "train.py:41" in advice.title
    assert "at train.py:41 (1 a step), in aten::item (1 a step)." in advice.evidence


@pytest.mark.parametrize(("host_s", "predicted_s"), [(0.004, 0.010), (0.0105, 0.0105), (0.02, 0.011)])
def test_without_the_wait_for_data_the_slower_of_host_and_device_sets_the_pace(host_s, predicted_s):
    def load(cuda):
        cuda.device += 20000
        with cuda.op("aten::copy_"):
            cuda.kernel("Memcpy HtoD (Pageable -> Device)", 500, cat="gpu_memcpy")

    found = traced(lambda cuda: cuda.mm(64, 64, 64, 10000), load)
    explanation = explained(found, 31000, host_s=host_s, wait_us=20000)
    assert parts(explanation) == {"matmul": 10000, "data": 20000, "host": 1000}
    assert explanation.advice[0].predicted_step_time_s == pytest.approx(predicted_s)


def test_an_optimizer_between_batches_is_no_wait_for_data():
    def update(cuda):
        with cuda.op("Optimizer.step#AdamW.step", cat="user_annotation"):
            cuda.run("aten::_fused_adamw_", 100)
            cuda.host += 2000

    explanation = explained(traced(lambda cuda: cuda.mm(64, 64, 64, 8000), update), 8100, wait_us=2000)
    assert parts(explanation) == {"matmul": 8000, "optimizer": 100}


def test_kernels_of_a_cuda_graph_are_sorted_by_name():
    def step(cuda):
        with cuda.op("CompiledFunction"):
            launch = cuda.call("cudaGraphLaunch")
            for name, dur in (
                (NVJET, 400),
                ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_tn_align4>(Params)", 200),
                ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<int> >(Params)", 200),
                ("triton_poi_fused__scaled_dot_product_flash_attention_addmm_3", 150),
                ("triton_poi_fused__scaled_dot_product_flash_attention_addmm_4", 50),
            ):
                cuda.kernel(name, dur, correlation=launch)

    explanation = explained(traced(step, flops=1.0, recomputed_flops=1 / 3), 1000, peak_us=400, mamf_us=400)
    assert parts(explanation) == {
        "ideal": 400,
        "matmul": 150,
        "attention": 50,
        "other": 200,
        "recompute": 200,
    }
    assert explanation.matmuls == ()
    assert any("CUDA graphs hide" in note for note in explanation.notes)


def test_checkpointing_that_memory_needs_and_second_derivatives_get_no_advice():
    full = explained(traced(whole_step, peak_memory_bytes=70, memory_bytes=80), 2400)
    assert full.advice == () and any("little room" in note for note in full.notes)
    assert "recompute" not in parts(explained(traced(whole_step, recomputed_flops=0.0), 2400))


@pytest.mark.filterwarnings("error:.*checkpointing.*deprecated")
@pytest.mark.parametrize("with_lora", [False, True])
def test_the_advised_call_turns_checkpointing_off_and_is_not_deprecated(with_lora):
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    inner = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(inner, peft.LoraConfig(target_modules=["q_proj"])) if with_lora else inner
    (layer,) = inner.model.layers
    layer.gradient_checkpointing = True
    (advice,) = [each for each in explained(traced(whole_step), 2400).advice if each.name == "recompute"]
    named = re.findall(r"(\w+_disable)\(\)", advice.change)
    next(getattr(model, name) for name in named if hasattr(model, name))()
    assert not layer.gradient_checkpointing


def test_a_plain_optimizer_and_exposed_collectives_get_advice():
    def step(cuda):
        cuda.mm(64, 64, 64, 500)
        cuda.kernel(NCCL, 300)
        with cuda.op("Optimizer.step#Adam.step", cat="user_annotation"):
            cuda.run("aten::_foreach_lerp_", 200)

    assert gains(explained(traced(step), 1000)) == [("communication", 300), ("optimizer", 100)]


@mock.patch.dict(RULES)
def test_a_new_rule_is_one_decorated_function():
    @rule("toy")
    def halve_the_matmuls(step):
        spent = step.seconds("matmul")
        return Suggestion("Halve the matmuls", f"They take {step.describe(spent)}.", "width // 2", spent / 2)

    rule("silent")(lambda step: None)
    rule("remark")(lambda step: "Only a note.")
    rule("slight")(lambda step: Suggestion("Gain next to nothing", "", "", saved_s=1e-6))
    explanation = explained(traced(tuned), 10000)
    assert gains(explanation) == [("toy", 2500)] and explanation.notes[-1] == "Only a note."
    assert "1. Halve the matmuls" in str(explanation)
    with pytest.raises(ValueError, match="already an advice rule named 'data'"):
        rule("data")(halve_the_matmuls)


def test_a_trace_without_kernels_says_so():
    explanation = explained(traced(lambda cuda: None), 1000, peak_us=200, mamf_us=250, wait_us=100)
    assert parts(explanation) == {"ideal": 200, "mamf_gap": 50, "data": 100, "unseen": 650}
    assert "saw no work" in explanation.notes[0]


def test_a_convolution_is_priced_from_its_recorded_arguments():
    values = ["", "", "", "[2, 2]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1"]
    args = {"Input type": [BF16, BF16, "", *["ScalarList"] * 6], "Concrete Inputs": values}
    shapes = (4, 8, 32, 32), (16, 8, 3, 3), *[()] * 7
    (row,) = explained(traced(lambda cuda: cuda.run("aten::convolution", 1, *shapes, args=args)), 1).matmuls
    assert row.tflops == pytest.approx(2 * 4 * 16 * 16 * 16 * 8 * 9 / 1e6)


def test_retiming_runs_the_products_as_the_step_laid_them_out(monkeypatch):
    found = traced(
        lambda cuda: cuda.mm(21, 16, 32, 100, dtype=FP32, args={"Input Strides": [[1, 21], [16, 1]]})
    )
    seen, mm = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: seen.add((*a.shape, *a.stride())) or mm(a, b, out=out))
    on_cpu = dataclasses.replace(found[1], device_type="cpu")
    assert len(retiming.retime(found[0], on_cpu, torch.device("cpu"))) == 1
    assert seen == {(21, 32, 1, 21), (24, 32, 1, 24)}

    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch, "mm", full)
    assert retiming.retime(found[0], on_cpu, torch.device("cpu")) == {}


@pytest.mark.parametrize("name", ["c10d::_allgather_base_", "_c10d_functional::wait_tensor"])
def test_the_operators_that_a_cpu_waits_in_are_communication(name):
    profile, _ = traced(lambda cuda: cuda.kernel(name, 100))
    assert profile.seconds("communication") == profile.seconds() == pytest.approx(100e-6)
