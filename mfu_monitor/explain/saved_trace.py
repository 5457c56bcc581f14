"""Explains a trace that the user recorded, with no model, no device and no step outside the profiler.

The profiler's own step marks stand in for ours, and the traced steps for the steady ones. Notes say what is lost.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture, Recording
from mfu_monitor.explain.host_work import LOADER
from mfu_monitor.explain.profile import (
    ATTENTION,
    COMMUNICATION,
    MATMUL,
    Profile,
    elapsed_s,
    profile_of,
    time_spent,
)
from mfu_monitor.explain.trace import NODE, ON_DEVICE, Event, Trace
from mfu_monitor.schema.explanation import IDEAL, MAMF_GAP, Advice, Explanation
from mfu_monitor.schema.records import Work
from mfu_monitor.text import duration, percent

_STEP = "ProfilerStep#"
_STUB = 0.1  # a step with this share of the longest one's events is what was left when the profiler stopped
_TF32 = re.compile(r"tf32|tensorop_s1688gemm")
_OF_A_GPU = re.compile(r"nccl:|aten::(cudnn_|miopen_|record_stream)")
_WHOLE_PARTS = {MATMUL: "Matmuls", ATTENTION: "Attention"}
_ABOUT_IDLE_TIME = ("host", "sync", "data")


class Explained(NamedTuple):
    explanation: Explanation
    has_shapes: bool
    has_steps: bool


def explain_events(events: list[Event]) -> Explained:
    events = [event for event in events if event["name"] not in (BATCH_START, BATCH_END, STEP_END)]
    work = [event for event in events if event["cat"] == "cpu_op" or event["cat"] in ON_DEVICE]
    if not any(event["dur"] for event in work):
        raise ValueError("it has no operators and no kernels")
    marked = [e for e in events if e["cat"] == "user_annotation" and e["name"].startswith(_STEP)]
    steps = sorted(marked, key=lambda step: step["ts"]) or [_as_one_step(events, work)]
    recording = _recording(events, steps)
    trace = Trace([*_launched_in_the_trace(events), *_marks(steps)], recording)
    profile = profile_of(trace, list(time_spent(trace)))

    # The host may run ahead of the device, so a step lasts as long as the slower of the two takes for it.
    on_host_s = sum(weight * step["dur"] for weight, step in zip(recording.weights, steps, strict=True)) / 1e6
    step = Work(seconds=max(on_host_s, elapsed_s(trace), profile.seconds()), wait_s=_loader_wait_s(trace))
    if not step.seconds:
        raise ValueError("its steps take no time")
    # This step was as slow as the profiler made it, and has the loader's time inside.
    profile.host = profile.host._replace(
        busy_s=max(0.0, profile.host.busy_s - step.wait_s), slowed_by=(1.0, 1.0, 1.0)
    )
    found = analyse(profile, Capture(recording=recording, retimings={}, steady=(step,)))

    has_shapes = any("Input Dims" in event["args"] for event in work)
    only_launches = recording.on_cpu and _used_a_device(events, steps[0]["tid"])
    notes = list(_limits(events, profile, has_shapes, bool(marked), only_launches))
    if not only_launches:
        notes += [note for note in found.notes if "waterfall does not start" not in note]
    parts = [part for part in found.waterfall if part.name not in (IDEAL, MAMF_GAP)]
    explanation = replace(
        found,
        waterfall=tuple(replace(part, label=_WHOLE_PARTS.get(part.name, part.label)) for part in parts),
        advice=() if only_launches else tuple(_unsure(advice, step.seconds) for advice in found.advice),
        notes=tuple(notes),
    )
    return Explained(explanation, has_shapes, bool(marked))


def _as_one_step(events: list[Event], work: list[Event]) -> Event:
    spans = work + [event for event in events if _is_driver_call(event)]
    start = min(event["ts"] for event in spans) - 1
    threads = Counter(event["tid"] for event in work if event["cat"] == "cpu_op")
    end = max(event["ts"] + event["dur"] for event in spans)
    return {"ts": start, "dur": end - start, "tid": max(threads, key=threads.__getitem__, default=0)}


def _is_driver_call(event: Event) -> bool:
    return bool(event["cat"].endswith(("_runtime", "_driver")))


def _recording(events: list[Event], steps: list[Event]) -> Recording:
    kernels = [event for event in events if event["cat"] in ON_DEVICE]
    on_host = [event for event in events if event["cat"] == "cpu_op" or _is_driver_call(event)]
    starts = sorted(event["ts"] for event in on_host or kernels)
    sizes = [
        bisect_left(starts, step["ts"] + step["dur"]) - bisect_left(starts, step["ts"]) for step in steps
    ]
    is_whole = [size >= _STUB * max(sizes) for size in sizes]
    busy: Counter[int] = Counter()
    for kernel in kernels:
        busy[kernel["args"].get("device", 0)] += kernel["dur"]
    return Recording(
        device_type="cuda" if kernels else "cpu",
        device_index=max(busy, key=busy.__getitem__, default=0),
        weights=tuple(whole / sum(is_whole) for whole in is_whole),
        steps=sum(is_whole),
        tf32=any(_TF32.search(name) for name in {kernel["name"] for kernel in kernels}),
    )


def _marks(steps: list[Event]) -> Iterator[Event]:
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        end = step["ts"] + step["dur"]
        end = min(end, following["ts"]) if following else end  # times are rounded
        for name, moment in ((BATCH_START, step["ts"]), (BATCH_END, end), (STEP_END, end)):
            yield {"cat": "user_annotation", "name": name, "ts": moment, "dur": 0, "tid": step["tid"]}


def _launched_in_the_trace(events: list[Event]) -> list[Event]:
    """Leaves out the kernels of an earlier step, which the device was still running when the trace began."""
    first = min((e["args"].get("correlation", 0) for e in events if _is_driver_call(e)), default=0)
    return [e for e in events if e["cat"] not in ON_DEVICE or e["args"].get("correlation", first) >= first]


def _loader_wait_s(trace: Trace) -> float:
    """The time of a step in which a DataLoader is being asked for a batch, and the device has nothing to do."""
    stretches = sorted((stretch.start, stretch.end) for stretch in trace.stretches)
    waited_us = 0.0
    for event in trace.annotations:
        batch, _ = trace.place(event["ts"])
        if not event["name"].startswith(LOADER) or batch < 0:
            continue
        reached, end = event["ts"], event["ts"] + event["dur"]
        for began, ended in [*stretches[: bisect_left(stretches, (end,))], (end, end)]:
            waited_us += trace.recording.weights[batch] * max(0.0, began - reached)
            reached = max(reached, ended)
    return waited_us / 1e6


def _used_a_device(events: list[Event], main_thread: int | str) -> bool:
    """Backward has a thread of its own only for an accelerator."""
    if any(_OF_A_GPU.search(name) for name in {event["name"] for event in events}):
        return True
    return any(_is_driver_call(e) or (e["name"].startswith(NODE) and e["tid"] != main_thread) for e in events)


def _unsure(advice: Advice, step_s: float) -> Advice:
    """Idle time may be the profiler's own doing, and then nothing is gained."""
    if advice.name in _ABOUT_IDLE_TIME:
        return replace(advice, slowest_step_time_s=step_s, measured=False)
    return advice


def _limits(
    events: list[Event], profile: Profile, has_shapes: bool, has_steps: bool, only_launches: bool
) -> Iterator[str]:
    kernels = [event for event in events if event["cat"] in ON_DEVICE]
    if only_launches:
        yield (
            "The run used an accelerator, but the trace has no CUDA or ROCm kernels. These are the host's times "
            "for launching them, so there is no advice. Record with ProfilerActivity.CUDA."
        )
    elif not kernels:
        yield "The trace has no kernels, so the run is taken to be on a CPU."
    elif not any(event["cat"] == "cpu_op" for event in events):
        yield (
            "The trace has no operators, so kernels are sorted by name alone and most advice cannot be given. "
            "Record with ProfilerActivity.CPU too."
        )
    if not has_steps:
        yield (
            "The trace marks no steps, so all of it is taken as one, with any warm-up. Give the profiler a "
            "schedule, and call its step()."
        )
    if not has_shapes:
        yield (
            "The trace has no shapes. So it cannot show FLOPs, the rate of each matmul, awkward sizes, written-out "
            "attention or a loop over experts, and other gains are rougher. Record with record_shapes=True."
        )
    if len({kernel["args"].get("device", 0) for kernel in kernels}) > 1:
        yield "The trace has several devices, and this is the busiest."
    if running_s := sum(
        used.own_seconds for doing, used in profile.usage.items() if doing.kind == COMMUNICATION
    ):
        hidden = max(0.0, 1 - profile.seconds(COMMUNICATION) / running_s)
        yield f"Communication runs for {duration(running_s)} a step, {percent(hidden)} of it behind other work."
    yield (
        "The profiler slows the host, so a step without it has less idle time. For that step, the MFU, padding and "
        "re-timed kernels, use `mfu-monitor run --explain`."
    )
