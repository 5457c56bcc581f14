"""The user's signal handlers may raise or save a checkpoint between any two of our lines."""

import inspect
import itertools
import signal
import sys

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor
from tests.support.helpers import (
    PEAKS,
    ids,
    is_watched,
    monitored,
    tiny_net,
)
from tests.support.unharmed import handling, patched_attributes


class PreemptedError(OSError):
    pass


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
