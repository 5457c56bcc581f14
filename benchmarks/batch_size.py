"""BatchSizeSearch beside Lightning's tuner and a sweep, on the GPU in bf16.

    python benchmarks/batch_size.py [small] [medium] [resnet50] [--sweep-ratio 1.3] [--no-sweep] [--steps 10]

Each search has a warmed-up process of its own, so neither finds cuDNN's plans made by the other. They run one at a
time. After ours, the fit goes on for --steps.

The sweep is a plain loop under a synchronised wall clock. It times multiples of 8, each --sweep-ratio times the last (1
gives them all), up to the largest whose tensors leave a tenth of the memory free. A size is within the headroom if it
also runs with that tenth taken away, which counts what the allocator loses between tensors. The fastest of many noisy
timings is too fast, so the leaders are timed again in turns with our size, and only those timings are compared.
"""

import argparse
import collections
import contextlib
import gc
import io
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from mfu_monitor import BatchSizeSearch
from mfu_monitor.integrations.lightning_search_data import TrialData
from mfu_monitor.tuning.batch_size.trials import Trials
from mfu_monitor.tuning.runner import Runner
from mfu_monitor.workloads.demo import LanguageModel
from mfu_monitor.workloads.gpt import GPT, GPT2_SIZES, GPTConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FULLEST = 0.9  # of the memory, as the search's default headroom leaves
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


def trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(devices=1, precision="bf16-mixed", **quiet, **options)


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

    def measure(self, size, steps):
        """Samples/s and the peak's share of the memory. A size that runs out of it has a share of 1."""
        torch.cuda.empty_cache()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:
            batch = self.module.make_batch(size)
            self.step(batch)
            start = now()
            for _ in range(steps):
                self.step(batch)
        except torch.OutOfMemoryError:
            return 0.0, 1.0
        speed = steps * size / (now() - start)
        if DEVICE != "cuda":
            return speed, 0.0
        capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        return speed, torch.cuda.max_memory_allocated() / capacity

    def runs_without_headroom(self, size):
        if DEVICE != "cuda":
            return True
        release()
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(FULLEST * (free + torch.cuda.memory_reserved()) / total)
        try:
            return self.measure(size, 3)[0] > 0
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def release():
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(name):
    """Loads the kernels, at a size that neither search is likely to try."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    module = Workload(name)
    module.batch_size = 3
    trainer(max_steps=3).fit(module)
    return torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"


@contextlib.contextmanager
def time_by_trial():
    """Gives a list that gets each trial's size and its seconds by part."""
    rows, parts = [], collections.Counter()

    def timed(owner, method, part):
        original = getattr(owner, method)

        def call(self, *args, **kwargs):
            start = time.perf_counter()
            try:
                return original(self, *args, **kwargs)
            finally:
                parts[part] += time.perf_counter() - start
                if part == "all":
                    rows.append((args[0], parts.copy()))
                    parts.clear()

        return mock.patch.object(owner, method, call)

    with (
        timed(Trials, "run", "all"),
        timed(TrialData, "batches", "data"),
        timed(Runner, "count", "first step"),
        timed(Runner, "time", "timed steps"),
    ):
        yield rows


def ours(name, args):
    marks = []
    search = BatchSizeSearch(max_size=args.max_size)
    mark = LambdaCallback(on_fit_start=lambda *_: marks.append(now()))
    fit, module = trainer(max_steps=args.steps, callbacks=[search, mark]), Workload(name)
    with time_by_trial() as rows, contextlib.redirect_stdout(io.StringIO()) as table:
        start = now()
        fit.fit(module)
    seconds = marks[0] - start
    print(f"{table.getvalue()}noise {search.result.noise:.2%}. Seconds of each trial, in order:")
    for size, parts in rows:
        named = {part: parts[part] for part in ("data", "first step", "timed steps")}
        named["other"] = parts["all"] - sum(named.values())
        print(f"{size:6} {parts['all']:6.2f}:", ", ".join(f"{part} {s:.2f}" for part, s in named.items()))
    print(f"  outside the trials {seconds - sum(parts['all'] for _, parts in rows):.2f}", flush=True)
    return module.batch_size, seconds


def theirs(name, args):
    with tempfile.TemporaryDirectory() as folder:
        tuner, module = Tuner(trainer(default_root_dir=folder)), Workload(name)
        start = now()
        size = tuner.scale_batch_size(module, mode="binsearch", max_val=args.max_size)
        return size, now() - start


def sweep(name, our_size, args):
    """Fresh samples/s of the fastest sizes and of ours, and the largest size within the headroom."""
    loop, speeds, size = Loop(name), {}, 8
    loop.measure(1, 1)  # makes the optimizer's state
    while size <= args.max_size:
        speed, share = loop.measure(size, 2)
        if share > FULLEST:
            break
        speeds[size] = speed
        fits = min(args.max_size, size * FULLEST / share if share else args.max_size)
        larger = int(min(max(size * args.sweep_ratio, size + 8), fits)) // 8 * 8
        if larger < size + max(8, 0.02 * size):
            break
        size = larger
    print("sweep:", ", ".join(f"{size}: {speed:.1f}" for size, speed in speeds.items()), flush=True)
    largest = max(speeds)
    while not loop.runs_without_headroom(largest):
        largest = int(min(largest - 8, 0.97 * largest)) // 8 * 8
    within = sorted((size for size in speeds if size <= largest), key=speeds.get)
    finalists = {max(speeds, key=speeds.get), within[-1], largest, our_size}
    rounds = [{size: loop.measure(size, 3)[0] for size in finalists} for _ in range(3)]
    return {size: statistics.median(each[size] for each in rounds) for size in finalists}, largest


def run_in(process, function, *args):
    """The process then gives its memory back, for the others."""
    result = process.submit(function, *args).result()
    process.submit(release).result()
    return result


def compare(name, our_process, their_process, args):
    our_size, our_s = run_in(our_process, ours, name, args)
    their_size, their_s = run_in(their_process, theirs, name, args)
    print(
        f"{name}: ours {our_size} in {our_s:.1f} s, the tuner {their_size} in {their_s:.1f} s "
        f"({our_s / their_s:.0%} of its time)",
        flush=True,
    )
    if not args.no_sweep:
        speeds, largest = run_in(our_process, sweep, name, our_size, args)
        for limit, label in (
            (largest, f"within the headroom (up to {largest})"),
            (max(speeds), "by its tensors alone"),
        ):
            best = max((size for size in speeds if size <= limit), key=speeds.get)
            print(
                f"{name}: the best size {label} is {best} at {speeds[best]:.1f} samples/s, "
                f"and ours gives {speeds[our_size] / speeds[best]:.1%} of that",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["small", "medium", "resnet50"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--max-size", type=int, default=4096)
    parser.add_argument("--sweep-ratio", type=float, default=1.3)
    parser.add_argument("--no-sweep", action="store_true")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pairs = {
            name: [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(2)]
            for name in args.models
        }
        # They start side by side, and nothing is timed until all are idle.
        started = [process.submit(warm_up, name) for name, pair in pairs.items() for process in pair]
        released = [process.submit(release) for pair in pairs.values() for process in pair]
        device, *_ = [future.result() for future in [*started, *released]]
        print(device, "torch", torch.__version__, flush=True)
        for name, pair in pairs.items():
            compare(name, *pair, args)


if __name__ == "__main__":
    main()
