"""Reading run logs back: the figures, resumes, damage, and files that are something else."""

import cProfile
import gzip
import json
import pstats
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.report.curves import BUCKETS, Points, curve
from mfu_monitor.report.runs import read_runs
from mfu_monitor.schema.records import DevicePeak
from mfu_monitor.schema.summary import Summary
from tests.support.helpers import FIXTURES, PEAKS, Tiny, cli, fit, ids, python, read_log, tiny_net
from tests.support.run_logs import V1, header, step, steps, write


def reported(capsys, *paths):
    capsys.readouterr()
    status, out, err = cli(capsys, "report", *paths, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)["runs"]


def test_a_version_1_log_opens_without_torch():
    result = python("-X", "importtime", "-m", "mfu_monitor", "report", V1, "--output", "page.html", "--json")
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)
    # Two steady steps of 9,361,686,528 FLOPs in 159.452 and 128.963 ms, at 0.194534 TFLOP/s.
    assert json.loads(result.stdout)["runs"][0]["mfu"] == pytest.approx(0.333711, rel=1e-5)
    assert "33.4%" in Path("page.html").read_text(encoding="utf-8")


def test_stored_records_are_read_into_the_classes_of_the_live_ones():
    (run,) = read_runs([V1])
    assert type(run.summary) is Summary and {type(peak) for peak in run.summary.peaks} == {DevicePeak}


def test_a_real_run_prints_as_it_did_and_its_steps_alone_give_the_same_figures(capsys, clock):
    model = tiny_net()
    with Monitor(model, run_log="run.jsonl", **PEAKS) as monitor:
        for number in range(30):
            rows = 2 + number % 3
            batch = {"input_ids": ids(rows), "attention_mask": torch.ones(rows, 8).tril(number % 5)}
            clock.advance(0.01 * (number % 4))
            with monitor.step(batch, accumulating=False):
                model(batch["input_ids"]).sum().backward()
                clock.advance(0.1 + number % 7)
    live = monitor.summary()
    assert cli(capsys, "report", "run.jsonl") == (0, f"{live}\n", "")

    (killed,) = reported(capsys, write(*read_log("run.jsonl")[:-1], name="killed.jsonl"))
    assert not killed["finished"] and killed["left_out"] == live.left_out
    names = "steps steady_steps devices mfu mamfu hfu tflops tokens_per_s samples_per_s padding_fraction"
    for (
        name
    ) in f"{names} data_wait_fraction step_time_p10_s step_time_median_s step_time_p90_s goodput".split():
        assert killed[name] == pytest.approx(getattr(live, name), rel=1e-9) and killed[name], name


def test_a_lightning_run_and_its_resume_are_one_run(capsys):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saver = ModelCheckpoint(".", "saved", every_n_train_steps=5)
    options = {"run_log": "run.jsonl", **PEAKS}
    fit(
        MFUCallback(**options),
        Tiny(),
        [ids()] * 5,
        saver,
        max_epochs=2,
        max_steps=8,
        enable_checkpointing=True,
    )
    fit(MFUCallback(**options), Tiny(), [ids()] * 5, ckpt_path="saved.ckpt", max_epochs=3, max_steps=10)
    (run,) = reported(capsys, "run.jsonl")
    # Lightning 2.4 repeats a step's number.
    assert (run["resumed_at"], run["steps"]) in (([5], 10), ([4], 9)) and run["finished"]


def test_rates_are_summed_work_over_summed_time_of_steady_steps(capsys):
    late = {"straggler_spread": 0.5, "slowest_rank": 1}, {"straggler_spread": 0.25, "slowest_rank": 3}
    log = write(
        header(world_size=4),
        step(0, 50, "warm-up"),
        step(1, 1, **late[0]),
        step(2, 3, **late[1]),
        step(3, 9, "new"),
    )
    (run,) = reported(capsys, log)
    assert (run["mfu"], run["tokens_per_s"]) == pytest.approx((0.1, 500))  # the means of ratios: 0.133, 667
    assert (run["straggler_spread"], run["slowest_rank"]) == (1.25 / 4, 3)
    assert (run["left_out"], run["devices"], run["mamfu"]) == ({"warm-up": 1, "new": 1}, 4, None)


def test_one_step_without_a_count_leaves_mfu_unknown(capsys):
    (run,) = reported(capsys, write(header(), step(0), step(1, without=["mfu"], flops_incomplete=1.0)))
    assert (run["mfu"], run["tokens_per_s"]) == (None, 1000) and run["missing"]


@pytest.mark.parametrize(
    ("flag", "end", "expected"),
    [
        ({}, [], False),
        ({"flops_incomplete": 1.0}, [], True),
        ({"flops_incomplete": 1.0}, [{"type": "summary", "steady_steps": 2, "mfu": 0.2}], True),
        ({}, [{"type": "summary", "steady_steps": 2, "mfu": 0.2, "missing": ["my::kernel"]}], True),
        ({"flops_incomplete": 1.0}, [header(), step(2), {"type": "summary"}], True),
    ],
    ids=["complete", "killed", "by its rows", "by its summary", "before a resume"],
)
def test_an_incomplete_count_is_a_lower_bound(capsys, flag, end, expected):
    log = write(header(), step(0), step(1, **flag), *end)
    (run,) = reported(capsys, log)
    assert (run["lower_bound"], bool(run["missing"]), run["mfu"]) == (expected, expected, pytest.approx(0.2))
    assert ("not counted" in cli(capsys, "report", log)[1]) == expected


def test_the_counters_of_a_killed_run_are_weighted_by_the_time_of_the_steps_that_have_them(capsys):
    read = step(1, 1, ofu=0.6, dram_active=0.1), step(2, 3, ofu=0.2, dram_active=0.5)
    (run,) = reported(capsys, write(header(), step(0, 9), *read, step(3, 9, "compile", ofu=0.0)))
    assert (run["ofu"], run["dram_active"]) == pytest.approx((1.2 / 4, 1.6 / 4))
    (old,) = reported(capsys, V1)
    assert (old["ofu"], old["dram_active"], old["hardware_check"], run["hardware_check"]) == (
        None,
        None,
        "",
        "",
    )


@pytest.mark.parametrize(("ofu", "verdict"), [(0.1, "count too high"), (0.9, "count too low")])
def test_a_killed_runs_rows_tell_how_the_counters_contradict_it(capsys, ofu, verdict):
    log = write(header(), *steps(0, 3), *steps(3, 5, hfu=0.4, ofu=ofu, flops_contradicted=1.0))
    (run,) = reported(capsys, log)
    assert run["hardware_check"] == verdict and "in 2 of 5 steps, first at step 3" in run["notes"][-1]


@pytest.mark.parametrize(
    ("first", "verdict"), [("confirmed", "confirmed"), ("", ""), ("count too low", "count too low")]
)
def test_a_resumed_run_is_confirmed_only_if_every_part_is(capsys, first, verdict):
    ends = [{"type": "summary", "hardware_check": own} for own in (first, "confirmed")]
    (run,) = reported(capsys, write(header(), step(0), ends[0], header(), step(1), ends[1]))
    assert run["hardware_check"] == verdict


def test_a_killed_run_shows_the_warnings_that_were_logged_as_they_happened(capsys):
    first, second = ({"type": "warning", "message": text, "time": 1.5} for text in ("too hot", "too slow"))
    log = write(header(), first, step(0), second, step(1))
    (run,) = reported(capsys, log)
    assert (run["warnings"], run["finished"], run["steps"]) == (["too hot", "too slow"], False, 2)
    assert "warning      too slow" in cli(capsys, "report", log)[1]
    cli(capsys, "report", log, "--output", "page.html")
    assert "<li>too hot</li>" in Path("page.html").read_text(encoding="utf-8")

    end = {"type": "summary", "warnings": ["too slow"]}
    (ended,) = reported(capsys, write(header(), step(0), second, end))
    (resumed,) = reported(capsys, write(header(), step(0), first, second, header(), step(1), second, end))
    assert (ended["warnings"], resumed["warnings"]) == (["too slow"], ["too hot", "too slow"])


def test_a_resume_replaces_the_steps_that_it_did_again(capsys):
    log = write(
        header(),
        *steps(0, 8, 1),
        '{"type":"step","st\n',
        header(),
        *steps(5, 10, 3),
        {"type": "summary", "mfu": 0.9},
    )
    (run,) = reported(capsys, log)
    assert (run["steps"], run["resumed_at"], run["finished"]) == (10, [5], True)
    assert run["mfu"] == pytest.approx(10 * 0.2 / (5 * 1 + 5 * 3))
    assert "3 in all, count once" in run["notes"][0] and "Line 10 " in run["notes"][1]


@pytest.mark.parametrize(
    "then", [[], [header(), *steps(8, 10)]], ids=["ends there", "goes on from the newer"]
)
def test_a_retry_from_an_older_checkpoint_replaces_only_the_steps_that_it_did_again(capsys, then):
    (run,) = reported(capsys, write(header(), *steps(0, 10), header(), *steps(3, 5, 6), *then))
    assert (run["steps"], run["mfu"]) == (10, pytest.approx(10 * 0.2 / (8 * 1 + 2 * 6)))
    assert f"{4 if then else 2} in all, count once" in run["notes"][-1]


def test_runs_that_share_a_file_stay_apart_and_a_resume_finds_its_own(capsys):
    log = write(
        *(header(), *steps(0, 6)),
        *(header(), *steps(0, 6, flops=4e13)),
        *(header(), *steps(4, 9)),  # its total is the first run's
        *(header(device="another"), *steps(9, 12)),
    )
    found = [(run["name"], run["steps"], round(run["mfu"], 6)) for run in reported(capsys, log)]
    assert found == [("run #1", 9, 0.2), ("run #2", 6, 0.4), ("run #3", 3, 0.2)]


@pytest.mark.parametrize("stride", [2, 0], ids=["resumes", "separate runs"])
def test_the_work_grows_in_step_with_the_number_of_parts(stride):
    def calls(parts):
        starts = [stride * part for part in range(parts)]
        log = write(*(line for start in starts for line in (header(), *steps(start, start + 3))))
        with cProfile.Profile() as profile:
            runs = read_runs([log])
        assert [run.summary.steps for run in runs] == ([2 * parts + 1] if stride else [3] * parts)
        return pstats.Stats(profile).total_calls

    assert calls(200) < 4.2 * calls(50)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 6)), min_size=1, max_size=6))
def test_each_step_counts_as_it_was_the_last_time(resumes):
    lines, latest = [], {}
    for seconds, (start, length) in enumerate([(0, 4), *resumes], 1):
        lines += [header(), *steps(start, start + length, seconds, without=["total_flops"])]
        latest |= dict.fromkeys(range(start, start + length), seconds)
    (run,) = read_runs([write(*lines)])
    assert list(zip(*run.curves["step_time_s"].line, strict=True)) == sorted(latest.items())


def test_two_writers_at_once_are_pointed_out(capsys):
    (run,) = reported(capsys, write(header(), step(0), step(1), step(0), step(2)))
    assert "go backwards" in run["notes"][-1]


@given(st.integers(0, V1.stat().st_size))
def test_a_log_that_is_cut_anywhere_gives_its_whole_lines(cut):
    content = V1.read_bytes()
    Path("cut.jsonl").write_bytes(content[:cut])
    whole = sum(match.start() <= cut for match in re.finditer(b"\n", content))
    if not whole:
        with pytest.raises(ValueError, match=r"is empty|is not a run log"):
            read_runs([Path("cut.jsonl")])
        return
    (run,) = read_runs([Path("cut.jsonl")])
    assert (run.summary.steps, run.finished) == (min(whole - 1, 4), whole == 6)
    assert not any("skipped" in note for note in run.notes)


def test_unknown_types_and_fields_are_skipped_and_bad_values_are_counted(capsys):
    newer = [header(colour=1), {"type": "weather"}, step(0, humidity="high"), step(1, mamfu=None)]
    bad = [
        step(2) | {"perf/mfu": "high"},
        step(3) | {"step": -1},
        {"type": "explain"},
        "\0\0\0\n",
        "[" * 5000 + "\n",
    ]
    (run,) = reported(capsys, write(*newer, *bad, step(4, power_w=float("nan"))))
    assert run["steps"] == 3 and "5 lines, from line 5 on" in run["notes"][-1]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", " \r\n\r\n")).rstrip().encode(),
    ],
)
def test_a_log_as_people_save_it_reads_the_same(capsys, save):
    Path("saved.jsonl").write_bytes(save(V1.read_text()))
    assert cli(capsys, "report", "saved.jsonl") == cli(capsys, "report", V1)


def test_joined_logs_may_each_have_a_byte_order_mark(capsys):
    Path("joined.jsonl").write_bytes(V1.read_text().encode("utf-8-sig") * 2)
    assert [(run["steps"], run["notes"]) for run in reported(capsys, "joined.jsonl")] == [(4, [])] * 2


def test_a_log_joined_to_the_torn_end_of_another(capsys):
    runs = reported(capsys, write(header(), step(0), '{"type":"st', header(), *steps(0, 2)))
    assert [run["steps"] for run in runs] == [1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"step,loss\n1,2.5\n", "not JSON Lines, and starts with 'step,loss'"),
        (b'{"loss": 2.5}\n' * 200, "has no run log's header"),
        (b'{\n  "model_type": "gpt2"\n}\n', "not one JSON object each"),
        (b"<!doctype html>", "HTML"),
        (b"\x18\0\0\0\xff\xfe", "binary"),
        (gzip.compress(b"{}", mtime=0), "compressed"),
        (json.dumps(step(7)).encode(), "no header before them"),
        (b'{"type":"header","format":"mfu-mon', "cut short"),
        (json.dumps(header(format="other")).encode(), "the format 'other'"),
        (
            json.dumps(header(version=2, peaks="new")).encode(),
            "version 2, and this mfu-monitor reads up to version 1",
        ),
        (json.dumps(header(version="x")).encode(), "not a format version"),
        (json.dumps(header(peaks=3)).encode(), "the header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_run_log_is_refused_with_the_cause(capsys, content, cause):
    Path("file").write_bytes(content)
    status, out, err = cli(capsys, "report", V1, "file", "--output", "page.html")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err and "file" in err
    assert not Path("page.html").exists()


def test_folders_stand_for_their_logs_and_names_tell_runs_apart(capsys):
    for folder in ("a/version_10", "a/version_9", "b/version_9"):
        write(header(), step(0), name=f"{folder}/mfu_run.jsonl")
    assert [run["name"] for run in reported(capsys, "a", "a/version_9")] == ["version_9", "version_10"]
    assert "== b/version_9 ==" in cli(capsys, "report", "a", "b")[1]
    write(header(), step(0), name="tested/mfu_test.jsonl")
    write(header(), step(0), name="a/mfu_test.jsonl")
    assert len(reported(capsys, "tested")) == 1 and len(reported(capsys, "a")) == 2
    Path("empty").mkdir()
    assert "has no mfu_run.jsonl" in cli(capsys, "report", "empty")[2]
    assert "no file gone" in cli(capsys, "report", "gone")[2]


def test_text_from_a_log_does_not_steer_the_terminal(capsys):
    assert "on ?[2J" in cli(capsys, "report", write(header(device="\x1b[2J"), step(0)))[1]


@given(st.integers(BUCKETS + 1, 20_000), st.data())
def test_a_long_curve_is_short_and_keeps_its_spikes(count, data):
    high, low = data.draw(st.lists(st.integers(0, count - 1), min_size=2, max_size=2, unique=True))
    values = 1 + np.random.default_rng(count).random(count)
    values[high], values[low] = 50, 0.5
    whole = curve(Points(np.arange(count), values), np.arange(count), lambda places: values[places].mean())
    for found, most in ((whole, BUCKETS), (whole.thinned(20), 40)):
        assert {(high, 50), (low, 0.5)} <= set(zip(*found.extremes, strict=True))
        assert len(found.line[0]) <= most and len(found.extremes[0]) <= most


def test_a_long_run_s_line_is_summed_work_over_summed_time():
    (run,) = read_runs([write(header(), *(step(number, 1 + 2 * (number % 2)) for number in range(2400)))])
    assert run.curves["tokens_per_s"].line[1] == pytest.approx(500)
    assert run.curves["step_time_s"].line[1] == pytest.approx(2)


def test_the_stored_log_of_a_gpu_run_opens_whole(capsys):
    """GPT-2 small at batch 16 x 1024 on an H100, with every key of one GPU and an explanation."""
    status, out, _ = cli(capsys, "report", FIXTURES / "run_log_v1_h100.jsonl", "--json")
    (run,) = json.loads(out)["runs"]
    flops_per_token = 6 * (12 * 12 * 768**2 + 768 * 50257) + 12 * 12 * 768 * 1024
    assert status == 0 and (run["steps"], run["notes"]) == (62, [])
    assert run["mfu"] == pytest.approx(run["tokens_per_s"] * flops_per_token / 989.4e12)
    assert run["explanation"]["advice"][0]["name"] == "alignment" and run["energy_kwh"] > 0
