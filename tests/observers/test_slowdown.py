"""The warning of a lasting drop in throughput: when it comes, what it says, and when it must not come."""

import json
import math
import random
import re
import tracemalloc

import pytest

from mfu_monitor import MonitorWarning
from mfu_monitor.observers.slowdown import Slowdown
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import COMPILE, STEADY, Row, Straggler, Work
from tests.support.helpers import ROOT, ids, monitored, tiny_net

TRAINS = Work(flops=1e12, seconds=1.0)


def more(seconds, *parts):
    return TRAINS.plus(Work(flops=0, seconds=seconds, **dict.fromkeys(parts, seconds)))


def warning_of(works):
    warn_once = WarnOnce(quiet=True)
    Slowdown(warn_once).see_rows([Row(number, {}, work=work) for number, work in enumerate(works)])
    return next(iter(warn_once.messages), None)


@pytest.mark.parametrize(
    "works",
    [
        [TRAINS] * 200 + [more(9, "generation_s").plus(Work(flops=0, seconds=2)), *[TRAINS] * 3] * 100,
        [more(1 + step / 10, "generation_s") for step in range(500)],
        [Work(flops=1e9, generation_flops=1e9, seconds=s, generation_s=s) for s in range(1, 200)],
    ],
    ids=["it begins late", "its sequences grow", "there is nothing else"],
)
def test_generation_is_no_slowdown(works):
    assert warning_of(works) is None


def test_a_drop_beside_generation_is_a_share_of_the_whole_step():
    usual = more(2, "generation_s")
    warning = warning_of([usual] * 200 + [usual.plus(Work(flops=0, seconds=1, wait_s=1))] * 200)
    assert "25% lower since step 200. Likely cause: data wait, which rose from 0% to 25%" in warning


def test_work_between_batches_is_named():
    warning = warning_of([TRAINS] * 200 + [more(1, "between_s")] * 200)
    assert "Likely cause: other work between batches, which rose from 0% to 50%" in warning


def warnings_of(steps):
    """Each step is a dict of what differs from 100 ms of work on 1e12 FLOPs."""
    warn_once = WarnOnce(quiet=True)
    slowdown = Slowdown(warn_once)
    for number, step in enumerate(steps):
        work = Work(step.get("flops", 1e12), seconds=step.get("seconds", 0.1), wait_s=step.get("wait_s", 0))
        metrics = {"perf/sm_clock_mhz": step.get("mhz", 1980)}
        if late := step.get("straggler"):
            metrics |= {"perf/straggler_spread": late.seconds / work.seconds, "perf/slowest_rank": late.rank}
        slowdown.see_rows([Row(number, metrics, step.get("kind", STEADY), work=work)])
    return next(iter(warn_once.messages), None)


@pytest.mark.parametrize(
    ("slow_steps", "cause"),
    [
        ([{"seconds": 0.2, "wait_s": 0.1}], "data wait, which rose from 0% to 50%"),
        ([{"seconds": 0.5, "wait_s": 0.4}, {}, {}, {}], "data wait"),  # four workers that cannot keep up
        ([{"seconds": 0.2, "mhz": 990}], "throttling. The SM clock fell from 1980 to 990 MHz"),
        ([{"seconds": 0.2, "straggler": Straggler(0.1, 5)}], "straggler. The others wait for rank 5 for 50%"),
        ([{"seconds": 0.5, "kind": COMPILE}, {}, {}, {}], "recompile"),
        ([{"seconds": 0.2}], "nothing that is monitored says why"),
    ],
)
def test_a_lasting_drop_is_reported_with_its_step_and_cause(slow_steps, cause):
    warning = warnings_of([{}] * 203 + slow_steps * 100)
    assert "lower since step 203." in warning and cause in warning


def test_the_monitor_warns_once_of_a_loader_that_turns_slow(clock):
    def batches():
        for step in range(400):
            clock.advance(0.1 * (100 <= step < 200 or step >= 300))
            yield ids()

    with pytest.warns(MonitorWarning, match="50% lower since step 100. Likely cause: data wait") as caught:
        monitored(tiny_net(), batches(), lambda _: clock.advance(0.1), flops_per_batch=1e9)
    assert len(caught) == 1


@pytest.mark.parametrize("seed", range(3))
def test_no_alarm_on_noise_spikes_or_varying_lengths(seed):
    draw = random.Random(seed)

    def of_length(length):  # short batches use the device far worse
        seconds = (0.05 + length / 20_000) * draw.lognormvariate(0, 0.05)
        return {"flops": length * (1e9 + 1e5 * length), "seconds": seconds}

    lengths = [draw.randint(16, 4096) for _ in range(4000)]
    runs = [
        ({"seconds": 0.1 * draw.lognormvariate(0, sigma)} for sigma in [0.1] * 4000),
        ({"seconds": 0.1 * draw.lognormvariate(0, sigma)} for sigma in [0.5] * 4000),
        ({"seconds": 5 if draw.random() < 0.01 else 0.1} for _ in range(4000)),
        [{}] * 1000 + [{"seconds": 0.2}] * 40 + [{}] * 1000,  # it comes back
        map(of_length, lengths),
        map(of_length, sorted(lengths, reverse=True) * 2),
    ]
    assert [warnings_of(run) for run in runs] == [None] * len(runs)


def test_a_drop_is_seen_through_varying_lengths():
    draw = random.Random(0)
    lengths = [draw.randint(100, 1000) for _ in range(2000)]
    steps = [
        {"flops": n * 1e9, "seconds": (0.05 + n / 1e4) * (1.4 if i >= 1000 else 1)}
        for i, n in enumerate(lengths)
    ]
    assert "29% lower since step 1000." in warnings_of(steps)


def noisy(seed, steps, sigma, memory=0.0):
    """Step times around 100 ms, with AR(1) noise."""
    draw = random.Random(seed)
    level, times = draw.gauss(0, sigma), []
    for _ in range(steps):
        level = memory * level + draw.gauss(0, sigma * math.sqrt(1 - memory**2))
        times.append(0.1 * math.exp(level))
    return times


def with_drop(times, start=0, lost=0.0):
    return [{"seconds": s / (1 - lost) if step >= start else s} for step, s in enumerate(times)]


@pytest.mark.parametrize("percent", [5, 6, 8, 12])
@pytest.mark.parametrize("start", [200, 203, 209])
def test_a_clean_run_warns_of_a_small_drop(percent, start):
    warning = warnings_of(with_drop([0.1] * 500, start, percent / 100))
    assert f" {percent}% lower since step {start}." in warning


@pytest.mark.parametrize(("sigma", "percent"), [(0.01, 6), (0.02, 8), (0.05, 15), (0.1, 30)])
@pytest.mark.parametrize("seed", range(5))
def test_a_drop_well_above_the_noise_gets_its_size_and_step(seed, sigma, percent):
    warning = warnings_of(with_drop(noisy(seed, 1000, sigma), 500 + seed, percent / 100))
    size, since = map(int, re.findall(r"\d+", warning))
    assert size == pytest.approx(percent, abs=1 + 20 * sigma) and since == pytest.approx(500 + seed, abs=5)


def test_the_drop_that_a_quiet_run_warns_of_is_noise_in_a_noisy_one():
    assert "8% lower" in warnings_of(with_drop(noisy(0, 2000, 0.005, 0.8), 1000, 0.08))
    assert warnings_of(with_drop(noisy(0, 2000, 0.05, 0.8), 1000, 0.08)) is None


@pytest.mark.parametrize(
    ("slow", "cause"),
    [
        ({"wait_s": 0.006}, "data wait, which rose from 0% to 6%"),
        ({"mhz": 1868}, "throttling. The SM clock fell from 1980 to 1868 MHz"),
        ({"mhz": 1950}, "nothing that is monitored says why"),
        ({"straggler": Straggler(0.006, 2)}, "wait for rank 2 for 6%"),
    ],
)
def test_a_small_drop_has_its_cause(slow, cause):
    assert cause in warnings_of([{}] * 300 + [slow | {"seconds": 0.106}] * 300)


def test_real_steps_of_an_h100_warn_of_5_percent_and_not_of_4():
    lines = map(json.loads, (ROOT / "tests/fixtures/run_log_v1_h100.jsonl").read_text("utf-8").splitlines())
    times = [line["perf/step_time_s"] for line in lines if line.get("kind") == STEADY] * 30
    assert "5% lower since step 404." in warnings_of(with_drop(times, 404, 0.05))
    assert warnings_of(with_drop(times, 404, 0.04)) is None


def test_warming_up_is_no_drop_and_no_part_of_a_later_one():
    times = [0.1] * 1000 + [0.1 + 0.004 * min(step / 1000, 1) for step in range(4000)]
    assert "8% lower since step 3000." in warnings_of(with_drop(times, 3000, 0.08))


def test_a_slow_decay_is_reported_in_the_end():
    assert "13% lower" in warnings_of(
        [{"seconds": 0.1 + max(step - 1000, 0) / 1e6} for step in range(20_000)]
    )


def test_one_spike_does_not_hide_a_later_drop():
    times = [0.1] * 100 + [0.3] + [0.1] * 900
    assert "8% lower since step 500." in warnings_of(with_drop(times, 500, 0.08))


@pytest.mark.parametrize("seed", range(5))
def test_no_alarm_on_correlated_noise(seed):
    runs = [
        *(noisy(seed, 3000, sigma, memory) for sigma in (0.02, 0.05) for memory in (0.5, 0.95, 0.999)),
        [0.1] * 100 + noisy(seed, 3000, 0.03, 0.95),
        [seconds + (step % 50 == 49) for step, seconds in enumerate(noisy(seed, 3000, 0.01))],
    ]
    assert [warnings_of(with_drop(times)) for times in runs] == [None] * len(runs)


def test_a_little_less_work_in_the_same_time_is_no_drop():
    assert warnings_of([{"flops": 1.04 * 2**40}] * 500 + [{"flops": 0.96 * 2**40}] * 1000) is None


def test_memory_is_bounded_while_a_drop_stays_open():
    slowdown, sizes = Slowdown(warn_once := WarnOnce(quiet=True)), []
    tracemalloc.start()
    for seconds in (1e-5, 2e-5, 2e-5):  # too short in all to be lasting
        for step in range(2000):
            slowdown.see_rows([Row(step, {}, work=Work(1e9, seconds=seconds))])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert not warn_once.messages and sizes[2] - sizes[1] < 20_000
