"""The page on extending is followed to the letter, in a copy of the package."""

import re
import shutil
from pathlib import Path

import pytest

from tests.docs.pages import blocks_of, edited, text_of
from tests.support.helpers import ROOT, python, read_log

RUN = """
import torch
from mfu_monitor import Monitor
from mfu_monitor.cli import main

model, logged = torch.nn.Linear(512, 512), []
optimizer = torch.optim.SGD(model.parameters(), lr=0)
options = {"peak_tflops": 1000, "mamf_tflops": 800, "run_log": "run.jsonl", "explain": True}
with Monitor(model, **options) as monitor:
    for index, batch in enumerate(torch.ones(45, 512, 512), start=1):
        with monitor.step(batch):
            model(batch).sum().backward()
            if index % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
main()
"""


def test_a_sink_an_observer_a_metric_and_a_rule_take_only_the_edits_shown(tmp_path):
    package = Path(shutil.copytree(ROOT / "mfu_monitor", tmp_path / "mfu_monitor"))
    for language, code, _ in blocks_of("docs/development/extending.md"):
        name, _, code = code.removeprefix("# ").partition("\n")
        before = (package / name).read_text(encoding="utf-8") if (package / name).exists() else ""
        after = edited(before, code) if language == "diff" else before + code
        (package / name).write_text(after, encoding="utf-8")

    result = python("-c", RUN, "report", "run.jsonl", "--output", "page.html", PYTHONPATH=str(tmp_path))
    assert result.returncode == 0, result.stderr
    records = read_log("run.jsonl")
    steps = [record for record in records if record["type"] == "step"]
    lines = [f"{n} {steps[n]['perf/mfu']}" for n in range(15)]
    assert Path("mfu.txt").read_text().splitlines() == [*lines, f"steady {records[-1]['mfu']}"]
    assert [step["perf/micro_batches"] for step in steps] == [3] * 15
    [explanation] = [record for record in records if record["type"] == "explain"]
    assert "matmul" in [advice["name"] for advice in explanation["advice"]]
    page = Path("page.html").read_text(encoding="utf-8")
    assert "Micro-batches a step" in page and "Use narrower layers" in page


@pytest.mark.parametrize("page", ["one-step", "extending"])
def test_the_modules_that_the_pages_name_exist(page):
    named = re.findall(r"`([\w/]+(?:\.py|/))`", text_of(f"docs/development/{page}.md"))
    assert named
    assert [
        name for name in named if not ((ROOT / "mfu_monitor" / name).exists() or (ROOT / name).exists())
    ] == []
