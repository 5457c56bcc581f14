import dataclasses
import itertools
import json
import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor import MFUCallback, MonitorWarning, device_peak, find_mamf
from mfu_monitor.hardware import calibration, matmul, memory_copy
from mfu_monitor.hardware.benchmark import Timing
from mfu_monitor.hardware.devices import Identity
from mfu_monitor.hardware.mamf import find, phases, shapes
from tests.support.features import needs_fp8_matmul
from tests.support.helpers import FIXTURES, Tiny, cli, fit, ids, monitored

SMALL = ["--dtype", "float32", "--device", "cpu", "--num_iterations", "3", "--num_warmup_iterations", "1"]
RATE = 5e9


@pytest.fixture(autouse=True)
def slowdown(monkeypatch, home):
    """Short searches on a clock by which each run goes at `RATE`, times the next of `slowdown.factors`.

    On the real clock, a search that a busy machine held up would not be saved.
    """
    monkeypatch.setattr(phases, "_CPU", phases._Plan(0.0003, 0.2, 0.1, 0, 0, 0.05))
    state = SimpleNamespace(factors=iter(()), flops=0)
    build = matmul.Matmuls.of

    def of(self, shape):
        state.flops = shape.flops
        return build(self, shape)

    def benchmark(fn, *, repeats, **_):
        fn()
        return Timing(samples=tuple(state.flops / RATE * next(state.factors, 1) for _ in range(repeats)))

    monkeypatch.setattr(matmul.Matmuls, "of", of)
    monkeypatch.setattr(phases, "benchmark", benchmark)
    monkeypatch.setattr(memory_copy, "benchmark", lambda fn, **_: Timing(samples=(0.001,)))
    monkeypatch.setattr(memory_copy, "_CPU_BYTES", 10**6)
    return state


@given(st.integers(14, 320), st.sampled_from([1, 2, 4, 8, 16]))
def test_wave_shapes_leave_few_sms_idle(units, waves):
    outputs = shapes.whole_waves(units, waves)
    assert outputs and all(0.96 <= (m / 128) * (n / 256) / (units * waves) <= 1 for m, n in outputs)


def test_a_search_is_saved_and_the_callback_uses_it_and_says_so():
    state = torch.get_rng_state()
    result = find_mamf("cpu", torch.float32)
    assert torch.equal(state, torch.get_rng_state())
    assert (
        result.theoretical_tflops >= result.burst_tflops >= result.mamf_tflops > 0 < result.sustained_tflops
    )
    callback = MFUCallback()
    row = fit(callback, Tiny(), [ids()]).rows[0][1]
    assert row["perf/tflops"] / row["perf/mamfu"] == pytest.approx(result.mamf_tflops)
    assert "calibration by `mfu-monitor mamf`" in str(callback.summary())


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "int8", pytest.param("fp8", marks=needs_fp8_matmul)])
def test_other_dtypes_on_the_cpu(dtype):
    result = find_mamf("cpu", dtype)
    assert device_peak("cpu", dtype).mamf_tflops == result.mamf_tflops > 0
    assert device_peak("cpu", "fp32").mamf_tflops is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_in_int8_gets_its_mamfu(device):
    layer = torch.nn.Linear(1, 1, device=device)
    x = torch.ones(64, 64, dtype=torch.int8, device=device)
    rows, summary = monitored(layer, [x] * 3, lambda x: torch._int_mm(x, x.t()), mamf_tflops=None)
    ideal_s = 2 * 64**3 / device_peak(device, "int8").mamf_tflops / 1e12
    assert rows.values("perf/mamfu")[-1] == pytest.approx(ideal_s / rows.values("perf/step_time_s")[-1])
    assert summary.warnings == ()


def test_one_fast_sample_is_the_burst_and_not_the_sustained_figure(monkeypatch):
    flops = 2 * 64**3
    rates = iter([900])

    def fake(fn, *, repeats, **_):
        return Timing(samples=tuple(flops / next(rates, 650) / 1e12 for _ in range(repeats)))

    monkeypatch.setattr(phases, "benchmark", fake)
    result = find_mamf("cpu", "fp32", shapes=[(64, 64, 64)], save=True)
    assert (result.burst_tflops, result.sustained_tflops) == pytest.approx((900, 650))
    assert result.mamf_tflops == pytest.approx(100 / (1 / 900 + 99 / 650))
    peak = device_peak("cpu", "fp32")
    assert peak.mamf_tflops == result.mamf_tflops and "mean" in peak.mamf_source


def interrupt(trial, done):
    if trial.phase == "confirm":
        raise KeyboardInterrupt


@pytest.mark.parametrize("doubt", ["narrowed", "interrupted", "shared"])
def test_a_doubtful_search_replaces_the_calibration_only_when_asked(doubt, monkeypatch, slowdown):
    first = find_mamf("cpu", "fp32")
    slowdown.factors = itertools.repeat(2)
    causes = {"narrowed": {"shapes": [(8, 8, 8)]}, "interrupted": {"progress": interrupt}, "shared": {}}
    options = causes[doubt]
    monkeypatch.setattr(find, "_is_shared", lambda device: doubt == "shared")
    doubtful = find_mamf("cpu", "fp32", **options)
    assert doubtful.saved_to is None and doubt in doubtful.notes[-1]
    assert device_peak("cpu", "fp32").mamf_tflops == first.mamf_tflops
    asked = find_mamf("cpu", "fp32", save=True, **options)
    assert device_peak("cpu", "fp32").mamf_tflops == asked.mamf_tflops == pytest.approx(first.mamf_tflops / 2)


def test_a_search_that_was_held_up_is_used_only_when_asked_and_then_says_so(slowdown):
    slowdown.factors = itertools.cycle([1, 3])
    held_up = find_mamf("cpu", "fp32")
    assert held_up.mamf_tflops == pytest.approx(held_up.burst_tflops / 2)
    assert held_up.saved_to is None and "was held up" in held_up.notes[-1]
    assert device_peak("cpu", "fp32").mamf_tflops is None
    asked = find_mamf("cpu", "fp32", save=True)
    peak = device_peak("cpu", "fp32")
    assert peak.mamf_tflops == asked.mamf_tflops and "only 50% of the fastest run" in peak.mamf_source


def test_a_search_confirms_again_once_other_work_has_ended(slowdown, monkeypatch):
    monkeypatch.setattr(phases, "_CPU", phases._CPU._replace(confirm_s=-1))  # time for one shape
    slowdown.factors = itertools.cycle([1, 3])

    def end_other_work(trial, done):
        if trial.phase == "confirm":
            slowdown.factors = iter(())

    result = find_mamf("cpu", "fp32", progress=end_other_work)
    means = [trial.mean_tflops * 1e12 for trial in result.trials if trial.phase == "confirm"]
    assert means == pytest.approx([RATE / 2, RATE])
    assert result.saved_to and result.mamf_tflops == pytest.approx(RATE / 1e12)


def test_a_damaged_calibration_is_set_aside_by_the_next_search():
    path = Path(find_mamf("cpu", "fp32").saved_to)
    path.write_text("{")
    with pytest.warns(MonitorWarning, match="set aside"):
        result = find_mamf("cpu", "fp32")
    assert calibration.read(path).mamf_tflops == result.mamf_tflops
    assert [file.read_text() for file in path.parent.glob("*.damaged")] == ["{"]


def save_often(rank):
    sample = calibration.read(FIXTURES / "calibration_v1.json")
    for _ in range(20):
        path = calibration.save(dataclasses.replace(sample, method="search", mamf_tflops=rank + 1))
        calibration.read(path)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks, to spare eight imports of torch")
def test_eight_processes_save_at_once(home):
    ranks = [
        multiprocessing.get_context("fork").Process(target=save_often, args=(rank,)) for rank in range(8)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert [process.exitcode for process in ranks] == [0] * 8
    (path,) = (file for file in (home / "calibrations").iterdir() if file.name != ".lock")
    assert 1 <= calibration.read(path).mamf_tflops <= 8


def test_the_reference_tools_command_line(capsys):
    line = "--m_range 0 97 32 --n 16 48 --k=8 --output_file=results/out.txt --notes [red]=1+1 --no-verbose"
    assert cli(capsys, "mamf", *line.split(), *SMALL)[:2] == (0, "")
    text = Path("results/out.txt").read_text()
    assert [row.split()[0] for row in text.splitlines()[:4]] == ["command", "platform", "device", "versions"]
    assert "--m_range 0 97 32" in text and "[red]=1+1" in text and torch.__version__ in text
    tried = [row.split()[1] for row in text.splitlines() if row.startswith("confirm")]
    assert tried == [f"{m}x{n}x8" for m in (32, 64, 96) for n in (16, 48)]


def test_a_shape_that_does_not_fit_is_skipped_and_noted(capsys):
    status, out, _ = cli(capsys, "mamf", "--m", 10**11, 32, "--n", 64, "--k", 16, "--json", *SMALL)
    result = json.loads(out)
    assert (status, result["mamf_shape"]) == (0, "32x64x16")
    assert result["skipped"] == ["100000000000x64x16: does not fit in memory"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--m_range 0 100 --n 8 --k 8", "three numbers"),
        ("--m_range 0 100 0 --n 8 --k 8", "positive step"),
        ("--m_range 0 100 -8 --n 8 --k 8", "positive step"),
        ("--m_range 64 8 8 --n 8 --k 8", "is empty"),
        ("--m_range 0 1000000000000000000000 1 --n 8 --k 8", "more than"),
        ("--m 8 --m_range 0 64 8 --n 8 --k 8", "either --m or --m_range"),
        ("--m 8", "either --n or --n_range"),
        ("--m 0 --n 8 --k 8", "positive"),
        ("--m 8 x --n 8 --k 8", "'--m'"),
        ("--dtype tf32 --device cpu", "tf32"),
        ("--cuda_device 99", "no device"),
    ],
)
def test_a_bad_command_is_one_line_and_leaves_an_earlier_output_alone(capsys, line, cause):
    Path("out.txt").write_text("earlier")
    status, out, err = cli(capsys, "mamf", *line.split(), "--output_file", "out.txt")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
    assert Path("out.txt").read_text() == "earlier"


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_prints_the_best_so_far():
    line = "-m mfu_monitor mamf --m_range 0 9999 8 --n 64 --k 64 --dtype fp32 --device cpu --json --output_file out.txt"
    process = subprocess.Popen([sys.executable, *line.split()], stdout=subprocess.PIPE)
    try:
        for _ in range(600):
            if Path("out.txt").exists() and "confirm" in Path("out.txt").read_text():
                break
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=60)[0])
    finally:
        process.kill()
    assert (process.returncode, result["interrupted"], result["saved_to"]) == (130, True, None)
    assert result["mamf_tflops"] == max(trial["mean_tflops"] for trial in result["trials"])


def test_memory_bandwidth_is_printed_beside_its_peak(capsys, monkeypatch):
    line = ["mamf", "--m", 8, "--n", 8, "--k", 8, *SMALL]  # its copy reads 1 MB and writes 1 MB in 1 ms
    assert "2 GB/s in a large copy; a CPU's peak memory bandwidth is not known" in cli(capsys, *line)[1]
    monkeypatch.setattr(find, "identify", lambda device: Identity("cuda", "Tesla T4", 40))
    assert "2 GB/s in a large copy (0.62% of peak); peak 320 GB/s (device table, T4)" in cli(capsys, *line)[1]
    result = json.loads(cli(capsys, *line, "--json")[1])
    assert (result["copy_gb_per_s"], result["peak_gb_per_s"]) == pytest.approx((2, 320))


def test_a_search_without_room_for_the_copy_is_still_saved(monkeypatch):
    monkeypatch.setattr(memory_copy, "free_bytes", lambda device: 2**20)
    result = find_mamf("cpu", "fp32")
    assert result.saved_to and result.copy_gb_per_s is None
    assert result.notes == ("memory bandwidth was not measured (too little memory is free)",)


def test_rocm_advice(monkeypatch):
    monkeypatch.delenv("PYTORCH_TUNABLEOP_ENABLED", raising=False)
    assert "PYTORCH_TUNABLEOP_ENABLED=1" in find._rocm_advice()[0]
    monkeypatch.setenv("PYTORCH_TUNABLEOP_ENABLED", "1")
    assert all("NUMA" in advice for advice in find._rocm_advice())


@pytest.mark.gpu
def test_another_process_on_the_gpu_is_noticed():
    busy = "import torch\na = torch.ones(999, 999, device='cuda')\nprint(flush=True)\nwhile True: (a @ a).sum().item()"
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            assert find._is_shared(torch.device("cuda"))
        finally:
            other.kill()
