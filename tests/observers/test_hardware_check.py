"""The GPU's counters check the count. On a CPU, a simulated H100 answers in place of NVML."""

import threading
import time
import types

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor, register_flops
from mfu_monitor.flops.formulas import registry
from mfu_monitor.hardware import counters
from tests.support.helpers import Rows, read_log

pytestmark = pytest.mark.filterwarnings("ignore:mfu-monitor")
STEP_S, PEAKS = 0.1, {torch.bfloat16: 989.4e12, torch.float32: 66.9e12}


class Gemm(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)


@pytest.fixture
def card(monkeypatch, clock, pretend_device):
    card = types.SimpleNamespace(tensor=0.0, fp32=0.0, mhz=1830, processes=1, counters=True, samplers=[])

    def busy_shares(older, newer):
        if card.tensor is None:
            raise PermissionError
        return card.tensor, card.fp32, 0.0, 0.6

    sensors = types.SimpleNamespace(
        has_counters=lambda: card.counters,
        top_clock_mhz=lambda: 1980,
        new_counter_sample=object,
        take_counter_sample=lambda sample: card.mhz,
        busy_shares=busy_shares,
        processes=lambda: card.processes,
        close=lambda samples: None,
    )
    pretend_device("NVIDIA H100 80GB HBM3", 132)
    monkeypatch.setattr("mfu_monitor.observers.hardware_check.has_nvml", lambda device: True)
    monkeypatch.setattr(counters, "Sensors", lambda device: sensors)
    monkeypatch.setattr(counters, "Sampler", lambda sample, *_: card.samplers.append(sample))
    monkeypatch.setattr(registry, "_USER_FUNCTIONS", {})

    def spend(seconds):
        for _ in range(round(seconds / STEP_S)):
            clock.advance(STEP_S)
            if round(clock.now / STEP_S) % 2:
                card.samplers = [sample for sample in card.samplers if sample()]

    card.spend = spend
    return card


def train(card, mfu, dtype=torch.bfloat16, steps=60, between=lambda monitor, step: None, **options):
    register_flops(Gemm, lambda x: mfu * PEAKS[dtype] * STEP_S)
    rows, x = Rows(), torch.ones(2, 2, dtype=dtype)
    with Monitor(nn.Linear(2, 2, dtype=dtype), log=rows.log_metrics, mamf_tflops=999, **options) as monitor:
        for step in range(steps):
            with monitor.step(x, accumulating=False):
                Gemm.apply(x)
                card.spend(STEP_S)
            between(monitor, step)
    return rows, monitor.summary()


@pytest.mark.parametrize(
    ("tflops", "multiprocessors", "top_mhz", "mhz"),
    [(989.4, 132, 1980, 1830), (756.5, 114, 1755, 1620)],  # by NVIDIA's H100 whitepaper: SXM and PCIe
)
def test_the_clock_that_a_peak_assumes(tflops, multiprocessors, top_mhz, mhz):
    assert counters.peak_clock_mhz(tflops, multiprocessors, top_mhz) == pytest.approx(mhz, rel=1e-3)


def test_a_right_count_is_confirmed(card):
    card.tensor, card.mhz = 0.64, 915
    rows, summary = train(card, 0.3, run_log="run.jsonl")
    assert (rows.values("perf/ofu")[-1], summary.ofu) == pytest.approx((0.32, 0.32), rel=1e-3)
    assert rows.values("perf/dram_active")[-1] == pytest.approx(0.6)
    assert summary.warnings == () and rows.values("perf/flops_contradicted") == []
    assert "OFU 32.0%, memory bandwidth 60.0%; the GPU's counters confirm the count" in str(summary)
    assert read_log("run.jsonl")[-1]["hardware_check"] == "confirmed"


@pytest.mark.parametrize(("factor", "shown"), [(2, "60.0%"), (1 / 3, "10.0%")])
def test_a_wrong_flops_per_batch_raises_one_alarm_with_both_figures(card, factor, shown):
    card.tensor = 0.32
    rows, summary = train(card, 0.3, flops_per_batch=factor * 0.3 * 989.4e12 * STEP_S)
    (warning,) = summary.warnings
    assert "32.0%" in warning and shown in warning
    assert f"the count is too {'high' if factor > 1 else 'low'}" in str(summary)
    assert rows.steps("perf/flops_contradicted")[-1] == 59 and rows.steps("perf/flops_contradicted")[0] > 30
    assert bool(rows.values("perf/flops_incomplete")) == ("at least" in str(summary)) == (factor < 1)


@pytest.mark.parametrize(
    ("dtype", "tensor", "fp32", "verdict"),
    [
        (torch.float32, 0.0, 0.55, "confirmed"),
        (torch.float32, 0.5, 0.05, "count too high"),  # bf16 work, taken for fp32
        (torch.bfloat16, 0.0, 0.55, "count too high"),
        (torch.bfloat16, 0.55, 0.15, "confirmed"),
    ],
)
def test_each_precision_is_checked_against_its_own_pipe(card, dtype, tensor, fp32, verdict):
    card.tensor, card.fp32 = tensor, fp32
    assert train(card, 0.5, dtype)[1].hardware_check == verdict


def test_work_outside_the_steps_and_a_short_dip_raise_no_alarm(card):
    def between(monitor, step):
        if step % 25 == 24:
            with monitor.paused("validation"):
                card.tensor = 0.9
                card.spend(5)
        card.tensor = 0.01 if 30 <= step < 40 else 0.11

    rows, summary = train(card, 0.1, steps=100, between=between)
    assert summary.warnings == () and rows.values("perf/flops_contradicted") == [] and summary.ofu < 0.111


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ({"processes": 2}, "another process"),
        ({"counters": False}, "no counters"),
        ({"tensor": None}, "no counters"),
    ],
)
def test_a_card_that_cannot_tell_raises_no_alarm(card, fault, note):
    vars(card).update({"tensor": 0.9} | fault)
    rows, summary = train(card, 0.1)
    assert summary.warnings == () and rows.values("perf/ofu") == [] and note in str(summary)
    assert "processes" in fault or card.samplers == []


def test_a_short_run_is_not_called_confirmed(card):
    card.tensor = 0.32
    assert "count not confirmed: the steady steps took under a second" in str(train(card, 0.3, steps=5)[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "confirmed"), (2, "count too high"), (1 / 3, "count too low")]
)
def test_the_real_counters(factor, verdict):
    layer = nn.Linear(4096, 4096, bias=False, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16)
    layer(x).sum().backward()
    end = time.monotonic() + 5
    with Monitor(layer, flops_per_batch=factor * 4 * x.numel() * 4096) as monitor:
        while time.monotonic() < end:
            with monitor.step(x, accumulating=False):
                layer(x).sum().backward()
    summary = monitor.summary()
    assert not any("counters" in thread.name for thread in threading.enumerate())
    if summary.ofu is None:
        pytest.skip(summary.hardware_note)
    assert summary.hardware_check == verdict and summary.ofu == pytest.approx(summary.mfu / factor, rel=0.15)
