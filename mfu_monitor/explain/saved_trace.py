"""Explains a trace that the user recorded, with no model, no device and no step outside the profiler.

The profiler's own step marks stand in for ours, and the traced steps for the steady ones. Notes say what is lost.
Times are in microseconds, unless their names end in `_s`.
"""

from __future__ import annotations

import math
import re
import statistics
import sys
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture, Recording
from mfu_monitor.explain.host_work import LOADER
from mfu_monitor.explain.mean_step import STALL
from mfu_monitor.explain.profile import (
    ATTENTION,
    COMMUNICATION,
    MATMUL,
    Profile,
    Spent,
    profile_of,
    time_spent,
)
from mfu_monitor.explain.trace import NODE, ON_DEVICE, Event, Trace
from mfu_monitor.explain.waterfall import BETWEEN, HOST, UNSEEN
from mfu_monitor.schema.explanation import IDEAL, MAMF_GAP, Advice, Explanation, Part
from mfu_monitor.schema.records import Work
from mfu_monitor.text import duration, percent

_STEP = "ProfilerStep#"
_STUB = 0.1  # a last step with this share of the usual events is what was left when the profiler stopped
_NOTABLE = 0.05  # of the step
_LONGEST_PAUSE = 100.0  # a device that has a kernel in its queue starts it well within this
_TF32 = re.compile(r"tf32|tensorop_s1688gemm")
_OF_A_GPU = re.compile(r"nccl:|aten::(cudnn_|miopen_|record_stream)|(cu|hip)\w*(Launch|Memcpy)")
_GPU_DRIVERS = ("cuda_runtime", "cuda_driver")  # ROCm's calls have these categories too
_WAITING = re.compile(r"Synchronize|Memcpy")
_WHOLE_PARTS = {MATMUL: "Matmuls", ATTENTION: "Attention"}
_ABOUT_IDLE_TIME = ("host", "sync", "data")


class Explained(NamedTuple):
    explanation: Explanation
    has_shapes: bool
    has_steps: bool
    without_flops: set[str]  # the kernels whose share of the FLOPs is not known


class _Span(NamedTuple):
    start: float
    end: float
    queued: float = math.inf  # when the host had launched this kernel, or the one that ends this gap


def explain_events(events: list[Event]) -> Explained:
    events = [event for event in events if event["name"] not in (BATCH_START, BATCH_END, STEP_END)]
    work = [event for event in events if event["cat"] == "cpu_op" or event["cat"] in ON_DEVICE]
    if not any(event["dur"] for event in work):
        raise ValueError("it has no operators and no kernels of torch.profiler")
    marked = _marked_steps(events)
    steps = marked or [_as_one_step(events, work)]
    recording = _recording(events, steps)
    whole, thread = steps[: recording.steps], steps[0]["tid"]
    has_shapes = any("Input Dims" in event["args"] for event in work)
    only_launches = recording.on_cpu and _used_a_device(events, thread)
    # A fetch on another thread is ahead of the step, and nothing waits for it.
    fetches = [e for e in events if e["name"].startswith(LOADER) and e["tid"] == thread]
    if recording.on_cpu:
        events = _outside(fetches, events)
    if only_launches:  # FLOPs over the time of a launch would be no rate
        events = [event | {"args": event["args"] | {"Input Dims": []}} for event in events]

    earlier = _launched_before(steps[0]["ts"], events)
    trace = Trace([*_in_no_step(earlier, events, steps), *_marks(steps)], recording)
    spent = list(time_spent(trace))
    profile = profile_of(trace, spent)
    kernels = [e for e in events if e["cat"] in ON_DEVICE and _device(e) == recording.device_index]
    caught_up = max((_end(kernel) for kernel in kernels if earlier(kernel)), default=-math.inf)
    step_s = max(_elapsed(whole, spent, caught_up) / len(whole) / 1e6, profile.seconds())
    if not step_s:
        raise ValueError("its steps take no time")

    gaps = _gaps(_device_spans(kernels, events) if kernels else _spans(spent))
    idle = _Idle(trace, [gap for gap in gaps if not _is_held_up(gap)])
    held_up = (gap for gap in gaps if _is_held_up(gap) and gap.start >= caught_up)
    idle_s = step_s - profile.seconds()
    held_up_s = min(idle_s, sum(_weight(trace, gap.queued) * (gap.end - gap.start) for gap in held_up) / 1e6)
    wait_s = min(idle_s - held_up_s, sum(map(idle.seconds_in, fetches)))
    # This step was as slow as the profiler made it, and has the loader's time inside.
    profile.host = profile.host._replace(
        busy_s=max(0.0, profile.host.busy_s - wait_s), slowed_by=(1.0, 1.0, 1.0)
    )
    # As time between batches, what was held up is not blamed on the host, and no rule counts on gaining it.
    step = Work(seconds=step_s, wait_s=wait_s, between_s=held_up_s)
    found = analyse(profile, Capture(recording=recording, retimings={}, steady=(step,)))

    host_s = sum(part.seconds for part in found.waterfall if part.name == HOST)
    in_driver = _idle_in_the_driver(events, idle) if kernels else {}
    is_starting = sum(in_driver.values()) > max(host_s / 2, _NOTABLE * step_s)
    notes = [
        *_what_was_not_recorded(events, has_shapes, bool(marked), only_launches),
        *_what_is_left_out(events, trace, step_s),
        *_on_the_steps(whole, held_up_s / step_s, in_driver if is_starting else {}),
        *_on_communication(spent, profile, len(whole)),
    ]
    without_flops = {kernel.name for kernel in found.kernels}
    if has_shapes and not only_launches:
        uncounted = _uncounted(profile)
        without_flops &= set(uncounted)
        notes += _on_uncounted(uncounted)
    if not only_launches:
        notes += [note for note in found.notes if "waterfall does not start" not in note]
    notes.append(
        "The profiler slows the host, so a step without it has less idle time. A trace cannot show that step, the "
        "MFU or padding. For those, use `mfu-monitor run --explain`."
    )
    advice = [] if only_launches or is_starting else [one for one in found.advice if one.name != BETWEEN]
    explanation = replace(
        found,
        waterfall=tuple(_named(p, only_launches) for p in found.waterfall if p.name not in (IDEAL, MAMF_GAP)),
        advice=tuple(_unsure(one, step_s, 0.0 if recording.on_cpu else host_s) for one in advice),
        notes=tuple(notes),
    )
    return Explained(explanation, has_shapes, bool(marked), without_flops)


def _end(event: Event) -> float:
    return float(event["ts"] + event["dur"])


def _device(kernel: Event) -> int:
    device: int = kernel["args"].get("device", 0)
    return device


def _is_driver_call(event: Event) -> bool:
    return bool(event["cat"].endswith(("_runtime", "_driver")))


def _marked_steps(events: list[Event]) -> list[Event]:
    marked = [e for e in events if e["cat"] == "user_annotation" and e["name"].startswith(_STEP)]
    steps = sorted(marked, key=lambda step: step["ts"])
    if any(following["ts"] < step["ts"] + step["dur"] / 2 for step, following in pairwise(steps)):
        raise ValueError("its steps overlap, as when traces are merged. Give the trace of one rank")
    return steps


def _as_one_step(events: list[Event], work: list[Event]) -> Event:
    spans = work + [event for event in events if _is_driver_call(event) or event["name"].startswith(LOADER)]
    start = min(event["ts"] for event in spans) - 1
    operators = [event for event in work if event["cat"] == "cpu_op"]
    threads = Counter(operator["tid"] for operator in operators)
    # Backward may have a thread of its own, with the most operators. The loop's thread begins outside backward.
    first = {e["tid"]: e["name"] for e in sorted(operators, key=lambda e: (-e["ts"], e["dur"]))}
    main = max(threads, key=lambda thread: (not first[thread].startswith(NODE), threads[thread]), default=0)
    return {"ts": start, "dur": max(map(_end, spans)) - start, "tid": main}


def _recording(events: list[Event], steps: list[Event]) -> Recording:
    kernels = [event for event in events if event["cat"] in ON_DEVICE]
    on_host = [event for event in events if event["cat"] == "cpu_op" or _is_driver_call(event)]
    starts = sorted(event["ts"] for event in on_host or kernels)
    *sizes, last = (bisect_left(starts, _end(step)) - bisect_left(starts, step["ts"]) for step in steps)
    whole = len(sizes) if sizes and last < _STUB * statistics.median_low(sizes) else len(steps)
    busy: Counter[int] = Counter()
    for kernel in kernels:
        busy[_device(kernel)] += kernel["dur"]
    return Recording(
        device_type="cuda" if kernels else "cpu",
        device_index=max(busy, key=busy.__getitem__, default=0),
        weights=tuple(1 / whole if index < whole else 0.0 for index in range(len(steps))),
        steps=whole,
        tf32=any(_TF32.search(name) for name in {kernel["name"] for kernel in kernels}),
    )


def _marks(steps: list[Event]) -> Iterator[Event]:
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        end = min(_end(step), following["ts"]) if following else _end(step)  # times are rounded
        for name, moment in ((BATCH_START, step["ts"]), (BATCH_END, end), (STEP_END, end)):
            yield {"cat": "user_annotation", "name": name, "ts": moment, "dur": 0, "tid": step["tid"]}


def _used_a_device(events: list[Event], main_thread: int | str) -> bool:
    """The profiler itself calls a GPU's driver, if there is one, so only a launch or a copy tells."""
    if any(_OF_A_GPU.match(name) for name in {event["name"] for event in events}):
        return True
    if any(_is_driver_call(event) and event["cat"] not in _GPU_DRIVERS for event in events):
        return True
    # Backward has a thread of its own only for an accelerator.
    return any(event["name"].startswith(NODE) and event["tid"] != main_thread for event in events)


def _outside(fetches: list[Event], events: list[Event]) -> list[Event]:
    """Leaves out a loader's own operators, which on a CPU would pass for the model's."""
    spans = sorted((fetch["ts"], _end(fetch)) for fetch in fetches)

    def is_inside(event: Event) -> bool:
        index = bisect_right(spans, (event["ts"], math.inf)) - 1
        return index >= 0 and event["ts"] < spans[index][1] and event["tid"] == fetches[0]["tid"]

    return [event for event in events if event["cat"] != "cpu_op" or not is_inside(event)]


def _launched_before(moment: float, events: list[Event]) -> Callable[[Event], bool]:
    """Tells the kernels of an earlier step, which the device was still running when the first one began."""
    calls = (event for event in events if _is_driver_call(event) and event["ts"] >= moment)
    first = min(filter(None, (call["args"].get("correlation") for call in calls)), default=0)
    return lambda event: event["cat"] in ON_DEVICE and (event["args"].get("correlation") or first) < first


def _in_no_step(earlier: Callable[[Event], bool], events: list[Event], steps: list[Event]) -> Iterator[Event]:
    """Gives earlier kernels a launch after the last step. They then count toward none, but still hide transfers."""
    link = {"correlation": sys.maxsize}
    for event in events:
        yield event | {"args": link | {"device": _device(event)}} if earlier(event) else event
    if any(map(earlier, events)):
        yield {
            "cat": "cuda_runtime",
            "name": "",
            "ts": _end(steps[-1]) + 1,
            "dur": 0,
            "tid": "",
            "args": link,
        }


def _elapsed(steps: list[Event], spent: list[Spent], caught_up: float) -> float:
    """The time of all the steps, on the host or on the device, whichever is the slower.

    The host may run a whole step ahead. Until `caught_up` the device works on earlier steps, which is not the time of
    these, except as far as these leave the same to the next.
    """
    on_host = float(sum(step["dur"] for step in steps))
    if not spent:
        return on_host
    finished = max(one.stretch.end for one in spent)
    inherited, left = max(0.0, caught_up - steps[0]["ts"]), max(0.0, finished - _end(steps[-1]))
    on_device = finished - max(spent[0].stretch.start, caught_up)
    return max(on_host - max(0.0, inherited - left), on_device)


def _spans(spent: Iterable[Spent]) -> Iterator[_Span]:
    return (_Span(one.stretch.start, one.stretch.end) for one in spent)


def _device_spans(kernels: list[Event], events: list[Event]) -> Iterator[_Span]:
    launched = {call["args"].get("correlation"): _end(call) for call in events if _is_driver_call(call)}
    for kernel in kernels:
        yield _Span(kernel["ts"], _end(kernel), launched.get(kernel["args"].get("correlation", -1), math.inf))


def _gaps(spans: Iterable[_Span]) -> list[_Span]:
    """Returns the times that no span covers, in order. The first and the last are endless."""
    gaps, reached = [], -math.inf
    for span in sorted(spans):
        if span.start > reached:
            gaps.append(_Span(reached, span.start, span.queued))
        reached = max(reached, span.end)
    return [*gaps, _Span(reached, math.inf)]


def _is_held_up(gap: _Span) -> bool:
    """Whether the next kernel had been launched before the gap began, which clears the host."""
    return gap.queued < gap.start and gap.end - gap.start > _LONGEST_PAUSE


def _weight(trace: Trace, moment: float) -> float:
    batch, _ = trace.place(moment)
    return trace.recording.weights[batch] if batch >= 0 else 0.0


class _Idle:
    """The times in which the device has nothing to do."""

    def __init__(self, trace: Trace, gaps: list[_Span]) -> None:
        self._trace, self._gaps = trace, gaps
        self._starts, self._ends = [gap.start for gap in gaps], [gap.end for gap in gaps]

    def seconds_in(self, event: Event) -> float:
        """What the idle time during an event on the host adds to one step."""
        start, end = event["ts"], _end(event)
        gaps = self._gaps[bisect_right(self._ends, start) : bisect_left(self._starts, end)]
        idle: float = sum(min(gap.end, end) - max(gap.start, start) for gap in gaps)
        return _weight(self._trace, (start + end) / 2) * idle / 1e6


def _idle_in_the_driver(events: list[Event], idle: _Idle) -> dict[str, float]:
    """Returns the idle seconds by call, of calls that take a millisecond. Starting CUDA takes seconds."""
    found: dict[str, float] = defaultdict(float)
    for call in events:
        if call["dur"] > 1000 and _is_driver_call(call) and not _WAITING.search(call["name"]):
            found[call["name"]] += idle.seconds_in(call)
    return found


def _uncounted(profile: Profile) -> dict[str, float]:
    """Returns the seconds of the matmuls and the attention whose FLOPs are not known, by name."""
    found: dict[str, float] = defaultdict(float)
    for doing, used in profile.usage.items():
        if doing.kind in (MATMUL, ATTENTION) and not used.flops and not doing.scores:
            found[doing.name] += used.seconds
    return found


def _named(part: Part, only_launches: bool) -> Part:
    if part.name == BETWEEN:
        return replace(part, name=UNSEEN, label="No kernel seen, with one queued")
    label = _WHOLE_PARTS.get(part.name, part.label)
    return replace(part, label=f"Host: {label}" if only_launches else label)


def _unsure(advice: Advice, step_s: float, idle_s: float) -> Advice:
    """Idle time may be the profiler's own doing, and then what only shortens it gains nothing."""
    rests_on_idle_time = idle_s > _NOTABLE * step_s and advice.name != COMMUNICATION
    if rests_on_idle_time or advice.name in _ABOUT_IDLE_TIME:
        return replace(advice, slowest_step_time_s=step_s, measured=False)
    return advice


def _what_was_not_recorded(
    events: list[Event], has_shapes: bool, has_steps: bool, only_launches: bool
) -> Iterator[str]:
    if only_launches:
        yield (
            "The run used an accelerator, but the trace has no CUDA or ROCm kernels. These are the host's times "
            "for launching them, so there are no rates and no advice. On a GPU, record with ProfilerActivity.CUDA."
        )
    elif not any(event["cat"] in ON_DEVICE for event in events):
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


def _what_is_left_out(events: list[Event], trace: Trace, step_s: float) -> Iterator[str]:
    if len({_device(event) for event in events if event["cat"] in ON_DEVICE}) > 1:
        yield "The trace has several devices, and this is the busiest."
    if trace.recording.on_cpu:
        read = {stretch.operator.thread for stretch in trace.stretches if stretch.operator}
        others = [one for one in trace.operators if one.thread not in read and not one.parent]
        others_s = sum(_weight(trace, one.start) * (one.end - one.start) for one in others) / 1e6
        if others_s > _NOTABLE * step_s:
            yield f"Operators on other threads take {duration(others_s)} a step in all, and are left out."


def _on_the_steps(steps: list[Event], held_up: float, in_driver: dict[str, float]) -> Iterator[str]:
    longest = max(steps, key=lambda step: step["dur"])
    usual = statistics.median_low(step["dur"] for step in steps)
    if longest["dur"] > STALL * usual:
        yield (
            f"On the host, {longest['name']} takes {duration(longest['dur'] / 1e6)} and the median step "
            f"{duration(usual / 1e6)}. The figures are the mean of all. If that step is warm-up, profile later."
        )
    if held_up > _NOTABLE:
        yield (
            f"For {percent(held_up)} of the step no kernel is seen, though the next had been launched. The trace "
            "may lack some kernels, such as those of CUDA graphs, or another process may be using the device."
        )
    if in_driver:
        idle, slowest = duration(sum(in_driver.values())), max(in_driver, key=in_driver.__getitem__)
        yield (
            f"The device is idle for {idle} a step during slow calls to its driver, most of all {slowest}. That is "
            "usually start-up, so there is no advice: profile after a few steps. If these are later steps, memory "
            "may be nearly full."
        )


def _on_communication(spent: list[Spent], profile: Profile, steps: int) -> Iterator[str]:
    # Collectives that run at the same time count once, and do not hide each other.
    gaps = _gaps(_spans(one for one in spent if one.activity.kind == COMMUNICATION))
    if running_s := sum(after.start - before.end for before, after in pairwise(gaps)) / steps / 1e6:
        hidden = round(1 - profile.seconds(COMMUNICATION) / running_s, 4)
        yield (
            f"Communication runs for {duration(running_s)} a step, {percent(max(0.0, hidden))} of it behind other "
            "work. One rank's trace cannot tell sending from waiting for a slower rank."
        )


def _on_uncounted(uncounted: dict[str, float]) -> Iterator[str]:
    if seconds := sum(uncounted.values()):
        yield (
            f"The trace does not give the FLOPs of {duration(seconds)} a step of matmuls and attention, most of all "
            f"{max(uncounted, key=uncounted.__getitem__)}. They have no rate, and are not in the shares of FLOPs."
        )
