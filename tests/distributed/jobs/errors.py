"""Jobs in which a batch raises an error, and the loop catches it and goes on."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from mfu_monitor import MFUCallback, Monitor
from tests.distributed.error_cases import AFTER_BACKWARD, AFTER_UPDATE, ERRORS
from tests.distributed.training import ddp_trainer_options, outcome, rank
from tests.support.helpers import (
    PEAKS,
    FakeTime,
    Rows,
    Tiny,
    ids,
    loader,
    tiny_net,
    trainer,
)


class Caught(Exception):
    pass


def train_with_errors(sizes, moment, errors, *, wrap=DDP, said=False):
    """Step n has `sizes[n]` micro-batches of n + 1 tokens, and each takes 1 s."""
    net = wrap(tiny_net())
    rows = Rows()
    clock = FakeTime()
    batches = itertools.count()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def reach(point, index):
        if point == moment and (rank(), index) in errors:
            raise Caught

    with (
        mock.patch("mfu_monitor.timing.clock.time", clock),
        Monitor(net, log=rows.log_metrics, parallelism={"data": 2}, **PEAKS) as monitor,
    ):
        for step, size in enumerate(sizes):
            for left in reversed(range(size)):
                batch = ids(1, step + 1)
                index = next(batches)
                try:
                    with monitor.step(batch, accumulating=left > 0 if said else None):
                        clock.advance(1)
                        net(batch).sum().backward()
                        reach(AFTER_BACKWARD, index)
                        if not left:
                            optimizer.step()
                            optimizer.zero_grad()
                        reach(AFTER_UPDATE, index)
                except Caught:
                    optimizer.zero_grad()
    return outcome(rows, monitor.summary()) | {"numbers": rows.steps()}


def caught_errors():
    return {
        f"{name}, {kind}": train_with_errors([case.batches_per_step] * 8, case.moment, case.errors, wrap=wrap)
        for name, case in ERRORS.items()
        for kind, wrap in (("DDP", DDP), ("no collectives", lambda net: net))
    }


def error_in_a_step_of_unusual_length():
    """The third step ends early, and its error comes with a fourth that is short as well."""
    return [train_with_errors([3, 3, 1, 2, 3], AFTER_BACKWARD, [(1, 6)], said=said) for said in (True, False)]


def retried_batches():
    """An error before the gradient exchange leaves the other rank waiting in the same step."""
    net = DDP(tiny_net())
    rows = Rows()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with Monitor(net, log=rows.log_metrics, **PEAKS) as monitor:
        for step in range(6):
            batch = ids(1, step + 1)
            if (rank(), step) in ((1, 0), (0, 2), (1, 3)):
                with contextlib.suppress(Caught), monitor.step(batch):
                    raise Caught
            with monitor.step(batch, accumulating=False):
                net(batch).sum().backward()
            optimizer.step()
    return outcome(rows, monitor.summary())


def errors_under_lightning():
    """Two micro-batches a step. One error is caught in the module, and the others around Lightning's loop."""

    class Fails(Tiny):
        def optimizer_step(self, epoch, batch_idx, *args):
            with contextlib.suppress(Caught):
                super().optimizer_step(epoch, batch_idx, *args)
                if (rank(), epoch, batch_idx) == (1, 0, 1):
                    raise Caught
            if (rank(), epoch, batch_idx) in ((0, 0, 3), (1, 0, 5)):
                raise Caught

    callback = MFUCallback(**PEAKS, run_log=False)
    rows = Rows()
    options = ddp_trainer_options(max_epochs=2)
    fitter = trainer(callback, logger=rows, accumulate_grad_batches=2, **options)
    loop = fitter.fit_loop.epoch_loop

    def advance(*args):
        with contextlib.suppress(Caught):
            type(loop).advance(loop, *args)

    loop.advance = advance
    fitter.fit(Fails(), loader([ids(1, 1 + index // 2) for index in range(6)]))
    return outcome(rows, callback.summary()) | {"numbers": rows.steps()}
