import pytest


@pytest.fixture
def no_page(monkeypatch):
    """Drawing it takes longer than any of the tests' loops."""
    monkeypatch.setattr("mfu_monitor.launch.outcome.write_report", lambda runs, path, price: None)
