"""A run is the same with the monitor as without it."""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import os
import pickle
import random
import signal
import sys
import threading
import types
import weakref

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import MFUCallback, Monitor, count_flops
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import (
    FLOPS_PER_TOKEN,
    PEAKS,
    Tiny,
    fit,
    ids,
    is_watched,
    monitored,
    python,
    tiny_net,
)


def weights_after(build, watch, device="cpu"):
    """`build()` gives a model, and a function from a 4 x 16 batch to its output."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(device):
        (model, forward), batches = build(), torch.randn(3, 4, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        forward(x).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    result = monitored(model, batches, step) if watch else [step(x) for x in batches]
    return nn.utils.parameters_to_vector(model.parameters()), result


def assert_same_weights(build, device="cpu"):
    weights, result = weights_after(build, True, device)
    assert torch.equal(weights, weights_after(build, False, device)[0])
    return result


@torch.library.custom_op("no_harm::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.T @ x).float()


def autocast(x):
    return torch.autocast(x.device.type, torch.bfloat16)


def einsum_teacher(layer, x):
    with autocast(x), torch.inference_mode():
        target = torch.einsum("bi,oi->bo", layer(x), layer.weight)
    return layer(x) - target.clone()


def item_in_inference(layer, x):
    with torch.inference_mode():
        scale = x.mean().item()
    return layer(x) * scale


def bilinear(layer, x):
    with autocast(x):
        return nn.functional.bilinear(x, x, layer.weight[None].expand(2, -1, -1))


def custom_operator(layer, x):
    with autocast(x):
        return layer(project(x))


def distances(layer, x):
    with autocast(x):
        return torch.cdist(layer(x).repeat(8, 1), x.repeat(8, 1))


def learned_fill_value(layer, x):
    wide = x.repeat(1, 256) * torch.arange(4096, device=x.device).sin()
    return wide.masked_fill(wide > 0, layer.bias[0]) * 10 + wide.cos()


def spectral_penalty(layer, x):
    weight = layer.weight.detach()
    return layer(x) * torch.linalg.svdvals(weight)[0] * torch.linalg.eigvalsh(weight + weight.T)[-1]


def complex_inverse(layer, x):
    return layer(x) * torch.linalg.pinv(torch.complex(x, x.flip(0))).imag.sum()


@pytest.mark.filterwarnings("ignore:mfu-monitor")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "forward",
    [
        *(einsum_teacher, item_in_inference, bilinear, custom_operator, distances),
        *(learned_fill_value, spectral_penalty, complex_inverse),
    ],
)
def test_watching_changes_no_bit(forward, device):
    assert_same_weights(lambda: (layer := nn.Linear(16, 16), functools.partial(forward, layer)), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autograd_still_notices_a_weight_that_an_optimizer_changed(device):
    layer, x = nn.Linear(4, 4, device=device), torch.ones(2, 4, device=device, requires_grad=True)
    optimizer = torch.optim.Adam(layer.parameters(), foreach=True)
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        late = layer(x).sum()
        layer(x).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            late.backward()


@pytest.mark.parametrize(
    "pick",
    [lambda z, i: z[i, i], lambda z, i: z.gather(1, i[:, None]), lambda z, i: z[:, 0] * z[:, 1]],
)
def test_the_gradient_of_a_few_logits_takes_no_more_memory(pick):
    layer, x = nn.Linear(2, 4096, bias=False), torch.ones(256, 2)

    def large_allocations():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            pick(layer(x), torch.arange(256)).sum().backward()
        events = profile.kineto_results.events()
        return sum(event.name() == "[memory]" and event.nbytes() == 4 * 256 * 4096 for event in events)

    alone = large_allocations()
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        assert large_allocations() == alone > 0
    assert monitor.metrics["perf/step_flops"] == 2 * 2 * 256 * 2 * 4096


def test_a_checkpoint_is_still_seen_to_recompute_from_a_node_that_runs_unwatched():
    layer = nn.Linear(16, 16, bias=False)
    count = count_flops(
        layer,
        torch.rand(4, 16),
        step=lambda x: torch.utils.checkpoint.checkpoint(lambda: layer(x).prod(), use_reentrant=False),
    )
    assert (count.total, count.recomputed) == (2 * 2 * 4 * 256, 2 * 4 * 256)


DEEP = """
import threading, torch
from mfu_monitor import Monitor, count_flops

def main():
    model = torch.nn.ModuleList([torch.nn.RNN(2, 2), torch.nn.Linear(3, 2)])
    first, x = torch.compile(model[1], backend="eager"), torch.ones(9000, 1, 3)
    def loss(x):
        return model[0](first(x))[0].sum()
    with Monitor(model, peak_tflops=1, mamf_tflops=1) as monitor, monitor.step(x):
        loss(x).backward()
    print(monitor.metrics["perf/step_flops"], count_flops(model, x, step=loss).by_module["0"])

threading.stack_size(2 * 2**20)
(thread := threading.Thread(target=main)).start()
thread.join()
"""


@needs_to_watch_compiled
def test_a_long_recurrence_does_not_overflow_the_stack():
    result = python("-c", DEEP)
    product = 2 * 2 * 2
    recurrent = 9000 * 6 * product - product  # the first state needs no gradient
    assert result.stdout.split() == [f"{recurrent + 9000 * 3 * product}.0", str(recurrent)], result.stderr


def test_sums_after_a_batched_product_are_not_kept_as_masks():
    layer, summands = nn.Linear(4, 4), []

    def step(x):
        scores = layer(x) @ x.mT
        for _ in range(3):
            summand = torch.randn_like(scores)
            scores = scores + summand
            summands.append(weakref.ref(summand))
        del summand
        assert not any(reference() is not None for reference in summands)

    assert monitored(layer, [torch.randn(2, 8, 4)], step)[1].warnings == ()


SHARED = types.SimpleNamespace(rng=None)


def draw_from_a_global():
    return float(SHARED.rng.random())


def from_a_global():
    SHARED.rng = np.random.default_rng(0)
    return lambda: draw_from_a_global()


class Schedule:
    __slots__ = ("values",)

    def __init__(self):
        self.values = {"deep": [[[itertools.count(1)]]]}

    def __call__(self):
        return 1 / next(self.values["deep"][0][0][0])


def from_a_class():
    return type("Noise", (), {"rng": random.Random(0), "__call__": lambda self: self.rng.random()})()


def from_a_scheduler():
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], 1.0), 0.5)
    schedule.optimizer.step()
    return lambda: schedule.step() or schedule.get_last_lr()[0]


class Drawing(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layer, self.draw = nn.Linear(16, 16), draw

    def forward(self, x):
        return self.layer(x) * torch.compiler.disable(lambda: float(self.draw()))()


@needs_to_watch_compiled
@pytest.mark.parametrize(
    "source",
    [
        lambda: np.random.default_rng(0).random,
        lambda: np.random.RandomState(0).rand,
        lambda: random.Random(0).random,
        lambda: functools.partial(next, (1 / n for n in range(1, 99))),
        lambda: iter([0.1, 0.2, 0.3]).__next__,
        lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)),
        lambda: torch.quasirandom.SobolEngine(1, scramble=True).draw,
        *(Schedule, from_a_global, from_a_class, from_a_scheduler),
    ],
)
def test_a_replay_draws_from_nothing_of_the_users(source):
    rows, _ = assert_same_weights(lambda: (model := Drawing(source()), torch.compile(model, backend="eager")))
    assert rows.values("perf/step_flops") == [2 * 2 * 4 * 256] * 3


def test_a_replay_puts_back_arrays_slots_and_class_attributes():
    class Slotted:
        __slots__ = ("calls", "unset")

    class Counting(nn.Linear):
        calls = 0

        @torch.compiler.disable
        def count(self):
            type(self).calls += 1
            self.slotted.calls += 1
            self.array += 1

        def forward(self, x):
            self.count()
            return super().forward(x)

    layer = Counting(4, 4)
    layer.array, layer.slotted = np.zeros(1), Slotted()
    layer.slotted.calls = 0
    call = torch.compile(layer, backend="eager")
    _, summary = monitored(layer, [torch.ones(2, 4)] * 3, lambda x: call(x).sum().backward())
    assert "replayed" in summary.flops_source
    assert (Counting.calls, layer.slotted.calls, layer.array[0]) == (3, 3, 3)


def test_another_thread_saves_the_real_weights_during_a_replay(capsys, tmp_path):
    def save():
        print("saved")
        torch.save((model.state_dict(), model[0]), tmp_path / "saved.pt")

    class Waiting(nn.Linear):
        def forward(self, x):
            if type(self.weight) is not nn.Parameter:
                print("again")
                (thread := threading.Thread(target=save)).start()
                thread.join()
            return super().forward(x)

    model = nn.Sequential(nn.Linear(4, 4), Waiting(4, 4))
    call = torch.compile(model, backend="eager")
    _, summary = monitored(model, [torch.ones(2, 4)], lambda x: call(x).sum().backward())
    assert "replayed" in summary.flops_source
    state, twin = torch.load(tmp_path / "saved.pt", weights_only=False)
    assert state["0.weight"].tolist() == twin.weight.tolist() == model[0].weight.tolist()
    assert capsys.readouterr().out == "saved\n"


def test_a_generator_that_the_compiled_code_cannot_reach_does_not_stop_the_replay():
    model = Drawing(random.Random(0).random)
    call = torch.compile(model.layer, backend="eager")
    assert (
        "replayed"
        in monitored(model, [torch.ones(4, 16)], lambda x: call(x).sum().backward())[1].flops_source
    )


def test_listening_for_other_threads_compiles_nothing_anew():
    torch.compiler.reset()
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[0].register_forward_hook(lambda module, args, output: output * 2)
    call, x = torch.compile(net, backend="eager"), torch.ones(2, 4)
    call(x)
    before = graphs_compiled()
    monitored(net, [x] * 3, lambda x: call(x).sum().backward())
    assert graphs_compiled() == before


def patched_attributes():
    owners = (torch.autograd, torch.autograd.function.BackwardCFunction, nn.Module, torch.cuda.CUDAGraph)
    return [*(dict(vars(owner)) for owner in owners), torch._dynamo.eval_frame._callback_from_stance]


def test_two_callbacks_leave_nothing_behind():
    before, module = patched_attributes(), Tiny()
    alive = weakref.ref(module)
    rows = fit(
        MFUCallback(**PEAKS), module, [ids()] * 3, MFUCallback(run_log=False, attention="masked", **PEAKS)
    )
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 6
    del module
    gc.collect()
    assert patched_attributes() == before and not is_watched() and alive() is None


def test_a_monitor_that_is_never_closed_lets_go_of_the_model():
    model = nn.Linear(4, 4)
    alive, monitor = weakref.ref(model), Monitor(model, **PEAKS)
    with monitor.step():
        model(torch.ones(4)).sum().backward()
    del model, monitor
    gc.collect()
    assert alive() is None


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 4)

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:  # as a spawned loader worker does with a bound `collate_fn`
            self.twin = (pickle.loads(pickle.dumps(self.trainer)),)
        return self.net(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_trainer_can_be_pickled_during_a_fit():
    module = Plain()
    rows = fit(MFUCallback(**PEAKS), module, [torch.ones(2, 4)] * 3)
    assert len(rows.steps()) == 3 and module.twin[0].save_checkpoint.__self__ is module.twin[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_forked_in_a_watched_step_is_not_watched():
    before, statuses = patched_attributes(), []

    def step(_):
        assert is_watched()
        if (child := os.fork()) == 0:
            os._exit(is_watched() or patched_attributes() != before)
        statuses.append(os.waitpid(child, 0)[1])

    with pytest.warns(match="no matmul"):
        monitored(nn.Linear(1, 1), [None], step)
    assert statuses == [0]


@pytest.mark.parametrize(("first", "last"), [(0, 0), (0, 1), (1, 3), (-1, 1)])
def test_the_users_own_flop_counter_may_begin_and_end_in_any_step(first, last):
    layer, counter, steps = nn.Linear(16, 16), FlopCounterMode(display=False), itertools.count()

    def step(x):
        if (number := next(steps)) == first:
            counter.__enter__()
        layer(x).sum().backward()
        if number == last:
            counter.__exit__(None, None, None)

    if first < 0:
        counter.__enter__()
    rows, _ = monitored(layer, [torch.ones(8, 16)] * 4, step)
    flops = 2 * 2 * 8 * 256
    assert counter.get_total_flops() == (last - max(first, 0) + 1) * flops and not is_watched()
    assert rows.values("perf/step_flops") == [flops] * 4


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **kwargs or {})


def masked_attention(layer, x):
    with torch.inference_mode():
        layer(x)
    scores = (layer(x) @ x.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), -1e9)
    (scores.softmax(-1) @ x * 2).sum().backward()
    layer.zero_grad()


def test_the_users_own_mode_sees_the_same_operators():
    layer, x = nn.Linear(4, 4), torch.randn(2, 8, 4)
    with Names() as alone:
        masked_attention(layer, x)
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x), Names() as watched:
        masked_attention(layer, x)
    assert watched.seen == alone.seen


def test_the_users_own_profiler_records_each_operator_once():
    layer, x = nn.Linear(4, 4), torch.randn(2, 8, 4)

    def recorded():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            masked_attention(layer, x)
        return collections.Counter(event.name for event in profile.events())

    alone = recorded()
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        watched = recorded()
    names = [f"aten::{name}" for name in ("linear", "addmm", "mm", "bmm", "mul", "_softmax", "all")]
    assert [watched[name] for name in names] == [alone[name] for name in names]


class PreemptedError(OSError):
    pass


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def signal_at_call(number):
    """A profile function that sends the signal as the so-manieth function of the monitor's is entered."""
    calls = itertools.count()

    def profile(frame, event, _):
        code = frame.f_code  # closing a generator is a "call" too, but no signal is handled there
        is_ours = "mfu_monitor" in code.co_filename and not code.co_flags & inspect.CO_GENERATOR
        if event == "call" and is_ours and next(calls) == number:
            sent.append(frame)
            signal.raise_signal(signal.SIGUSR1)

    sent = []
    return profile, sent


def run_with_a_signal(number, body):
    profile, sent = signal_at_call(number)
    sys.setprofile(profile)
    try:
        body()
    finally:
        sys.setprofile(None)
    return bool(sent)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_signal_handlers_exception_reaches_the_loop_from_anywhere():
    def stop(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # as one does who wants no second call
        raise PreemptedError

    net, before, raised = tiny_net(), patched_attributes(), 0
    for number in range(0, 3000, 23):
        with handling(stop), Monitor(net, **PEAKS, run_log="run.jsonl") as monitor:

            def train(monitor=monitor):
                for batch in [ids()] * 4:
                    with monitor.step(batch, accumulating=False):
                        net(batch).sum().backward()

            try:
                assert not run_with_a_signal(number, train), f"swallowed at call {number}"
            except PreemptedError:
                raised += 1
        assert patched_attributes() == before and not is_watched()
    assert raised > 30


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_signal_handler_may_save_the_state_at_any_time():
    net, states = tiny_net(), []
    for number in range(0, 500, 19):
        done = []
        with Monitor(net, **PEAKS) as monitor:

            def train(steps, monitor=monitor, done=done):
                for batch in [ids()] * steps:
                    with monitor.step(batch, accumulating=False):
                        net(batch).sum().backward()
                    done.append(batch)

            train(101)  # from here on, steps are booked several at a time
            with handling(lambda *_, m=monitor, done=done: states.append((len(done), m.state_dict()))):
                run_with_a_signal(number, lambda: (train(5), monitor.summary()))
        assert monitor.summary().warnings == () and monitor.state_dict()["steps"] == 106
    for done, state in states:
        assert state["steps"] in (done, done + 1) and state["tokens"] == 32 * state["steps"]
    assert states


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
def test_a_signal_handler_never_finds_the_stand_ins_of_a_replay():
    class Signalling(nn.Linear):
        def forward(self, x):
            if type(self.weight) is not nn.Parameter:
                signal.raise_signal(signal.SIGUSR1)
            return super().forward(x)

    layer, found = Signalling(4, 4), []
    call = torch.compile(layer, backend="eager")
    with handling(lambda *_: found.append(type(layer.weight))):
        monitored(layer, [torch.ones(2, 4)], lambda x: call(x).sum().backward())
    assert found == [nn.Parameter]


def test_count_flops_keeps_what_a_weight_carries():
    class Quantised(nn.Parameter):
        def scaled(self):
            return self * self.scale

    layer = nn.Linear(16, 8)
    layer.weight = Quantised(layer.weight.data)
    layer.weight.scale = 0.5
    assert (
        count_flops(layer, torch.ones(4, 16), step=lambda x: x @ layer.weight.scaled().T).total == 4 * 4 * 128
    )
    assert layer.weight.grad is None


def test_an_error_of_the_step_is_the_users_own():
    def fail(*_):
        torch.ones(2, 3) @ torch.ones(2, 3)

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(MFUCallback(**PEAKS), Tiny(), [ids()], LambdaCallback(on_before_backward=fail))
    assert not is_watched()
