"""Trains under real DeepSpeed on two CPU ranks, for test_deepspeed.py. Rank 0 writes JOB.json for each job.

Every job runs without and with the monitor. The ranks' batches have 10 and 17 tokens.
"""

import contextlib
import dataclasses
import datetime
import gc
import json
import multiprocessing
import os
import socket
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))  # the loopback

import accelerate
import deepspeed
import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from tests.support.helpers import PEAKS, VOCAB, WIDTH, Rows, loader, read_log, trainer

ACCUMULATION = 4
EAGER = {"stance": "force_eager"}
# A faster all-reduce for CPUs, which DeepSpeed would first take a minute to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.hidden, self.lm_head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, input_ids):
        return {"loss": self.lm_head(self.hidden(self.embed(input_ids)).relu()).square().mean()}


def batches(count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randint(VOCAB, (count, 1, (10, 17)[dist.get_rank()]), generator=generator))


def zero(stage):
    # The default buckets take gigabytes, and by default ZeRO-3 keeps weights as small as these whole.
    sizes = {
        "reduce_bucket_size": 1000,
        "allgather_bucket_size": 1000,
        "stage3_param_persistence_threshold": 0,
    }
    return {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, "reduce_scatter": False, **sizes},
        "zero_allow_untested_optimizer": True,
    }


def weights(net):
    with deepspeed.zero.GatheredParameters(list(net.parameters())):
        return [weight.tolist() for weight in net.parameters()]


def outcome(net, engine, rows=(), summary=None):
    return {
        "weights": weights(net),
        "updates": engine.global_steps,
        "rows": [row for row in rows if "perf/step_time_s" in row],
        **(dataclasses.asdict(summary) if summary else {}),
    }


def loop(
    monitored, stage, *, bare=False, optimizer="AdamW", accumulation=ACCUMULATION, compiled=False, **config
):
    """With `bare`, the monitor gets the module, the loss runs its own backward, and the step follows the block."""
    net = Net()
    rows = Rows()
    config["gradient_accumulation_steps"] = accumulation
    config["optimizer"] = {"type": optimizer, "params": {"lr": 0.01, "torch_adam": True}}
    engine, *_ = deepspeed.initialize(
        model=net, model_parameters=net.parameters(), config=zero(stage) | config
    )
    if compiled:
        torch.compiler.reset()
        engine.compile(backend="eager")
    monitor = Monitor(net if bare else engine, log=rows.log_metrics, **PEAKS)
    for batch in batches(3 * accumulation):
        with monitor.step(batch) if monitored else contextlib.nullcontext():
            loss = engine(batch)["loss"]
            if bare and stage:  # stage 0 refuses it
                loss.backward()
            else:
                engine.backward(loss)
            if not bare:
                engine.step()
        if bare:
            engine.step()
    monitor.close()
    result = outcome(net, engine, [row for _, row in rows.rows], monitor.summary())
    return result | {"overflows": engine.skipped_steps}


def muon(monitored, stage, stance=EAGER, bare=False):
    """Without accumulation, so that the watched batches have an update. Inductor would take a minute over it."""
    torch.compiler.reset()
    with torch.compiler.set_stance(**stance):
        return loop(monitored, stage, bare=bare, optimizer="Muon", accumulation=1)


def overflow(monitored):
    """Every update is skipped, since the loss scale is too high. DeepSpeed allows fp16 on few CPUs."""
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
        return loop(monitored, 2, fp16={"enabled": True, "initial_scale_power": 30})


class OnTheCPU(DeepSpeedStrategy):
    """Lightning's strategy, less its demand for GPUs."""

    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def _setup_model_and_optimizer(self, *args):
        with mock.patch.object(OnTheCPU, "root_device", torch.device("cpu", 0)):  # it needs an index
            return super()._setup_model_and_optimizer(*args)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch, batch_idx):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def under_lightning(monitored, stage):
    """Two epochs of six batches, so the second update takes batches from both."""
    module = Module()
    rows = Rows()
    callback = MFUCallback(**PEAKS, run_log=False)
    fitter = trainer(
        *([callback] if monitored else []),
        strategy=OnTheCPU(config=zero(stage), process_group_backend="gloo"),
        devices=2,
        logger=rows,
        max_epochs=2,
        accumulate_grad_batches=ACCUMULATION,
        use_distributed_sampler=False,
    )
    fitter.fit(module, loader(batches(6)))
    return outcome(module, fitter.strategy.model, [row for _, row in rows.rows], callback.summary())


# Without a GPU, Accelerate would take each DeepSpeed rank for a job of its own.
@mock.patch.object(
    accelerate.PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU)
)
def under_the_trainer(monitored, stage):
    folder = Path(f"trainer-{stage}")
    callback = MFUTrainerCallback(**PEAKS)
    arguments = transformers.TrainingArguments(
        str(folder),
        deepspeed=zero(stage) | {"gradient_accumulation_steps": "auto"},
        gradient_accumulation_steps=ACCUMULATION,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": batch[0]} for batch in batches(2 * 3 * ACCUMULATION)]
    fitter = transformers.Trainer(
        Net(), arguments, train_dataset=data, callbacks=[callback] if monitored else []
    )
    fitter.train()
    rows = read_log(folder / "mfu_run.jsonl") if monitored and dist.get_rank() == 0 else ()
    return outcome(fitter.model, fitter.model_wrapped, rows, callback.summary())


JOBS = {
    f"{name}-{stage}": partial(job, stage=stage)
    for name, job in {
        "engine": loop,
        "module": partial(loop, bare=True),
        "muon": muon,
        "lightning": under_lightning,
        "trainer": under_the_trainer,
    }.items()
    for stage in range(4)
}
JOBS["muon_in_backward"] = partial(muon, stage=2, bare=True)
JOBS["compiled_muon"] = partial(muon, stage=2, stance={"force_backend": "aot_eager"})
JOBS["overflow"] = overflow
JOBS["compiled_zero_3"] = partial(loop, stage=3, compiled=True)


def run_as(rank, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0", TORCHELASTIC_RUN_ID="tests")
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    warnings.simplefilter("ignore")
    store = f"file://{Path('store').resolve()}"
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=120), world_size=2, rank=rank)
    for name in names:
        result = [JOBS[name](monitored) for monitored in (False, True)]
        if rank == 0:
            Path(f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    gc.freeze()  # DeepSpeed collects garbage often, which is slow among all these imports
    context = multiprocessing.get_context("fork")  # saves each rank the imports
    ranks = [context.Process(target=run_as, args=[rank, sys.argv[1:] or JOBS]) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
