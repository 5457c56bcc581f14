"""Explains a trace that the user recorded, with no model, no device and no step outside the profiler.

The profiler's own step marks stand in for ours, and the traced steps for the steady ones. Notes say what is lost.
Times are in microseconds, unless their names end in `_s`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture
from mfu_monitor.explain.host_work import LOADER
from mfu_monitor.explain.profile import (
    ATTENTION,
    COMMUNICATION,
    MATMUL,
    Profile,
    Spent,
    profile_of,
    time_spent,
)
from mfu_monitor.explain.saved.events import (
    as_one_step,
    device_of,
    end_of,
    in_no_step,
    launched_before,
    marked_steps,
    marks_of,
    outside,
    recording_of,
    used_a_device,
)
from mfu_monitor.explain.saved.idle import (
    Idle,
    device_spans,
    gaps_between,
    idle_in_the_driver,
    is_held_up,
    spans_of,
    weight_at,
)
from mfu_monitor.explain.saved.notes import (
    NOTABLE,
    on_communication,
    on_the_steps,
    on_uncounted,
    what_is_left_out,
    what_was_not_recorded,
)
from mfu_monitor.explain.trace import ON_DEVICE, Event, Trace
from mfu_monitor.explain.waterfall import BETWEEN, HOST, NO_PEAK_NOTE, UNSEEN
from mfu_monitor.schema.explanation import IDEAL, MAMF_GAP, Advice, Explanation, Part
from mfu_monitor.schema.records import Work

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
        raise ValueError("it has no operators and no kernels of torch.profiler")
    marked = marked_steps(events)
    steps = marked or [as_one_step(events, work)]
    recording = recording_of(events, steps)
    whole, thread = steps[: recording.steps], steps[0]["tid"]
    has_shapes = any("Input Dims" in event["args"] for event in work)
    only_launches = recording.on_cpu and used_a_device(events, thread)
    # A fetch on another thread is ahead of the step, and nothing waits for it.
    fetches = [e for e in events if e["name"].startswith(LOADER) and e["tid"] == thread]
    if recording.on_cpu:
        events = outside(fetches, events)
    if only_launches:  # FLOPs over the time of a launch would be no rate
        events = [event | {"args": event["args"] | {"Input Dims": []}} for event in events]

    earlier = launched_before(steps[0]["ts"], events)
    trace = Trace([*in_no_step(earlier, events, steps), *marks_of(steps)], recording)
    spent = list(time_spent(trace))
    profile = profile_of(trace, spent)
    kernels = [e for e in events if e["cat"] in ON_DEVICE and device_of(e) == recording.device_index]
    caught_up = max((end_of(kernel) for kernel in kernels if earlier(kernel)), default=-math.inf)
    step_s = max(_elapsed(whole, spent, caught_up) / len(whole) / 1e6, profile.seconds())
    if not step_s:
        raise ValueError("its steps take no time")

    gaps = gaps_between(device_spans(kernels, events) if kernels else spans_of(spent))
    idle = Idle(trace, [gap for gap in gaps if not is_held_up(gap)])
    held_up = (gap for gap in gaps if is_held_up(gap) and gap.start >= caught_up)
    idle_s = step_s - profile.seconds()
    held_up_s = min(
        idle_s, sum(weight_at(trace, gap.queued) * (gap.end - gap.start) for gap in held_up) / 1e6
    )
    wait_s = min(idle_s - held_up_s, sum(map(idle.seconds_in, fetches)))
    # This step was as slow as the profiler made it, and has the loader's time inside.
    profile.host = profile.host._replace(
        busy_s=max(0.0, profile.host.busy_s - wait_s), slowed_by=(1.0, 1.0, 1.0)
    )
    # As time between batches, what was held up is not blamed on the host, and no rule counts on gaining it.
    step = Work(seconds=step_s, wait_s=wait_s, between_s=held_up_s)
    found = analyse(profile, Capture(recording=recording, retimings={}, steady=(step,)))

    host_s = sum(part.seconds for part in found.waterfall if part.name == HOST)
    in_driver = idle_in_the_driver(events, idle) if kernels else {}
    is_starting = sum(in_driver.values()) > max(host_s / 2, NOTABLE * step_s)
    notes = [
        *what_was_not_recorded(events, has_shapes, bool(marked), only_launches),
        *what_is_left_out(events, trace, step_s),
        *on_the_steps(whole, held_up_s / step_s, in_driver if is_starting else {}),
        *on_communication(spent, profile, len(whole)),
    ]
    without_flops = {kernel.name for kernel in found.kernels}
    if has_shapes and not only_launches:
        uncounted = _uncounted(profile)
        without_flops &= set(uncounted)
        notes += on_uncounted(uncounted)
    if not only_launches:
        notes += [note for note in found.notes if note != NO_PEAK_NOTE]
    notes.append(
        "The profiler slows the host, so a step without it has less idle time. A trace cannot show that step, the "
        "MFU or padding. For those, use `mfu-monitor run --explain`."
    )
    advice = [] if only_launches or is_starting else [one for one in found.advice if one.name != BETWEEN]
    explanation = replace(
        found,
        waterfall=tuple(_named(p, only_launches) for p in found.waterfall if p.name not in (IDEAL, MAMF_GAP)),
        kernels=tuple(replace(k, flops_share=None) if k.name in without_flops else k for k in found.kernels),
        advice=tuple(_unsure(one, step_s, 0.0 if recording.on_cpu else host_s) for one in advice),
        notes=tuple(notes),
    )
    return Explained(explanation, has_shapes, bool(marked))


def _elapsed(steps: list[Event], spent: list[Spent], caught_up: float) -> float:
    """The time of all the steps, on the host or on the device, whichever is the slower.

    The host may run a whole step ahead. Until `caught_up` the device works on earlier steps, which is not the time of
    these, except as far as these leave the same to the next.
    """
    on_host = float(sum(step["dur"] for step in steps))
    if not spent:
        return on_host
    finished = max(one.stretch.end for one in spent)
    inherited, left = max(0.0, caught_up - steps[0]["ts"]), max(0.0, finished - end_of(steps[-1]))
    on_device = finished - max(spent[0].stretch.start, caught_up)
    return max(on_host - max(0.0, inherited - left), on_device)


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
    rests_on_idle_time = idle_s > NOTABLE * step_s and advice.name != COMMUNICATION
    if rests_on_idle_time or advice.name in _ABOUT_IDLE_TIME:
        return replace(advice, slowest_step_time_s=step_s, measured=False)
    return advice
