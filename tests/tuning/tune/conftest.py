"""Time is a fake clock's, which the models advance as they work."""

from contextlib import ExitStack

import pytest

from mfu_monitor.tuning.tune.changes.change import apply_all
from tests.support.tunable import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock().install(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def applied(monkeypatch):
    """Some changes are made to torch itself, and must not outlast a test."""
    with ExitStack() as stack:
        monkeypatch.setattr(
            "mfu_monitor.tuning.tune.function.apply_all", lambda *args: stack.push(apply_all(*args))
        )
        yield
