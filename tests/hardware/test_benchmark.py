import itertools

import pytest
import torch

from mfu_monitor import benchmark


def test_statistics_of_known_samples(clock):
    durations = iter([9, 9, 1, 2, 3, 4, 10])
    timing = benchmark(lambda: clock.advance(next(durations)), device="cpu", warmup=2, repeats=5, flops=8e12)
    assert timing.samples == (1, 2, 3, 4, 10)
    assert (timing.mean, timing.median, timing.min, timing.max, timing.quantile(0.25)) == (4, 3, 1, 10, 2)
    assert timing.std == pytest.approx((50 / 4) ** 0.5)
    assert timing.tflops == 2 and timing.notes == () and "2 TFLOP/s" in str(timing)


@pytest.mark.parametrize(("seconds", "repeats"), [(2**-7, 128), (4, 5)])
def test_a_budget_sets_the_repeats_and_a_slow_first_call_does_not(clock, monkeypatch, seconds, repeats):
    monkeypatch.setattr("mfu_monitor.hardware.benchmark.time", clock)
    durations = itertools.chain([60], itertools.repeat(seconds))
    timing = benchmark(lambda: clock.advance(next(durations)), device="cpu", budget_s=1)
    assert timing.samples == (seconds,) * repeats and timing.tflops is None


@pytest.mark.parametrize(
    "argument",
    [{"repeats": 0}, {"warmup": -1}, {"budget_s": 0}, {"flops": "many"}, {"cuda_graph": True}],
    ids=str,
)
def test_wrong_arguments(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        benchmark(list, device="cpu", **argument)


@pytest.mark.gpu
def test_it_says_when_the_host_is_the_bottleneck():
    a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

    def slow_host():
        sum(range(300_000))
        return a @ a

    assert "host" in benchmark(slow_host).notes[0]
    assert not benchmark(slow_host, cuda_graph=True).host_bound
    plain = benchmark(lambda: a @ a)
    assert not plain.host_bound and plain.power_w > 0 and plain.sm_clock_mhz > 0
