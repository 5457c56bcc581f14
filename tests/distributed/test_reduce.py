import numpy as np
import pytest

from mfu_monitor.core.mfu import rates
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.reduce import Reducer, row_of
from mfu_monitor.schema.records import STEADY, StepRecord, Work


def test_generation_is_summed_for_tokens_and_averaged_for_times():
    def step(generation_s):
        work = Work(
            flops=30.0,
            peak_s=3.0,
            seconds=10.0,
            generation_s=generation_s,
            generation_flops=10.0,
            generation_peak_s=1.0,
            generated_tokens=60.0,
            prompts=1.0,
            first_token_s=1.0,
            later_tokens=20.0,
            decode_s=generation_s - 1,
            decode_bytes=8e9,
            decode_peak_s=2.0,
        )
        return StepRecord(0, STEADY, work)

    job = Reducer(Layout(data=2)).add(0, step(5.0), np.array([(1, 0, *row_of(step(7.0)))]))
    expected = {
        "generation_fraction": 0.6,
        "training_mfu": 2 / 4,
        "step_generated_tokens": 120,
        "generated_tokens_per_s": 120 / 6,
        "time_per_token_s": 5 / 20,
        "mbu": 2 / 5,
    }
    found = rates(job.work, job.devices)
    assert {name: found[f"perf/{name}"] for name in expected} == pytest.approx(expected)
