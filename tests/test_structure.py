"""What `lint-imports` cannot see of the project's layout."""

import dataclasses
import inspect
import re

import pytest

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from mfu_monitor.options import Options
from tests.support.helpers import ROOT, python


def test_importing_the_callback_loads_nothing_of_explain_the_searches_or_the_report():
    result = python("-c", "import sys; from mfu_monitor import MFUCallback; print(*sys.modules)")
    loaded = [name for name in result.stdout.split() if name.startswith("mfu_monitor.")]
    assert "mfu_monitor.core.meter" in loaded, result.stderr
    unwanted = r"explain|tuning|report|search|bench\b|mamf\.(find|phases)"
    assert [name for name in loaded if re.search(unwanted, name)] == []


@pytest.mark.parametrize("monitor", [MFUCallback, MFUTrainerCallback, Monitor])
def test_every_monitor_takes_every_option_with_its_default(monitor):
    options = {field.name: field.default for field in dataclasses.fields(Options)}
    parameters = inspect.signature(monitor).parameters
    assert {name: parameters[name].default for name in options} == options


def test_no_test_imports_another():
    imports = re.compile(r"^\s*(from|import) tests\b.*\btest_\w+", re.MULTILINE)
    assert [path for path in (ROOT / "tests").rglob("*.py") if imports.search(path.read_text("utf-8"))] == []
