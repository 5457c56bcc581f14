"""`--price`. At 3.60 a device-hour, a device-second costs a thousandth."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor import MonitorWarning, compare
from mfu_monitor.report.live.follower import Follower
from mfu_monitor.text import money
from tests.report import live_logs
from tests.support.helpers import cli, ids, monitored, tiny_net
from tests.support.run_logs import explain, header, steps, write

# Of 125 s so far, 100 were steps, 15 start-up and 10 validation. 900 more steps take 1.1 s each with their pauses.
LAST = {"goodput": 0.8, "startup_fraction": 0.12, "time_left_s": 990.0}


def going_on(*more, name="run.jsonl", seconds=1.0):
    return write(header(world_size=8), *live_logs.steps(0, 100, seconds, **LAST), *more, name=name)


def cost_of(capsys, log):
    return json.loads(cli(capsys, "report", log, "--price", 3.6, "--json")[1])["runs"][0]["cost"]


def test_the_cost_of_a_run_that_goes_on_and_of_its_advice(capsys):
    cost = cost_of(capsys, going_on(explain()))
    figures = [cost[name] for name in ("per_hour", "so_far", "to_the_end", "per_million")]
    assert figures == pytest.approx([28.8, 8 * 0.125, 8 * 0.99, 8.0])
    # The second piece of advice takes the step from 1 s to between 0.5 and 0.8 s, in a run of 1,000 steps.
    assert cost["advice"][1]["per_run"] == pytest.approx([8 * 0.2, 8 * 0.5])
    assert cost["advice"][1]["per_million"] == pytest.approx([8 * 0.2, 8 * 0.5])
    said = "1.00 so far, 7.92 more to the end, 8.00 per million tokens"
    assert said in cli(capsys, "report", "run.jsonl", "--price", 3.6)[1]
    assert "Cost" not in cli(capsys, "report", "run.jsonl")[1]
    cli(capsys, "report", "run.jsonl", "--price", 3.6, "--output", "page.html")
    assert said.replace(", ", " · ") in Path("page.html").read_text(encoding="utf-8")


def test_steps_that_a_resume_does_again_are_paid_twice(capsys):
    log = write(header(), *steps(0, 100), header(), *steps(60, 150, without=["tokens_per_s"]))
    assert (
        cost_of(capsys, log)["so_far"] == Follower(log, price=3.6).read().cost.so_far == pytest.approx(0.19)
    )
    assert cost_of(capsys, log)["unit"] == "sample"


def test_inference_costs_by_the_generated_token(capsys):
    log = write(header(stage="inference"), *steps(0, 5, **live_logs.GENERATION))  # 200 a step, of 1 s
    assert (cost_of(capsys, log)["unit"], cost_of(capsys, log)["per_million"]) == (
        "generated token",
        pytest.approx(5),
    )
    assert compare(log, log, price=3.6).cost.new_per_million == pytest.approx(5)


def test_watch_shows_the_same_cost(capsys):
    log = going_on({"type": "drop", "since": 50, "lost": 0.25}, explain())
    out = cli(capsys, "watch", log, "--once", "--price", 3.6)[1]
    assert " ".join(live_logs.row(out, "Cost")) == "1.00 so far 7.92 more to the end 8.00 per million tokens"
    assert "wastes 7.20 an hour, or 1.80 to the end" in out and "saves 3.20 a run" in out


def test_watch_counts_the_steps_that_it_skims():
    count = 30_000
    log = write(header(), *live_logs.steps(0, count, goodput=1.0))
    assert Follower(log, price=3.6).read().cost.so_far == pytest.approx(count / 1000)


def test_what_a_slowdown_costs():
    cost = compare(going_on(name="a.jsonl"), going_on(name="b.jsonl", seconds=1.25), price=3.6).cost
    assert (cost.base_per_million, cost.new_per_million) == pytest.approx((8, 10))
    assert cost.added_to_run == pytest.approx(8 * (0.125 + 0.9) * 0.2)  # a fifth of NEW's steps' time


def test_a_real_run_costs_its_wall_time_and_names_what_its_drop_wastes(capsys, clock):
    def batches():
        for step in range(300):
            clock.advance(0.1 * (step >= 100))
            yield ids()

    with pytest.warns(MonitorWarning, match="50% lower"):
        monitored(
            tiny_net(), batches(), lambda _: clock.advance(0.1), flops_per_batch=1e9, run_log="run.jsonl"
        )
    cost = cost_of(capsys, "run.jsonl")
    assert (cost["so_far"], cost["to_the_end"]) == (pytest.approx(clock.now / 1000), None)
    assert (cost["drop_since_step"], cost["drop_per_hour"]) == (100, pytest.approx(1.8))


@pytest.mark.parametrize("command", [["report", "x"], ["watch", "x"], ["tune", "x.py"]])
@pytest.mark.parametrize("price", ["-1", "nan", "inf", "$2"])
def test_a_price_that_is_none_is_refused_first(capsys, command, price):
    status, _, err = cli(capsys, command[0], "--price", price, command[1])
    assert status == 2 and "price" in err


@given(st.floats(1e-9, 1e12))
def test_an_amount_keeps_three_digits_and_has_no_exponent(value):
    assert float(money(value).replace(",", "")) == pytest.approx(value, rel=0.005) and "e" not in money(value)
