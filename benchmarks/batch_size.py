"""BatchSizeSearch beside Lightning's tuner and a sweep of every multiple of 8, on the GPU in bf16.

    python benchmarks/batch_size.py [small] [medium] [resnet50] [--stride-above-256 N] [--steps 200]

Both searches start on a warm device. The sweep is a plain loop under a synchronised wall clock. The fastest of many
noisy timings is too fast, so its leaders are timed again in turns with our size, and only those timings are compared.
The fit goes on for --steps at our size.
"""

import argparse
import contextlib
import gc
import io
import logging
import statistics
import tempfile
import time
import warnings

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from mfu_monitor import BatchSizeSearch
from mfu_monitor.workloads.demo import LanguageModel
from mfu_monitor.workloads.gpt import GPT, GPT2_SIZES, GPTConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPTS = {
    "small": GPT2_SIZES["124M"],
    "medium": GPT2_SIZES["355M"],
    "tiny": GPTConfig(layers=1, width=32, heads=1, vocab=64, context=8),
}


class Workload(LanguageModel):
    """Its data is made on the device, so that no loader limits any of the three."""

    def __init__(self, name):
        with torch.device(DEVICE):
            resnet = name == "resnet50" and transformers.ResNetForImageClassification(
                transformers.ResNetConfig(num_labels=1000)
            )
            super().__init__(
                resnet.to(memory_format=torch.channels_last) if resnet else GPT(GPTS[name]), 1e-5
            )
        self.name, self.batch_size = name, 2

    def make_batch(self, size):
        if self.name == "resnet50":
            pixels = torch.randn(size, 224, 224, 3, device=DEVICE).permute(0, 3, 1, 2)
            return {"pixel_values": pixels, "labels": torch.randint(1000, (size,), device=DEVICE)}
        config = GPTS[self.name]
        ids = torch.randint(config.vocab, (size, config.context), device=DEVICE)
        return {"input_ids": ids, "labels": ids}

    def train_dataloader(self):
        return DataLoader(range(10**6), self.batch_size, collate_fn=lambda rows: self.make_batch(len(rows)))


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer(folder, **options):
    gc.collect()
    torch.cuda.empty_cache()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(devices=1, precision="bf16-mixed", default_root_dir=folder, **quiet, **options)


class Loop:
    def __init__(self, name):
        self.module = Workload(name)
        self.optimizer = self.module.configure_optimizers()

    def step(self, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = self.module.network(**batch)
        loss, output = getattr(output, "loss", output), None
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def speed(self, size, steps):
        """Samples/s, or 0 if it runs out of memory."""
        gc.collect()
        torch.cuda.empty_cache()
        try:
            batch = self.module.make_batch(size)
            self.step(batch)
            start = now()
            for _ in range(steps):
                self.step(batch)
        except torch.OutOfMemoryError:
            return 0.0
        return steps * size / (now() - start)


def sweep(name, sizes, ours):
    """How many sizes fit, and fresh samples/s of the three fastest and of ours."""
    loop, speeds = Loop(name), {}
    loop.speed(1, 2)  # makes the optimizer's state
    for size in sizes:
        if not (speed := loop.speed(size, 2)):
            break
        speeds[size] = speed
    finalists = {*sorted(speeds, key=speeds.get)[-3:], ours}
    rounds = [{size: loop.speed(size, 5) for size in finalists} for _ in range(3)]
    return len(speeds), {size: statistics.median(each[size] for each in rounds) for size in finalists}


def compare(name, folder, args):
    trainer(folder, max_steps=3).fit(Workload(name))  # or else whichever goes first pays for the cold start
    search, marks = BatchSizeSearch(max_size=args.max_size), []
    fit = trainer(
        folder,
        max_steps=args.steps,
        callbacks=[search, LambdaCallback(on_fit_start=lambda *_: marks.append(now()))],
    )
    module = Workload(name)
    start = now()
    with contextlib.redirect_stdout(io.StringIO()) as table:
        fit.fit(module)
    ours, our_s, steps = module.batch_size, marks[0] - start, fit.global_step
    print(table.getvalue(), end="", flush=True)
    del fit, module

    tuner, module = Tuner(trainer(folder)), Workload(name)
    start = now()
    theirs = tuner.scale_batch_size(module, mode="binsearch", max_val=args.max_size)
    their_s = now() - start
    del tuner, module
    gc.collect()

    sizes = {
        *range(8, min(257, args.max_size + 1), 8),
        *range(256, args.max_size + 1, args.stride_above_256),
    }
    count, speeds = sweep(name, sorted(sizes), ours)
    best = max(speeds, key=speeds.get)
    verdict = (
        f"gives {speeds[ours] / speeds[best]:.1%} of that"
        if speeds[ours]
        else "ran out of memory in its loop"
    )
    print(
        f"{name}: ours {ours} in {our_s:.1f} s, then {steps} steps; the tuner {theirs} in {their_s:.1f} s "
        f"({our_s / their_s:.0%} of its time); the sweep's best of {count} sizes is {best} at "
        f"{speeds[best]:.0f} samples/s, and ours {verdict}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["small", "medium", "resnet50"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--max-size", type=int, default=4096)
    parser.add_argument("--stride-above-256", type=int, default=8)
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, folder, args)


if __name__ == "__main__":
    main()
