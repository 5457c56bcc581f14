"""Each rule on a small trace, with its gain worked out by hand. Times are in microseconds."""

import pytest

from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import Capture
from mfu_monitor.schema.records import Work
from tests.support.traces import FP32, NVJET, explained, gains, traced, tuned

HIDDEN, WIDE = (8, 512, 1024), (8, 512, 4096)
IMAGES = (64, 32, 56, 56)


def named(explanation, name):
    return next((advice for advice in explanation.advice if advice.name == name), None)


def block(cuda):
    cuda.run("aten::copy_", 1500, HIDDEN)
    cuda.run("aten::mul", 1000, HIDDEN)
    cuda.run("aten::add", 500, HIDDEN)
    with cuda.op("aten::mm", (4096, 1024), (1024, 4096)):
        cuda.kernel("Memset (Device)", 100, cat="gpu_memset")
        cuda.kernel(NVJET, 4900)
    cuda.run("aten::silu", 1000, HIDDEN)
    cuda.run("aten::gelu", 1000, WIDE)


def test_compiling_joins_neighbours_of_one_size_and_not_across_a_matmul():
    # The first three become one like the mul. The last two differ in size. Each of the three is 0.9 as long.
    (advice,) = explained(traced(block), 10000).advice
    assert (advice.name, advice.predicted_step_time_s) == ("compile", pytest.approx((5000 + 2700) / 1e6))
    assert "5 elementwise" in advice.evidence and "about 3" in advice.evidence
    assert advice.fastest_step_time_s < advice.predicted_step_time_s < advice.slowest_step_time_s < 0.01


def test_compiled_code_and_a_gain_under_a_tenth_get_no_advice_to_compile():
    def compiled(cuda):
        with cuda.op("CompiledFunction"):
            block(cuda)

    assert explained(traced(compiled), 10000).advice == ()
    assert explained(traced(lambda cuda: (block(cuda), cuda.mm(64, 64, 64, 16000))), 26000).advice == ()


def test_a_host_that_is_busy_with_other_work_is_not_cured_by_compiling():
    def step(cuda):
        block(cuda)
        cuda.device += 1e6

    (advice,) = explained(traced(step), 500000).advice
    assert (advice.name, advice.title) == ("host", "Do less on the host")


def test_a_large_loss_is_found_with_the_casts_of_its_logits():
    def step(cuda):
        cuda.mm(4096, 32000, 1024, 5000)
        cuda.run("aten::copy_", 800, (8, 513, 32000))
        cuda.run("aten::_log_softmax", 1000, (4096, 32000), dtype=FP32)
        with cuda.backward():
            cuda.run("aten::fill_", 300, (4096, 32000))
            cuda.run("aten::_log_softmax_backward_data", 900, (4096, 32000))
            cuda.mm(4096, 1024, 32000, 2000)

    found = traced(step)
    assert found[0].patterns.loss.seconds == pytest.approx(3000e-6)
    # The cast has a size of its own and stays, with the heaviest of the rest.
    assert gains(explained(found, 10000)) == [("loss", 3000 - round(0.9 * 1800))]


def convolutions(norm, strides=(100352, 3136, 56, 1), shape=IMAGES):
    def step(cuda):
        layout = {"Input Strides": [list(strides)] * 2}
        with cuda.op("aten::convolution", shape, (32, 32, 3, 3), args=layout):
            cuda.kernel("void cudnn::engines_precompiled::nchwToNhwcKernel<float>(int)", 700)
            cuda.kernel("sm90_xmma_fprop_implicit_gemm", 3700)
        cuda.run(norm, 5000, shape, args=layout)
        cuda.mm(64, 64, 64, 300)
        cuda.run("aten::add_", 300, shape, shape, args=layout)

    return explained(traced(step), 10000)


def test_channels_last_gains_the_conversions_and_a_slow_batch_norm():
    # A sum goes over such a tensor three times, as batch norm does: 300 us, or 500 at 60% of that speed.
    assert gains(convolutions("aten::native_batch_norm"))[0] == ("channels_last", 700 + 4500)


@pytest.mark.parametrize(
    "model",
    [
        {"norm": "aten::native_group_norm"},
        {"norm": "aten::native_batch_norm", "strides": (100352, 1, 1792, 32)},
        {"norm": "aten::native_batch_norm", "shape": (64, 32, 3136)},
    ],
)
def test_channels_last_is_not_advised_where_it_would_lose_is_on_or_does_not_exist(model):
    assert not named(convolutions(**model), "channels_last")


def mixture(rows, router="aten::topk", repeated=(4096, 512)):
    def step(cuda):
        cuda.mm(4096, 512, 512, 2000)
        cuda.run(router, 100, (4096, 8))
        for count in rows:
            cuda.mm(count, 512, 512, 200)
            cuda.run("aten::silu", 50, (count, 512))
            cuda.run("aten::add_", 1000, repeated)
            cuda.mm(count, 256, 512, 100)
        cuda.run("aten::gelu", 500, (4096, 512))

    return explained(traced(step), 2600 + 1350 * len(rows))


def test_grouping_the_experts_removes_what_each_does_to_all_the_tokens():
    explanation = mixture([1024, 2048, 512, 512 + 8])
    assert gains(explanation)[0] == ("experts", 4 * 1000)
    assert "8 small matmuls" in explanation.advice[0].evidence


def test_an_expert_with_as_many_tokens_as_there_are_experts_does_not_hide_the_stacked_weights():
    assert gains(mixture([1024, 2048, 512, 4], repeated=(4, 512, 512)))[0] == ("experts", 4 * 1000)


def test_equal_layers_and_uneven_ones_without_a_router_are_no_experts():
    assert not named(mixture([1024] * 4), "experts")
    assert not named(mixture([1024, 2048, 512, 520], router="aten::relu"), "experts")


@pytest.mark.parametrize(("host_us", "predicted_us"), [(0, 3004), (12000, 5000)])
def test_less_padding_gains_only_until_the_host_sets_the_pace(host_us, predicted_us):
    def step(cuda):
        cuda.mm(64, 64, 64, 10004)
        cuda.run("aten::_fused_adamw_", 1500)
        cuda.host += host_us

    # Between 10% and 20% of 10 ms stay, with the optimizer. The profiler slowed the host 2.4 times.
    (advice,) = explained(traced(step), 11504, tokens=100, real_tokens=10).advice
    assert advice.predicted_step_time_s == pytest.approx(predicted_us / 1e6, rel=0.002)
    assert ("the host sets the pace" in advice.evidence) == bool(host_us)


def test_a_host_with_less_to_launch_catches_up_sooner_after_a_wait():
    def step(cuda):
        cuda.call("cudaStreamSynchronize")
        cuda.device += 4100
        for _ in range(100):
            cuda.run("aten::mul", 50, HIDDEN)
        cuda.host += 2000

    # One kernel of 45 us is left, and the wait's own 100 us. Of the other 4000, half the launches' share goes.
    advice = named(explained(traced(step), 9100), "compile")
    assert advice.saved_s * 1e6 == pytest.approx(5000 - 45 + 0.99 / 2 * 4000, rel=0.001)
    assert advice.slowest_step_time_s > 4100e-6


def test_many_waits_are_the_advice_also_where_the_host_is_busy_all_the_time():
    def step(cuda):
        for _ in range(100):
            cuda.mm(64, 64, 64, 20)
            cuda.run("aten::_local_scalar_dense", 2, kernel="Memcpy DtoH")
            cuda.run("aten::relu", 20, HIDDEN)
            cuda.call("cudaStreamSynchronize")
            cuda.host += 200
            cuda.device += 30

    names = [advice.name for advice in explained(traced(step), 7200).advice]
    assert names[0] == "sync" and "host" not in names


def test_idle_time_in_steps_that_were_all_listened_to_may_be_the_monitors():
    def is_noted(explanation):
        return any("listened" in note for note in explanation.notes)

    assert is_noted(stalled(4000, is_listened=True))
    assert not is_noted(stalled(4000)) and not is_noted(stalled(100, is_listened=True))


def test_the_time_that_the_host_waits_is_not_its_work():
    def step(cuda):
        cuda.mm(64, 64, 64, 100)
        cuda.call("cudaStreamSynchronize")
        cuda.events[-1]["dur"] = 7000
        cuda.host += 7000 + 2000

    assert traced(step)[0].host.busy_s == pytest.approx(2000e-6, rel=0.01)


@pytest.mark.parametrize(
    ("loader", "change"),
    [
        (None, "another thread"),
        ("_SingleProcess", "num_workers=N, pin_memory=True, persistent_workers=True), with N about"),
        ("_MultiProcessing", "a higher num_workers"),
    ],
)
def test_a_loader_is_blamed_only_if_there_is_one(loader, change):
    def between(cuda):
        if loader:
            cuda.mark(f"enumerate(DataLoader)#{loader}DataLoaderIter.__next__")

    (advice,) = explained(traced(tuned, between), 15000, wait_us=5000).advice
    assert advice.name == "data" and change in advice.change
    assert ("num_workers" in advice.change) == bool(loader)


@pytest.mark.parametrize(("memory", "expected"), [("Pageable", ["pageable"]), ("Pinned", ["data"])])
def test_a_slow_copy_between_batches_is_not_the_loaders_fault(memory, expected):
    def copy(cuda):
        with cuda.op("aten::copy_"):
            cuda.kernel(f"Memcpy HtoD ({memory} -> Device)", 4000, cat="gpu_memcpy")

    assert [advice.name for advice in explained(traced(tuned, copy), 14000, wait_us=4000).advice] == expected


def stalled(idle_us, **stalls):
    profile, recording = traced(lambda cuda: (tuned(cuda), setattr(cuda, "device", cuda.device + 9000)))
    steady = (Work(seconds=(9900 + idle_us) / 1e6),)
    return analyse(profile, Capture(recording=recording, retimings={}, steady=steady, **stalls))


def test_garbage_collection_costs_only_what_the_device_is_idle():
    assert gains(stalled(4000, gc_s=0.003)) == [("gc", round(0.95 * 3000))]
    assert gains(stalled(100, gc_s=0.003)) == []


def test_allocator_retries_are_advice_if_the_device_is_idle_and_else_a_note():
    assert named(stalled(4000, allocator_retries=2), "allocator")
    cheap = stalled(100, allocator_retries=2)
    assert cheap.advice == () and "2 times a step" in cheap.notes[-1]


def test_adding_up_gradients_is_not_what_a_compiler_joins():
    def step(inside):
        def run(cuda):
            cuda.mm(64, 64, 64, 5000)
            for _ in range(5):
                with cuda.backward(), cuda.op(inside):
                    cuda.run("aten::add_", 1000, HIDDEN)

        return explained(traced(run), 10000)

    assert named(step("AddBackward0"), "compile")
    assert not named(step("torch::autograd::AccumulateGrad"), "compile")
