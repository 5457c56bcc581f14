"""`mfu-monitor run`, as a real process around real scripts."""

import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import typer

from mfu_monitor.cli import app
from mfu_monitor.options import Options
from tests.launch.scripts import plain
from tests.support import wandb_files
from tests.support.following import BATCH, TOKENS, logged
from tests.support.helpers import cli

SCRIPTS = Path(__file__).with_name("scripts")
RUN = [sys.executable, "-m", "mfu_monitor", "run"]
MEASURED = ["--run-log", "run.jsonl", "--peak-tflops", "1000", "--mamf-tflops", "800"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}


def run(*args, stdin="", launcher=RUN, **env):
    return subprocess.run([*launcher, *args], input=stdin, env=os.environ | env, timeout=200, **PIPES)


def script(text, name="script.py"):
    Path(name).write_text(text)
    return name


def test_a_loop_is_measured_and_trains_as_it_would_beside_a_worker_and_wandb(tmp_path):
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    result = run(*MEASURED[2:], "--price", "2", SCRIPTS / "plain.py", "worker", "wandb", **folders)
    assert result.returncode == 0, result.stderr
    assert result.stdout == f"{plain.main([])}\n"
    (log,) = Path("mfu_runs").glob("*/mfu_run.jsonl")
    assert logged(log).tokens == [2 * TOKENS] * 6 and logged(log).flops == [2 * BATCH] * 6
    assert "steady steps of 6" in result.stderr and "Warning" not in result.stderr
    assert result.stderr.endswith(f"Open the report in a browser: {log.with_name('report.html')}\n")
    page = log.with_name("report.html").read_text("utf-8")
    assert "MAMFU" in page and "2.00 a device-hour" in page and "Cost, at 2.00 a device-hour" in result.stderr
    rows = wandb_files.history(tmp_path)
    assert [row["perf/step_tokens"] for row in rows if "perf/step_tokens" in row] == [2 * TOKENS] * 6
    assert sum("loss" in row for row in rows) == 6
    steady = logged(log).records[-1]["tokens_per_s"]
    assert wandb_files.summary(tmp_path)["perf/tokens_per_s"] == pytest.approx(steady)
    assert wandb_files.config(tmp_path).keys() >= {"mfu_monitor"}


@pytest.mark.parametrize(
    ("habit", "statuses", "error"),
    [
        ("crash", [1], "ArithmeticError"),
        (
            "interrupt",
            [-2, 1],
            "KeyboardInterrupt",
        ),  # torch's exit handlers can make Python forget the signal
    ],
)
def test_the_summary_follows_a_crash_or_ctrl_c(habit, statuses, error):
    result = run(*MEASURED, SCRIPTS / "plain.py", habit)
    assert result.returncode in statuses and result.stderr.count("Traceback") == 1
    assert result.stderr.index(error) < result.stderr.index("steady steps of 4")
    assert (
        logged("run.jsonl").flops == [2 * BATCH] * 4 and logged("run.jsonl").records[-1]["type"] == "summary"
    )
    assert Path("run_report.html").exists()


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 for the CPU"
)
def test_ddp_and_fsdp2_under_torchrun_until_the_limit_of_steps():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", SCRIPTS / "ranks.py"]
    result = run(*MEASURED, "--steps", "7", "--", *command, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0 and "MonitorWarning" not in result.stderr, result.stderr
    rows = logged("run.jsonl").rows
    batches = [4, 4, 4, 4, 2, 1] + [6] * 7  # of both ranks
    assert [row["perf/step_tokens"] for row in rows] == [count * TOKENS for count in batches]
    assert [row["perf/step_flops"] for row in rows] == [count * BATCH for count in batches]
    assert result.stderr.count("mfu-monitor: ") == 2 and "ended after 7 steps" in result.stderr


POOL = """
import multiprocessing
from tests.launch.scripts.plain import main
try:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(main, [[]])
    print("final save")
finally:
    print("cleaned up")
"""


def test_the_limit_of_steps_also_ends_a_parent_process_and_a_shell_script():
    result = run(
        *MEASURED, "--steps", "2", "--", "sh", "-c", f"'{sys.executable}' {script(POOL)}; echo upload"
    )
    assert (result.returncode, result.stdout) == (0, "cleaned up\n"), result.stderr
    assert logged("run.jsonl").flops == [2 * BATCH] * 2 and "ended after 2 steps" in result.stderr


ECHO = """
import os, sys
print(sys.argv, __name__, os.path.basename(__file__), sys.path, sys.flags, input(), "torch" in sys.modules)
print("to stderr", file=sys.stderr)
sys.exit(7)
"""


@pytest.mark.parametrize("way", [["script.py"], ["-m", "script"], ["--", sys.executable, "script.py"]])
def test_the_script_gets_its_own_arguments_streams_and_exit_status(way):
    script(ECHO)
    arguments = ["--steps", "x", "-h", "--", "two words", "", "-m"]
    alone = run(
        *way[-2:] if "-m" in way else way[-1:], *arguments, stdin="typed\n", launcher=[sys.executable]
    )
    result = run(*way, *arguments, stdin="typed\n")
    assert (result.returncode, result.stdout) == (7, alone.stdout) and alone.stdout.endswith("typed False\n")
    assert result.stderr.startswith("to stderr\n") and "ended with status 7" in result.stderr
    assert not Path("mfu_runs").exists()


def test_an_existing_sitecustomize_still_runs_under_a_shell_script(tmp_path):
    (tmp_path / "theirs").mkdir()
    script("print('theirs ran'); MARK = 5", "theirs/sitecustomize.py")
    script(
        f"#!/bin/sh\n'{sys.executable}' -c 'import sitecustomize; print(sitecustomize.MARK)'\nexit 3",
        "job.sh",
    )
    Path("job.sh").chmod(0o755)
    result = run("--", "./job.sh", PYTHONPATH=os.pathsep.join([str(tmp_path / "theirs"), *sys.path]))
    assert (result.returncode, result.stdout) == (
        3,
        "theirs ran\n" * 2 + "5\n",
    )  # the first is the launcher's


def test_it_says_why_it_could_not_attach(tmp_path):
    assert "imported torch" in run("--", sys.executable, "-c", "pass").stderr
    assert "`python -I`" in run("--", sys.executable, "-I", "-c", "pass").stderr
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "other"], check=True)
    only_ours = 'PYTHONPATH="${PYTHONPATH%%:*}" other/bin/python -c "print(1)"'
    result = run("--", "sh", "-c", only_ours)
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert f"could not attach to {tmp_path}/other/bin/python" in result.stderr and "Install" in result.stderr


COUNTS_SIGNALS = """
import signal, time
got = []
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, frame: got.append(number) or print(got, flush=True))
print(signal.getsignal(signal.SIGHUP).name, flush=True)
time.sleep(100)
"""


def waiting(*prefix):
    process = subprocess.Popen([*prefix, *RUN, script(COUNTS_SIGNALS)], stdin=subprocess.DEVNULL, **PIPES)
    return process, process.stdout.readline().strip()


def test_each_signal_reaches_the_script_once_and_the_launcher_ends_as_it_does():
    process, hangup = waiting()
    assert hangup == "SIG_DFL"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "[2]\n"
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    assert process.stdout.readline() == "[2, 2]\n"
    time.sleep(0.5)
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == f"[2, 2, {signal.SIGUSR1.value}]\n"
    process.terminate()
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (-signal.SIGTERM, "") and "no training step was seen" in err


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_nohup_holds_for_the_script_and_a_killed_launcher_leaves_no_process():
    process, hangup = waiting("nohup")
    assert hangup == "SIG_IGN"
    process.kill()
    assert process.communicate(timeout=60)[0] == ""  # which returns once the child has closed the pipes too


def test_every_option_has_a_flag():
    flags = {option.name for option in typer.main.get_command(app).commands["run"].params}
    assert {field.name for field in dataclasses.fields(Options)} <= flags


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Missing argument"),
        (["absent.py"], "there is no script absent.py"),
        (["--", "absent"], "there is no script or command absent"),
        (["--steps", "0", "script.py"], "--steps"),
        (["--price", "0", "script.py"], "a positive number"),
        (["--attention", "half", "script.py"], "--attention must be one of"),
        (["--parallelism", "tensor", "script.py"], "--parallelism takes sizes"),
        (["--run-log", ".", "script.py"], "must name a file"),
        (["--run-log", "script.py", "script.py"], "is not a run log"),
        (["--run-log", "script.py/run.jsonl", "script.py"], "cannot be written"),
    ],
)
def test_a_mistake_is_one_line_before_anything_runs(capsys, arguments, message):
    script("open('ran', 'w')\n")
    status, out, err = cli(capsys, "run", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err and not Path("ran").exists()
