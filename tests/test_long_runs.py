"""Goodput, time left, energy, and what a long run must survive."""

import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from mfu_monitor import MFUCallback, Monitor, MonitorWarning
from mfu_monitor.core.mfu import rates
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.reduce import Reducer, row_of
from mfu_monitor.observers.telemetry import Telemetry
from mfu_monitor.schema.records import STEADY, StepRecord, Work
from tests.support.helpers import PEAKS, FakeTime, Rows, Tiny, fit, ids, monitored, read_log, tiny_net

GIVEN = PEAKS | {"flops_per_batch": 1e9}


def test_goodput_and_time_left_under_lightning(clock):
    class Slow(Tiny):
        def configure_optimizers(self):
            clock.advance(20)
            return super().configure_optimizers()

        def on_save_checkpoint(self, checkpoint):
            clock.advance(2)

    callback = MFUCallback(**PEAKS)
    module = Slow(lambda: clock.advance(1), lambda: clock.advance(3))
    saves = ModelCheckpoint(every_n_train_steps=10, save_top_k=-1)
    options = {"val_check_interval": 5, "num_sanity_val_steps": 1, "enable_checkpointing": True}
    rows = fit(callback, module, [ids()] * 20, saves, validation=[ids()], **options)
    # Before step 10 ends: 11 steps, 2 validations, a save, and a start-up with one sanity check.
    wall_s = 11 + 2 * 3 + 2 + 23
    shares = {"goodput": 11, "validation_fraction": 6, "checkpoint_fraction": 2, "startup_fraction": 23}
    for name, seconds in shares.items():
        assert rows.values(f"perf/{name}")[10] == pytest.approx(seconds / wall_s)
    time_left = dict(zip(rows.steps("perf/time_left_s"), rows.values("perf/time_left_s"), strict=True))
    assert time_left[10] == pytest.approx(9 * (11 + 6 + 2) / 11) and time_left[19] == 0
    summary = callback.summary()
    assert summary.goodput == pytest.approx(20 / 59)
    assert summary.time_outside_steps == pytest.approx(
        {"validation": 12 / 59, "checkpoint": 4 / 59, "startup": 23 / 59}
    )
    assert "33.9% of the wall time; validation 20.3%, checkpoint 6.8%, startup 39.0%" in str(summary)


@pytest.mark.parametrize(
    "options", [{"max_epochs": -1, "max_time": {"seconds": 0.5}}, {"max_time": {"days": 1}}]
)
def test_no_time_left_where_a_timer_may_end_the_run(options):
    rows = fit(MFUCallback(**PEAKS), Tiny(), [ids()] * 5, **options)
    assert rows.steps() and not rows.values("perf/time_left_s")


@given(st.lists(st.tuples(st.sampled_from(["step", "validation", "checkpoint", "other"]), st.integers(1, 9))))
def test_the_shares_of_any_schedule_add_up_to_its_wall_time(schedule):

    schedule, clock = [("step", 1), *schedule], FakeTime()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mfu_monitor.timing.clock.time", clock)
        with Monitor(tiny_net(), **GIVEN) as monitor:
            for what, seconds in schedule:
                with monitor.step(None, accumulating=False) if what == "step" else monitor.paused(what):
                    clock.advance(seconds)
    found = monitor.summary().time_outside_steps | {"step": monitor.summary().goodput}
    spent = {what: sum(s for other, s in schedule if other == what) for what, _ in schedule}
    assert found == pytest.approx({what: seconds / clock.now for what, seconds in spent.items()})


def test_energy_is_what_the_counter_rose_by(monkeypatch, clock):
    class Counting(Telemetry):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.energy_j = 0.0
            cards.append(self)

        def close(self):
            self.energy_j += 3600

    def step(_):
        cards[0].energy_j += 7200
        clock.advance(1)

    cards = []
    monkeypatch.setattr("mfu_monitor.monitor.Telemetry", Counting)
    rows, summary = monitored(tiny_net(), [ids()] * 3, step, flops_per_batch=1)
    assert rows.values("perf/energy_kwh") == pytest.approx([0.002, 0.004, 0.006])
    assert summary.energy_kwh == pytest.approx(0.007) and "7 Wh" in str(summary)


def test_lifetime_flops_of_1e26_reach_the_loggers(clock):
    rows = Rows()
    with Monitor(tiny_net(), log=rows.log_metrics, run_log="log", **PEAKS, flops_per_batch=1e14) as monitor:
        monitor.load_state_dict({"version": 1, "tokens": 1.5e13, "samples": 1e9, "flops": 1e26, "steps": 7})
        with monitor.step(ids(), accumulating=False):
            clock.advance(1)
    assert rows.steps() == [7] and rows.values("perf/total_tokens") == [1.5e13 + 32]
    assert read_log("log")[1]["perf/total_flops"] == 1e26 + 1e14 > 1e26


@given(
    st.lists(
        st.tuples(st.floats(1e9, 1e15), st.floats(1e13, 1e15), st.integers(1, 99)), min_size=2, max_size=9
    )
)
def test_a_jobs_mfu_is_its_work_over_all_its_peaks(ranks):
    records = [
        StepRecord(0, STEADY, Work(f, f / peak, tokens=tokens, seconds=2.0)) for f, peak, tokens in ranks
    ]
    theirs = np.array([(rank, 0, *row_of(record)) for rank, record in enumerate(records)][:0:-1])
    job = Reducer(Layout(data=len(ranks))).add(0, records[0], theirs)
    flops, peaks, tokens = map(sum, zip(*ranks, strict=True))
    found = rates(job.work, job.devices)
    assert (found["perf/mfu"], found["perf/tokens_per_s"]) == pytest.approx((flops / peaks / 2, tokens / 2))


def test_memory_does_not_grow_with_the_steps(clock, monkeypatch):
    monkeypatch.setattr("mfu_monitor.core.steady.MAX_STEP_TIMES", 100)
    batch, sizes = ids(), []
    with Monitor(tiny_net(), run_log="log", **GIVEN) as monitor:
        tracemalloc.start()
        for _ in range(3):
            for _ in range(1000):
                with monitor.step(batch, accumulating=False):
                    clock.advance(1)
            monitor.summary()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 5 * 1000  # the rate of 5 MB in a million steps


def test_a_slow_logger_gets_fewer_rows_that_still_cover_every_step(clock, monkeypatch):
    def log(metrics, step):
        rows.log_metrics(metrics, step)
        host.advance(0.05)

    host, rows = FakeTime(), Rows()
    host.monotonic = host.perf_counter
    monkeypatch.setattr("mfu_monitor.sinks.buffered.time", host)
    with (
        pytest.warns(
            MonitorWarning, match="takes 50 ms a call, so it gets one row for about every 10 s"
        ) as caught,
        Monitor(tiny_net(), log=log, run_log="log", **GIVEN) as monitor,
    ):
        for _ in range(1000):
            with monitor.step(ids(), accumulating=False):
                clock.advance(0.125)
    assert len(caught) == 1 and host.now < 0.01 * clock.now
    assert rows.steps()[:3] == [0, 1, 2] and rows.steps()[-1] == 999
    assert set(rows.values("perf/tokens_per_s")) == {32 / 0.125}
    assert len([line for line in read_log("log") if line["type"] != "warning"]) == 1002


@pytest.mark.parametrize("place", ["a full disk", "a folder that cannot be made"])
def test_a_run_log_that_cannot_be_written_costs_one_warning(place):
    Path("file").touch()
    path = "/dev/full" if place == "a full disk" else "file/logs/run.jsonl"
    if place == "a full disk" and not Path(path).exists():
        pytest.skip("needs /dev/full")
    with pytest.warns(MonitorWarning, match="is not written") as caught:
        rows, _ = monitored(tiny_net(), [ids()] * 5, lambda _: None, run_log=path, flops_per_batch=1)
    assert len(caught) == 1 and rows.steps() == list(range(5))


def test_a_home_that_cannot_be_written_costs_one_warning(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("MFU_MONITOR_HOME", "file/home")
    net = tiny_net()
    with pytest.warns(MonitorWarning, match="could not be saved") as caught:
        rows, _ = monitored(net, [ids()] * 3, net, peak_tflops=None, mamf_tflops=None)
    assert len(caught) == 1 and len(rows.values("perf/mamfu")) == 3


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_after_kill_9_the_run_log_lacks_a_second_at_most():
    program = """
import time, torch
from mfu_monitor import Monitor
with Monitor(torch.nn.Linear(1, 1), run_log="log", flops_per_batch=1, peak_tflops=1, mamf_tflops=1) as monitor:
    for step in range(10_000):
        with monitor.step(None, accumulating=False):
            time.sleep(0.002)
        print(step, time.time(), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline() for _ in range(700)]
        process.kill()
        lines += process.stdout.readlines()
    ended = [float(line.split()[1]) for line in lines if line.endswith(b"\n")]
    logged = [line["step"] for line in read_log("log")[1:]]
    assert logged == list(range(len(logged)))
    assert ended[-1] - ended[min(len(logged), len(ended)) - 1] < 1


def test_a_matmul_peak_that_other_work_held_up_is_neither_used_nor_saved(home, monkeypatch):
    # Every matmul takes as long as the scheduler's turn, as when its threads share their cores.
    slowed = SimpleNamespace(seconds=[0.05] * 4)
    monkeypatch.setattr("mfu_monitor.hardware.mamf.quick_mamf.time_runs", lambda *args, **kwargs: slowed)
    net = tiny_net()
    with pytest.warns(MonitorWarning, match="other work is holding up the CPU"):
        rows, _ = monitored(net, [ids()] * 3, net, peak_tflops=None, mamf_tflops=None)
    assert len(rows.values("perf/mfu")) == 3 and not rows.values("perf/mamfu")
    assert not list(home.rglob("*.json"))
