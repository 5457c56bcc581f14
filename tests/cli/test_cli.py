import json
import re
import shutil
from pathlib import Path

import pytest

from mfu_monitor.cli.output import print_table
from mfu_monitor.workloads.gpt import GPTConfig
from tests.support.helpers import FIXTURES, cli, python, read_log


@pytest.mark.parametrize(("args", "text"), [(["--help"], "demo"), (["dashboard", "a/b", "--dry-run"], "HFU")])
def test_help_and_the_dashboard_do_not_import_torch(args, text):
    result = python("-X", "importtime", "-m", "mfu_monitor", *args)
    assert result.returncode == 0 and text in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "text"),
    [([], "and show the curve."), (["mamf"], "--num_warmup_iterations"), (["bench"], "and skewed routing.")],
)
def test_help_is_whole_on_a_narrow_terminal(capsys, monkeypatch, command, text):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, _ = cli(capsys, *command, "--help")
    assert status == 0 and text in " ".join(out.split())


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nonsense"], "No such command"),
        (["demo", "--steps", "0"], "--steps"),
        (["devices", "NVIDIA A16"], "not in the device table"),
        (["devices", "--dtype", "fp7"], "unknown dtype"),
        (["devices", "cuda:99"], "no device"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, args, cause):
    status, out, err = cli(capsys, *args)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    "args",
    [
        ["report"],
        ["report", FIXTURES / "run_log_v1.jsonl", "--output"],
        ["explain"],
        ["explain", "--run-log"],
        ["demo", "--output"],
        ["bench", "model", "--memory-snapshot"],
        ["bench", "model", "--models"],
        ["batch-size"],
    ],
    ids=lambda args: f"{args[0]} {args[-1]}",
)
def test_the_home_of_an_unknown_user_is_a_mistake(capsys, args):
    status, out, err = cli(capsys, *args, "~typo/run.jsonl")
    assert (status, out, err.count("\n")) == (2, "", 1) and "~typo/run.jsonl" in err
    assert not Path("~typo").exists()


def test_a_tilde_is_the_home_folder_or_the_start_of_a_name(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    shutil.copy(FIXTURES / "run_log_v1.jsonl", "~old.jsonl")
    assert cli(capsys, "report", "~old.jsonl", "--output=~/page.html")[0] == 0
    assert Path("home/page.html").exists()


def test_a_users_text_in_a_table_is_neither_markup_nor_a_terminal_command(capsys):
    print_table(["model", "MFU"], [["[red]a\x1b[2J", "5%"]])
    assert capsys.readouterr().out.splitlines() == ["model       MFU", "[red]a?[2J   5%"]


@pytest.fixture
def same_log_levels(monkeypatch):
    # The demo's would outlast the test.
    monkeypatch.setattr("logging.Logger.setLevel", lambda self, level: None)


def test_demo(capfd, same_log_levels):
    status, out, err = cli(capfd, "demo", "--cpu", "--steps", "4", "--json")
    summary = json.loads(out)
    assert 0 < summary["mfu"] <= summary["mamfu"] and summary["tokens_per_s"] > 0
    assert status == 0 and "mamfu=" in err
    # 3 layers of width 192 on 8 x 128 bytes: 6N + 12LHQT for each token.
    per_token = 6 * (3 * 12 * 192**2 + 256 * 192) + 12 * 3 * 192 * 128
    assert read_log(summary["run_log"])[1]["perf/step_flops"] == 8 * 128 * per_token
    assert f"{summary['mfu']:.1%}" in Path(summary["report"]).read_text(encoding="utf-8")


@pytest.fixture
def small_demo(monkeypatch, same_log_levels):
    small = GPTConfig(layers=1, width=32, heads=2, vocab=256, context=16), 2, "32-true"
    monkeypatch.setattr("mfu_monitor.workloads.demo._size_for_machine", lambda use_gpu: small)


def test_the_demo_ends_by_pointing_to_a_report_with_a_waterfall(capsys, small_demo):
    status, out, err = cli(capsys, "demo", "--cpu", "--steps", "12")
    assert status == 0 and "MAMFU" in out and "Stopped" not in err
    assert "Where the MFU goes" in Path(out.split()[-1]).read_text(encoding="utf-8")


def test_a_demo_that_runs_out_of_time_says_so_and_still_has_its_explanation(capsys, monkeypatch, small_demo):
    monkeypatch.setattr("mfu_monitor.workloads.demo.TIME_LIMIT_S", 0)
    status, out, err = cli(capsys, "demo", "--cpu", "--json")
    summary = json.loads(out)
    assert (status, summary["steps"]) == (0, 12) and summary["explanation"]
    assert "Stopped after 12 of 100 steps, since the demo's 0 seconds are up. --steps 100" in err
