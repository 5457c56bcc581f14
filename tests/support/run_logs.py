"""Writes run logs by hand."""

import json
from pathlib import Path

from tests.support.helpers import FIXTURES

V1 = FIXTURES / "run_log_v1.jsonl"


PEAK = {"dtype": "bf16", "theoretical_tflops": 100.0, "theoretical_source": "a datasheet"}


def header(**fields):
    return {
        "type": "header",
        "format": "mfu-monitor-run-log",
        "version": 1,
        "device": "GPU",
        "peaks": [PEAK],
    } | fields


def step(number, seconds=1.0, kind="steady", flops=2e13, without=(), **more):
    """1,000 tokens on a device of 100 TFLOP/s."""
    metrics = {
        "step_time_s": seconds,
        "mfu": flops / 1e14 / seconds,
        "tflops": flops / 1e12 / seconds,
        "tokens_per_s": 1000 / seconds,
        "samples_per_s": 10 / seconds,
        "step_flops": flops,
        "total_flops": flops * (number + 1),
    }
    known = {f"perf/{key}": value for key, value in (metrics | more).items() if key not in without}
    return {"type": "step", "step": number, "kind": kind, **known}


def steps(start, stop, *args, **fields):
    return [step(number, *args, **fields) for number in range(start, stop)]


def write(*records, name="run.jsonl"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (
        own if isinstance(own, str) else json.dumps(own, separators=(",", ":")) + "\n" for own in records
    )
    path.write_text("".join(lines))
    return path
