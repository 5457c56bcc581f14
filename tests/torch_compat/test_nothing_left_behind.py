"""Our patches compile nothing anew, and reach no pickle, forked process or later step."""

import gc
import os
import pickle
import weakref

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, Tiny, fit, ids, is_watched, monitored
from tests.support.unharmed import patched_attributes


def test_listening_for_other_threads_compiles_nothing_anew():
    torch.compiler.reset()
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    net[0].register_forward_hook(lambda module, args, output: output * 2)
    call = torch.compile(net, backend="eager")
    x = torch.ones(2, 4)
    call(x)
    before = graphs_compiled()
    monitored(net, [x] * 3, lambda x: call(x).sum().backward())
    assert graphs_compiled() == before


def test_two_callbacks_leave_nothing_behind():
    before = patched_attributes()
    module = Tiny()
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
    alive = weakref.ref(model)
    monitor = Monitor(model, **PEAKS)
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
    before = patched_attributes()
    statuses = []

    def step(_):
        assert is_watched()
        if (child := os.fork()) == 0:
            os._exit(is_watched() or patched_attributes() != before)
        statuses.append(os.waitpid(child, 0)[1])

    with pytest.warns(match="no matmul"):
        monitored(nn.Linear(1, 1), [None], step)
    assert statuses == [0]


def test_an_error_of_the_step_is_the_users_own():
    def fail(*_):
        torch.ones(2, 3) @ torch.ones(2, 3)

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(MFUCallback(**PEAKS), Tiny(), [ids()], LambdaCallback(on_before_backward=fail))
    assert not is_watched()
