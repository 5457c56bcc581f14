"""`Monitor` in other people's loops, and the recipes that can run in this process."""

import csv
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from mfu_monitor import Monitor
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, ROOT, Rows, ids, read_log, tiny_net

RECIPE_FLOPS_PER_TOKEN = 6 * 128 * 1000


def run(recipe, capsys, *args):
    from accelerate.state import AcceleratorState, GradientState

    try:
        with (
            mock.patch.dict(os.environ),  # a seed is kept there
            mock.patch("sys.argv", [recipe, *args]),
            mock.patch("sys.path", [str(ROOT / "callbacks"), *sys.path]),
        ):
            names = runpy.run_path(str(ROOT / "callbacks" / recipe), run_name="__main__")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    out = capsys.readouterr().out
    assert re.search(r"MAMFU +[\d.]+%", out)
    return names, out


def test_lightning(capsys):
    _, out = run("lightning_trainer.py", capsys)
    assert "steady steps of 30 " in out


def test_lightning_cli(capsys):
    _, out = run("lightning_cli.py", capsys, "fit", "--config", str(ROOT / "callbacks/lightning_cli.yaml"))
    assert "steady steps of 30 " in out


def test_plain_loop(capsys):
    names, _ = run("plain_loop.py", capsys)
    assert names["monitor"].metrics["perf/step_flops"] == 2 * 16 * 64 * RECIPE_FLOPS_PER_TOKEN


def test_hugging_face(capsys):
    _, out = run("hugging_face_trainer.py", capsys)
    assert out.count("'perf/mfu'") == 4
    assert read_log("trainer_output/mfu_run.jsonl")[-2]["perf/total_tokens"] == 160 * 32


def test_fabric(capsys):
    run("fabric_loop.py", capsys)
    (table,) = Path("logs").rglob("metrics.csv")
    rows = [(int(row["step"]), float(row["perf/step_flops"])) for row in csv.DictReader(table.open())]
    assert rows == [(step, 16 * 32 * RECIPE_FLOPS_PER_TOKEN) for step in range(20)]


def test_accelerate(capsys):
    names, _ = run("accelerate_loop.py", capsys)
    assert names["monitor"].metrics["perf/step_flops"] == 2 * 8 * 32 * RECIPE_FLOPS_PER_TOKEN
    saved = torch.load("checkpoint/custom_checkpoint_0.pkl")
    assert (saved["steps"], saved["tokens"]) == (20, 320 * 32)


@pytest.mark.parametrize("inside_the_block", [False, True])
def test_a_monitor_resumes(clock, inside_the_block):
    def train(state=None):
        net, rows = tiny_net(), Rows()
        monitor = Monitor(net, log=rows.log_metrics, run_log="log.jsonl", total_steps=6, **PEAKS)
        if state and not inside_the_block:
            monitor.load_state_dict(state)
        with monitor:
            if state and inside_the_block:
                clock.advance(50)  # reading the checkpoint
                monitor.load_state_dict(state)
            for _ in range(3):
                with monitor.step(ids(), accumulating=False):
                    net(ids()).mean().backward()
                    clock.advance(2)
            torch.save(monitor.state_dict(), "state.pt")
            with pytest.raises(RuntimeError, match="before the first step"):
                monitor.load_state_dict(monitor.state_dict())
        return rows

    train()
    rows = train(torch.load("state.pt"))
    assert rows.steps() == [3, 4, 5] and rows.values("perf/tokens_per_s") == [16] * 3
    assert rows.values("perf/total_flops") == [steps * 32 * FLOPS_PER_TOKEN for steps in (4, 5, 6)]
    assert rows.values("perf/time_left_s") == [0]
    lines = [line.get("step", line["type"]) for line in read_log("log.jsonl")]
    assert lines == ["header", 0, 1, 2, "summary", "header", 3, 4, 5, "summary"]


@pytest.mark.parametrize("state", [{}, "text", {"version": 99, "tokens": 1, "samples": 1, "flops": 1}])
def test_a_wrong_state_is_refused(state):
    with pytest.raises(ValueError, match=r"not a monitor's state|newer mfu-monitor"):
        Monitor(tiny_net()).load_state_dict(state)
