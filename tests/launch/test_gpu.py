"""Followed loops where listening stops, as it does on a GPU."""

import pytest
import torch

from mfu_monitor import MonitorWarning
from tests.support.following import BATCH, FORWARD, TOKENS, followed, logged, sgd, update
from tests.support.helpers import FLOPS_PER_TOKEN, ids, is_heard, loader, tiny_net

pytestmark = pytest.mark.usefixtures("no_page")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("allocator")
    return request.param


@pytest.mark.parametrize("switches", [False, True])
def test_listening_stops_and_evaluation_is_still_left_out(device, switches):
    listening = []
    with followed() as run:
        model, teacher = tiny_net().to(device), tiny_net().to(device).eval()
        optimizer = sgd(model)
        for step in range(60):
            for batch in loader([ids(), ids()]):
                batch = batch.to(device)
                with torch.inference_mode():
                    teacher(batch)
                listening.append(is_heard(model))
                model(batch).mean().backward()
            update(optimizer)
            if step % 25 == 24:
                with torch.no_grad():
                    for batch in loader([ids()] * 3):
                        model.train(not switches)(batch.to(device))
                model.train()
    assert run.flops == [2 * (BATCH + FORWARD)] * 60 and run.tokens == [2 * TOKENS] * 60
    assert not any(listening[-6:]) and not run.summary.estimated_fraction
    assert "validation" in run.summary.time_outside_steps


@pytest.mark.gpu
def test_steady_steps_never_wait_for_the_device_and_a_fetch_in_a_batch_is_timed():
    lengths = [5 + step * 7 % 11 for step in range(61)]
    batches = iter(loader([ids(4, length).cuda() for length in lengths]))
    with followed() as run:
        model = tiny_net().cuda()
        optimizer, batch = sgd(model), next(batches)
        try:
            for step in range(60):
                torch.cuda.set_sync_debug_mode("error" if step >= 20 else "default")
                loss = model(batch).mean()
                batch = next(batches)
                loss.backward()
                update(optimizer)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert run.flops == pytest.approx([4 * length * FLOPS_PER_TOKEN for length in lengths[:-1]], rel=1e-3)
    assert 0 < run.summary.data_wait_fraction < 0.5 and run.summary.warnings == ()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_fp16_with_skipped_steps_is_counted_and_changes_no_weight(mode):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        model = tiny_net().cuda()
        forward = torch.compile(model, mode=mode) if mode else model
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=2.0**30)
        for _ in range(30):
            with torch.autocast("cuda", torch.float16):
                loss = forward(torch.randperm(TOKENS).view(4, 8).cuda()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale(), model[2].weight.tolist()

    alone = train()
    with followed() as run:
        assert train() == alone
    assert alone[0] < 2.0**30 and run.flops == [BATCH] * 30 and run.tokens == [TOKENS] * 30


@pytest.mark.gpu
def test_a_step_that_is_captured_whole_still_works_and_is_said_to_be_unseen():
    with pytest.warns(MonitorWarning, match="replayed from a CUDA graph"), followed() as run:
        model, batch = torch.nn.Linear(8, 8).cuda(), torch.rand(4, 8, device="cuda")
        optimizer, graph, stream = sgd(model), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                model(batch).mean().backward()
                update(optimizer)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph):
            model(batch).mean().backward()
            optimizer.step()
        before = model.weight.detach().clone()
        graph.replay()
    assert len(run.rows) == 3 and not torch.equal(before, model.weight)


def test_a_prefetcher_s_odd_allocations_at_an_epoch_s_ends_do_not_end_the_streak(allocator, clock):
    def prefetched(batches):
        ready = None
        for batch in loader(batches):
            allocator.bytes += 5000
            if ready is not None:
                yield ready
            ready = batch
        yield ready

    listening = []
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(3):
            for batch in prefetched([ids()] * 25):
                model(batch).mean().backward()
                listening.append(is_heard(model))
                clock.advance(1)
                update(optimizer)
    assert not any(listening[20:]) and not run.summary.estimated_fraction


def test_steady_steps_are_logged_as_the_next_backward_pass_begins(allocator, clock, slow_steps):
    rows = []
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for step in range(40):
            loss = model(ids(4, 8 if step < 30 else 4)).mean()
            before = len(logged("run.jsonl").rows)
            loss.backward()
            after = len(logged("run.jsonl").rows)
            clock.advance(1)
            update(optimizer)
            rows.append((before, after, len(logged("run.jsonl").rows)))
    assert rows[25:30] == [(step - 1, step, step) for step in range(25, 30)]
    assert rows[30:32] == [(29, 29, 31), (31, 31, 32)]  # the new shape is listened to
    assert run.flops == [BATCH] * 30 + [BATCH // 2] * 10
    assert [row["perf/step_time_s"] for row in run.rows] == [1] * 40
