"""Telling a gain from noise."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from mfu_monitor.tuning.tune.gain import Rounds


def kept_share(gain, noise, seed):
    """How often a change is kept, in 200 comparisons whose timings vary by `noise`."""
    draw, kept = random.Random(seed), 0
    for _ in range(200):
        rounds = Rounds()
        while not rounds.is_settled:
            rounds.add(gain * draw.lognormvariate(0, noise), draw.lognormvariate(0, noise))
        kept += rounds.is_clear_gain
    return kept / 200


@settings(max_examples=8)
@given(noise=st.floats(0.001, 0.3), seed=st.integers(0, 99))
def test_noise_is_seldom_taken_for_a_gain_and_a_gain_well_above_it_is_found(noise, seed):
    assert kept_share(1.0, noise, seed) <= 0.08
    assert kept_share(1.06 + 8 * noise, noise, seed) >= 0.95


def test_a_change_that_wins_every_round_is_kept_however_much_the_gains_differ():
    assert Rounds([1.1, 1.05, 1.04, 9.0, 1.05, 7.0, 1.1, 1.06], [1.0] * 8).is_clear_gain
    assert not Rounds([1.1, 1.05, 0.99, 9.0, 1.05, 7.0, 1.1, 1.06], [1.0] * 8).is_clear_gain
