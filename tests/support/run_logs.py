"""Writes run logs by hand."""

import dataclasses
import json
from pathlib import Path

from mfu_monitor.schema.explanation import Advice, Explanation, Kernel, Matmul, ModuleTime, Part, Roofline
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


def explain(text="text", label="Waiting for data", mfu=0.2):
    parts = {
        "ideal": ("Model FLOPs", 0.2),
        "matmul": ("Matmuls", 0.3),
        "none": ("Nothing", 0),
        "data": (label, 0.5),
    }
    advice = Advice(
        name="a",
        title=text,
        evidence=text,
        change=text,
        saved_s=0.4,
        predicted_step_time_s=0.6,
        measured=True,
    )
    ranged = dataclasses.replace(advice, measured=False, fastest_step_time_s=0.5, slowest_step_time_s=0.8)
    module = ModuleTime(
        name=text,
        count=4,
        forward_s=0.1,
        backward_s=0.3,
        idle_s=0.1,
        flops=2e13,
        bytes_moved=1e11,
        limit="memory",
    )
    explanation = Explanation(
        steps=3,
        step_time_s=1.0,
        mfu=mfu,
        padding_fraction=0.25,
        waterfall=tuple(
            Part(name=name, label=own, seconds=seconds) for name, (own, seconds) in parts.items()
        ),
        matmuls=(Matmul(shape=text, dtype=text, calls=2, seconds=0.5, tflops=40.0),),
        kernels=(Kernel(name=text, calls=2, seconds=0.1, time_share=0.1, flops_share=0.0),),
        advice=(advice, ranged) * 2,
        notes=(text,),
        modules=(module, ModuleTime(name="(optimizer)", update_s=0.05)),
        roofline=Roofline(peak_tflops=200.0, peak_gb_per_s=500.0, ceiling_mfu=0.5, ceiling_step_time_s=0.4),
    )
    return {"type": "explain", **dataclasses.asdict(explanation)}


def write(*records, name="run.jsonl"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (
        own if isinstance(own, str) else json.dumps(own, separators=(",", ":")) + "\n" for own in records
    )
    path.write_text("".join(lines))
    return path
