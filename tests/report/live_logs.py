"""Run logs for the tests of the live view, with times and totals, and ways to look at them."""

import json
import time
from pathlib import Path

from mfu_monitor.report.live.charts import BLOCKS
from mfu_monitor.report.live.follower import Follower
from mfu_monitor.report.live.frame import frame
from tests.support import run_logs

GPU = {
    "peak_memory_gib": 61.5,
    "power_w": 650.0,
    "sm_clock_mhz": 1755.0,
    "energy_kwh": 2.0,
    "throttle_power_cap": 0.0,
    "throttle_thermal": 1.0,
    "throttle_hardware": 0.0,
    "straggler_spread": 0.12,
    "slowest_rank": 3.0,
    "data_wait_fraction": 0.25,
    "between_batches_fraction": 0.05,
    "goodput": 0.8,
    "validation_fraction": 0.15,
    "checkpoint_fraction": 0.05,
    "time_left_s": 7500.0,
    "mamfu": 0.25,
}
GENERATION = {
    "generation_fraction": 0.5,
    "generated_tokens_per_s": 400.0,
    "mbu": 0.3,
    "decode_gb_per_s": 900.0,
    "time_to_first_token_s": 0.1,
    "time_per_token_s": 0.02,
}


def steps(start, stop, seconds=1.0, *, ago=0.0, **fields):
    """Steps of 1,000 tokens and 2e13 FLOPs, back to back. The last ended `ago` seconds ago."""
    end = time.time() - ago
    return [
        run_logs.step(n, seconds, step_tokens=1000.0, total_tokens=1000.0 * (n + 1), **fields)
        | {"time": end - (stop - 1 - n) * seconds}
        for n in range(start, stop)
    ]


def warning(message):
    return {"type": "warning", "message": message, "time": time.time()}


def encoded(*records):
    lines = (json.dumps(record, separators=(",", ":"), ensure_ascii=False) + "\n" for record in records)
    return "".join(lines).encode()


def append(*records, name="run.jsonl"):
    """Takes records, or one run of bytes."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "ab") as file:
        file.write(records[0] if isinstance(records[0], bytes) else encoded(*records))
    return Path(name)


def status_of(*records):
    return Follower(run_logs.write(*records)).read()


def screen(status, width=80, height=24):
    return "\n".join(line.plain for line in frame(status, width, height, BLOCKS))


def row(text, label):
    """The words that follow a label."""
    (line,) = (line for line in text.splitlines() if line.startswith(f"{label} "))
    return line.removeprefix(label).split()
