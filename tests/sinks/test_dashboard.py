"""wandb's server is a mock on the loopback address in every test, also where nothing is to reach it."""

import gzip
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from lightning.pytorch.loggers import WandbLogger

from mfu_monitor import MFUCallback, MonitorWarning
from mfu_monitor.hardware.nvml import Reading
from mfu_monitor.observers.telemetry import Telemetry
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row, Straggler
from mfu_monitor.sinks.wandb.dashboard_process import GENERATES_VARIABLE, THREAD_NAME
from mfu_monitor.sinks.wandb.sink import WandbSink, WandbTarget
from tests.support import wandb_files
from tests.support.helpers import PEAKS, Tiny, cli, ids, loader, trainer
from tests.support.loops import loop

wandb = wandb_files.wandb


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests += 1
        answer = {}
        if self.path.endswith(("/graphql", "/file_stream")):
            request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
            if "query" in request:
                answer = {"data": self.server.answer(request["query"], request.get("variables") or {})}
            elif history := request.get("files", {}).get("wandb-history.jsonl"):
                self.server.rows += map(json.loads, history["content"])
        data = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.views, self.requests, self.may_save = [], 0, threading.Event()
        self.rows = []
        self.generating_runs = 0
        self.may_save.set()

    def answer(self, query, given):
        if "upsertView" in query:
            self.may_save.wait(60)
            if not given.get("id"):
                self.views.append({"id": str(len(self.views)), "updatedAt": "2026-01-01T00:00:00"})
            view = self.views[int(given.get("id") or -1)]
            view.update(given)
            return {"upsertView": {"view": view, "inserted": not given.get("id")}}
        if "allViews" in query:
            edges = [{"node": view} for view in self.views if view["name"] == given["viewName"]]
            return {"project": {"allViews": {"edges": edges}} if given["name"] == "llama" else None}
        if "runCount" in query and "generation_fraction" in given.get("filters", ""):
            runs = {"edges": [], "pageInfo": {"endCursor": None, "hasNextPage": False}}
            return {"project": {"runCount": self.generating_runs, "readOnly": False, "runs": runs}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        if "upsertBucket" in query:
            project = {"id": "1", "name": "llama", "entity": {"id": "1", "name": "team"}}
            return {"upsertBucket": {"bucket": {"id": "1", "name": given.get("name"), "project": project}}}
        return {"viewer": {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}}


@pytest.fixture(autouse=True)
def server(wandb, monkeypatch, tmp_path):
    wandb.teardown()  # it keeps the address and the login that it first saw
    with Server() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", mock.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield mock
        mock.may_save.set()
        wandb.finish()
        wandb.teardown()
        mock.shutdown()


def panels(view):
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    return {section["name"]: [panel["config"] for panel in section["panels"]] for section in sections}


def test_a_second_call_updates_the_view_and_keeps_its_run_filter(server, capsys):
    status, url, err = cli(capsys, "dashboard", "team/llama")
    assert (status, err) == (0, "") and url.startswith(f"{server.url}/team/llama?nw=")
    (view,) = server.views
    saved = panels(view)
    assert " ".join(saved) == "Headline Utilisation Throughput Step time Device Stragglers Runs compared"

    spec = json.loads(view["spec"])
    spec["section"]["panelBankConfig"]["sections"].pop()
    spec["section"]["runSets"][0]["search"]["query"] = "8b"
    view["spec"] = json.dumps(spec)
    again = json.loads(cli(capsys, "dashboard", "team/llama", "--json")[1])
    assert (again["url"], again["updated"]) == (url.strip(), True)
    assert len(server.views) == 1 and panels(view) == saved and '"query":"8b"' in view["spec"]

    assert cli(capsys, "dashboard", "team/llama", "--name", "Other")[1] != url
    assert [view["displayName"] for view in server.views] == ["MFU", "Other"]


@pytest.mark.parametrize("told_by", ["the server", "the run"])
def test_generation_gets_a_section_once_a_run_has_generated_and_keeps_it(
    server, capsys, monkeypatch, told_by
):
    def has_section():
        assert cli(capsys, "dashboard", "team/llama")[0] == 0
        return "Generation" in panels(server.views[0])

    assert not has_section()
    with monkeypatch.context() as patch:
        if told_by == "the server":
            patch.setattr(server, "generating_runs", 1)
        else:
            patch.setenv(GENERATES_VARIABLE, "1")
        assert has_section()
    assert has_section() and "train/perf/mbu" in panels(server.views[0])["Generation"][0]["metrics"]


@pytest.mark.parametrize(("generating", "expected"), [((), [""]), ((0, 4), ["1"]), ((3, 5), ["", "1"])])
def test_the_option_saves_the_view_again_when_a_later_step_generates(monkeypatch, generating, expected):
    told = []

    def run_command(command, env, **_):
        told.append(env.get(GENERATES_VARIABLE, ""))
        return SimpleNamespace(returncode=0, stdout="its address")

    monkeypatch.setattr(
        "mfu_monitor.sinks.wandb.dashboard_process.subprocess", SimpleNamespace(run=run_command, DEVNULL=None)
    )
    settings = SimpleNamespace(base_url="", api_key="", mode="online")
    run = Mock(
        spec=["log", "define_metric"], offline=False, entity="team", project="llama", settings=settings
    )
    sink = WandbSink(WandbTarget(run), Options(dashboard=True), WarnOnce())
    for step in range(6):
        sink.write(
            [Row(step, {"perf/generation_fraction": 0.5} if step in generating else {"perf/mfu": 0.1})]
        )
    wait_for_the_dashboard()
    assert told == expected


def test_a_dry_run_uses_no_network(server, capsys):
    status, out, _ = cli(capsys, "dashboard", "team/llama", "--dry-run")
    assert status == 0 and "Stragglers" in out and "perf/mfu, train/perf/mfu" in out and server.requests == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["llama"], "ENTITY/PROJECT"),
        (["team/llama/run"], "ENTITY/PROJECT"),
        (["team/llama", "--name", " "], "empty"),
        (["team/llama", "--name", "\N{ROCKET}"], "emoji"),
        (["team/typo"], "`team/typo` not found"),
    ],
)
def test_a_mistake_is_one_line(server, capsys, args, cause):
    status, out, err = cli(capsys, "dashboard", *args)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err and not server.views


def test_no_login_is_one_line(server, capsys, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.delenv("WANDB_MODE")  # offline, an old wandb asks for no login
    status, out, err = cli(capsys, "dashboard", "team/llama")
    assert (status, out, err.count("\n")) == (2, "", 1) and "not logged in" in err and server.requests == 0


def test_no_connection_is_one_line(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setattr("mfu_monitor.sinks.wandb.dashboard.TIMEOUT_S", 1)
    status, out, err = cli(capsys, "dashboard", "team/llama")
    assert (status, out, err.count("\n")) == (2, "", 1) and "could not be reached" in err


def wait_for_the_dashboard():
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join(120)


def test_the_option_saves_the_view_while_the_run_ends_without_waiting(server, wandb, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    server.may_save.clear()
    logger = WandbLogger(project="llama", save_dir=Path.cwd())
    trainer(MFUCallback(dashboard="-Mine", **PEAKS), logger=logger).fit(Tiny(), loader([ids()] * 3))
    wandb.finish()
    assert not server.views
    server.may_save.set()
    wait_for_the_dashboard()
    assert [(v["entityName"], v["projectName"], v["displayName"]) for v in server.views] == [
        ("team", "llama", "-Mine")
    ]
    assert f"the dashboard is at {server.url}/team/llama?nw=" in capsys.readouterr().err


def test_a_failure_of_the_option_is_one_warning(server, wandb, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    wandb.init(project="llama")
    with pytest.warns(MonitorWarning, match="no dashboard was saved: wandb does not take") as caught:
        monitor = loop(3, lambda step: None, dashboard="\N{ROCKET}")
        wait_for_the_dashboard()
    ours = [str(w.message) for w in caught if w.category is MonitorWarning]
    assert monitor.summary().steps == 3 and len(ours) == 1, ours


@pytest.mark.parametrize("cause", ["run is offline", "no wandb run was active"])
def test_the_option_without_an_online_run(server, wandb, cause):
    if "offline" in cause:
        wandb.init()
    with pytest.warns(MonitorWarning, match=cause):
        assert loop(3, lambda step: None, dashboard=True).summary().steps == 3
    assert server.requests == 0


@pytest.mark.parametrize("kind", ["loop", "Lightning", "Hugging Face"])
def test_rows_and_the_summary_arrive_in_shared_mode(slow_steps, server, wandb, kind):
    wandb.init(project="llama", mode="shared")
    prefix, first = "", 0
    if kind == "loop":
        monitor = loop(6, lambda step: wandb.log({"loss": step}, step=10 * step))
    elif kind == "Lightning":
        monitor = MFUCallback(**PEAKS)
        trainer(monitor, logger=WandbLogger(save_dir=Path.cwd())).fit(Tiny(), loader([ids()] * 6))
    else:
        from mfu_monitor.integrations.transformers import MFUTrainerCallback
        from tests.support.hugging_face import make

        prefix, first, monitor = "train/", 1, MFUTrainerCallback(**PEAKS)
        make(monitor, report_to="wandb").train()
    wandb.finish()
    assert (monitor.summary().steps, monitor.summary().warnings) == (6, ())
    rows = server.rows
    assert [step for step, _ in wandb_files.column(rows, f"{prefix}perf/mfu", "perf/step")] == list(
        range(first, first + 6)
    )
    assert wandb_files.summary(Path())["perf/mfu"] == monitor.summary().mfu
    if kind == "loop":  # ours went with the user's, and added none
        assert [row["loss"] for row in rows] == list(range(6))


@pytest.fixture
def every_source(monkeypatch):
    """A GPU's sensors and a second rank's delay, and the keys that few runs have."""
    rare = dict.fromkeys(
        ("perf/flops_incomplete", "perf/flops_contradicted", "perf/ofu", "perf/dram_active"), 1.0
    )
    rare["perf/between_batches_fraction"] = 0.01

    class OnAGpu(Telemetry):
        def __init__(self, device, warn_once, **options):
            super().__init__(torch.device("cuda"), warn_once, **options)

        def finish_step(self, step, record):
            super().finish_step(step, record)
            record.gauges |= rare
            record.straggler = Straggler(1e-6, 1)

    card = SimpleNamespace(read=lambda: Reading(300.0, 1700.0, ()), energy_j=lambda: None, close=lambda: None)
    monkeypatch.setattr("mfu_monitor.observers.telemetry.Sensors", lambda _: card)
    monkeypatch.setattr("mfu_monitor.observers.telemetry.peak_memory_bytes", lambda _: 2**30)
    monkeypatch.setattr("mfu_monitor.monitor.Telemetry", OnAGpu)


@pytest.mark.parametrize("prefix", ["", "train/"], ids=["Lightning", "Hugging Face"])
def test_every_panels_key_is_logged(server, wandb, capsys, prefix, every_source):
    cli(capsys, "dashboard", "team/llama")
    if prefix:
        from mfu_monitor.integrations.transformers import MFUTrainerCallback
        from tests.support.hugging_face import make

        make(MFUTrainerCallback(**PEAKS), report_to="wandb").train()
    else:
        trainer(MFUCallback(**PEAKS), logger=WandbLogger(save_dir=Path.cwd())).fit(
            Tiny(), loader([ids()] * 6)
        )
    wandb.finish()

    rows, summary = wandb_files.history(Path()), wandb_files.summary(Path())
    checked = set()
    for panel in (panel for section in panels(server.views[0]).values() for panel in section):
        if "yAxis" in panel:
            assert {panel[axis].removeprefix("summary:") for axis in ("xAxis", "yAxis")} <= summary.keys()
        elif "xAxis" in panel:
            keys = {key.removeprefix("train/") for key in panel["metrics"]}
            assert set(panel["metrics"]) == keys | {f"train/{key}" for key in keys}
            assert [key for key in keys if not wandb_files.column(rows, prefix + key, panel["xAxis"])] == []
            checked |= keys
        else:
            assert set(panel["metrics"]) <= summary.keys()
    assert {"perf/mfu_at_least", "perf/ofu", "perf/dram_active", "perf/flops_contradicted"} <= checked
    assert {"perf/hfu", "perf/power_w", "perf/slowest_rank", "perf/data_wait_fraction"} <= checked
