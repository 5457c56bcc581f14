"""What holds a step up: waits for the device by their line, garbage collections, the allocator and CUPTI."""

import gc
import inspect
import os
import pickle
import sys
import sysconfig
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor
from mfu_monitor.explain import explainer, stalls
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END
from mfu_monitor.explain.recorder import Recorder
from mfu_monitor.torch_compat import cupti, sync_warnings
from mfu_monitor.torch_compat.patching import Patches
from tests.support.helpers import PEAKS, python

pytestmark = pytest.mark.filterwarnings("ignore::mfu_monitor.safety.warn_once.MonitorWarning")

CPU = torch.device("cpu")


def capture_of(monkeypatch, device, in_step, between=lambda monitor: None):
    captures, analyse = [], explainer.analyse
    monkeypatch.setattr(explainer, "analyse", lambda *given: captures.append(given[1]) or analyse(*given))
    model = nn.Linear(64, 64).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    batch = torch.ones(64, 64, device=device)
    with Monitor(model, explain=True, **PEAKS) as monitor:
        for _ in range(14):
            with monitor.step(batch):
                loss = model(batch).sum()
                loss.backward()
                in_step(loss)
                optimizer.step()
                optimizer.zero_grad()
            between(monitor)
    return captures[0]


def line_of(function, offset):
    return f"{Path(__file__).name}:{inspect.getsourcelines(function)[1] + offset}"


def without_folders(lines):
    return [(line.replace(f"{Path(__file__).parent}/", ""), count) for line, count in lines]


@pytest.fixture
def gpu(monkeypatch):
    """Stands in for CUDA's debug mode. The tests give its warning themselves."""
    state = SimpleNamespace(mode=0)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: state.mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(state, "mode", mode))
    return state


WAIT = f"{sync_warnings.SYNC} (Triggered internally at CUDAFunctions.cpp:1.)"


def listening():
    subject = Recorder(CPU)
    subject._hear_syncs()
    return subject


def test_waits_are_counted_by_the_users_line(gpu):
    library = {}
    file = f"{sysconfig.get_path('purelib')}/experts/loop.py"
    exec(compile("def route(wait, text):\n    wait(text)", file, "exec"), library)

    def batch(waits):
        for _ in range(waits):
            warnings.warn(WAIT, stacklevel=1)
        library["route"](warnings.warn, WAIT)

    subject = listening()
    for waits in (100, 2, 4):
        subject.mark(BATCH_START)
        batch(waits)
        subject.mark(BATCH_END)
        subject.mark(STEP_END)
    subject.discard()
    assert without_folders(subject.sync_lines((0, 0.5, 0.5))) == [
        (line_of(batch, 2), 3),
        (f"{line_of(batch, 3)} (in experts/loop.py:2)", 1),
    ]


def test_the_users_warnings_are_as_they_were(gpu):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        before = list(warnings.filters)
        subject = listening()
        assert gpu.mode == 1
        warnings.warn("the user's", stacklevel=1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.warn(WAIT, stacklevel=1)
            with pytest.raises(UserWarning):
                warnings.warn("the user's", stacklevel=1)
        assert pickle.loads(pickle.dumps(warnings.filters))[1:] == before
        subject.discard()
        assert gpu.mode == 0 and warnings.filters == before
    assert [str(each.message) for each in shown] == ["the user's"]


def test_the_users_own_debug_mode_is_left_alone(gpu):
    gpu.mode = 1
    subject = listening()
    with pytest.warns(UserWarning, match=sync_warnings.SYNC):
        warnings.warn(WAIT, stacklevel=1)
    subject.discard()
    assert gpu.mode == 1


def test_only_the_collections_of_steady_steps_count(monkeypatch):
    ticks = iter(range(10**6))  # so that each collection takes a second
    monkeypatch.setattr(stalls, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    collect = gc.collect
    monkeypatch.setattr(gc, "collect", lambda *_: collect(0))

    def validate(monitor):
        with monitor.paused():
            gc.collect()

    gc.disable()
    try:
        capture = capture_of(monkeypatch, CPU, lambda _: [gc.collect(), gc.collect()], validate)
    finally:
        gc.enable()
    assert (capture.gc_s, capture.allocator_retries) == (2, 0)


def test_no_python_runs_in_the_collector():
    """It would swallow what a signal handler raises there."""
    called = []
    with Patches() as patches:
        meter = stalls.StallMeter(CPU, patches)
        callback = gc.callbacks[-1]
        sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame))
        callback("start", {})
        callback("stop", {})
        sys.setprofile(None)
        assert meter.take().gc_s > 0 and not called
    assert callback not in gc.callbacks


def test_the_allocators_retries_are_counted_from_step_to_step(monkeypatch):
    counts = iter([5, 7, 0])  # the user resets the last
    monkeypatch.setattr(
        torch.cuda, "memory_stats_as_nested_dict", lambda _: {"num_alloc_retries": next(counts)}
    )
    with Patches() as patches:
        meter = stalls.StallMeter(torch.device("cuda", 0), patches)
        assert [meter.take().allocator_retries for _ in range(2)] == [2, 0]


@pytest.mark.parametrize(
    ("cuda", "setting", "while_stopping"),
    [
        ("12.6", None, "1"),
        ("13.0", None, "1"),
        ("12.4", None, None),
        (None, None, None),
        ("13.0", "0", "0"),
        ("12.4", "1", "1"),
    ],
)
def test_cupti_is_detached_where_that_is_safe_or_asked_for(monkeypatch, cuda, setting, while_stopping):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": setting} if setting else {})
    with cupti.detached_afterwards(lambda: None):
        assert os.environ.get("TEARDOWN_CUPTI") == while_stopping
    assert os.environ.get("TEARDOWN_CUPTI") == setting


def test_the_runtime_is_called_until_the_profilers_thread_has_ended(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cupti, "_PATIENCE_S", 60.0)
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    called = threading.Event()
    thread = threading.Thread(target=called.wait, daemon=True)
    with cupti.detached_afterwards(called.set):
        thread.start()
    assert called.is_set()
    thread.join()


@pytest.mark.gpu
def test_real_waits_are_named_and_show_no_warning(monkeypatch):
    def log(loss):
        loss.item(), f"{loss:.2f}"
        torch.nonzero(loss)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        capture = capture_of(monkeypatch, "cuda", log)
    lines = dict(without_folders(capture.recording.sync_lines))
    assert set(lines) == {line_of(log, 1), line_of(log, 2)} and lines[line_of(log, 1)] == pytest.approx(2)
    assert not [each for each in shown if "ynchroniz" in str(each.message)]
    assert torch.cuda.get_sync_debug_mode() == 0 and capture.peak_gb_per_s


_AGAIN = """
import json, os, torch
from mfu_monitor.explain.recorder import Recorder

def kernels(text):
    return sum(event.get("cat") == "kernel" for event in json.loads(text)["traceEvents"])

x = torch.ones(8, device="cuda")
x.add_(1)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(1)
for _ in range(3):
    recorder = Recorder(torch.device("cuda", 0), torch.nn.Identity())
    for _ in range(9):
        x.add_(1)
    graph.replay()
    print(kernels(recorder.finish()))
with torch.profiler.profile() as theirs:
    x.add_(1)
print(sum(event.device_type.name == "CUDA" for event in theirs.events()))
recorder = Recorder(torch.device("cuda", 0))
x.add_(1)
print(kernels(recorder.finish()), "TEARDOWN_CUPTI" in os.environ, x[0].item())
"""


@pytest.mark.gpu
def test_every_later_profile_still_sees_its_kernels_and_the_process_ends(monkeypatch):
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    done = python("-c", _AGAIN, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["10", "10", "10", "1", "1", "False", "34.0"]), (
        done.stderr
    )
