import gc
import os
import signal
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

gc.set_threshold(200_000)  # as in startup/sitecustomize.py

# A background job ignores these, as would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Set before anything imports these libraries. Subprocesses inherit it.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",  # some versions of wandb ask their server even when offline
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join([str(Path(__file__).parent / "startup"), *sys.path]),
)
_home = tempfile.TemporaryDirectory()
os.environ["MFU_MONITOR_HOME"] = _home.name

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

from mfu_monitor.hardware.devices import Identity  # noqa: E402
from mfu_monitor.hardware.mamf import quick_mamf  # noqa: E402
from tests.support.helpers import FakeTime  # noqa: E402

quick_mamf.RETRY_S = 30  # other tests share the cores, and a disturbed measurement is withheld
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainers and searches collect garbage, which is slow among all that the suite has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty calibration folder."""
    monkeypatch.setenv("MFU_MONITOR_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def clock(monkeypatch):
    """Steps take exactly the time that the test advances."""
    fake = FakeTime()
    monkeypatch.setattr("mfu_monitor.timing.clock.time", fake)
    return fake


@pytest.fixture
def slow_steps(monkeypatch):
    """Each step takes longer than the meter's poll interval, so it is logged as it ends."""
    monkeypatch.setattr("mfu_monitor.core.meter.POLL_INTERVAL_S", 0)


@pytest.fixture
def allocator(monkeypatch):
    """Gives the CPU a GPU's sum of requested bytes: 1,000 for each autograd node, and what the test adds."""
    added = SimpleNamespace(bytes=0)
    monkeypatch.setattr(
        "mfu_monitor.torch_compat.allocations.requested_bytes",
        lambda device: lambda: 1000 * torch.autograd._get_sequence_nr() + added.bytes,
    )
    return added


@pytest.fixture
def pretend_device(monkeypatch, home):
    """Train on the CPU, but look the peaks up under another device's name."""

    def pretend(name, units=None):
        monkeypatch.setattr(
            "mfu_monitor.core.ideal_time.identify", lambda device: Identity("cuda", name, units)
        )

    return pretend
