"""`mfu-monitor watch` as a user meets it: in a pipe, on a terminal, and as a Prometheus exporter."""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from mfu_monitor.report.live.follower import Follower
from mfu_monitor.report.live.prometheus import RunCollector
from tests.docs.pages import blocks_of, text_of
from tests.report.live_logs import GENERATION, GPU, append, status_of, steps, warning
from tests.support.helpers import cli, python
from tests.support.run_logs import header, write

PAGE = "docs/watch.md"
SUMMARY = {"type": "summary", "steady_steps": 5, "mfu": 0.19, "missing": ["an op"]}
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pseudo-terminal")


@contextmanager
def watching(*args, **options):
    with subprocess.Popen([sys.executable, "-m", "mfu_monitor", "watch", *args], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, text):
    seen, deadline = b"", time.monotonic() + 60
    while text not in seen:
        assert select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0], seen
        new = os.read(descriptor, 2**16)
        assert new, seen
        seen += new
    return seen


def exposition(status):
    registry = CollectorRegistry()
    registry.register(RunCollector(lambda: status))
    return generate_latest(registry).decode()


def series(text):
    """The values by name, without the prefix. For the state, it is the one that holds."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    (state,) = (sample.labels["state"] for sample in samples if "state" in sample.labels and sample.value)
    return {sample.name.removeprefix("mfu_monitor_"): sample.value for sample in samples} | {"state": state}


def everything():
    fields = GPU | GENERATION | {"hfu": 0.3, "total_samples": 50.0}
    return status_of(header(), *steps(0, 5, **fields), warning("w"))


def test_a_pipe_gets_one_plain_frame_in_its_own_encoding_and_torch_is_not_loaded():
    append(header(device="日本\x1b[2J"), *steps(0, 5, flops_incomplete=1, **GPU))
    command = "-X", "importtime", "-m", "mfu_monitor", "watch", "run.jsonl"
    result = python(*command, PYTHONIOENCODING="ascii", FORCE_COLOR="1")
    assert result.returncode == 0 and result.stdout.count("RUNNING") == 1 and "\x1b" not in result.stdout
    assert "\n???[2J\n" in result.stdout and ">=20.0%" in result.stdout and result.stdout.count("?") == 3
    assert not re.search(r"\| +(torch|prometheus_client)$", result.stderr, re.MULTILINE)


@posix
def test_a_terminal_is_kept_up_to_date_and_put_back_after_ctrl_c():
    ours, its = os.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "1", "COLUMNS": "80", "LINES": "24"}
    with watching("run.jsonl", stdin=its, stdout=its, stderr=its, env=env) as process:
        seen = read_until(ours, b"WAITING")
        append(header(device="\x1b]0;title\x07"), *steps(0, 5), SUMMARY)
        seen += read_until(ours, b"ENDED")
        process.send_signal(signal.SIGINT)
        seen += read_until(ours, b"\x1b[?1049l")  # the end of the alternate screen
        assert process.wait(60) == 0
    os.close(ours)
    os.close(its)
    assert b"?]0;title?" in seen and b"\x1b]" not in seen and not re.search(rb"\x1b\[[\d;]*3\dm", seen)


@posix
def test_without_a_terminal_the_server_keeps_serving_until_it_is_stopped():
    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
            return series(response.read().decode())

    with watching(
        "run.jsonl", "--prometheus", "0", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        log = process.stderr.fileno()
        url = re.search(r"http://127\.0\.0\.1:\d+/metrics", read_until(log, b"waiting").decode())[0]
        assert scrape() == {"state": "waiting"}
        append(header(), *steps(0, 5))
        read_until(log, b"running")
        assert scrape()["tokens_total"] == 5000
        process.terminate()
        assert process.wait(60) == 0


def test_series_are_in_base_units():
    status = everything()
    found = series(exposition(status))
    expected = {
        "mfu_ratio": 0.2,
        "tokens_per_second": 1000,
        "flops_per_second": 2e13,
        "step_time_seconds": 1,
        "data_wait_ratio": 0.25,
        "decode_bytes_per_second": 9e11,
        "peak_memory_bytes": 61.5 * 1024**3,
        "power_watts": 650,
        "sm_clock_hertz": 1.755e9,
        "energy_joules_total": 2000 * 3600,
        "throttle_thermal": 1,
        "slowest_rank": 3,
        "time_left_seconds": 7500,
        "tokens_total": 5000,
        "flops_total": 1e14,
        "warnings_total": 1,
        "step": 4,
        "steady": 1,
        "flops_incomplete": 0,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert found["last_step_timestamp_seconds"] == pytest.approx(time.time(), abs=60)


@pytest.mark.parametrize("flag", ["flops_incomplete", "flops_estimated", "flops_contradicted"])
def test_series_say_how_far_they_can_be_trusted(flag):
    found = series(exposition(status_of(header(), *steps(0, 2, kind="warm-up", **{flag: 1}))))
    assert (found[flag], found["steady"]) == (1, 0)


def test_a_run_that_has_stopped_keeps_its_counters_and_loses_its_gauges():
    log = header(), *steps(0, 5, ago=1000, **GPU)
    stalled, ended = (series(exposition(status_of(*log, *end))) for end in ([], [SUMMARY]))
    assert (stalled["state"], ended["state"]) == ("stalled", "ended")
    for found in (stalled, ended):
        assert found["tokens_total"] == 5000 and not {"mfu_ratio", "power_watts"} & found.keys()
    assert (ended["final_mfu_ratio"], ended["final_flops_incomplete"]) == (0.19, 1)


def test_a_name_stays_inside_its_label():
    text = exposition(status_of(header(device='a"} 1\nfake 2\x1b\\'), *steps(0, 1)))
    (info,) = (own for own in text_string_to_metric_families(text) if own.name == "mfu_monitor_run_info")
    assert info.samples[0].labels["device"] == 'a"} 1?fake 2?\\'


def test_the_manual_names_only_series_that_are_served():
    page = text_of(PAGE)
    first_cells = re.findall(r"^\| (`.*?) \|", page[page.index("### Series") :], re.MULTILINE)
    named = {*re.findall(r"`(\w+)`", " ".join(first_cells)), *re.findall(r"mfu_monitor_(\w+)", page)}
    served = series(exposition(everything())) | series(exposition(status_of(header(), *steps(0, 5), SUMMARY)))
    priced = Follower(write(header(), *steps(0, 5, time_left_s=10.0)), price=3600).read()
    served |= series(exposition(priced))
    assert (served["cost_so_far"], served["cost_to_the_end"]) == (5, 10)
    assert len(named) > 30 and named - served.keys() == set()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_series_and_the_manuals_configuration():
    config, rules = (block.code for block in blocks_of(PAGE) if block.language == "yaml")
    Path("prometheus.yml").write_text(config)
    Path("training_alerts.yml").write_text(rules)
    subprocess.run(["promtool", "check", "config", "prometheus.yml"], check=True)
    subprocess.run(["promtool", "check", "metrics"], input=exposition(everything()).encode(), check=True)


@pytest.fixture
def same_handlers(monkeypatch):
    monkeypatch.setattr("signal.signal", lambda number, handler: None)


@pytest.mark.parametrize(
    ("content", "args", "cause"),
    [
        (None, [], "there is no file or folder"),
        (b"step,loss", [], "not a run log"),
        (b"\x80\x02\x00" * 50 + b"\n", ["--prometheus", "0"], "binary"),
        (b'{"type":"header","format":"mfu-monitor-run-log","version":2}\n', [], "Upgrade"),
        ('{"type":"header","format":"mfu-monitor-run-log"}\n'.encode("utf-16"), [], "UTF-16"),
        (b"", ["--once", "--prometheus", "0"], "cannot go with"),
        (b"", ["--prometheus", "70000"], "--prometheus"),
        (b"", ["--listen", "::1"], "--listen"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(capsys, same_handlers, content, args, cause):
    if content is not None:
        append(content)
    status, out, err = cli(capsys, "watch", "run.jsonl", *args)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_port_in_use_is_named(capsys, same_handlers):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = cli(capsys, "watch", "run.jsonl", "--prometheus", port)
    assert status == 2 and f"cannot listen on port {port}" in err


def test_the_extra_is_named_where_it_is_missing(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    status, _, err = cli(capsys, "watch", "run.jsonl", "--prometheus", "0")
    assert status == 2 and "mfu-monitor[prometheus]" in err


@posix
def test_a_named_pipe_is_refused_and_not_waited_for(capsys):
    os.mkfifo("run.jsonl")
    status, _, err = cli(capsys, "watch", "run.jsonl")
    assert status == 2 and "only a file can be followed" in err
