import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor import Monitor, MonitorWarning
from mfu_monitor.observers.telemetry import Telemetry
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.timing.clock import EventClock
from tests.support.helpers import (
    FIXTURES,
    FLOPS_PER_TOKEN,
    PEAKS,
    Rows,
    ids,
    is_watched,
    monitored,
    read_log,
    tiny_net,
)


@pytest.mark.parametrize("style", ["inside", "outside", "said", "fused", "by hand"])
def test_accumulation(style, clock):
    net, rows = tiny_net(), Rows()
    optimizer = torch.optim.AdamW(net.parameters(), fused=style == "fused")

    def update():
        if style == "by hand":
            with torch.no_grad():
                for parameter in net.parameters():
                    parameter -= parameter.grad
        else:
            optimizer.step()

    with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
        for index in range(7):
            last = index % 3 == 2 or index == 6
            with monitor.step(ids(), accumulating=not last if style == "said" else None):
                if index % 3 == 0:
                    optimizer.zero_grad()
                net(ids()).mean().backward()
                clock.advance(1)
                if last and style != "outside":
                    update()
            if last and style == "outside":
                update()
    assert rows.steps() == [0, 1, 2]
    assert rows.values("perf/step_time_s") == [3, 3, 1]
    assert rows.values("perf/step_flops") == [n * 32 * FLOPS_PER_TOKEN for n in (3, 3, 1)]
    assert monitor.metrics["perf/total_tokens"] == 7 * 32


def test_micro_batches_inside_one_step():
    net = tiny_net()
    group = [{"input_ids": ids()}, {"input_ids": ids(2)}]
    rows, _ = monitored(net, [group], lambda group: [net(b["input_ids"]).mean().backward() for b in group])
    assert (rows.values("perf/step_tokens"), rows.values("perf/step_flops")) == ([48], [48 * FLOPS_PER_TOKEN])


@pytest.mark.parametrize("backward", [True, False])
def test_without_an_optimizer_each_batch_is_a_step(backward):
    net = tiny_net()
    with Monitor(net, **PEAKS) as monitor:
        for _ in range(4):
            with monitor.step(ids()):
                loss = net(ids()).mean()
                if backward:
                    loss.backward()
    assert monitor.summary().steps == 4


def test_pauses_between_and_inside_steps(clock):
    net, rows = tiny_net(), Rows()
    with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
        for _ in range(3):
            clock.advance(1)
            with monitor.paused():
                clock.advance(30)
            with monitor.step(ids()):
                net(ids())
                clock.advance(3)
                with monitor.paused():
                    net(ids(40))
                    clock.advance(50)
    assert rows.values("perf/step_time_s") == [4] * 3
    assert rows.values("perf/data_wait_fraction") == [0.25] * 3
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN / 3] * 3


def test_steady_state_leaves_out_warm_up_and_watched_steps(clock):
    net, steady = tiny_net(), []

    def step(batch):
        net(ids())
        if not is_watched():
            steady.append(1 + len(steady) % 3)
        clock.advance(100 if is_watched() else steady[-1])

    rows, summary = monitored(net, [ids()] * 20 + [(ids(),)], step)
    assert rows.values("perf/step_time_s").count(100) == 3 == sum(summary.left_out.values())
    assert summary.tokens_per_s == pytest.approx(32 * len(steady) / sum(steady))
    assert (summary.step_time_p10_s, summary.step_time_median_s, summary.step_time_p90_s) == (1, 2, 3)


class SlowDevice(EventClock):
    """Takes 1 ms to be given a step and 100 ms to do it."""

    def __init__(self):
        self.host = self.busy_until = 0.0
        self.waits = 0

    def launch(self):
        self.host += 0.001
        self.busy_until = max(self.busy_until, self.host) + 0.1
        self.host = max(self.host, self.busy_until - 0.25)  # its queue is full

    def mark(self):
        return max(self.host, self.busy_until)

    def is_ready(self, mark):
        return mark <= self.host

    def wait(self, mark):
        self.waits += 1
        self.host = max(self.host, mark)

    def seconds(self, start, end):
        assert self.is_ready(end)
        return end - start


@pytest.mark.parametrize("every", [1, 10, 50])
def test_time_is_the_devices_and_it_is_waited_for_only_at_the_end(monkeypatch, every):
    device = SlowDevice()
    monkeypatch.setattr("mfu_monitor.monitor.clock_for", lambda _: device)
    rows, _ = monitored(
        tiny_net(), [ids()] * 100, lambda _: device.launch(), flops_per_batch=1, log_every_n_steps=every
    )
    assert rows.steps() == list(range(every - 1, 100, every))
    assert rows.values("perf/step_time_s") == pytest.approx([0.1] * (100 // every), rel=0.011)
    assert device.waits == 1


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9)), min_size=1, max_size=8), st.integers(1, 4))
def test_totals_are_the_sum_of_the_batches(shapes, every):
    net = tiny_net()
    rows, _ = monitored(
        net, [ids(*s) for s in shapes], lambda b: net(b).sum().backward(), log_every_n_steps=every
    )
    tokens = sum(a * b for a, b in shapes)
    assert rows.values("perf/total_tokens")[-1] == tokens
    assert rows.values("perf/total_flops")[-1] == tokens * FLOPS_PER_TOKEN


def test_images_have_samples_and_no_tokens():
    net = torch.nn.Conv2d(3, 4, 3)
    rows, summary = monitored(net, [(torch.randn(2, 3, 8, 8), torch.tensor([1, 0]))] * 3, lambda b: net(b[0]))
    assert rows.values("perf/total_samples") == [2, 4, 6]
    assert not any("token" in key for _, row in rows.rows for key in row) and "tokens/s" not in str(summary)


def test_a_step_without_matmuls_has_no_mfu_rather_than_zero():
    with pytest.warns(MonitorWarning, match="no matmul"):
        rows, _ = monitored(tiny_net(), [ids()] * 3, lambda _: None)
    assert len(rows.steps()) == 3 and not rows.values("perf/mfu") and not rows.values("perf/step_flops")


def test_an_exception_passes_through_and_the_loop_can_go_on():
    net = tiny_net()
    with Monitor(net, **PEAKS) as monitor:
        with pytest.raises(MemoryError), monitor.step(ids()):
            raise MemoryError
        assert not is_watched()
        with monitor.step(ids()):
            net(ids())
    assert monitor.metrics["perf/total_tokens"] == 32
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


def test_the_run_log_can_be_read_while_the_run_goes_on(slow_steps):
    net, seen = tiny_net(), []
    Path("log.jsonl").write_text('{"type":"step","torn')

    def step(batch):
        net(batch)
        seen.append(Path("log.jsonl").read_text().count("\n"))

    monitored(net, [ids()] * 4, step, run_log="log.jsonl")
    assert seen == [0, 3, 4, 5]
    Path("log.jsonl").write_text(Path("log.jsonl").read_text().partition("\n")[2])
    header, *steps, summary = read_log("log.jsonl")
    assert header["environment"]["torch"] == torch.__version__ and "watched step" in header["flops_source"]
    assert header["peaks"][0]["theoretical_source"] == "peak_tflops argument"
    assert [line["kind"] for line in steps] == ["warm-up"] * 2 + ["steady"] * 2
    assert summary["steady_steps"] == 2


def test_the_run_log_keeps_every_field_of_version_1():
    net = tiny_net()
    monitored(net, [ids()] * 3, net, run_log="log.jsonl")
    ours, released = (
        {line["type"]: line for line in read_log(p)} for p in ("log.jsonl", FIXTURES / "run_log_v1.jsonl")
    )
    assert (ours["header"]["format"], ours["header"]["version"]) == ("mfu-monitor-run-log", 1)
    for kind, line in released.items():
        assert line.keys() <= ours[kind].keys()


def test_nvml_is_asked_for_the_training_device_by_uuid(monkeypatch):
    import pynvml

    millijoules = iter([9_000_000_000, 9_000_250_000])  # since the driver was loaded

    cards = {"GPU-bb": (350_000, 1755, 0x4 | 0x1)}
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=["aa", "bb"][d.index])
    )
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**31)
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": cards.__getitem__,
        "nvmlDeviceGetTotalEnergyConsumption": lambda card: next(millijoules),
        "nvmlDeviceGetPowerUsage": lambda card: card[0],
        "nvmlDeviceGetClockInfo": lambda card, _: card[1],
        "nvmlDeviceGetCurrentClocksEventReasons": lambda card: card[2],
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    telemetry = Telemetry(torch.device("cuda:1"), WarnOnce())
    telemetry.close()
    assert telemetry.latest == {
        "perf/peak_memory_gib": 2,
        "perf/power_w": 350,
        "perf/sm_clock_mhz": 1755,
        "perf/throttle_power_cap": 1,
        "perf/throttle_thermal": 0,
        "perf/throttle_hardware": 0,
    }
    assert telemetry.energy_j == 250


def test_a_missing_nvml_costs_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 2**30)
    with pytest.warns(MonitorWarning, match="power, energy, clock and throttling are not logged"):
        telemetry = Telemetry(torch.device("cuda:0"), WarnOnce())
    telemetry.close()
    assert telemetry.latest == {"perf/peak_memory_gib": 1}
