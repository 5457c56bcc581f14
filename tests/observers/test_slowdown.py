"""A drop in throughput, in runs that generate or that work between their batches."""

import pytest

from mfu_monitor.observers.slowdown import Slowdown
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row, Work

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
