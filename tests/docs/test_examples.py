"""Runs the manual's examples, page by page and in this process.

A page's `python` blocks share their names, starting from those of stage.py. A `diff` block edits the last `python`
block and runs it again. In an `sh` block each `mfu-monitor` command must succeed, and in a `console` block it must also
print what is shown.
"""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from accelerate.state import AcceleratorState, GradientState

from tests.docs import stage
from tests.docs.pages import PAGES, blocks_of, edited, text_of
from tests.support.helpers import ROOT, cli

# These commands set up the environment and run this suite, which is the job of .ci/run.
SETUP = ("pip", "pytest", "ruff", ".ci/run")

# Replacements that make an example quick.
SMALLER = {
    "256, 256, 4, 1024": "32, 16, 2, 16",
    "max_size=64": "max_size=2",
    "--max-size 64": "--max-size 2 --seq-len 8",
    "mfu-monitor demo": "mfu-monitor demo --steps 3",
    "mfu-monitor mamf": "mfu-monitor mamf --m 32 --n 32 --k 32",
    "mfu-monitor explain tiny": "mfu-monitor explain tiny --batch-size 1 --seq-len 8 --steps 12",
    "mfu-monitor tune": "mfu-monitor tune --skip compile,bf16",
    "--explain --steps 200": "--peak-tflops 1 --mamf-tflops 1 --steps 5",
    "--apply": "--peak-tflops 1 --mamf-tflops 1 --steps 3 --apply",
    'skip=["compile"]': 'skip=["compile", "bf16"]',
    "--batch-sizes 2,8": "--batch-sizes 2,8 --seq-lens 8 --repeats 1",
    "--seq-lens 128,512": "--seq-lens 16,32 --repeats 1",
    "--experts 8": "--experts 8 --repeats 1",
}


def smaller(code):
    for large, small in SMALLER.items():
        code = code.replace(large, small)
    return code


def run_command(line, capsys):
    program, *arguments = shlex.split(smaller(line), comments=True)
    if program in SETUP:
        return ""
    assert program == "mfu-monitor", f"mark this with `<!-- not run: the reason -->`: {line}"
    capsys.readouterr()
    status, out, err = cli(capsys, *arguments)
    assert status == 0, f"{line}\n{err}"
    return out


@contextlib.contextmanager
def own_accelerator_state():
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def examples_of(page):
    return [block for block in blocks_of(page) if block.language != "text" and not block.excuse]


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)])
def test_the_examples_run(page, capsys):
    stage.put_files()
    with own_accelerator_state():
        names, script = {"__name__": "example", **stage.names()}, ""
        for language, code, _ in examples_of(page):
            if language in ("python", "diff"):
                script = code if language == "python" else edited(script, code)
                exec(compile(smaller(script), page, "exec"), names)
            elif language == "sh":
                for line in code.splitlines():
                    run_command(line, capsys)
            elif language == "console":
                line, _, shown = code.removeprefix("$ ").partition("\n")
                assert run_command(line, capsys).split() == shown.split()
            else:
                {"json": json.loads, "yaml": yaml.safe_load}[language](code)
    assert "monitoring has stopped" not in capsys.readouterr().out


def test_few_examples_are_not_run():
    user_pages = [page for page in PAGES if not page.startswith("docs/development/")]
    assert sum(bool(block.excuse) for page in user_pages for block in blocks_of(page)) <= 4


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    text = text_of(page)
    named = re.findall(
        r"(?<![\w/.])(?:benchmarks|callbacks|docs|mfu_monitor|models|tests)/[\w/.-]*[\w/]", text
    )
    assert [name for name in named if not (ROOT / name).exists()] == []
    for script, arguments in re.findall(r"python (benchmarks/\w+\.py)([^`\n]*)", text):
        source = Path(ROOT, script).read_text(encoding="utf-8")
        assert [flag for flag in re.findall(r"--[\w-]+", arguments) if flag not in source] == [], script
