"""A million steps on a fake clock: memory and the cost of a step. Then a logger that takes 50 ms a call."""

import argparse
import tempfile
import time
import types
import warnings
from pathlib import Path
from unittest import mock

import psutil
import torch

from mfu_monitor import Monitor

PEAKS = {"peak_tflops": 1000, "mamf_tflops": 800}


def many_steps(steps: int) -> None:
    """The batches have 64 lengths, and the model really runs in those that the monitor watches."""
    model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50))
    batches = [torch.zeros(2, 8 + length, dtype=torch.long) for length in range(64)]
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    tenth, memory, costs = steps // 10, [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("mfu_monitor.timing.clock.time", clock),
        Monitor(
            model, log=lambda *_: None, run_log=Path(folder, "log"), total_steps=steps, **PEAKS
        ) as monitor,
    ):

        def run(count: int) -> None:
            for index in range(count):
                with monitor.step(batch := batches[index % 64], accumulating=False):
                    clock.now += 0.1
                    if torch._C._len_torch_dispatch_stack():
                        with torch.no_grad():
                            model(batch)

        run(200)  # torch's own first-use allocations
        memory.append(psutil.Process().memory_info().rss)
        for _ in range(10):
            started = time.process_time()
            run(tenth)
            costs.append((time.process_time() - started) / tenth)
            memory.append(psutil.Process().memory_info().rss)
    print(f"{steps:,} steps: the process grew by {(max(memory) - memory[0]) / 1e6:.1f} MB")
    print("  CPU time a step, by tenth of the run:", " ".join(f"{cost * 1e6:.0f}" for cost in costs), "us")
    print(f"  last tenth over first: {costs[-1] / costs[0]:.2f}; warnings: {len(monitor.summary().warnings)}")


def slow_logger(seconds: float, step_s: float = 0.03) -> None:
    calls = []

    def log(metrics: dict[str, float], step: int) -> None:
        started = time.perf_counter()
        time.sleep(0.05)
        calls.append(time.perf_counter() - started)

    started = time.perf_counter()
    with Monitor(torch.nn.Linear(1, 1), log=log, flops_per_batch=1, **PEAKS) as monitor:
        for _ in range(round(seconds / step_s)):
            with monitor.step(accumulating=False):
                time.sleep(step_s)
    rest = time.perf_counter() - started - sum(calls)
    print(f"a 50 ms logger on {step_s * 1000:.0f} ms steps for {seconds:.0f} s: ", end="")
    print(f"{len(calls)} calls, {sum(calls) / rest:+.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    many_steps(args.steps)
    slow_logger(args.seconds)
