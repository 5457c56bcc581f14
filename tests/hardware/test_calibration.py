"""The quick measurement on a device that other work is using, and what is kept of it."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from mfu_monitor import MonitorWarning, device_peak
from mfu_monitor.hardware import calibration
from mfu_monitor.hardware.devices import identify, software
from mfu_monitor.hardware.mamf import quick_mamf
from tests.support.helpers import FIXTURES, FakeTime, ids, monitored, tiny_net

TFLOPS = 0.5


@pytest.fixture
def device(monkeypatch, home):
    """A clock by which a matmul goes at `TFLOPS`, slowed in each timed round by the next list of `rounds`."""
    time = FakeTime()
    state = SimpleNamespace(rounds=iter(()))

    def time_runs(shape, device, repeats, *, warmup=None, flush=None):
        factors = itertools.cycle([1] if warmup is None else next(state.rounds, [1]))
        seconds = [shape.flops / TFLOPS / 1e12 * next(factors) for _ in range(repeats)]
        time.advance(sum(seconds))
        return SimpleNamespace(seconds=seconds)

    monkeypatch.setattr(quick_mamf, "time", time)
    monkeypatch.setattr(quick_mamf, "_ladder", lambda identity: [quick_mamf.Shape(256, 256, 256)])
    monkeypatch.setattr(quick_mamf, "random_matmul", lambda shape, device, precision: shape)
    monkeypatch.setattr(quick_mamf, "time_runs", time_runs)
    return state


def run(**options):
    net = tiny_net()
    rows, summary = monitored(net, [ids()] * 3, net, **{"mamf_tflops": None} | options)
    return rows, summary.peaks[0]


@pytest.mark.parametrize(
    ("rounds", "slower"),
    [
        pytest.param([[1, 1.25, 1.25, 1.25]], (1 + 3 * 1.25) / 4, id="a power cap counts"),
        pytest.param([[1, 1, 1, 9]], 1, id="a few held-up runs are left out"),
        pytest.param([[1, 3]], 1, id="a held-up round is measured again"),
        pytest.param([[1, 3], [2], [1.3]], 1, id="and so are later ones that are slow throughout"),
    ],
)
def test_the_saved_figure_is_of_undisturbed_runs(device, rounds, slower):
    device.rounds = iter(rounds)
    _, peak = run()
    assert peak.mamf_tflops == pytest.approx(TFLOPS / slower) and ", saved 2" in peak.mamf_source
    assert device_peak("cpu", "fp32").mamf_tflops == peak.mamf_tflops


@pytest.mark.parametrize(("mean", "burst"), [(27, 52), (0.037, 0.080)])
def test_on_a_device_that_stays_busy_mamfu_is_withheld_until_a_later_run(device, home, mean, burst):
    device.rounds = itertools.repeat([1, 2 * burst / mean - 1])
    with pytest.warns(MonitorWarning, match="MAMFU is not logged: other work held up") as caught:
        rows, peak = run()
    assert len(caught) == 1 and len(rows.values("perf/mfu")) == 3 and rows.values("perf/mamfu") == []
    assert peak.mamf_tflops is None and "not saved" in peak.mamf_source
    assert f"{mean / burst:.0%} of the fastest run" in peak.mamf_source
    assert list(home.rglob("*.json")) == []
    device.rounds = iter(())
    assert run()[1].mamf_tflops == pytest.approx(TFLOPS)


@pytest.mark.filterwarnings("error::mfu_monitor.MonitorWarning")
def test_a_busy_device_is_no_matter_if_the_figure_was_given(device, caplog):
    device.rounds = itertools.repeat([1, 3])
    rows, peak = run(peak_tflops=None, mamf_tflops=7)
    assert len(rows.values("perf/mamfu")) == 3 and peak.mamf_tflops == 7 and caplog.records == []


def test_retries_go_down_to_shorter_shapes(device, monkeypatch):
    rates = {quick_mamf.Shape(256, 256, 256): 4e11, quick_mamf.Shape(512, 512, 512): 5e11}
    monkeypatch.setattr(quick_mamf, "_scout", lambda *_: rates)
    cpu = torch.device("cpu")
    chosen = []
    for held_up in (0, 2):
        device.rounds = iter([[1, 3, 3]] * held_up)
        chosen.append(quick_mamf.measure_quickly(cpu, identify(cpu), "fp32").shape)
    assert chosen == ["512x512x512", "256x256x256"]


@pytest.mark.parametrize("method", ["quick", "search"])
def test_a_disturbed_file_of_an_earlier_release_opens_but_is_replaced(device, method):
    cpu = identify(torch.device("cpu"))
    path = calibration.path_for(cpu.name, cpu.units, "fp32", software())
    path.parent.mkdir(parents=True)
    earlier = json.loads((FIXTURES / "calibration_v1.json").read_text())
    path.write_text(json.dumps(earlier | {"method": method, "mamf_tflops": 0.0248, "burst_tflops": 0.0679}))
    assert calibration.read(path).mamf_tflops == 0.0248
    peak = device_peak("cpu", "fp32")
    assert peak.mamf_tflops is None and "only 37% of the fastest run" in peak.mamf_source
    assert run()[1].mamf_tflops == pytest.approx(TFLOPS) == calibration.read(path).mamf_tflops


def test_a_figure_that_could_not_be_saved_is_used_and_not_called_saved(device, home):
    home.write_text("a file where the folder should be")
    with pytest.warns(MonitorWarning, match="could not be saved") as caught:
        rows, peak = run()
    assert len(caught) == 1 and len(rows.values("perf/mamfu")) == 3
    assert peak.mamf_source == "quick measurement on this device, not saved (mean at 256x256x256)"


def test_a_trifle_that_cannot_be_measured_does_not_cost_mamfu(device, clock):
    def step(_):
        torch.ones(1000, 2) @ torch.ones(2, 2)
        torch.ones(5, 2, dtype=torch.float64) @ torch.ones(2, 2, dtype=torch.float64)
        device.rounds = itertools.repeat([1, 3])  # fp32 was measured before the step
        clock.advance(1)

    with pytest.warns(MonitorWarning, match="MAMFU is approximate: the 0.50% of FLOPs in fp64") as caught:
        rows, _ = monitored(torch.nn.Linear(1, 1), [None] * 3, step, mamf_tflops=None)
    assert len(caught) == 1
    assert rows.values("perf/mamfu") == pytest.approx([1005 * 8 / TFLOPS / 1e12] * 3, rel=1e-9, abs=0)
