"""What monitoring costs: step time with no callback, MFUCallback and Lightning's ThroughputMonitor.

    python benchmarks/overhead.py                 # GPT-2 small, batch 8 x 1024, bf16, on the GPU
    python benchmarks/overhead.py --tiny          # a quick check of the script, on any machine

The variants take turns, in rotating order, and each logs every step to a CSVLogger. A run's step time is a
synchronised wall clock over all its steps after the warm-up.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from mfu_monitor import MFUCallback
from mfu_monitor.workloads.demo import LanguageModel
from mfu_monitor.workloads.gpt import GPT, GPT2_SIZES, GPTConfig
from mfu_monitor.workloads.text import ByteWindows, library_source

WARM_UP = 10
CUDA = torch.cuda.is_available()


class WallClock(lightning.Callback):
    def __init__(self, steps):
        self.steps, self.marks = steps, []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx + 1 in (WARM_UP, WARM_UP + self.steps):
            if CUDA:
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())

    def on_train_end(self, trainer, pl_module):
        # Spares each run the copy of the weights and the optimizer's state to the host and back.
        trainer.optimizers[0].state.clear()
        pl_module.cpu = lambda: pl_module


class TimedLogger(CSVLogger):
    def __init__(self, folder):
        super().__init__(folder, flush_logs_every_n_steps=50)
        self.seconds, self.step_times = 0.0, {}

    def log_metrics(self, metrics, step=None):
        start = time.perf_counter()
        super().log_metrics(metrics, step)
        if "perf/step_time_s" in metrics:
            self.step_times[step] = metrics["perf/step_time_s"]
        self.seconds += time.perf_counter() - start


class TimedCallback(MFUCallback):
    """Times our two hooks of each step, less the time that they spend inside the logger."""

    def __init__(self):
        super().__init__()
        self.host_times = []

    def on_train_batch_start(self, *args):
        start = time.perf_counter()
        super().on_train_batch_start(*args)
        self.host_times.append(time.perf_counter() - start)

    def on_train_batch_end(self, trainer, *args):
        logger = trainer.logger
        logged, start = logger.seconds, time.perf_counter()
        super().on_train_batch_end(trainer, *args)
        self.host_times[-1] += time.perf_counter() - start - (logger.seconds - logged)


VARIANTS = {
    "none": list,
    "MFUCallback": lambda: [TimedCallback()],
    "ThroughputMonitor": lambda: [ThroughputMonitor(batch_size_fn=lambda batch: len(batch["input_ids"]))],
}


def run(variant, network, data, steps):
    """Seconds per step, and for MFUCallback its host times and its logged time over the wall clock's."""
    clock, callbacks = WallClock(steps), VARIANTS[variant]()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        logger = TimedLogger(folder)
        trainer = lightning.Trainer(
            devices=1,
            precision="bf16-mixed" if CUDA else "32-true",
            max_epochs=1,
            callbacks=[clock, *callbacks],
            logger=logger,
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        module = LanguageModel(network)
        if variant == "ThroughputMonitor":
            module.flops_per_batch = 1e12
        if not ARGS.log_loss:
            module.log = lambda *args, **kwargs: None
        trainer.fit(module, DataLoader(data, 8, pin_memory=CUDA))
    wall = clock.marks[1] - clock.marks[0]
    if variant != "MFUCallback":
        return wall / steps, [], None
    logged = sum(logger.step_times[step] for step in range(WARM_UP, WARM_UP + steps))
    return wall / steps, callbacks[0].host_times[WARM_UP:], logged / wall


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    config = (
        GPTConfig(layers=1, width=64, heads=2, vocab=256, context=32) if ARGS.tiny else GPT2_SIZES["124M"]
    )
    data = ByteWindows(library_source(), config.context, 8 * (WARM_UP + ARGS.steps))
    network = torch.compile(GPT(config)) if ARGS.compile else GPT(config)
    names = list(VARIANTS)
    results = {name: [] for name in names}
    run("none", network, data, ARGS.steps)  # brings the card to its working temperature
    for turn in range(ARGS.rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            results[name].append(run(name, network, data, ARGS.steps))

    device = torch.cuda.get_device_name() if CUDA else "CPU"
    print(f"{device}, torch {torch.__version__}, {ARGS.rounds} rounds of {ARGS.steps} steps")
    for name, runs in results.items():
        ratios = [ours[0] / base[0] - 1 for ours, base in zip(runs, results["none"], strict=True)]
        low, _, high = statistics.quantiles(ratios)
        print(
            f"{name:<18} {statistics.median(r[0] for r in runs) * 1000:7.3f} ms"
            f"  {statistics.median(ratios):+.2%} (quartiles {low:+.2%} and {high:+.2%})"
        )
    host = [seconds * 1e6 for _, times, _ in results["MFUCallback"] for seconds in times]
    print(
        f"our host time a step: median {statistics.median(host):.0f} us, mean {statistics.fmean(host):.0f} us"
    )
    worst = max((agreement - 1 for *_, agreement in results["MFUCallback"]), key=abs)
    print(f"logged time against the wall clock, worst round: {worst:+.3%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--log-loss", action="store_true", help="log the loss too, which syncs every step")
    ARGS = parser.parse_args()
    main()
