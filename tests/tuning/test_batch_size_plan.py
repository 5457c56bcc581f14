"""The choice of sizes, on made-up curves of speed and memory."""

import math
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mfu_monitor.schema.batch_sizes import OUT_OF_MEMORY, Trial
from mfu_monitor.tuning.batch_size.plan import Plan


def planned(
    speed, limit, objective="throughput", memory=lambda size: None, may_overflow=True, sizes=range(1, 4097)
):
    plan = Plan(sizes, objective, 0.1, may_overflow=may_overflow)
    while (size := plan.next_size()) is not None:
        assert size in sizes
        fits = Trial(batch_size=size, samples_per_s=speed(size), memory_fraction=memory(size))
        plan.add(fits if size <= limit else Trial(batch_size=size, status=OUT_OF_MEMORY))
    assert len(plan.trials) <= (24 if objective == "largest" else 20)
    return plan


def saturating(knee):
    return lambda size: size / (size + knee)


@given(st.integers(1, 5000))
def test_the_largest_size_is_exact_without_any_memory_reading(limit):
    assert planned(saturating(9), limit, "largest").answer() == min(limit, 4096)


@given(st.integers(1, 4000), st.floats(0.01, 0.8), st.floats(0.85, 1))
@example(817, 0.7685, 0.8676)  # which takes more than 20 trials
def test_memory_predicts_the_largest_size(limit, fixed, usable):
    plan = planned(
        saturating(9), limit, "largest", lambda size: usable * (fixed + (1 - fixed) * size / (limit + 0.5))
    )
    assert plan.answer() == limit


@given(st.integers(2, 4000), st.floats(0.01, 0.7), st.floats(0.5, 300), st.booleans())
def test_throughput_leaves_headroom_and_never_crashes_into_the_limit(limit, fixed, knee, may_overflow):
    def memory(size):
        return fixed + (1 - fixed) * size / (limit + 0.5)

    plan = planned(saturating(knee), limit, memory=memory, may_overflow=may_overflow)
    answer = plan.answer()
    roomy = max(size for size in range(1, limit + 1) if memory(size) <= 0.9)
    assert memory(answer) <= 0.9 and max(plan.trials) <= limit
    if may_overflow:
        assert saturating(knee)(answer) >= 0.95 * saturating(knee)(roomy // 8 * 8 or roomy)


@given(st.integers(6, 2000))
def test_a_peak_in_the_middle(peak):
    def speed(size):
        return 1 / (1 + 0.3 * math.log(size / peak) ** 2)

    plan = planned(speed, 10**6)
    assert speed(plan.answer()) >= 0.975


@pytest.mark.parametrize("sharpness", [1, 3, 10])
def test_a_peak_between_two_equally_fast_sizes(sharpness):
    def shortfall(peak):
        answer = planned(lambda size: math.exp(-sharpness * math.log(size / peak) ** 2), 10**6).answer()
        return 1 - math.exp(-sharpness * math.log(answer / peak) ** 2)

    assert max(map(shortfall, range(260, 510, 2))) < 0.025


def test_a_flat_curve_ends_in_a_plateau_at_its_start():
    plan = planned(lambda size: min(size, 48), 10**6)
    assert (plan.answer(), plan.limit, max(plan.trials)) == (48, "plateau", 1024)


def test_only_the_given_sizes_are_tried():
    assert planned(saturating(50), 70, sizes=[1, 2, 3, 5, 6, 10, 15, 25, 30, 50, 75, 150]).answer() == 50


def test_a_limit_between_two_small_multiples_of_8():
    assert 34 <= planned(lambda size: size, 39).answer() <= 36  # a tenth below 40


@given(st.integers(20, 3000))
def test_the_headroom_is_kept_from_a_size_that_ran_out_though_the_readings_left_room(limit):
    plan = planned(lambda size: size, limit, memory=lambda size: 0.6 * size / limit)
    assert 0.75 * limit <= plan.answer() <= 0.9 * min(size for size in plan.trials if size > limit)


@pytest.mark.parametrize("gib", [24, 78, 139])
@pytest.mark.parametrize("fixed_ms", [2, 5, 10])
@pytest.mark.parametrize(("sample_ms", "sample_gib"), [(4.4, 1), (0.25, 0.044)], ids=["GPT-2", "ResNet-50"])
def test_a_steady_gpu_takes_few_trials(gib, fixed_ms, sample_ms, sample_gib):
    tried = []

    def speed(size):
        return size / max(15, fixed_ms + sample_ms * size)

    limit = int((gib - 2) / sample_gib)
    plan = planned(
        lambda size: tried.append(size) or speed(size),
        limit,
        memory=lambda size: (2 + sample_gib * size) / gib,
    )
    roomy = int((0.9 * gib - 2) / sample_gib)
    assert speed(plan.answer()) >= 0.985 * speed(roomy // 8 * 8) and not plan.indistinguishable
    assert len(tried) <= 10 and sum(tried) <= 3 * limit  # bisecting to the limit costs about 6 times it


def noisy_runs(speed, noise, *, seen_within_trials):
    """A hundred searches, in which each timing is off by a factor of about 1 +- noise."""
    for seed in range(100):
        draws = random.Random(seed)
        plan = Plan(range(1, 257), "throughput", 0.1, may_overflow=False)
        for _ in range(60):
            if (size := plan.next_size()) is None:
                break
            timing = speed(size) * draws.lognormvariate(0, noise)
            plan.add(Trial(batch_size=size, samples_per_s=timing, noise=noise * seen_within_trials))
        assert plan.next_size() is None
        yield plan


@pytest.mark.parametrize("seen_within_trials", [0, 0.7], ids=["drift", "jitter"])
@pytest.mark.parametrize("noise", [0.08, 0.2])
@pytest.mark.parametrize("knee", [1, 16])
def test_noisy_runs_agree_on_the_start_of_a_flat_curve(knee, noise, seen_within_trials):
    plans = list(noisy_runs(lambda size: min(size, knee), noise, seen_within_trials=seen_within_trials))
    assert sum(plan.answer() == knee and len(plan.indistinguishable) > 1 for plan in plans) >= 80
    assert sorted(plan.noise for plan in plans)[50] == pytest.approx(noise, rel=0.3)


def test_noise_does_not_hide_a_gain_that_is_clear_of_it():
    assert {plan.answer() for plan in noisy_runs(float, 0.05, seen_within_trials=0.7)} == {256}


def test_steps_that_differ_alike_in_every_trial_are_no_noise():
    plan = Plan([1, 4, 16, 64], "throughput", 0.1, may_overflow=True)
    while (size := plan.next_size()) is not None:
        plan.add(Trial(batch_size=size, samples_per_s=saturating(1)(size), noise=0.05))
    assert (plan.answer(), plan.indistinguishable) == (64, [])


def test_a_size_that_runs_out_of_memory_when_timed_again_is_not_the_answer():
    tried = set()
    plan = Plan([1, 4, 16, 64], "throughput", 0.1, may_overflow=True)
    while (size := plan.next_size()) is not None:
        fails = size in tried and size >= 16
        tried.add(size)
        ran = Trial(batch_size=size, samples_per_s=min(size, 16))
        plan.add(Trial(batch_size=size, status=OUT_OF_MEMORY) if fails else ran)
    assert plan.answer() == 4
