import copy
import json
import queue
import random
import re
import sys
import warnings
import weakref

import psutil
import pytest
import torch

from mfu_monitor import MonitorWarning, device_peak, find_batch_size
from mfu_monitor.hardware.memory import PeakMemory
from tests.support.helpers import FLOPS_PER_TOKEN, cli, ids, tiny_net


def timed(clock, limit=10**9, error=torch.OutOfMemoryError("CUDA out of memory")):  # noqa: B008
    def run_step(size):
        if size > limit:
            raise error
        clock.advance(1 + size / 4)

    return run_step


def test_the_result(clock):
    result = find_batch_size(timed(clock, 300), device="cpu")
    speeds = {trial.batch_size: trial.samples_per_s for trial in result.trials if trial.status == "ok"}
    assert speeds == pytest.approx({size: size / (1 + size / 4) for size in speeds})
    best = max(speeds.values())
    assert result.batch_size == min(size for size in speeds if speeds[size] >= 0.99 * best)
    assert result.smallest_at_95_percent == min(size for size in speeds if speeds[size] >= 0.95 * best)
    assert 280 <= result.largest_fit <= 300 and result.stopped_by == "memory" and result.batch_size % 8 == 0
    assert "chosen" in str(result) and "out of memory" in str(result)
    assert result.noise == pytest.approx(0, abs=1e-9) and "told apart" not in str(result)


def test_what_ends_it(clock, monkeypatch):
    assert find_batch_size(timed(clock), max_size=50, device="cpu").stopped_by == "max_size"
    monkeypatch.setattr(
        "mfu_monitor.tuning.batch_size.search.time", type("Time", (), {"monotonic": clock.perf_counter})
    )
    # Three or four steps a size: 1.25 s each at size 1, and 2 s at size 4.
    result = find_batch_size(timed(clock), budget_s=8, device="cpu")
    assert (result.stopped_by, result.batch_size) == ("time", 4)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        MemoryError(),
    ],
)
def test_every_form_of_out_of_memory(clock, error):
    assert find_batch_size(timed(clock, 37, error), objective="largest", device="cpu").batch_size == 37


def test_a_noisy_machine_is_said_to_be_one(clock):
    draws = random.Random(0)
    result = find_batch_size(
        lambda size: clock.advance(size / 64 * draws.uniform(0.7, 1.3)), max_size=32, device="cpu"
    )
    assert result.batch_size == result.indistinguishable[0] == 1 and result.noise > 0.02
    assert re.search(r"Timings vary by \d+% here, so sizes 1.* cannot be told apart", str(result))


def test_one_step_that_is_held_up_does_not_change_a_size_s_speed(clock):
    delays = iter([0, 0, 5])  # after two steps of warm-up
    (trial,) = find_batch_size(lambda size: clock.advance(1 + next(delays, 0)), 1, 1, device="cpu").trials
    assert (trial.step_time_s, trial.noise) == (
        1,
        pytest.approx(2.5 / 3.5),
    )  # half the difference, over the mean


def test_a_validation_step_limits_the_size_and_leaves_training_as_it_was(clock):
    net, modes = torch.nn.Linear(1, 1), set()

    def run_step(size):
        modes.add(net.training)
        timed(clock, 37)(size)

    def search(limit):
        def validate(size):
            net.eval()
            timed(clock, limit)(size)

        return find_batch_size(run_step, objective="largest", preserve=[net], validation_step=validate)

    result = search(8)
    assert (result.batch_size, result.stopped_by, modes) == (8, "memory", {True})
    assert "Validation limits the size" in str(result) and "out of memory in validation" in str(result)
    result = search(50)
    assert result.batch_size == 37 and not result.limited_by_validation


def test_the_headroom_is_kept_in_validation_too(clock, monkeypatch):
    used = [0]
    monkeypatch.setattr(PeakMemory, "read", lambda self: (used[0], 1000))

    def run_step(size):
        clock.advance(1)
        used[0] = 10 * size

    result = find_batch_size(run_step, validation_step=lambda size: used.insert(0, 100 * size), device="cpu")
    assert result.batch_size in (8, 9) and result.limited_by_validation


def test_a_step_that_runs_out_of_rows(clock):
    result = find_batch_size(
        lambda size: timed(clock)(size) or ids(100)[:size], objective="largest", device="cpu"
    )
    assert (result.batch_size, result.stopped_by) == (100, "dataset")


def test_the_headroom_counts_fragmentation(monkeypatch):
    stats = {"allocated_bytes.all.peak": 70, "reserved_bytes.all.peak": 95}
    monkeypatch.setattr(torch.cpu, "memory_stats", lambda device: stats, raising=False)
    monkeypatch.setattr(PeakMemory, "read", lambda self: (70, 100))
    for unusable, objective, fraction in (
        (8, "throughput", 0.78),
        (40, "throughput", 0.95),
        (8, "largest", 0.7),
    ):
        stats["inactive_split_bytes.all.peak"] = unusable
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (trial,) = find_batch_size(abs, 1, 1, objective, device="cpu").trials
        assert (trial.memory_fraction, bool(caught)) == (fraction, fraction > 0.9)


@pytest.mark.parametrize(
    "kept",
    [
        lambda size: [row for row in range(size) if row != 3],
        lambda size: [row for row in range(size) if row % 5 != 4],
        lambda size: range(size - random.choice([2, 3]) if size > 8 else size),
    ],
)
def test_dropped_samples_are_not_the_end_of_the_data(clock, kept):
    random.seed(1)

    def run_step(size):
        clock.advance(0.01)
        return ids(len(kept(size)))

    result = find_batch_size(run_step, max_size=64, objective="largest", device="cpu")
    assert (result.batch_size, result.stopped_by) == (64, "max_size")


def test_the_note_on_an_error_names_a_bound_only_where_one_would_help(clock):
    def note(fails):
        with pytest.raises(ZeroDivisionError) as caught:
            find_batch_size(lambda size: clock.advance(1) or 1 / (not fails(size)), device="cpu")
        return re.findall(r"m.._size", " ".join(getattr(caught.value, "__notes__", ())))

    if sys.version_info >= (3, 11):
        assert note(lambda size: clock.now > 1) == []
        assert (note(lambda size: size < 2), note(lambda size: size > 2)) == (["min_size"], ["max_size"])


def test_training_without_preserve_warns():
    with pytest.warns(MonitorWarning, match="preserve="):
        find_batch_size(Job().step, max_size=1, device="cpu")


def test_the_smallest_size_does_not_fit(clock):
    error = torch.OutOfMemoryError("Tried 9 GiB")
    with pytest.raises(
        RuntimeError, match=r"even the smallest batch size, 4, does not fit.*Tried 9 GiB"
    ) as caught:
        find_batch_size(timed(clock, 3, error), min_size=4, device="cpu")
    assert caught.value.__cause__ is error


def test_a_cpu_search_stops_short_of_the_memory_there_is(monkeypatch):
    monkeypatch.setattr("mfu_monitor.hardware.memory.free_host_bytes", lambda: 2**29)
    result = find_batch_size(
        lambda size: torch.ones(size, 2**22).sum(),
        objective="largest",
        headroom=0,
        device="cpu",
    )
    assert result.stopped_by == "memory"
    assert 16 <= max(trial.batch_size for trial in result.trials) <= 36  # 32 fit


def test_the_memory_that_the_process_had_before_is_not_charged_to_the_first_size(clock, monkeypatch):
    resident = psutil.Process().memory_info().rss
    monkeypatch.setattr("mfu_monitor.hardware.memory.free_host_bytes", lambda: resident // 2)
    result = find_batch_size(timed(clock), max_size=16, device="cpu")
    assert (result.batch_size, result.stopped_by) == (16, "max_size")


class Job:
    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        self.device = device
        self.net = tiny_net().append(torch.nn.BatchNorm1d(8)).to(device)
        self.optimizer = torch.optim.AdamW(self.net.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.scaler = torch.amp.GradScaler(device, growth_interval=3)
        self.parts = [self.net, self.optimizer, self.scheduler, self.scaler]
        self.fail = lambda phase, size: None
        self.activations = []

    def step(self, size):
        self.optimizer.zero_grad()
        batch = ids(size).to(self.device)
        output = self.net.train()(batch)
        self.activations.append(weakref.ref(output))
        self.fail("forward", size)
        output.register_hook(lambda _: self.fail("backward", size))
        self.scaler.scale(output.square().mean()).backward()
        self.scaler.unscale_(self.optimizer)
        self.fail("optimizer", size)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        return batch

    def state(self):
        groups = self.optimizer.state_dict()
        rest = (
            [p.grad for p in self.net.parameters()],
            self.net.training,
            self.scheduler.last_epoch,
            torch.get_rng_state(),
        )
        return copy.deepcopy(
            (
                self.net.state_dict(),
                groups["state"],
                groups["param_groups"][0]["lr"],
                self.scaler.state_dict(),
                rest,
            )
        )


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward", "optimizer"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, ZeroDivisionError, KeyboardInterrupt])
def test_it_does_no_harm(started, phase, error):
    def fail(at, size):
        if at == phase and size > 2:
            raise error("boom")

    def run(search):
        job = Job()
        for _ in range(started):
            job.step(2)
        job.net.eval()
        before = job.state()
        job.fail = fail
        if search and error is torch.OutOfMemoryError:
            assert find_batch_size(job.step, objective="largest", preserve=job.parts).batch_size == 2
            assert not any(ref() is not None for ref in job.activations)
        elif search:
            with pytest.raises(error, match="boom"):
                find_batch_size(job.step, preserve=job.parts)
        torch.testing.assert_close(job.state(), before, rtol=0, atol=0)
        for _ in range(4):
            job.step(2)
        return job.state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_trials_have_tokens_and_mfu():
    job = Job()
    (trial,) = find_batch_size(job.step, 4, 4, preserve=job.parts).trials
    peak = device_peak("cpu", "fp32")
    rate = trial.samples_per_s * 8 * FLOPS_PER_TOKEN / 1e12
    assert trial.tokens_per_s == pytest.approx(8 * trial.samples_per_s) and trial.peak_memory_gib > 0
    assert (trial.mfu, trial.mamfu) == pytest.approx(
        (rate / peak.theoretical_tflops, rate / peak.mamf_tflops)
    )


def test_varying_batches_warn_unless_the_worst_case_is_given(clock):
    lengths = iter(range(1, 10**6))

    def run_step(size):
        clock.advance(1)
        return ids(size, next(lengths))

    with pytest.warns(MonitorWarning, match="varied in shape"):
        find_batch_size(run_step, max_size=4, device="cpu")
    assert (
        find_batch_size(run_step, objective="largest", worst_case=timed(clock, 11), device="cpu").batch_size
        == 11
    )


def test_compiles_stay_out_of_the_timings_and_of_the_recompile_limit(clock):
    def slow_compiler(graph, inputs):
        graphs.put(graph)
        clock.advance(1000)
        return graph

    torch.compiler.reset()
    graphs, net = queue.SimpleQueue(), torch.nn.Linear(2, 2)  # the search would put a list back
    compiled = torch.compile(net, backend=slow_compiler, dynamic=False)
    result = find_batch_size(lambda size: (compiled(torch.ones(size, 2)), clock.advance(1)), preserve=[net])
    assert {trial.step_time_s for trial in result.trials} == {1}
    assert graphs.qsize() == len(result.trials) > 8
    compiled(torch.ones(77, 2))
    assert graphs.qsize() == len(result.trials) + 1


@pytest.mark.parametrize(
    "argument",
    [
        {"min_size": 0},
        {"min_size": 9, "max_size": 8},
        {"objective": "fast"},
        {"headroom": 10},
        {"preserve": [3]},
    ],
    ids=str,
)
def test_wrong_arguments(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        find_batch_size(print, **argument)


def test_the_command(capsys):
    line = ["batch-size", "tiny", "--seq-len", 8, "--max-size", 2, "--device", "cpu"]
    status, out, _ = cli(capsys, *line, "--json")
    result = json.loads(out)
    assert (status, result["largest_fit"], result["stopped_by"]) == (0, 2, "max_size")
    assert all(
        trial["tokens_per_s"] == pytest.approx(8 * trial["samples_per_s"]) for trial in result["trials"]
    )
    assert "chosen" in cli(capsys, *line, "--forward-only")[1]
    status, _, err = cli(capsys, "batch-size", "xl", "--device", "cpu", "--min-size", 4096)
    assert status == 2 and "does not fit" in err


@pytest.mark.gpu
def test_real_out_of_memory_returns_to_the_baseline():
    job = Job("cuda")
    job.step(2)
    job.optimizer.zero_grad()
    baseline = torch.cuda.memory_allocated()
    state = job.state()
    chunk = torch.cuda.mem_get_info()[0] * 2 // 21  # ten fit

    def run_step(size):
        ballast = torch.empty(size * chunk, dtype=torch.uint8, device="cuda")
        job.step(size)
        del ballast

    largest = find_batch_size(run_step, objective="largest", preserve=job.parts)
    assert largest.batch_size == 10 and [t.batch_size for t in largest.trials if t.status != "ok"] == [11]
    assert find_batch_size(run_step, preserve=job.parts).batch_size <= 9
    torch.testing.assert_close(job.state(), state, rtol=0, atol=0)
    del state
    assert torch.cuda.memory_allocated() == baseline
