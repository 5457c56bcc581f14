"""Real DeepSpeed on two CPU ranks. The programs are in deepspeed_jobs.py, and run once for all these tests."""

import importlib.util

import pytest

from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import ROOT, VOCAB, WIDTH
from tests.support.ranks import assert_job, column, run_once

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")

TOKENS = 10 + 17  # in a micro-batch of both ranks
FLOPS_PER_TOKEN = 6 * (WIDTH * WIDTH + WIDTH * VOCAB)  # two Linears, with both gradients of each


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return run_once(tmp_path_factory, "deepspeed", ROOT / "tests/distributed/deepspeed_jobs.py")


def assert_three_steps(job, accumulation):
    without, monitored = job
    tokens = accumulation * TOKENS
    assert monitored["updates"] == 3 and monitored["weights"] == without["weights"]
    assert column(monitored, "step_flops") == [tokens * FLOPS_PER_TOKEN] * 3
    assert_job(monitored, tokens, tokens * FLOPS_PER_TOKEN, 2)


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("under", ["engine", "module", "lightning", "trainer"])
def test_a_step_is_one_update_of_the_engine(jobs, under, stage):
    assert_three_steps(jobs(f"{under}-{stage}"), accumulation=4)


@needs_to_watch_compiled
def test_counting_a_compiled_model_does_not_disturb_zero_3s_gathering_of_weights(jobs):
    assert_three_steps(jobs("compiled_zero_3"), accumulation=4)


def test_an_update_that_overflows_is_a_step_too(jobs):
    assert jobs("overflow")[1]["overflows"] == 3
    assert_three_steps(jobs("overflow"), accumulation=4)


@pytest.mark.parametrize(
    "name", [*(f"muon-{stage}" for stage in range(4)), "muon_in_backward", "compiled_muon"]
)
def test_muons_matmuls_are_no_model_flops(jobs, name):
    assert_three_steps(jobs(name), accumulation=1)
