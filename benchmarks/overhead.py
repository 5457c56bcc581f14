"""What monitoring costs a step: MFUCallback beside no callback, an earlier commit and ThroughputMonitor.

    python benchmarks/overhead.py host-bound padded     # on any machine; padded has changing lengths
    python benchmarks/overhead.py settled               # host-bound, some seconds into the run
    python benchmarks/overhead.py weights               # slow on a GPU
    python benchmarks/overhead.py gpt2                  # GPT-2 small, batch 16 x 1024, bf16, on a GPU
    python benchmarks/overhead.py packed                # a Llama of 1B on 8,192 tokens of changing documents, on a GPU

Each case is one `fit`, in which the variants take many short turns in shuffled order, so that a drifting clock or
temperature meets them all alike. A turn starts a new callback, lets it warm up, and times its steady steps:

- Step time is a wall clock between two device synchronisations.
- Host time is what the callback's hooks take, aggregation and the run log included, less the logger's own time.

Each ratio is the median over the rounds, with its 95% bootstrap interval.
"""

import argparse
import contextlib
import importlib
import io
import itertools
import logging
import random
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from mfu_monitor import MFUCallback
from mfu_monitor.text import table
from mfu_monitor.workloads.gpt import GPT, GPT2_SIZES, GPTConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NONE, OURS, EARLIER, LIGHTNINGS = "no callback", "MFUCallback", "earlier commit", "ThroughputMonitor"


class Case(NamedTuple):
    networks: Callable[[], dict[str, nn.Module]]
    batch: tuple[int, int]
    warm_up: int
    steps: int  # timed in each turn
    changing: str = ""  # "documents" or "lengths"

    def batches(self):
        """Each turn times every one of them."""
        batch = {key: torch.randint(256, self.batch, device=DEVICE) for key in ("input_ids", "labels")}
        draw, length = random.Random(0), self.batch[1]
        if not self.changing:
            return [batch]
        if self.changing == "lengths":
            lengths = draw.choices(range(length // 4, length + 1), k=self.steps)
            return [{key: ids[:, :n].contiguous() for key, ids in batch.items()} for n in lengths]
        cuts = ([0, *sorted(draw.sample(range(1, length), 7)), length] for _ in range(self.steps))
        return [batch | {"cu_seqlens": torch.tensor(each, dtype=torch.int32, device=DEVICE)} for each in cuts]

    def warm_up_of(self, variant):
        if variant in (NONE, LIGHTNINGS):
            return min(self.warm_up, 20)
        # On a CPU, commit 91c18ce logs its first 100 steps one by one, which is slower than its later way.
        return max(self.warm_up, 110) if variant == EARLIER and DEVICE == "cpu" else self.warm_up


class Chain(nn.Module):
    """1,000 small matmuls, whatever the number of weights, so that only that number differs."""

    def __init__(self, matrices):
        super().__init__()
        self.weights = nn.ParameterList(nn.init.orthogonal_(torch.empty(8, 8)) for _ in range(matrices))
        self.order = list(self.weights) * (1000 // matrices)

    def forward(self, input_ids, labels):
        x = input_ids.float()
        for weight in self.order:
            x = x @ weight
        return x.mean()


class Packed(nn.Module):
    """Each document attends to itself alone, so the work changes at equal shapes."""

    def __init__(self):
        import transformers
        from llama import llama

        super().__init__()
        transformers.AttentionInterface.register("packed", self.attend)
        self.llama = llama(attn_implementation="packed")

    @staticmethod
    def attend(module, query, key, value, mask, cu_seqlens, **_):
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
        k, v = (each.repeat_interleave(module.num_key_value_groups, dim=1) for each in (k, v))
        return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, len(q), len(q), window_size=(-1, 0))[None], None

    def forward(self, **batch):
        return self.llama(**batch, use_cache=False).loss


TINY = GPTConfig(layers=1, width=64, heads=2, vocab=256, context=32)
# A warm-up lasts past the first half second, in which a callback creates the CUDA events that it then reuses.
# That of `settled` lasts past the first 2.5 s, in which the allocator is read more often than later.
# No turn times a re-check: batch 400, and one from 1,900 on.
CASES = {
    "gpt2": Case(lambda: {"GPT-2 small": GPT(GPT2_SIZES["124M"])}, (16, 1024), 20, 36),
    "host-bound": Case(lambda: {"a tiny GPT": GPT(TINY)}, (2, 32), 140, 250),
    "settled": Case(lambda: {"a tiny GPT": GPT(TINY)}, (2, 32), 950, 400),
    "padded": Case(lambda: {"a tiny GPT": GPT(TINY)}, (2, 32), 140, 250, changing="lengths"),
    "weights": Case(lambda: {f"{n:,} matrices": Chain(n) for n in (10, 1000)}, (2, 8), 20, 40),
    "packed": Case(lambda: {"Llama 1B": Packed()}, (1, 8192), 4, 8, changing="documents"),
}


class Module(lightning.LightningModule):
    def __init__(self, networks):
        super().__init__()
        self.networks, self.network = networks, next(iter(networks.values()))

    def training_step(self, batch, batch_idx):
        return self.network(**batch)

    def configure_optimizers(self):
        weights = [weight for network in self.networks.values() for weight in network.parameters()]
        return torch.optim.AdamW(weights, lr=1e-5, fused=True)


class TimedLogger(CSVLogger):
    seconds = 0.0

    def log_metrics(self, metrics, step=None):
        start = perf_counter()
        super().log_metrics(metrics, step)
        self.seconds += perf_counter() - start


class Turns(lightning.Callback):
    """Passes the hooks on to the variant whose turn it is."""

    def __init__(self, case, turns, variants, logger):
        self.step_s, self.host_s = defaultdict(list), defaultdict(list)
        self._case, self._turns, self._variants, self._logger = case, iter(turns), variants, logger
        self._step, self._in_hooks_s = 0, 0.0

    def on_train_batch_start(self, trainer, module, *args):
        if self._step == 0:
            self._turn = network, variant = next(self._turns)
            module.network = module.networks[network]
            self._warm_up = self._case.warm_up_of(variant)
            vars(module).pop("flops_per_batch", None)
            if variant == LIGHTNINGS:  # which cannot count them
                module.flops_per_batch = 1e12
            self._callback = self._variants[variant]()
            self._callback.setup(trainer, module, "fit")
            self._callback.on_train_start(trainer, module)
        hook, start = self._callback.on_train_batch_start, perf_counter()
        hook(trainer, module, *args)
        self._in_hooks_s += perf_counter() - start

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        hook, start = self._callback.on_train_batch_end, perf_counter()
        hook(trainer, module, outputs, batch, batch_idx)
        self._in_hooks_s += perf_counter() - start
        self._step += 1
        if self._step == self._warm_up:
            self._catch_up(trainer, module)
            self._began = perf_counter(), self._host_s()
        elif self._step == self._warm_up + self._case.steps:
            ended = self._catch_up(trainer, module), self._host_s()
            wall_s, host_s = np.subtract(ended, self._began) / self._case.steps
            self.step_s[self._turn].append(wall_s)
            self.host_s[self._turn].append(host_s)
            self._callback.on_train_end(trainer, module)
            self._step = 0

    def _catch_up(self, trainer, module):
        """Has every step so far finished and aggregated. Returns the time at which the device was done."""
        self._aggregate(trainer, module)  # while the device is still at work, as in a real run
        torch.get_device_module(DEVICE).synchronize()
        done = perf_counter()
        self._aggregate(trainer, module)
        return done

    def _aggregate(self, trainer, module):
        if self._turn[1] in (OURS, EARLIER):
            start = perf_counter()
            self._callback.on_validation_batch_end(trainer, module)  # which takes up the finished steps
            self._in_hooks_s += perf_counter() - start

    def _host_s(self):
        return self._in_hooks_s - self._logger.seconds


def earlier_callback(commit, folder):
    """The package as it was, under another name, so that both versions can run in one process."""
    source = Path(commit)
    if not source.is_dir():
        archive = subprocess.check_output(
            ["git", "archive", commit, "mfu_monitor"], cwd=Path(__file__).parents[1]
        )
        source = folder / "source"
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source)
    for path in (source / "mfu_monitor").rglob("*"):
        if path.suffix in (".py", ".json"):
            copy = folder / "earlier_monitor" / path.relative_to(source / "mfu_monitor")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes().replace(b"mfu_monitor", b"earlier_monitor"))
    sys.path.append(str(folder))
    return importlib.import_module("earlier_monitor").MFUCallback


def measure(case, variants, rounds, folder, has_logger):
    networks = {name: network.to(DEVICE) for name, network in case.networks().items()}
    one_round, order = list(itertools.product(networks, variants)), random.Random(0)
    turns = [turn for _ in range(rounds + 1) for turn in order.sample(one_round, len(one_round))]
    logger = TimedLogger(folder, flush_logs_every_n_steps=50)
    driver = Turns(case, turns, variants, logger)
    trainer = lightning.Trainer(
        devices=1,
        precision="bf16-mixed" if DEVICE == "cuda" else "32-true",
        max_steps=sum(case.warm_up_of(variant) + case.steps for _, variant in turns),
        callbacks=[driver],
        logger=logger if has_logger else False,
        default_root_dir=folder,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = itertools.cycle(case.batches())
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(Module(networks), batches)
    # The first round brings the device to its working temperature.
    return [{turn: np.array(s[1:]) for turn, s in times.items()} for times in (driver.step_s, driver.host_s)]


def ratio(ours, theirs, show):
    ratios = ours / theirs
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return f"{show(np.median(ratios))} ({show(low)} to {show(high)})"


def report(step_s, host_s, variants):
    networks = sorted({network for network, _ in step_s}, key=len)
    rows = [("", "", "step", "against no callback", "mean host time")]
    for network, variant in itertools.product(networks, variants):
        steps, host = step_s[network, variant], host_s[network, variant]
        slower = ratio(steps, step_s[network, NONE], lambda value: f"{value - 1:+.3%}")
        step, mean = f"{np.median(steps) * 1e3:.3f} ms", f"{host.mean() * 1e6:.1f} us"
        rows.append((network, variant, step, "" if variant == NONE else slower, mean))
    print("\n".join(table(rows, left=2)))
    plain = "{:.2f}".format
    for network in networks if EARLIER in variants else ():
        shown = ratio(host_s[network, OURS], host_s[network, EARLIER], plain)
        print(f"{network}: our host time over the earlier commit's: {shown}")
    for few, many in itertools.pairwise(networks):
        print(
            f"our host time with {many} over that with {few}: {ratio(host_s[many, OURS], host_s[few, OURS], plain)}"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--earlier", default="91c18ce", help="a commit, or a folder with its checkout")
    parser.add_argument("--only-ours", action="store_true", help="against no callback alone")
    parser.add_argument("--no-logger", action="store_true", help="write the run log alone; with --only-ours")
    args = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        variants = {NONE: lightning.Callback, OURS: MFUCallback}
        if not args.only_ours:
            variants[EARLIER] = earlier_callback(args.earlier, Path(folder))
            variants[LIGHTNINGS] = lambda: ThroughputMonitor(
                batch_size_fn=lambda batch: len(batch["input_ids"])
            )
        for name in args.cases:
            print(f"\n{name}: {args.rounds} rounds of {CASES[name].steps} steps", flush=True)
            report(*measure(CASES[name], variants, args.rounds, folder, not args.no_logger), variants)


if __name__ == "__main__":
    main()
