"""Where a followed training begins and ends, and that it comes to no harm."""

import gc
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor, count_flops
from tests.support.following import BATCH, FORWARD, evaluate, followed, sgd, update
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, ids, loader, read_log, tiny_net

pytestmark = pytest.mark.usefixtures("no_page")


def test_each_of_several_trainings_is_a_run_and_its_model_is_let_go():
    def train(steps):
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(steps):
            model(ids()).mean().backward()
            update(optimizer)
        return weakref.ref(model[2].weight)

    with followed() as run:
        first = train(3)
        gc.collect(), gc.collect()  # where the optimizer is in a cycle, the first only closes the meter
        assert first() is None
        train(4)
    assert [row["step"] for row in run.rows] == [0, 1, 2, 0, 1, 2, 3] and run.summary.steps == 4


def test_a_new_optimizer_for_each_epoch_is_one_run():
    def epoch():
        optimizer = sgd(model)
        for _ in range(3):
            model(ids()).mean().backward()
            update(optimizer)

    with followed() as run:
        model = tiny_net()
        for _ in range(4):
            epoch()
    assert [row["step"] for row in run.rows] == list(range(12)) and run.summary.steps == 12
    assert sum(record["type"] == "header" for record in run.records) <= 2


def test_a_loop_on_another_thread():
    def train():
        for _ in range(4):
            model(ids()).mean().backward()
            update(optimizer)

    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert run.flops == [BATCH] * 4


def test_a_script_s_own_monitor_is_the_only_one():
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        count_flops(model, ids())
        model(ids())
        with Monitor(model, run_log="own.jsonl", tokens_per_batch=7, **PEAKS) as monitor:
            for _ in range(4):
                with monitor.step():
                    model(ids()).mean().backward()
                    update(optimizer)
    assert run.tokens == [7] * 4
    assert [record["type"] for record in read_log("own.jsonl")] == [record["type"] for record in run.records]


def test_a_failure_of_ours_costs_one_warning(monkeypatch):
    monkeypatch.setattr("mfu_monitor.launch.loop.steps.Steps.update", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="monitoring has stopped") as caught, followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(4):
            model(ids()).mean().backward()
            update(optimizer)
    assert len(caught) == 1 and run.rows == []


def test_closing_leaves_nothing_behind():
    def state():
        places = (
            nn.Module,
            torch.optim.Optimizer,
            torch.inference_mode,
            torch.amp.GradScaler,
            torch.serialization,
        )
        return (
            nn.Module.__call__.__code__,
            torch.autograd._engine_run_backward,
            [dict(vars(p)) for p in places],
        )

    model = tiny_net()
    optimizer = sgd(model)
    before = state()
    with followed() as run:
        model(ids()).mean().backward()
        update(optimizer)
    assert state() == before and not optimizer._optimizer_step_post_hooks and run.flops == [BATCH]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_habits_is_counted_and_changes_no_weight(seed):
    def train():
        draw = random.Random(seed)
        torch.manual_seed(seed)
        model, teacher = tiny_net(), tiny_net().eval() if draw.random() < 0.5 else None
        optimizers = [sgd(model)] if draw.random() < 0.5 else [sgd(model[0]), sgd(model[2])]
        load, switches, expected = draw.choice([list, loader]), draw.random() < 0.5, []
        for step in range(10):
            batches = [ids(draw.randint(1, 4), draw.randint(2, 9)) for _ in range(draw.randint(1, 3))]
            for batch in load(batches):
                if teacher:
                    with torch.no_grad():
                        teacher(batch)
                model(batch).mean().backward()
            update(*optimizers)
            expected.append(sum(map(torch.numel, batches)))
            if step % 3 == 1:
                held_out = load([ids() for _ in range(draw.randint(1, 4))])
                evaluate(model, held_out, SimpleNamespace(advance=id), switches=switches, block=torch.no_grad)
            if draw.random() < 0.3:
                torch.save(model, "whole.pt")
        per_token = FLOPS_PER_TOKEN * (4 if teacher else 3) // 3
        return expected, per_token, model[2].weight.tolist(), torch.get_rng_state().tolist()

    tokens, per_token, *alone = train()
    with followed() as run:
        assert list(train()[2:]) == alone
    assert run.tokens == tokens and run.flops == [count * per_token for count in tokens]


def test_a_student_is_another_run_although_its_teacher_lives():
    with followed() as run:
        teacher = tiny_net()
        first = sgd(teacher)
        for _ in range(3):
            teacher(ids()).mean().backward()
            update(first)
        student = tiny_net()
        second = sgd(student)
        teacher.eval()
        for batch in loader([ids()] * 4):
            with torch.no_grad():
                teacher(batch)
            student(batch).mean().backward()
            update(second)
    assert [row["step"] for row in run.rows] == [0, 1, 2, 0, 1, 2, 3]
    assert [row["perf/step_flops"] for row in run.rows[4:]] == [BATCH + FORWARD] * 3


def test_a_model_that_is_hidden_from_the_collector_is_found_behind_its_teacher():
    with followed() as run:
        model, teacher = tiny_net(), tiny_net().requires_grad_(False)
        optimizer = sgd(model)
        gc.freeze()
        for _ in range(3):
            teacher(ids(1))
            model(ids()).mean().backward()
            update(optimizer)
            with torch.no_grad():
                model.eval()(ids())
            model.train()
    assert run.flops == [BATCH + BATCH // 12] * 3
