"""The live view keeps up with a log whatever happens to the file, and tells a stall from a pause."""

import os
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mfu_monitor.report.live.follower import Follower
from mfu_monitor.report.live.status import State
from tests.report.live_logs import append, encoded, screen, status_of, steps, warning
from tests.support.run_logs import header, write

SUMMARY = {"type": "summary", "steps": 10, "steady_steps": 10, "mfu": 0.2}


@pytest.fixture
def later(monkeypatch):
    """Moves the watcher's own clock on."""
    clock = SimpleNamespace(passed=0.0, time=time.time)
    clock.monotonic = lambda: time.monotonic() + clock.passed
    for module in ("follower", "status", "folder"):
        monkeypatch.setattr(f"mfu_monitor.report.live.{module}.time", clock)

    def advance(seconds):
        clock.passed += seconds

    return advance


def seen(status):
    window = status.window
    figures = window.now, window.mean, window.first_number, window.last_step.step
    return figures, status.counts, status.warnings, status.damaged_lines, status.summary, status.stall_after_s


@pytest.mark.parametrize("seed", range(5))
def test_any_chunking_of_a_log_gives_the_same_view(seed):
    rng = random.Random(seed)
    first, second = (
        [steps(n, n + 1, rng.uniform(0.5, 3), kind=rng.choice(["steady", "watched"]))[0] for n in numbers]
        for numbers in (range(12), range(8, 20))
    )
    data = encoded(header(), *first) + b'{"type":"step","st\n'
    data += encoded(header(device="é日本"), *second[:5], warning("\N{ROCKET} é" * 40), *second[5:], SUMMARY)
    follower = Follower(Path("run.jsonl"))
    cuts = sorted(rng.sample(range(1, len(data)), 40))
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        append(data[start:end])
        assert not follower.refresh().problem
    assert seen(follower.status) == seen(Follower(append(data, name="whole.jsonl")).read())
    assert (follower.status.damaged_lines, follower.status.counts["tokens"]) == (1, 24_000)


def test_a_torn_line_waits_for_its_end_and_a_whole_one_needs_no_newline():
    data = encoded(header(), *steps(0, 3))
    follower = Follower(append(data[:-20]))
    assert follower.read().window.last_step.step == 1
    append(data[-20:-1])
    assert follower.read().window.last_step.step == 2
    append(b"\n")
    assert (follower.read().damaged_lines, follower.status.counts["tokens"]) == (0, 3000)


def test_an_over_long_line_is_one_damaged_line(monkeypatch):
    monkeypatch.setattr("mfu_monitor.report.live.tail.MAX_LINE_LENGTH", 1000)
    follower = Follower(append(encoded(header(), *steps(0, 2)) + b"x" * 3500))
    follower.read()
    append(b"\xff" * 3600 + b"\n" + encoded(*steps(2, 4)))
    assert (follower.read().window.last_step.step, follower.status.damaged_lines) == (3, 1)


def test_a_refresh_reads_only_what_is_new():
    path = append(header(), *steps(0, 300))
    follower = Follower(path)
    follower.read()
    with path.open("r+b") as file:  # damage that a second reading would find
        file.seek(path.stat().st_size // 2)
        file.write(b"\0" * 2000)
    append(*steps(300, 301))
    assert (follower.read().window.last_step.step, follower.status.damaged_lines) == (300, 0)
    assert Follower(path).read().damaged_lines == 1


def test_a_long_log_is_skimmed_without_losing_a_header_a_warning_a_pause_or_a_token(monkeypatch):
    monkeypatch.setattr("mfu_monitor.report.live.tail.UNSKIMMED_BYTES", 400_000)
    monkeypatch.setattr("mfu_monitor.report.live.tail._SKIMMED_AT_ONCE", 30_000)
    records = [header(), *steps(0, 500, ago=9000), header(device="other"), *steps(400, 700, ago=2900)]
    records += [*steps(700, 1000, ago=2000), warning("early"), *steps(1000, 3000)]
    path = append(*records)
    status = Follower(path).read()
    assert (status.header.device, [own.message for own in status.warnings]) == ("other", ["early"])
    assert (status.window.first_number, status.counts["tokens"]) == (2000, 1000 * (500 + 2600))
    assert status.stall_after_s == pytest.approx(5 * 1 + 2 * 600, abs=5)
    append(header(world_size="many"))
    with pytest.raises(ValueError, match=f"line {len(records) + 1}: the header is damaged"):
        Follower(path).read()


@pytest.mark.parametrize("length", [3, 10, 30], ids=["shorter", "as long", "longer"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_replaced_log_is_read_from_its_start(length, in_place):
    def log(count, flops):
        return encoded(header(), *(step | {"time": 1e9} for step in steps(0, count, flops=flops)))

    path = append(log(10, 2e13))
    follower = Follower(path)
    follower.read()
    if in_place:
        path.write_bytes(log(length, 4e13))
    else:
        append(log(length, 4e13), name="new").replace(path)
    status = follower.read()
    assert status.window.mean.values["mfu"] == pytest.approx(0.4)
    assert (status.counts["flops"], status.damaged_lines) == (4e13 * length, 0)


def test_a_log_may_come_late_go_away_and_be_something_else_for_a_while():
    path = Path("run.jsonl")
    follower = Follower(path)
    assert "no such file" in screen(follower.refresh()) and follower.status.state is State.WAITING
    append(header(), *steps(0, 5))
    assert follower.refresh().state is State.RUNNING
    path.unlink()
    assert "The log is gone" in screen(follower.refresh()) and follower.status.window.last_step.step == 4
    path.write_text("loss,step\n" * 200)
    assert "not a run log" in follower.refresh().problem and "not a run log" in follower.refresh().problem
    write(header(), *steps(0, 2))
    assert (follower.refresh().problem, follower.status.window.last_step.step) == ("", 1)


def test_a_resume_revives_a_run_and_its_counts_never_fall():
    follower = Follower(append(header(), *steps(0, 10), warning("old"), SUMMARY))
    assert (follower.read().state, follower.status.counts["tokens"]) == (State.ENDED, 10_000)
    append(header(), *steps(4, 6))  # from a checkpoint after four steps
    status = follower.read()
    assert (status.state, status.warnings) == (State.RUNNING, ())
    assert status.counts == {"tokens": 12_000, "flops": 12 * 2e13}
    assert re.search("Step 5 .* 6,000 tokens .* resumed at step 4", screen(status))
    append(header(), *steps(0, 1))  # another run
    assert follower.read().counts["tokens"] == 13_000


@pytest.mark.parametrize(
    ("seconds", "kind", "limit_s"), [(0.1, "steady", 30), (60, "steady", 300), (0.1, "warm-up", 300)]
)
def test_the_silence_that_is_a_stall_follows_the_step_time(seconds, kind, limit_s):
    for ago, state in ((limit_s - 10, State.RUNNING), (limit_s + 10, State.STALLED)):
        assert status_of(header(), *steps(0, 8, seconds, ago=ago, kind=kind)).state is state


def test_a_pause_that_the_run_has_had_is_no_stall_even_after_a_resume(later):
    follower = Follower(append(header(), *steps(0, 5, ago=405), *steps(5, 10)))  # 400 s of validation
    append(header(), *steps(10, 12))
    follower.read()
    later(700)
    assert re.search("RUNNING .* no step for 11 min 4. s; a stall at 13 min 25 s", screen(follower.read()))
    later(200)
    assert follower.status.state is State.STALLED  # without a new reading
    append(*steps(12, 13))
    assert follower.read().state is State.RUNNING


def test_the_users_limit_replaces_the_runs():
    path = append(header(), *steps(0, 5, ago=100))
    assert [Follower(path, limit).read().state for limit in (50, 200)] == [State.STALLED, State.RUNNING]


def test_a_host_whose_clock_is_behind_is_doubted_only_until_its_next_step():
    follower = Follower(append(header(), *steps(0, 5, ago=3600)))
    assert re.search("STALLED.*clocks differ", screen(follower.read()), re.S)
    append(*steps(5, 6, ago=3599))
    assert follower.read().state is State.RUNNING


def test_a_host_whose_clock_is_ahead_cannot_hide_a_stall():
    path = append(header(), *steps(0, 5, ago=-3600))
    assert Follower(path).read().state is State.RUNNING
    os.utime(path, (time.time() - 100,) * 2)
    assert Follower(path).read().state is State.STALLED


def test_a_folder_stands_for_its_newest_training_log(later):
    def name_after(*records, name):
        later(10)
        # File times can be coarser than this test.
        os.utime(append(*records, name=f"logs/{name}"), (next(times),) * 2)
        return follower.refresh().name

    times = iter(range(int(time.time()) + 1, 2**40))
    follower, run = Follower(Path("logs")), [header(), *steps(0, 3)]
    assert follower.refresh().state is State.WAITING
    name_after({"text": "a data set"}, name="train.jsonl")
    assert follower.status.problem == "The folder has no run log yet."
    assert name_after(*run, name="version_9/mfu_run.jsonl") == "logs/version_9"
    assert name_after(*run, name="version_9/mfu_test.jsonl") == "logs/version_9"
    assert name_after(*run, name="deep/er/mine.jsonl") == "mine"
    assert name_after(*steps(3, 4), name="version_9/mfu_run.jsonl") == "mine"  # which still runs
    append(SUMMARY, name="logs/deep/er/mine.jsonl")
    follower.refresh()
    assert name_after(*steps(4, 5), name="version_9/mfu_run.jsonl") == "logs/version_9"
    assert name_after(*run, name="version_10/mfu_test.jsonl") == "mfu_test"
