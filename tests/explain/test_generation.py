"""Explaining runs that generate, or that work between their batches."""

from math import nan

import pytest
import torch
from msgspec.structs import replace

from mfu_monitor import MFUCallback
from mfu_monitor.core.protocols import Batch, Step
from mfu_monitor.explain import explainer
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import Capture, Recording
from mfu_monitor.explain.mean_step import mean_step, share_that_generates
from mfu_monitor.explain.profile import MATMUL, Activity, Profile, Usage
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import FORWARD, STEADY, StepRecord, Work
from tests.support.helpers import PEAKS, Tiny, fit, ids, with_long_update

TRAINS = Work(flops=4e13, peak_s=0.4, mamf_s=0.5, seconds=1.0)


def generation(seconds):
    return Work(
        flops=1e13,
        peak_s=0.1,
        mamf_s=0.125,
        seconds=seconds,
        generation_s=seconds,
        generation_flops=1e13,
        generation_peak_s=0.1,
    )


def only(**times):
    return Work(flops=0, peak_s=0, mamf_s=0, seconds=sum(times.values()), **times)


def explained(steady, **more):
    """Of a profile with 0.9 s of matmuls and 0.1 s of idle time."""
    profile = Profile(usage={Activity(MATMUL, "mm", FORWARD): Usage(1, 0.9, 0.9)}, idle_s=0.1)
    recording = Recording(device_type="cuda", weights=(0, 1), flops=4e13)
    return analyse(profile, Capture(recording=recording, retimings={}, steady=tuple(steady), **more))


def parts(explanation):
    assert sum(part.seconds for part in explanation.waterfall) == pytest.approx(explanation.step_time_s)
    return {part.name: round(part.seconds, 6) for part in explanation.waterfall if abs(part.seconds) > 1e-9}


TRAINING_PARTS = {"mamf_gap": 0.1, "matmul": 0.4, "host": 0.1}


@pytest.mark.parametrize("length", [7, 13, 50])
def test_the_mean_step_has_one_generation_in_four_however_the_steps_are_cut(length):
    explanation = explained(([TRAINS.plus(generation(20)), *[TRAINS] * 3] * 13)[:length])
    assert parts(explanation) == {"ideal": 0.425, "generation": 5 - 0.025, **TRAINING_PARTS}
    assert explanation.mfu == pytest.approx(1.7 / 24) and not explanation.advice
    assert "one step of 4." in explanation.notes[0] and "Generation takes 5 s a step" in explanation.notes[-1]


def test_scoring_is_not_blamed_on_the_kernels_of_other_steps():
    scores = TRAINS.plus(generation(20)).plus(Work(flops=2e13, peak_s=0.2, mamf_s=0.25, seconds=6))
    found = parts(explained([scores, TRAINS, TRAINS, TRAINS] * 3))
    assert found == {"ideal": 0.475, "generation": 4.975, "scoring": 1.5 - 0.05, **TRAINING_PARTS}


def test_a_given_count_is_divided_by_time():
    generates = replace(TRAINS, seconds=4, generation_s=3, generation_flops=nan, generation_peak_s=nan)
    explanation = explained([generates] * 3)
    # Three quarters of the 0.4 s at the peak go to generation, and a quarter of the 0.5 s at MAMF to the matmuls.
    expected = {"ideal": 0.4, "generation": 2.7, "mamf_gap": 0.025, "matmul": 0.775, "host": 0.1}
    assert parts(explanation) == expected and "divided by time" in explanation.notes[0]
    assert parts(explained([replace(generates, seconds=6), TRAINS] * 3))["scoring"] == 1


def test_a_long_generation_is_no_stall_and_a_slow_step_still_is():
    stall = TRAINS.plus(Work(flops=0, peak_s=0, mamf_s=0, seconds=9))
    mean = mean_step([*(TRAINS.plus(generation(s)) for s in (1, 1, 28)), TRAINS, TRAINS, stall], 0.5)
    assert (mean.stalls, mean.work.seconds) == (1, pytest.approx(6))


@pytest.mark.parametrize(
    ("steps", "share"),
    [("....", 0), ("g...g...g", 0.25), ("....gggg", 1), ("gg........", 0.2), ("g...", 0.25)],
)
def test_how_often_a_run_generates(steps, share):
    assert share_that_generates([step == "g" for step in steps]) == share


def test_it_says_so_if_no_steady_step_generated():
    assert "generation is missing" in explained([TRAINS] * 3, generating_share=0.1).notes[0]


@pytest.mark.parametrize(("wait_s", "advice"), [(0.01, ["between"]), (0.3, ["between", "data"])])
def test_only_the_wait_for_the_loader_is_blamed_on_it(wait_s, advice):
    explanation = explained([TRAINS.plus(only(wait_s=wait_s, between_s=0.5))] * 3)
    assert parts(explanation) == {"ideal": 0.4, "data": wait_s, "between": 0.5, **TRAINING_PARTS}
    assert [item.name for item in explanation.advice] == advice


def profiled(monkeypatch, every, batches, *, trains=True, in_batch=True, seconds=8.0):
    """Drives an explainer as the meter does. One batch in `every` generates. Also tells if any did so in a trace."""
    monkeypatch.setattr(explainer.gc, "collect", lambda *_: 0)
    warn_once, found, traced = WarnOnce(quiet=True), [], []
    subject = explainer.Explainer(torch.device("cpu"), Options(), warn_once, found.append)
    weight = torch.ones(128, 128)
    # Large, since an update of a few microseconds would not be listed.
    trained = torch.ones(1024, 1024, requires_grad=True)
    trained.grad = torch.ones_like(trained)
    optimizer = torch.optim.SGD([trained], lr=0)

    def generate():
        subject.start_generation()
        traced.append(torch.autograd._profiler_enabled())
        torch.ones(64, 128) @ weight
        subject.end_generation()

    for number in range(24):
        work, ended = TRAINS if trains else only(), []
        for index in range(batches):
            batch, generates = Batch(1, 1), (number * batches + index) % every == 0
            if generates and not in_batch:
                generate()
            subject.start_batch(batch)
            if generates and in_batch:
                generate()
            if generates:
                work = work.plus(generation(seconds))
            if trains:
                torch.ones(256, 128) @ weight
                if index == batches - 1:
                    optimizer.step()
            subject.end_batch(batch)
            ended.append(batch)
        step = Step(number, ended, is_warm_up=False, launched_at=0)
        subject.end_step(step)
        kind = next((batch.kind for batch in ended if batch.kind != STEADY), STEADY)
        subject.finish_step(step, StepRecord(number, kind, work))
    subject.close()
    assert warn_once.messages == ()
    return found[0], any(traced)


@pytest.mark.parametrize("in_batch", [True, False])
@pytest.mark.parametrize(("every", "batches"), [(1, 1), (4, 1), (5, 1), (2, 4), (8, 8), (1, 3)])
def test_only_the_training_is_profiled(monkeypatch, every, batches, in_batch):
    explanation, was_traced = profiled(monkeypatch, every, batches, in_batch=in_batch)
    assert not was_traced
    assert {m.shape: m.calls for m in explanation.matmuls} == {"256 x 128 x 128": pytest.approx(batches)}
    assert {kernel.name: kernel.calls for kernel in explanation.kernels}["aten::add_"] == pytest.approx(1)
    assert parts(explanation)["generation"] == pytest.approx(7.9 * batches / every)


@pytest.mark.parametrize("seconds", [0.5, 30])
def test_a_loop_that_only_generates_is_profiled_whole_if_that_is_short(monkeypatch, seconds):
    explanation, was_traced = profiled(monkeypatch, 1, 1, trains=False, seconds=seconds)
    assert was_traced == bool(explanation.matmuls) == (seconds < 1) != ("generation" in parts(explanation))


@pytest.mark.parametrize(("generation_s", "expected"), [(0.99, True), (0.8, False)])
def test_with_a_given_count_the_time_tells_whether_a_step_only_generates(generation_s, expected):
    step = replace(TRAINS, generation_s=generation_s, generation_flops=nan).plus(only(wait_s=1))
    assert explainer._only_generates(step) == expected


def test_the_update_is_found_when_lightning_generates_inside_the_optimizer_s_step(monkeypatch):
    made, start_batch = [], explainer.Explainer.start_batch
    monkeypatch.setattr(explainer.gc, "collect", lambda *_: 0)
    monkeypatch.setattr(explainer.Explainer, "start_batch", lambda *a: made.append(a[0]) or start_batch(*a))

    def generate():
        made[-1].start_generation()
        made[-1].end_generation()

    callback = MFUCallback(explain=True, **PEAKS)
    fit(callback, with_long_update(Tiny(generate)), [ids(64, 32)] * 10)
    found = parts(callback.summary().explanation)
    assert found["matmul"] > 0 and found["optimizer"] > 0
