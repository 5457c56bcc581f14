"""The warning of a lasting drop in seeded, simulated runs: false alarms, drops found, and the cost of a row."""

import argparse
import re
import statistics
import subprocess
import sys
import time
import types
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

from mfu_monitor.observers import slowdown
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row, Work

STEP_S = 0.1
Draw = np.random.Generator
Run = tuple[np.ndarray, np.ndarray]  # each step's time and FLOPs, as multiples of the usual


def noise(draw: Draw, steps: int, sigma: float, memory: float = 0.0) -> np.ndarray:
    """Factors whose logarithm is AR(1), with the standard deviation `sigma` and the coefficient `memory`."""
    shocks = draw.normal(0, sigma, steps)
    shocks[1:] *= (1 - memory**2) ** 0.5
    return np.exp(list(accumulate(shocks.tolist(), lambda last, shock: memory * last + shock)))


def plain(draw: Draw, steps: int, sigma: float, memory: float = 0.0) -> Run:
    return noise(draw, steps, sigma, memory), np.ones(steps)


def quiet(draw: Draw, factors: np.ndarray) -> Run:
    return factors * noise(draw, len(factors), 0.01), np.ones(len(factors))


def wander(draw: Draw, steps: int, sigma: float, memory: float, start: int = 0) -> Run:
    return quiet(draw, np.where(np.arange(steps) < start, 1, noise(draw, steps, sigma, memory)))


def stalls(draw: Draw, steps: int, every: int, factor: float) -> Run:
    return quiet(draw, np.where(np.arange(1, steps + 1) % every, 1, factor))


def spikes(draw: Draw, steps: int, share: float, factor: float) -> Run:
    return quiet(draw, np.where(draw.random(steps) < share, factor, 1))


def shapes(draw: Draw, steps: int, held: int) -> Run:
    """The FLOPs change within one size, and the time does not follow them."""
    flops = np.repeat(draw.uniform(0.96, 1.04, steps // held + 1), held)[:steps]
    return noise(draw, steps, 0.01), flops


def warming(draw: Draw, steps: int, over: int, memory: float) -> Run:
    lost = 0.04 * np.clip((np.arange(steps) - draw.integers(100, 600)) / over, 0, 1)
    return noise(draw, steps, 0.01, memory) / (1 - lost), np.ones(steps)


EQUAL_RUNS: dict[str, Callable[[Draw, int], Run]] = {
    **{f"independent, {s:.0%}": partial(plain, sigma=s) for s in (0.01, 0.1, 0.5)},
    **{
        f"AR(1) {m}, {s:.0%}": partial(plain, sigma=s, memory=m)
        for m in (0.5, 0.8, 0.95)
        for s in (0.02, 0.05, 0.1)
    },
    **{
        f"wander of {s:.0%} over {n} steps": partial(wander, sigma=s, memory=1 - 1 / n)
        for n in (100, 1000)
        for s in (0.02, 0.03, 0.05)
    },
    **{
        f"{start} quiet steps, then AR(1) {m}, 3%": partial(wander, sigma=0.03, memory=m, start=start)
        for start in (50, 200)
        for m in (0.95, 0.99)
    },
    "a stall of 3 steps in every 8": partial(stalls, every=8, factor=4),
    "a stall of 10 steps in every 50": partial(stalls, every=50, factor=11),
    "1% of steps take 50 times as long": partial(spikes, share=0.01, factor=50),
    "5% of steps take 3 times as long": partial(spikes, share=0.05, factor=3),
    **{f"a new shape every {n} steps": partial(shapes, held=n) for n in (1, 50, 500)},
    "4% lost over 1000 steps, AR(1) 0.9, 1%": partial(warming, over=1000, memory=0.9),
    "4% lost at once, AR(1) 0.9, 1%": partial(warming, over=1, memory=0.9),
    "4% lost at once, independent, 1%": partial(warming, over=1, memory=0),
}
RUNS_WITH_DROPS: dict[str, Callable[[Draw, int], Run]] = {
    **{f"independent, {s:.0%}": partial(plain, sigma=s) for s in (0, 0.01, 0.02, 0.05, 0.1)},
    **{f"AR(1) 0.8, {s:.0%}": partial(plain, sigma=s, memory=0.8) for s in (0.01, 0.02, 0.05, 0.1)},
    "a stall of 10 steps in every 50": partial(stalls, every=50, factor=11),
    "0.2% of steps take 10 times as long": partial(spikes, share=0.002, factor=10),
}
DROPS = (0.05, 0.06, 0.08, 0.12, 0.2, 0.5)


def rows_of(times: np.ndarray, flops: np.ndarray) -> list[Row]:
    steps = enumerate(zip(times.tolist(), flops.tolist(), strict=True))
    return [Row(step, {}, work=Work(2**40 * f, seconds=STEP_S * t)) for step, (t, f) in steps]


def warning(module: types.ModuleType, rows: list[Row]) -> tuple[int, int, int] | None:
    """The step at which it comes, and the percentage and first step that it names."""
    observer = module.Slowdown(warn_once := WarnOnce(quiet=True))
    for end in range(10, len(rows) + 1, 10):
        observer.see_rows(rows[end - 10 : end])
        if warn_once.messages:
            percent, since = re.findall(r"\d+", warn_once.messages[0])[:2]
            return end, int(percent), int(since)
    return None


def false_alarms(modules: list[types.ModuleType], runs: int, steps: int) -> None:
    print(f"Runs with a false alarm, of {runs} with {steps} steps of {STEP_S} s")
    for name, make in EQUAL_RUNS.items():
        alarms = np.zeros(len(modules), dtype=int)
        for seed in range(runs):
            rows = rows_of(*make(np.random.default_rng(seed), steps))
            alarms += [warning(module, rows) is not None for module in modules]
        print(f"{name:42}", *(f"{count:4}" for count in alarms))


def drops_found(module: types.ModuleType, runs: int, before: int) -> None:
    print(f"\nA drop after about {before} steps: the share found in 1000 more, and the median delay in steps")
    print(" " * 36, *(f"{drop:>10.0%}" for drop in DROPS), "  median error: points, steps")
    for name, make in RUNS_WITH_DROPS.items():
        cells, errors = [], []
        for drop in DROPS:
            delays = []
            for seed in range(runs):
                start = before + seed % 10
                times, flops = make(np.random.default_rng(seed), start + 1000)
                times[start:] /= 1 - drop
                if (found := warning(module, rows_of(times, flops))) and found[0] > start:
                    delays.append(found[0] - start)
                    errors.append((abs(found[1] - 100 * drop), abs(found[2] - start)))
            cells.append(f"{len(delays) / runs:5.0%} {statistics.median(delays):4.0f}" if delays else "-")
        print(f"{name:36}", *(f"{cell:>10}" for cell in cells), " ", np.median(errors, axis=0).round(1))


def cost(modules: list[types.ModuleType]) -> None:
    rows = rows_of(*plain(np.random.default_rng(0), 10_000, 0.01))

    def microseconds(module: types.ModuleType) -> float:
        started = time.process_time()
        warning(module, rows)
        return (time.process_time() - started) / len(rows) * 1e6

    rounds = [[microseconds(module) for module in modules] for _ in range(30)]
    print("\nCPU time a row:", *(f"{least:.2f} us" for least in np.min(rounds, axis=0)))


def module_at(commit: str) -> types.ModuleType:
    show = ["git", "show", f"{commit}:mfu_monitor/observers/slowdown.py"]
    module = sys.modules["earlier"] = types.ModuleType("earlier")
    exec(subprocess.check_output(show, cwd=Path(__file__).parent), vars(module))
    return module


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=10_000, help="of a run without a drop")
    parser.add_argument("--before", type=int, default=500, help="steps before a drop")
    parser.add_argument("--earlier", help="a commit, whose figures come first")
    args = parser.parse_args()
    modules = [module_at(args.earlier), slowdown] if args.earlier else [slowdown]
    false_alarms(modules, args.runs, args.steps)
    for module in modules:
        drops_found(module, args.runs, args.before)
    cost(modules)
