"""Whether `explain` leaves the process slower: the time of one small kernel's launch, after it over before it.

python benchmarks/after_explain.py
TEARDOWN_CUPTI=0 python benchmarks/after_explain.py   # what a profiler leaves behind by default
"""

import time

import torch

from mfu_monitor import Monitor
from mfu_monitor.hardware.devices import find_device, identify, synchronize

LAUNCHES = 2000


def launch_s(tensor):
    """The fastest of many rounds, since other work on the host only ever adds to it."""
    rounds = []
    for _ in range(60):
        synchronize(tensor.device)
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            tensor.add_(1)
        rounds.append(time.perf_counter() - start)
    return min(rounds) / LAUNCHES


def train(device, explain):
    model, batch = torch.nn.Linear(256, 256, device=device), torch.randn(64, 256, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with Monitor(model, explain=explain, run_log=False, mamf_tflops=700) as monitor:
        for _ in range(20):
            with monitor.step(batch):
                model(batch).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return monitor.summary()


def main():
    device = find_device(None)
    tensor = torch.zeros(8, device=device)
    train(device, explain=False)
    before_s = launch_s(tensor)
    if (summary := train(device, explain=True)).explanation is None:
        raise RuntimeError("; ".join(summary.warnings))
    after_s = launch_s(tensor)
    print(
        f"{identify(device)}: a launch takes {before_s * 1e6:.2f} us before explain and {after_s * 1e6:.2f} us "
        f"after it, which is {after_s / before_s:.2f} times as long"
    )


if __name__ == "__main__":
    main()
