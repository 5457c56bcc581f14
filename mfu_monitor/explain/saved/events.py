"""Reads from a saved trace's events which steps it has, and on which device. Times are in microseconds."""

from __future__ import annotations

import math
import re
import statistics
import sys
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Recording
from mfu_monitor.explain.host_work import LOADER
from mfu_monitor.explain.trace import NODE, ON_DEVICE, Event

_STEP = "ProfilerStep#"
_STUB = 0.1  # a last step with this share of the usual events is what was left when the profiler stopped
_TF32 = re.compile(r"tf32|tensorop_s1688gemm")
_OF_A_GPU = re.compile(r"nccl:|aten::(cudnn_|miopen_|record_stream)|(cu|hip)\w*(Launch|Memcpy)")
_GPU_DRIVERS = ("cuda_runtime", "cuda_driver")  # ROCm's calls have these categories too


def end_of(event: Event) -> float:
    return float(event["ts"] + event["dur"])


def device_of(kernel: Event) -> int:
    device: int = kernel["args"].get("device", 0)
    return device


def is_driver_call(event: Event) -> bool:
    return bool(event["cat"].endswith(("_runtime", "_driver")))


def marked_steps(events: list[Event]) -> list[Event]:
    marked = [e for e in events if e["cat"] == "user_annotation" and e["name"].startswith(_STEP)]
    steps = sorted(marked, key=lambda step: step["ts"])
    if any(following["ts"] < step["ts"] + step["dur"] / 2 for step, following in pairwise(steps)):
        raise ValueError("its steps overlap, as when traces are merged. Give the trace of one rank")
    return steps


def as_one_step(events: list[Event], work: list[Event]) -> Event:
    spans = work + [event for event in events if is_driver_call(event) or event["name"].startswith(LOADER)]
    start = min(event["ts"] for event in spans) - 1
    operators = [event for event in work if event["cat"] == "cpu_op"]
    threads = Counter(operator["tid"] for operator in operators)
    # Backward may have a thread of its own, with the most operators. The loop's thread begins outside backward.
    first = {e["tid"]: e["name"] for e in sorted(operators, key=lambda e: (-e["ts"], e["dur"]))}
    main = max(threads, key=lambda thread: (not first[thread].startswith(NODE), threads[thread]), default=0)
    return {"ts": start, "dur": max(map(end_of, spans)) - start, "tid": main}


def recording_of(events: list[Event], steps: list[Event]) -> Recording:
    kernels = [event for event in events if event["cat"] in ON_DEVICE]
    on_host = [event for event in events if event["cat"] == "cpu_op" or is_driver_call(event)]
    starts = sorted(event["ts"] for event in on_host or kernels)
    *sizes, last = (bisect_left(starts, end_of(step)) - bisect_left(starts, step["ts"]) for step in steps)
    whole = len(sizes) if sizes and last < _STUB * statistics.median_low(sizes) else len(steps)
    busy: Counter[int] = Counter()
    for kernel in kernels:
        busy[device_of(kernel)] += kernel["dur"]
    return Recording(
        device_type="cuda" if kernels else "cpu",
        device_index=max(busy, key=busy.__getitem__, default=0),
        weights=tuple(1 / whole if index < whole else 0.0 for index in range(len(steps))),
        steps=whole,
        tf32=any(_TF32.search(name) for name in {kernel["name"] for kernel in kernels}),
    )


def marks_of(steps: list[Event]) -> Iterator[Event]:
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        end = min(end_of(step), following["ts"]) if following else end_of(step)  # times are rounded
        for name, moment in ((BATCH_START, step["ts"]), (BATCH_END, end), (STEP_END, end)):
            yield {"cat": "user_annotation", "name": name, "ts": moment, "dur": 0, "tid": step["tid"]}


def used_a_device(events: list[Event], main_thread: int | str) -> bool:
    """The profiler itself calls a GPU's driver, if there is one, so only a launch or a copy tells."""
    if any(_OF_A_GPU.match(name) for name in {event["name"] for event in events}):
        return True
    if any(is_driver_call(event) and event["cat"] not in _GPU_DRIVERS for event in events):
        return True
    # Backward has a thread of its own only for an accelerator.
    return any(event["name"].startswith(NODE) and event["tid"] != main_thread for event in events)


def outside(fetches: list[Event], events: list[Event]) -> list[Event]:
    """Leaves out a loader's own operators, which on a CPU would pass for the model's."""
    spans = sorted((fetch["ts"], end_of(fetch)) for fetch in fetches)

    def is_inside(event: Event) -> bool:
        index = bisect_right(spans, (event["ts"], math.inf)) - 1
        return index >= 0 and event["ts"] < spans[index][1] and event["tid"] == fetches[0]["tid"]

    return [event for event in events if event["cat"] != "cpu_op" or not is_inside(event)]


def launched_before(moment: float, events: list[Event]) -> Callable[[Event], bool]:
    """Tells the kernels of an earlier step, which the device was still running when the first one began."""
    calls = (event for event in events if is_driver_call(event) and event["ts"] >= moment)
    first = min(filter(None, (call["args"].get("correlation") for call in calls)), default=0)
    return lambda event: event["cat"] in ON_DEVICE and (event["args"].get("correlation") or first) < first


def in_no_step(earlier: Callable[[Event], bool], events: list[Event], steps: list[Event]) -> Iterator[Event]:
    """Gives earlier kernels a launch after the last step. They then count toward none, but still hide transfers."""
    link = {"correlation": sys.maxsize}
    for event in events:
        yield event | {"args": link | {"device": device_of(event)}} if earlier(event) else event
    if any(map(earlier, events)):
        yield {
            "cat": "cuda_runtime",
            "name": "",
            "ts": end_of(steps[-1]) + 1,
            "dur": 0,
            "tid": "",
            "args": link,
        }
