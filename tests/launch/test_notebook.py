"""`attach` in a real IPython shell, and what is said when no step is seen."""

import sys
from pathlib import Path

import pytest
import torch

from mfu_monitor import attach
from mfu_monitor.core.protocols import Sink
from mfu_monitor.launch.outcome import outcome
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.launch.shared_log import SharedLog
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import RunWarning
from tests.support.following import BATCH, followed, logged, sgd
from tests.support.helpers import FIXTURES, ids, read_log, tiny_net

TRAIN = """
for _ in range(4):
    model(ids()).mean().backward()
    clock.advance(1)
    optimizer.step()
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which the shell replaces
    yield InteractiveShell.instance()
    InteractiveShell.instance().reset()
    InteractiveShell.clear_instance()


def test_each_cell_that_trains_ends_with_the_summary(shell, clock, capsys):
    def cell(code):
        shell.run_cell(code).raise_error()
        clock.advance(100)
        return capsys.readouterr().out

    model = tiny_net()
    shell.push({"model": model, "optimizer": sgd(model), "ids": ids, "clock": clock})
    start = (
        "import mfu_monitor; attached = mfu_monitor.attach(run_log='run.jsonl', peak_tflops=9, mamf_tflops=8)"
    )
    assert cell(start) + cell(start) + cell("look = model(ids())") == ""
    assert shell.user_ns["attached"].summary().steps == 0
    assert "steady steps of 4" in cell(TRAIN) and cell("x = 1") == ""
    assert cell(TRAIN).endswith("Open the report in a browser: run_report.html\n")
    assert cell("attached.close()") == "" and cell(TRAIN) == ""
    summary = shell.user_ns["attached"].summary()
    assert (summary.steps, summary.step_time_p90_s) == (8, 1)
    assert logged("run.jsonl").flops == [BATCH] * 8 and Path("run_report.html").exists()


def idle():
    torch.ones(1)


def only_infers():
    model = tiny_net()
    _optimizer = sgd(model)
    model(ids())


def never_updates():
    model = tiny_net()
    _optimizer = sgd(model)
    model(ids()).mean().backward()


def calls_no_module():
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    weight.sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (idle, "nothing was trained"),
        (only_infers, "no backward pass followed"),
        (never_updates, "no weights changed after it"),
        (calls_no_module, "no `nn.Module` with weights was called"),
    ],
)
def test_it_says_why_it_saw_no_step(script, reason, capsys):
    with followed() as run:
        script()
    said = capsys.readouterr().out
    assert run.summary.steps == 0 and reason in said and "Monitor" in said


def test_a_node_without_rank_0_says_where_the_summary_is(tmp_path):
    plan = Plan(str(tmp_path), "run.jsonl", {})
    plan.tell(Fact.STEP, "8")
    assert "rank 0" in outcome(plan) and "no training step" not in outcome(plan)


def test_trainings_that_overlap_get_a_log_each(tmp_path):
    def begin(message) -> Sink:
        log = SharedLog(Plan(str(tmp_path), "run.jsonl", {}), None, WarnOnce(), lambda path: None)
        log.note(RunWarning(message=message))
        return log

    first, second = begin("first"), begin("second")
    first.close()
    begin("third").close()
    second.close()
    assert [record["message"] for record in read_log("run.jsonl")] == ["first", "third"]
    assert [record["message"] for record in read_log("run_2.jsonl")] == ["second"]


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="run_log cannot be False"):
        attach(run_log=False)
    with pytest.raises(TypeError, match=r"attach\(\) .* 'peak'"):
        attach(peak=1)


def test_a_killed_script_s_summary_names_the_signal_and_advice_names_the_flag(tmp_path, no_page):
    lines = (FIXTURES / "run_log_v1_h100.jsonl").read_text().splitlines(keepends=True)
    warning = '{"type": "warning", "message": "MFU is not logged: Pass peak_tflops= to give it."}\n'
    Path("run.jsonl").write_text("".join(line for line in lines if '"summary"' not in line) + warning)
    plan = Plan(str(tmp_path), "run.jsonl", {})
    plan.tell(Fact.RUN, "run.jsonl")
    said = outcome(plan, -15)
    assert "killed by signal 15" in said and "still going" not in said and "--peak-tflops" in said
