"""BatchSizeSearch beside Lightning's tuner and a sweep of every multiple of 8, on the GPU in bf16.

    python benchmarks/batch_size.py [small] [medium] [resnet50] [--stride-above-256 N] [--steps 200]

The sweep is a plain loop under a synchronised wall clock, and gives the throughput of every size, ours included.
Then the fit goes on for --steps at our size.
"""

import argparse
import contextlib
import gc
import io
import logging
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


def sweep(name, sizes):
    """Samples/s of each size, up to the first that runs out of memory."""
    module, speeds = Workload(name), {}
    optimizer = module.configure_optimizers()

    def step(batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            output = module.network(**batch)
        loss, output = getattr(output, "loss", output), None
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with contextlib.suppress(torch.OutOfMemoryError):
        for size in sizes:
            torch.cuda.empty_cache()
            batch = module.make_batch(size)
            for _ in range(1 if speeds else 3):
                step(batch)
            start = now()
            step(batch), step(batch)
            speeds[size] = 2 * size / (now() - start)
    return speeds


def compare(name, folder, args):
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
        ours,
    }
    speeds = sweep(name, sorted(sizes))
    best = max(speeds, key=speeds.get)
    print(
        f"{name}: ours {ours} in {our_s:.1f} s, then {steps} steps; the tuner {theirs} in {their_s:.1f} s "
        f"({our_s / their_s:.0%} of its time); the sweep's best of {len(speeds)} sizes is {best} at "
        f"{speeds[best]:.0f} samples/s, and ours gives {speeds[ours] / speeds[best]:.1%} of that",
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
