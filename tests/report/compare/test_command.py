"""`mfu-monitor compare`: its figures, exit statuses and forms of output."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from mfu_monitor import compare
from mfu_monitor.report.runs import read_runs
from tests.report.compare.logs import WORKLOAD, log, noisy
from tests.support.helpers import FIXTURES, cli, python
from tests.support.run_logs import V1, header, step, write

HOSTILE = "\x1b[2J<img src=x> | [a](b) `c` @octocat\n# d"


def gate(capsys, base, new, percent=2):
    status, out, err = cli(capsys, "compare", base, new, "--fail-slower", percent)
    assert not err
    return status, " ".join(out.split())


def test_the_figures_of_a_run_at_half_the_speed(capsys):
    base, new = log("a.jsonl", peak_memory_gib=10.0), log("b.jsonl", 2.0, peak_memory_gib=12.0)
    status, out, _ = cli(capsys, "compare", base, new, "--json")
    found = json.loads(out)
    assert status == 0 and found["speed_ratio"] == pytest.approx(0.5) and found["verdict"] is None
    expected = {
        "throughput": (1000, 500),
        "mfu": (0.2, 0.1),
        "step_time_s": (1, 2),
        "peak_memory_gib": (10, 12),
    }
    for name, (before, after) in expected.items():
        ratio = after / before
        assert list(found[name].values()) == pytest.approx([before, after, ratio, ratio, ratio])
    assert "NEW is 50.0% slower than BASE" in str(compare("a.jsonl", new))


@pytest.mark.parametrize(
    ("seconds", "count", "status", "said"),
    [
        (1.0, 40, 0, "PASSED"),
        (0.5, 40, 0, "2.00 times as fast"),
        (1.02, 40, 0, "PASSED"),  # 2% more time is 1.96% less throughput
        (1.03, 40, 1, "SLOWER"),
        (2.0, 4, 1, "SLOWER"),
        (1.0, 4, 3, "at least 10 steady steps"),
        (2.0, 2, 3, "too few steps"),
        (noisy(np.random.default_rng(0), 0.8, 40, 0.15), 40, 3, "too noisy"),
    ],
)
def test_the_gate(capsys, seconds, count, status, said):
    found, out = gate(capsys, log("a.jsonl"), log("b.jsonl", seconds, count=count))
    assert found == status and said in out


def test_the_status_is_the_processs_own_and_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from mfu_monitor.cli import main; main()"
    result = python("-c", code, "compare", log("a.jsonl"), log("b.jsonl", 2.0), "--fail-slower", 5)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("other", "said", "if_slower"),
    [
        ({"head": {"device": "Other GPU"}}, "different devices", 3),
        ({"head": {"world_size": 2}}, "different devices", 3),
        ({"head": {"stage": "test"}}, "different stages", 3),
        ({"head": {"workload": WORKLOAD | {"fingerprint": "bbbb"}}}, "different workloads", 1),
        ({"head": {"workload": None}, "flops": 3e13}, "different workloads", 1),
    ],
)
def test_runs_that_are_not_like_for_like_never_pass(capsys, other, said, if_slower):
    base = log("a.jsonl")
    status, out = gate(capsys, base, log("b.jsonl", **other))
    assert status == 3 and said in out
    assert said in cli(capsys, "compare", base, "b.jsonl")[1]
    assert gate(capsys, base, log("b.jsonl", 2.0, **other))[0] == if_slower


def test_a_folder_holds_repeats_under_any_name(capsys):
    for name, seconds in (
        ("a/1.jsonl", 0.9),
        ("a/x/mfu_run.jsonl", 1.1),
        ("b/1.jsonl", 0.95),
        ("b/2.jsonl", 1.15),
    ):
        log(name, seconds)
    log("a/1_validation.jsonl", 0.1, head={"stage": "validation"})
    Path("a/data.jsonl").write_text('{"text": "no run log"}\n')
    found = compare("a", "b", fail_slower=2)
    assert found.speed_ratio == pytest.approx((0.9 * 1.1 / (0.95 * 1.15)) ** 0.5)
    assert (found.base.runs, found.new.runs, found.verdict) == (2, 2, "cannot tell")
    assert compare("a/1.jsonl", "b/1.jsonl", fail_slower=2).verdict == "slower"
    log("b/3.jsonl", head={"device": "Other GPU"})
    assert "NEW differ in device, workload or commit" in gate(capsys, "a", "b")[1]


def test_of_a_log_that_was_appended_to_the_last_run_counts_and_commits_are_no_repeats(capsys):
    for name, commit in (("new/1.jsonl", "a"), ("new/2.jsonl", "b")):
        log(name, head={"origin": {"git_commit": commit}})
    assert gate(capsys, log("a.jsonl"), "new")[0] == 3
    Path("b.jsonl").write_text(Path("a.jsonl").read_text() + log("c.jsonl", 2.0).read_text())
    status, out = gate(capsys, "a.jsonl", "b.jsonl", "2%")
    assert status == 1 and "1 of its 2 runs are left out" in out


def test_a_run_that_keeps_recompiling_does_not_pass_but_one_that_compiles_at_first_does(capsys):
    def compiling_at(numbers):
        steps = (step(n, 4.0, "compile") if n in numbers else step(n) for n in range(40))
        return write(header(), *steps, name="b.jsonl")

    assert gate(capsys, log("a.jsonl"), compiling_at([0, 1, 5]))[0] == 0
    status, out = gate(capsys, "a.jsonl", compiling_at(range(10, 40, 2)))
    assert status == 3 and "keeps recompiling" in out and "80% of its later time" in out


def test_longer_pauses_and_a_drop_are_named():
    drop = {"type": "drop", "since": 30, "lost": 0.2}
    text = str(compare(log("a.jsonl"), log("b.jsonl", goodput=0.4, validation_fraction=0.6, after=[drop])))
    assert "add 150% to the time of NEW's steps, and 0%" in text and "dropped by 20% at step 30" in text


def test_batches_of_changing_shapes_are_one_workload():
    random = np.random.default_rng(0)

    def padded(name):
        tokens = random.integers(500, 1500, 40).tolist()
        steps = (step(n, own / 1000, flops=2e10 * own, tokens_per_s=1000.0) for n, own in enumerate(tokens))
        return write(header(), *steps, name=name)

    assert not any(compare(padded("a.jsonl"), padded("b.jsonl")).obstacles for _ in range(60))


def test_a_long_run_has_the_rate_of_all_its_steps():
    seconds = noisy(np.random.default_rng(0), 0.9, 3001)
    found = compare(log("a.jsonl"), log("b.jsonl", seconds))
    assert found.speed_ratio == pytest.approx(1 / seconds.mean())
    width = np.log(found.throughput.high / found.speed_ratio)
    assert width == pytest.approx(2 * 0.02 * (19 / 3001) ** 0.5, rel=0.5)


def test_dropping_padding_is_no_slowdown():
    base = log("a.jsonl", padding_fraction=0.75)
    new = log("b.jsonl", 0.5, tokens_per_s=500.0, flops=5e12)  # the same 250 real tokens, in half the time
    found = compare(base, new)
    assert (found.unit, found.speed_ratio) == ("real token", pytest.approx(2))


def test_without_tokens_or_steady_steps_it_goes_by_what_there_is():
    assert compare(log("a.jsonl"), log("b.jsonl", 2.0, without=["tokens_per_s"])).unit == "sample"
    bare = log("c.jsonl", 2.0, without=["tokens_per_s", "samples_per_s", "mfu", "tflops"])
    found = compare("a.jsonl", bare)
    assert (found.unit, found.speed_ratio, found.mfu) == ("step", 0.5, None)
    cold = write(header(), step(0, 9.0, "warm-up"), step(1, 4.0, "warm-up"))
    found = compare("a.jsonl", cold, fail_slower=2)
    assert (found.speed_ratio, found.verdict) == (
        pytest.approx(0.25),
        "cannot tell",
    ) and "No step was steady" in str(found)


def test_logs_of_the_first_release_compare(capsys):
    h100 = FIXTURES / "run_log_v1_h100.jsonl"
    status, out = gate(capsys, h100, h100)
    assert status == 0 and "222,498 222,498 +0.0%" in out and "names no model" in out
    status, out = gate(capsys, V1, h100)
    assert status == 3 and "different devices" in out


def test_a_log_of_version_0_2_opens_whole():
    (run,) = read_runs([FIXTURES / "run_log_v1_with_workload.jsonl"])
    assert run.header.workload == run.summary.workload and run.header.workload.batch == "32x1024"
    assert (run.header.origin.command, run.drop.since, run.notes) == ("train.py --hf-token ***", 15, [])
    found = compare(FIXTURES / "run_log_v1_h100.jsonl", run.path)
    assert found.speed_ratio > 1.5 and found.kernels and not found.modules


def test_text_from_a_log_stays_text(capsys):
    head = {
        "device": HOSTILE,
        "origin": {"command": f"a.py --x {HOSTILE}"},
        "environment": {"torch": HOSTILE},
    }
    logs = (
        log("a.jsonl", head={"origin": {"command": "a.py"}, "environment": {"torch": "2"}}),
        log("b.jsonl", head=head),
    )
    assert "\x1b" not in cli(capsys, "compare", *logs)[1] + str(compare(*logs))
    markdown = cli(capsys, "compare", *logs, "--markdown")[1]
    assert markdown.startswith("### mfu-monitor: ") and "| tokens/s | 1,000 | 1,000 | +0.0% |" in markdown
    assert not re.search(r"\x1b|@o|(?<!\\)(<img|\[a|`)|^# d", markdown, re.M)
    (row,) = (line for line in markdown.splitlines() if line.startswith("| torch"))
    assert len(re.findall(r"(?<!\\)\|", row)) == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a.jsonl", "none.jsonl"], "there is no file none.jsonl"),
        (["a.jsonl", "empty.jsonl"], "empty.jsonl has no finished step"),
        (["a.jsonl", "a.jsonl", "--fail-slower", "nan"], "a percentage"),
        (["a.jsonl", "a.jsonl", "--fail-slower", "-5"], "a percentage"),
        (["a.jsonl", "a.jsonl", "--price", "0"], "a positive number"),
        (["a.jsonl", "a.jsonl", "--json", "--markdown"], "not both"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, arguments, cause):
    log("a.jsonl")
    write(header(), name="empty.jsonl")
    status, out, err = cli(capsys, "compare", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_the_page_of_several_runs_has_the_same_comparison(capsys):
    logs = log("a.jsonl"), log("b.jsonl", 2.0, data_wait_fraction=0.5, head={"device": "<b>GPU"})
    assert cli(capsys, "report", *logs, "--output", "page.html", "--price", "3.6")[0] == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert "b is 50.0% slower than a" in page and "<td>-50.0% to -50.0%</td>" in page
    assert all(cause in page for cause in compare(*logs).causes) and "<b>GPU" not in page
    assert "NEW costs 1.00 more per million tokens" in page
