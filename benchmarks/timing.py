"""`benchmark()` beside Triton's timers on a 4096 x 8192 x 4096 bf16 matmul. Needs a GPU.

python benchmarks/timing.py
"""

import statistics
import time

import torch
from triton.testing import do_bench, do_bench_cudagraph

from mfu_monitor import benchmark

a = torch.randn(4096, 8192, device="cuda", dtype=torch.bfloat16)
b = torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16)


def matmul():
    return a @ b


def slow_host():
    for _ in range(100_000):
        pass
    return a @ b


TIMERS = {
    "do_bench": lambda: do_bench(matmul),
    "benchmark": lambda: benchmark(matmul).mean * 1000,
    "do_bench_cudagraph": lambda: do_bench_cudagraph(matmul),
    "benchmark, graph": lambda: benchmark(matmul, cuda_graph=True, flush_cache=False).mean * 1000,
    "benchmark, graph, slow host": lambda: (
        benchmark(slow_host, cuda_graph=True, flush_cache=False).mean * 1000
    ),
}
PAIRS = [
    ("benchmark", "do_bench"),
    ("benchmark, graph", "do_bench_cudagraph"),
    ("benchmark, graph, slow host", "benchmark, graph"),
]

results = {name: [] for name in TIMERS}
for turn in range(6):
    for name in list(TIMERS)[:: -1 if turn % 2 else 1]:
        time.sleep(0.2)  # so that each starts below the power cap
        results[name].append(TIMERS[name]())
ms = {name: statistics.median(values) for name, values in results.items()}
print(torch.cuda.get_device_name(), "torch", torch.__version__)
for ours, theirs in PAIRS:
    print(f"{ours}: {ms[ours]:.4f} ms; {theirs}: {ms[theirs]:.4f} ms; {ms[ours] / ms[theirs] - 1:+.1%}")
print("slow host without a graph:", benchmark(slow_host))
