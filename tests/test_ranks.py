import json

import pytest
from helpers import FLOPS_PER_TOKEN, ROOT, python, read_log


def launch(scenario):
    result = python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        ROOT / "tests/two_ranks.py",
        scenario,
    )
    assert result.returncode == 0, result.stderr
    with open("result.json") as file:
        return json.load(file), result.stderr


def test_two_lightning_ranks_add_up_what_each_really_did():
    rows, _ = launch("lightning")
    assert [row["perf/step_tokens"] for row in rows] == [27] * 4
    assert rows[-1]["perf/total_flops"] == 4 * 27 * FLOPS_PER_TOKEN
    assert rows[-1]["perf/mfu"] == pytest.approx(
        27 * FLOPS_PER_TOKEN / rows[-1]["perf/step_time_s"] / (2 * 1000e12)
    )
    assert [line["type"] for line in read_log("mfu_run.jsonl")] == ["header", *["step"] * 4, "summary"]


def test_other_layouts_and_a_rank_that_stops_reporting_give_one_device_and_say_so():
    (unwrapped, uneven), errors = launch("plain")
    assert len(unwrapped) == 4 and all(
        "perf/mfu" in row and "perf/tokens_per_s" not in row for row in unwrapped
    )
    assert [row.get("perf/step_tokens") for row in uneven] == [27, 27, None, None]
    assert errors.count("only data parallelism") == errors.count("rank 1 stopped reporting") == 1


def test_ranks_agree_on_a_batch_size_and_none_hangs():
    (first, second), _ = launch("batch sizes")
    assert first[:2] == [8, 8] and first[:4] == second[:4]
    assert "failed on rank 1 (KeyError" in first[4] and "boom" in second[4]
    assert "cannot be searched safely" in first[5] and first[5] == second[5]
    assert "a step calls barrier" in first[6] and "a step calls barrier" in second[6]
