"""Says what a saved trace cannot show, and what is unusual in it."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from itertools import pairwise

from mfu_monitor.explain.mean_step import STALL
from mfu_monitor.explain.profile import COMMUNICATION, Profile, Spent
from mfu_monitor.explain.saved.events import device_of
from mfu_monitor.explain.saved.idle import gaps_between, spans_of, weight_at
from mfu_monitor.explain.trace import ON_DEVICE, Event, Trace
from mfu_monitor.text import duration, percent

NOTABLE = 0.05  # of the step


def what_was_not_recorded(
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


def what_is_left_out(events: list[Event], trace: Trace, step_s: float) -> Iterator[str]:
    if len({device_of(event) for event in events if event["cat"] in ON_DEVICE}) > 1:
        yield "The trace has several devices, and this is the busiest."
    if trace.recording.on_cpu:
        read = {stretch.operator.thread for stretch in trace.stretches if stretch.operator}
        others = [one for one in trace.operators if one.thread not in read and not one.parent]
        others_s = sum(weight_at(trace, one.start) * (one.end - one.start) for one in others) / 1e6
        if others_s > NOTABLE * step_s:
            yield f"Operators on other threads take {duration(others_s)} a step in all, and are left out."


def on_the_steps(steps: list[Event], held_up: float, in_driver: dict[str, float]) -> Iterator[str]:
    longest = max(steps, key=lambda step: step["dur"])
    usual = statistics.median_low(step["dur"] for step in steps)
    if longest["dur"] > STALL * usual:
        yield (
            f"On the host, {longest['name']} takes {duration(longest['dur'] / 1e6)} and the median step "
            f"{duration(usual / 1e6)}. The figures are the mean of all. If that step is warm-up, profile later."
        )
    if held_up > NOTABLE:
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


def on_communication(spent: list[Spent], profile: Profile, steps: int) -> Iterator[str]:
    # Collectives that run at the same time count once, and do not hide each other.
    gaps = gaps_between(spans_of(one for one in spent if one.activity.kind == COMMUNICATION))
    if running_s := sum(after.start - before.end for before, after in pairwise(gaps)) / steps / 1e6:
        hidden = round(1 - profile.seconds(COMMUNICATION) / running_s, 4)
        yield (
            f"Communication runs for {duration(running_s)} a step, {percent(max(0.0, hidden))} of it behind other "
            "work. One rank's trace cannot tell sending from waiting for a slower rank."
        )


def on_uncounted(uncounted: dict[str, float]) -> Iterator[str]:
    if seconds := sum(uncounted.values()):
        yield (
            f"The trace does not give the FLOPs of {duration(seconds)} a step of matmuls and attention, most of all "
            f"{max(uncounted, key=uncounted.__getitem__)}. They have no rate, and are not in the shares of FLOPs."
        )
