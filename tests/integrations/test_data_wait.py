"""The wait for data is told from other work between batches. Times are powers of two, so a sum names its parts."""

import gc
import threading

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, dataloader
from transformers import TrainerCallback

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from tests.support import hugging_face
from tests.support.helpers import PEAKS, Rows, Tiny, ids, loader, read_log, tiny_net, trainer

STEP_S, LOAD_S, OTHER_S, TRANSFER_S, START_S = 1, 2, 4, 8, 16


def slow_loader(clock, count=6):
    def load(batch):
        clock.advance(LOAD_S)
        return batch

    return DataLoader([ids()] * count, batch_size=None, collate_fn=load)


def seconds(rows):
    """For each step, the wait for data and the other time between batches."""
    keys = "perf/data_wait_fraction", "perf/between_batches_fraction"
    steps = (row for row in rows if "perf/step_time_s" in row)
    return [tuple(round(row.get(key, 0) * row["perf/step_time_s"], 6) for key in keys) for row in steps]


@pytest.mark.parametrize("reloads", [0, 1])
def test_lightning_waits_for_any_iterable_its_start_and_the_transfer(clock, reloads):
    class Stream:
        def __len__(self):
            return 3

        def __iter__(self):
            clock.advance(START_S)
            return (clock.advance(LOAD_S) or ids() for _ in range(3))

    class Module(Tiny):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            clock.advance(TRANSFER_S)
            return batch

    rows, module = Rows(), Module(lambda: clock.advance(STEP_S), lambda: clock.advance(1000))
    earlier = LambdaCallback(on_train_batch_start=lambda *_: clock.advance(OTHER_S))
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": reloads}
    fitter = trainer(earlier, MFUCallback(**PEAKS), logger=rows, **options)
    fitter.fit(module, Stream(), slow_loader(clock, 2))
    found, usual = seconds(row for _, row in rows.rows), (LOAD_S + TRANSFER_S, OTHER_S)
    assert found[:3] + found[4:] == [usual] * 5
    starts, rest = divmod(found[3][0], START_S)  # Lightning starts a reloaded loader several times
    assert (starts >= 2 if reloads else starts == 1) and (rest, found[3][1]) == usual
    assert "batch_to_device" not in vars(fitter.strategy)


def test_the_hugging_face_trainer_waits_once_for_all_micro_batches(clock):
    class Slow(list):
        def __getitem__(self, index):
            clock.advance(LOAD_S / hugging_face.ROWS)
            return super().__getitem__(index)

    class Average(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.advance(OTHER_S)

    data, callbacks = Slow(hugging_face.texts(20)), (Average(), MFUTrainerCallback(**PEAKS))
    hugging_face.make(*callbacks, data=data, gradient_accumulation_steps=2).train()
    # Accelerate reads one batch ahead, so the first and the last step differ.
    assert seconds(read_log("out/mfu_run.jsonl"))[1:-1] == [(2 * LOAD_S, OTHER_S)] * 3


def plain_loop(clock, batches, between=lambda: None):
    model, rows = tiny_net(), []
    with Monitor(model, log=lambda row, _: rows.append(row), **PEAKS) as monitor:
        for batch in batches:
            with monitor.step(batch, accumulating=False):
                model(batch).sum().backward()
                clock.advance(STEP_S)
            clock.advance(OTHER_S)
            between()
    return seconds(rows)


def with_accelerate(batches):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(batches)


def with_fabric(batches):
    return lightning.Fabric(accelerator="cpu").setup_dataloaders(batches)


@pytest.mark.parametrize("wrap", [lambda batches: batches, iter, with_accelerate, with_fabric])
def test_a_plain_loop_waits_for_its_data_loader(clock, wrap):
    assert plain_loop(clock, wrap(slow_loader(clock)))[1:-1] == [(LOAD_S, OTHER_S)] * 4


def test_without_a_loader_all_time_between_batches_is_a_wait(clock):
    assert plain_loop(clock, [ids()] * 3)[1:] == [(OTHER_S, 0)] * 2


def test_a_loader_inside_another_counts_once(clock):
    inner = iter(slow_loader(clock))
    outer = DataLoader(range(6), batch_size=None, collate_fn=lambda _: next(inner))
    assert plain_loop(clock, outer)[1:] == [(LOAD_S, OTHER_S)] * 5


def test_the_loader_of_another_thread_is_no_wait(clock):
    def load_elsewhere():
        thread = threading.Thread(target=list, args=(slow_loader(clock, 4),))
        thread.start()
        thread.join()

    assert plain_loop(clock, slow_loader(clock), load_elsewhere)[1:] == [(LOAD_S, OTHER_S + 4 * LOAD_S)] * 5


@pytest.mark.parametrize("closes", [True, False])
def test_torchs_loaders_are_left_as_they_were(closes):
    def methods():
        gc.collect()
        return DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__

    before, monitor = methods(), Monitor(tiny_net(), **PEAKS).__enter__()
    assert methods() != before and torch.equal(*loader([ids(1) * 0] * 2))
    if closes:
        monitor.close()
    else:
        del monitor
    assert methods() == before
