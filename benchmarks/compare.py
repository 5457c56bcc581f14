"""How often the gate of `compare` is right.

python benchmarks/compare.py simulated    # run logs with seeded, correlated noise
python benchmarks/compare.py real         # GPT-2 small in new processes, as it is and with planted changes
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from filelock import FileLock

from mfu_monitor import compare

THRESHOLD, STEPS, NOISE, PAIRS = 2, 200, 0.02, 1000
REPEATS = 6
CHANGES = ("slow_layer", "slow_loader", "checkpointing", "wider")


def write_log(path, seconds):
    records = [{"type": "header", "format": "mfu-monitor-run-log", "version": 1}]
    for step, own in enumerate(seconds):
        metrics = {"perf/step_time_s": own, "perf/tokens_per_s": 1000 / own}
        records.append({"type": "step", "step": step, "kind": "steady", **metrics})
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def noisy_steps(random, correlation):
    """A first-order autoregression around 1 s, whose steps have a standard deviation of `NOISE`."""
    values = [random.standard_normal()]
    for shock in random.standard_normal(STEPS - 1):
        values.append(correlation * values[-1] + (1 - correlation**2) ** 0.5 * shock)
    return 1 + NOISE * np.array(values)


def simulated(folder):
    print(f"{PAIRS} pairs of {STEPS} steps with {NOISE:.0%} noise, at a threshold of {THRESHOLD}%")
    for correlation in (0, 0.5, 0.8, 0.9, 0.95):
        random = np.random.default_rng(0)
        equal, slower, covered = Counter(), Counter(), 0
        for _ in range(PAIRS):
            base = write_log(folder / "base.jsonl", noisy_steps(random, correlation))
            seconds = noisy_steps(random, correlation)
            found = compare(base, write_log(folder / "new.jsonl", seconds), fail_slower=THRESHOLD)
            equal[found.verdict] += 1
            covered += found.throughput.low <= 1 <= found.throughput.high
            slower[
                compare(base, write_log(folder / "new.jsonl", seconds * 1.05), fail_slower=THRESHOLD).verdict
            ] += 1
        print(f"correlation {correlation}: covered {covered}; equal {dict(equal)}; 5% longer {dict(slower)}")


def train(run_log, change, batch_size):
    import torch

    from mfu_monitor import Monitor
    from mfu_monitor.workloads.gpt import GPT, GPTConfig

    on_gpu = torch.cuda.is_available()
    device, width, layers, vocab, length = (
        ("cuda", 768, 12, 50304, 1024) if on_gpu else ("cpu", 64, 4, 256, 32)
    )
    width += 64 * (change == "wider")
    checkpointing = change == "checkpointing"
    config = GPTConfig(
        layers=layers, width=width, heads=width // 64, vocab=vocab, checkpointing=checkpointing
    )
    with FileLock(
        Path(run_log).with_name("turn.lock")
    ):  # the processes import side by side, and train in turn
        with torch.device(device):
            model, ids = GPT(config), torch.randint(vocab, (int(batch_size), length))
        if change == "slow_layer":  # which adds no FLOPs
            model.blocks[2].mlp[1].register_forward_hook(lambda _, __, y: y + 0 * y.detach().sort().values)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=on_gpu)
        with Monitor(model, run_log=run_log, explain=True) as monitor:
            for _ in range(STEPS):
                if change == "slow_loader":
                    time.sleep(0.005)
                with monitor.step(ids):
                    with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                        loss = model(ids, ids)
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    loss.item()
        if on_gpu:
            torch.cuda.empty_cache()


def tally(label, comparisons):
    covered = sum(own.throughput.low <= 1 <= own.throughput.high for own in comparisons)
    largest = max(own.speed_ratio for own in comparisons) - 1
    verdicts = dict(Counter(own.verdict for own in comparisons))
    print(f"{label}: {verdicts}; the interval covers 0 in {covered}; the largest difference is {largest:.2%}")


def halves(logs):
    """Yields every way to divide the logs into two folders of repeats."""
    for chosen in itertools.combinations(logs, len(logs) // 2):
        with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as new:
            for log in logs:
                shutil.copy(log, base if log in chosen else new)
            yield base, new


def real(folder, batch_size, changes):
    same = [folder / f"same_{number}.jsonl" for number in range(REPEATS)]
    logs = [*same, *(folder / f"{name}.jsonl" for name in changes)]
    commands = ([sys.executable, __file__, "train", log, log.stem, str(batch_size)] for log in logs)
    processes = list(map(subprocess.Popen, commands))
    if {process.wait() for process in processes} != {0}:
        sys.exit("a training failed")
    pairs = [compare(*pair, fail_slower=THRESHOLD) for pair in itertools.permutations(same, 2)]
    print(f"{pairs[0].base.device}, batch {batch_size}, a step of {pairs[0].step_time_s.base * 1000:.1f} ms")
    tally("equal runs, one a side", pairs)
    tally("equal runs, three a side", [compare(*sides, fail_slower=THRESHOLD) for sides in halves(same)])
    for log in logs[REPEATS:]:
        found = compare(same[0], log, fail_slower=THRESHOLD)
        part = max(found.parts, key=lambda own: own.added_s).name
        first = [part, *(rows[0].name for rows in (found.modules, found.kernels) if rows)]
        print(f"{log.stem}: {found.verdict}, {found.speed_ratio - 1:+.1%}. {' '.join(found.causes)} {first}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        sys.exit(train(*sys.argv[2:]))
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=["simulated", "real"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--only-equal", action="store_true")
    parser.add_argument("--keep", type=Path, help="an empty folder for the run logs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.mode == "simulated":
            simulated(Path(scratch))
        else:
            real(args.keep or Path(scratch), args.batch_size, () if args.only_equal else CHANGES)
