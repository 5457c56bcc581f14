"""The intervals and the gate, on seeded simulations whose truth is known."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor.report.compare.gate import verdict
from mfu_monitor.report.compare.intervals import Estimate, change, rate
from tests.report.compare.logs import noisy


def speed(base, new):
    """Takes each side's repeats, as step times."""
    return change(*([rate(np.ones(len(times)), times) for times in side] for side in (base, new)))


@pytest.mark.parametrize("correlation", [0, 0.5, 0.8, 0.9])
def test_equal_runs_rarely_fail_and_five_percent_is_caught(correlation):
    random, equal, slower, covered = np.random.default_rng(1), Counter(), Counter(), 0
    for _ in range(500):
        base, new = noisy(random, correlation), noisy(random, correlation)
        found = speed([base], [new])
        covered += found.low <= 1 <= found.high
        equal[verdict(found, 2, [], 200)[0]] += 1
        slower[verdict(speed([base], [new * 1.05]), 2, [], 200)[0]] += 1
    assert equal["slower"] <= 5 and slower["slower"] >= 475 and not slower["passed"]
    assert equal["passed"] >= (495 if correlation < 0.9 else 470)
    assert 0.92 <= covered / 500 <= 0.98


def test_the_variance_is_that_of_an_autoregressions_mean():
    random = np.random.default_rng(0)
    found = np.mean([rate(np.ones(200), noisy(random, 0.8)).variance for _ in range(300)])
    assert found == pytest.approx(0.02**2 / 200 * (1 + 0.8) / (1 - 0.8), rel=0.15)


def test_repeats_that_differ_widen_the_interval():
    random = np.random.default_rng(0)

    def side():
        return [noisy(random, 0, 50, 0.005) * (1 + 0.03 * random.standard_normal()) for _ in range(3)]

    found = [speed(side(), side()) for _ in range(300)]
    assert 0.91 <= np.mean([own.low <= 1 <= own.high for own in found]) <= 0.99


def test_repeats_without_noise_of_their_own_give_students_interval():
    # The logarithms are -0.1, 0 and 0.1 on each side: s = 0.1, and t = 2.776 at 4 degrees of freedom.
    side = [Estimate(np.exp(own)) for own in (-0.1, 0, 0.1)]
    found = change(side, [Estimate(2 * own.value) for own in side])
    assert found.ratio == pytest.approx(2)
    assert np.log(found.high / 2) == pytest.approx(2.776 * 0.1 * (2 / 3) ** 0.5)


def test_steps_that_are_long_for_their_work_are_no_noise():
    tokens = np.random.default_rng(0).integers(100, 2000, 100).astype(float)
    found = change([rate(tokens, tokens / 1000)], [rate(tokens[::-1], tokens[::-1] / 900)])
    assert (found.low, found.high) == pytest.approx((0.9, 0.9))


@given(
    st.lists(st.lists(st.floats(0.1, 10), min_size=3, max_size=30), min_size=2, max_size=5), st.integers(1, 4)
)
def test_swapping_the_sides_inverts_the_ratio_and_its_interval(runs, cut):
    runs, cut = list(map(np.array, runs)), min(cut, len(runs) - 1)
    there, back = speed(runs[:cut], runs[cut:]), speed(runs[cut:], runs[:cut])
    assert there.low <= there.ratio <= there.high
    assert (there.ratio * back.ratio, there.low * back.high) == pytest.approx((1, 1))
