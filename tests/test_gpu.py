import operator
import random
import time

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from mfu_monitor import MFUCallback, Monitor, device_peak
from mfu_monitor.hardware.devices import identify
from mfu_monitor.hardware.mamf.quick_mamf import measure_quickly
from tests.support.helpers import FLOPS_PER_TOKEN, Rows, Tiny, fit, ids, monitored, tiny_net

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def test_steady_steps_do_not_sync_and_padding_still_arrives():
    class Quiet(Tiny):
        def log(self, *args, **kwargs):
            pass

    def strict(trainer, module, outputs, batch, index):
        torch.cuda.set_sync_debug_mode("error" if 2 <= index < 419 else "default")

    mask = (torch.arange(8) < torch.tensor([[8], [2]])).long()
    batches = [{"input_ids": ids(2).cuda(), "attention_mask": mask.cuda()}] * 420  # past the first re-check
    callback = MFUCallback()
    try:
        rows = fit(callback, Quiet(), batches, LambdaCallback(on_train_batch_end=strict), accelerator="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows.values("perf/step_real_tokens") == [10] * 420
    assert rows.values("perf/step_flops") == [16 * FLOPS_PER_TOKEN] * 420
    assert callback.summary().warnings == ()
    assert min(rows.values("perf/power_w")) > 5 and min(rows.values("perf/sm_clock_mhz")) > 100


def test_packed_documents_that_change_are_counted_without_a_sync():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    width, heads, length = 128, 2, 512
    net = torch.nn.Linear(width, 3 * width, bias=False, device=CUDA, dtype=torch.bfloat16)
    x = torch.randn(length, width, device=CUDA, dtype=torch.bfloat16)
    cuts = [256] * 20 + list(range(8, 500, 24))
    bounds = [torch.tensor([0, cut, length], dtype=torch.int32, device=CUDA) for cut in cuts]

    def step(batch):
        q, k, v = (each.contiguous() for each in net(x).view(length, 3, heads, -1).unbind(1))
        varlen.varlen_attn(q, k, v, batch["cuts"], batch["cuts"], length, length).float().mean().backward()

    def batches():
        for index, each in enumerate(bounds):
            torch.cuda.set_sync_debug_mode("error" if index > 2 else "default")
            yield {"x": x, "cuts": each}
        torch.cuda.set_sync_debug_mode("default")

    try:
        rows, summary = monitored(net, batches(), step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    pairs = [cut**2 + (length - cut) ** 2 for cut in cuts]
    assert rows.values("perf/step_flops") == [12 * length * width**2 + 12 * width * n for n in pairs]
    assert summary.estimated_fraction == 0 and summary.steady_steps == len(cuts) - 2


def test_listening_stops_for_equal_steps_and_the_allocator_shows_a_change():
    net = torch.nn.Linear(256, 256, bias=False, device=CUDA)
    x = torch.randn(512, 256, device=CUDA)
    lengths = [512] * 30 + [*range(400, 430)]
    is_heard = []

    def step(_):
        is_heard.append(torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect"))
        net(x[: lengths[len(is_heard) - 1]]).sum().backward()
        net.zero_grad()
        time.sleep(0.025)  # so that the allocator is read at each step

    rows, _ = monitored(net, [x] * len(lengths), step)
    flops, expected = rows.values("perf/step_flops"), [4 * n * 256**2 for n in lengths]
    assert flops[:30] == expected[:30] and flops[31:] == expected[31:]
    assert rows.steps("perf/flops_estimated") == [30] and not any(is_heard[20:31]) and all(is_heard[31:])


def test_the_allocator_foretells_dynamic_padding_with_a_head_on_labelled_tokens():
    width, vocab, draw = 256, 1024, random.Random(0)
    layer, head = (torch.nn.Linear(width, n, bias=False, device=CUDA) for n in (width, vocab))
    model, expected, is_heard = torch.nn.ModuleList([layer, head]), [], []

    def step(x):
        is_heard.append(torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect"))
        hidden, labelled = layer(x), draw.randint(20, 100)
        head((hidden @ hidden.mT @ hidden)[:, :labelled]).sum().backward()
        model.zero_grad()
        length = x.shape[1]
        expected.append(4 * (4 * length * width**2 + 12 * length**2 * width + 6 * labelled * width * vocab))

    batches = (torch.randn(4, 32 * draw.randint(4, 12), width, device=CUDA) for _ in range(150))
    rows, summary = monitored(model, batches, step)
    assert rows.values("perf/step_flops") == pytest.approx(expected, rel=0.002)
    assert summary.estimated_fraction == 0 and sum(is_heard[60:]) <= 10


def test_weights_and_random_state_are_bit_identical(home):
    def run(callback):
        lightning.seed_everything(1, verbose=False)
        module = Tiny()
        fit(callback, module, [ids()] * 5, accelerator="cuda", precision="16-mixed")
        return module.state_dict(), torch.cuda.get_rng_state(), torch.get_rng_state()

    torch.testing.assert_close(run(MFUCallback()), run(lightning.Callback()), rtol=0, atol=0)


def test_peak_memory_is_not_reset():
    torch.empty(2**31, dtype=torch.uint8, device=CUDA)
    before, net = torch.cuda.max_memory_allocated(), tiny_net().cuda()
    _, summary = monitored(net, [ids().cuda()] * 3, net)
    assert torch.cuda.max_memory_allocated() == before == summary.peak_memory_gib * 2**30


def test_logged_time_is_the_devices():
    net, rows = torch.nn.Linear(8192, 8192, device=CUDA, dtype=torch.bfloat16), Rows()
    x = torch.randn(16384, 8192, device=CUDA, dtype=torch.bfloat16)
    marks = []
    with Monitor(net, log=rows.log_metrics) as monitor:
        for step in range(42):
            with monitor.step(x, accumulating=False):
                net(x)
            if step in (1, 41):
                torch.cuda.synchronize()
                marks.append(time.perf_counter())
    assert sum(rows.values("perf/step_time_s")[2:]) == pytest.approx(marks[1] - marks[0], rel=0.02)


@pytest.mark.parametrize("loading_s", [0.001, 0.03])
def test_data_wait_is_what_the_device_waited(loading_s):
    """It needs an idle device: another process's kernels delay the events that it compares with."""
    net = torch.nn.Linear(8192, 8192, device=CUDA, dtype=torch.bfloat16)
    x = torch.randn(4 * 16384, 8192, device=CUDA, dtype=torch.bfloat16)
    starts, ends = ([torch.cuda.Event(enable_timing=True) for _ in range(100)] for _ in range(2))

    def batches():
        for index in range(100):
            time.sleep(loading_s)
            starts[index].record()
            yield x
            ends[index].record()

    rows, _ = monitored(net, batches(), net)
    torch.cuda.synchronize()
    waited = [end.elapsed_time(start) / 1000 for end, start in zip(ends[59:], starts[60:], strict=False)]
    fractions, seconds = (rows.values(f"perf/{key}")[60:] for key in ("data_wait_fraction", "step_time_s"))
    assert sum(map(operator.mul, fractions, seconds)) / 40 == pytest.approx(sum(waited) / 40, abs=3e-4)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "tf32", "fp32", "fp8", "int8"])
def test_the_quick_measurement_is_plausible_and_gives_memory_back(dtype):
    peak = device_peak(CUDA, dtype).theoretical_tflops
    if peak is None:
        pytest.skip(f"no {dtype} peak for this card")
    measure_quickly(CUDA, identify(CUDA), dtype)  # cuBLAS keeps a workspace from its first call on
    before = torch.cuda.memory_reserved(), torch.cuda.get_rng_state(), torch.get_float32_matmul_precision()
    measured = measure_quickly(CUDA, identify(CUDA), dtype)
    least = 0.3 if dtype == "int8" else 0.5  # cuBLAS's best int8 product reaches half of an H100's peak
    assert least * peak < measured.mamf_tflops < 1.1 * peak
    assert torch.cuda.memory_reserved() <= before[0] and torch.equal(torch.cuda.get_rng_state(), before[1])
    assert torch.get_float32_matmul_precision() == before[2]


def test_nvtx_ranges(monkeypatch):
    names, start = [], torch.cuda.nvtx.range_start
    monkeypatch.setattr(torch.cuda.nvtx, "range_start", lambda name: names.append(name) or start(name))
    callback = MFUCallback(nvtx=True)
    fit(callback, Tiny(), [ids()] * 3, accelerator="cuda", accumulate_grad_batches=2)
    assert (
        names == ["step 0 batch 0", "step 0 batch 1", "step 1 batch 0"] and callback.summary().warnings == ()
    )
