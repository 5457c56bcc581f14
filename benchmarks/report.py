"""How long the report of a million-step log takes, in how much memory, and how large its page is.

The log is made up, with the keys of a run on eight GPUs and three planted spikes. The yardstick is parsing
its lines with Python's own `json`. It needs 1.4 GB in the temporary folder, and Linux or macOS.

    python benchmarks/report.py [--steps 1000000]
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import DevicePeak, Header, Row
from mfu_monitor.sinks.run_log import RunLogSink

DEVICES, TOKENS, FLOPS, PEAK, MAMF = 8, 131_072, 1.12e14, 989.4e12, 794.5e12


def step_metrics(step, seconds, noise):
    rate = FLOPS / DEVICES / seconds
    metrics = {
        "mfu": rate / PEAK,
        "mamfu": rate / MAMF,
        "hfu": 1.2 * rate / PEAK,
        "tflops": rate / 1e12,
        "peak_tflops": PEAK / 1e12,
        "step_time_s": seconds,
        "data_wait_fraction": 0.01 * noise(),
        "padding_fraction": 0.1 * noise(),
        "tokens_per_s": TOKENS / seconds,
        "samples_per_s": TOKENS / 1024 / seconds,
        "step_flops": FLOPS,
        "step_tokens": float(TOKENS),
        "step_real_tokens": float(int(TOKENS * (1 - 0.1 * noise()))),
        "total_tokens": TOKENS * (step + 1.0),
        "total_samples": TOKENS / 1024 * (step + 1),
        "total_flops": FLOPS * (step + 1),
        "peak_memory_gib": 61.73291015625,
        "power_w": round(640 + 50 * noise(), 3),
        "sm_clock_mhz": 1980.0 - 15 * int(8 * noise()),
        "throttle_power_cap": 1.0,
        "throttle_thermal": 0.0,
        "throttle_hardware": 0.0,
        "goodput": 0.9 + 0.01 * noise(),
        **{f"{cause}_fraction": 0.03 * noise() for cause in ("validation", "checkpoint", "startup", "other")},
        "time_left_s": 3e4 * noise(),
        "energy_kwh": step * seconds * 660 / 3.6e6,
        "straggler_spread": 0.02 * noise(),
        "slowest_rank": float(int(DEVICES * noise())),
    }
    return {f"perf/{name}": value for name, value in metrics.items()}


def write_log(path, steps, spikes):
    """A run that was killed, so that the report has to work its figures out. Returns its true MFU."""
    noise, steady_seconds = random.Random(0).random, 0.0
    peak = {"dtype": "bf16", "theoretical_tflops": PEAK / 1e12, "mamf_tflops": MAMF / 1e12}
    peak |= {"theoretical_source": "made up", "mamf_source": "made up"}
    log = RunLogSink(path, WarnOnce())
    log.note(Header(device="made-up GPU", world_size=DEVICES, peaks=(DevicePeak(**peak),)))
    for step in range(steps):
        seconds = spikes.get(step, 0.034 + 0.002 * noise())
        steady_seconds += seconds if step >= 2 else 0
        log.write([Row(step, step_metrics(step, seconds, noise), "steady" if step >= 2 else "warm-up")])
    log.close()
    return (steps - 2) * FLOPS / DEVICES / PEAK / steady_seconds


def measure(log, page):
    """The command in a process of its own: its JSON, its wall time, and what it used."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "mfu_monitor", "report", log, "--output", page, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return result["runs"][0], time.perf_counter() - started, usage


def step_times_drawn(page):
    found = re.search(
        r'aria-label="Step time.*?application/json">(.*?)</script>', page.read_text("utf-8"), re.S
    )
    return {
        point for trace in json.loads(found[1])["data"] for point in zip(trace["x"], trace["y"], strict=True)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    spikes = {steps // 7: 2.5, steps // 2 + 1: 0.06, steps - 3: 0.02}
    with tempfile.TemporaryDirectory() as folder:
        log, page = Path(folder, "long.jsonl"), Path(folder, "long.html")
        mfu = write_log(log, steps, spikes)
        run, wall, usage = measure(log, page)
        started = time.process_time()
        with log.open("rb") as lines:
            keys = max(len(json.loads(line)) for line in lines)
        yardstick, cpu = time.process_time() - started, usage.ru_utime + usage.ru_stime
        drawn = step_times_drawn(page)
        kept = sum((step, round(seconds * 1000, 6)) in drawn for step, seconds in spikes.items())
        print(f"log     {run['steps']:,} steps of {keys} keys, {log.stat().st_size / 1e6:,.0f} MB")
        memory_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"time    {wall:.1f} s; CPU {cpu:.1f} s, {cpu / yardstick:.2f} of json.loads alone")
        print(f"memory  {memory_bytes / 1e6:.0f} MB")
        print(f"page    {page.stat().st_size / 1e6:.1f} MB, with {kept} of {len(spikes)} spikes")
        print(f"MFU     {run['mfu']:.9f}, and {mfu:.9f} from the steps as they were made")


if __name__ == "__main__":
    main()
