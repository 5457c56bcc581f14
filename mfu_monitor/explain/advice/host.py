"""Rules for a device that the host leaves idle: by slow launches, waits, garbage collection or allocation."""

from __future__ import annotations

from mfu_monitor.explain.advice.gain import AT_MOST, LONGEST_LAUNCH_S, Gain, times
from mfu_monitor.explain.advice.rules import MIN_GAIN, Context, Suggestion, rule
from mfu_monitor.explain.profile import DATA
from mfu_monitor.explain.waterfall import BETWEEN, HOST
from mfu_monitor.text import number

_LINES = 3  # that are named
_KERNEL_GAP_S = 1e-6  # a device pauses about this long between two kernels, however full its queue is


def _is_expert_loop(step: Context) -> bool:
    """Such a loop waits for each expert's tokens and cannot be one CUDA graph. It has advice of its own."""
    return step.profile.patterns.experts.launches > step.profile.launches / 2


def _without_waits(step: Context) -> Gain:
    """The host runs ahead, if it is the faster. At best, the values that it waited for are not even computed."""
    if not step.profile.syncs or not step.seconds(HOST):
        return Gain.of(0.0)
    avoidable = max(0.0, 1 - step.profile.launches * _KERNEL_GAP_S / step.seconds(HOST))
    read_back_s = step.profile.patterns.read_back_s * step.breakdown.scale
    launches = times(step.pace.waits, (1, 2, 2))  # the host launches a copy for each, and then the wait
    return step.gain((0, 0, read_back_s), launches, stall_share=(0.6 * avoidable, avoidable, 1))


@rule("sync")
def waits_for_the_device(step: Context) -> Suggestion | None:
    if not step.profile.syncs or _is_expert_loop(step):
        return None

    def listed(places: list[tuple[str, float]]) -> str:
        most = sorted(places, key=lambda place: -place[1])[:_LINES]
        return ", ".join(f"{place} ({number(calls)} a step)" for place, calls in most)

    lines = list(step.recording.sync_lines)
    where = f"in {listed(list(step.profile.syncs.items()))}"
    if lines:
        where = f"at {listed(lines)}, {where}"
    return Suggestion(
        title=f"Stop waiting for the device at {lines[0][0]}" if lines else "Stop waiting for the device",
        evidence=f"The host waits for the device {where}. Each wait empties the queue of kernels, and the device "
        f"is idle for {step.describe(step.seconds(HOST))}.",
        change="no .item(), .cpu() or `if tensor` in the step: keep the values on the device, and read them "
        "together every few steps",
        saved_s=_without_waits(step),
        # Most runs wait once or twice, as for the loss, and have a little idle time for other reasons.
        min_gain=MIN_GAIN if step.pace.waits > 2.5 else 2 * MIN_GAIN,
    )


@rule("host")
def idle_device(step: Context) -> Suggestion | None:
    idle_s = step.seconds(HOST)
    if not step.host_bound or _is_expert_loop(step):
        return None
    if max(_without_waits(step).likely_s, step.capture.gc_s, _allocating_s(step)) > idle_s / 2:
        return None  # another rule names the cause
    profile, idle = step.profile, step.describe(idle_s)
    title = "Give each launch more work"
    evidence = f"The device is idle for {idle} while the host launches {profile.launches:,.0f} kernels."
    change = 'a larger batch (mfu-monitor batch-size), or torch.compile(model, mode="reduce-overhead")'
    if step.recording.on_cpu:
        title = "Give each operator more work"
        evidence = f"{idle} goes to Python and to calling operators, and not to their work."
        change = "a larger batch, or torch.compile(model)"
    elif profile.graphed_s > profile.seconds() / 2:
        title = "Do less on the host"
        change = "move logging and other Python work out of the step"
    elif idle_s > 5 * LONGEST_LAUNCH_S * profile.launches:
        return Suggestion(
            title="Do less on the host",
            evidence=f"{evidence} That is far longer than launching them takes, and the most that can be gained.",
            change="move data preparation, logging and other Python work out of the step",
            saved_s=Gain.of(idle_s, AT_MOST),
        )
    # What stays outside a CUDA graph is taken to be a tenth of the host's work.
    return Suggestion(title, evidence, change, Gain.of(idle_s, (0.9, 1.0, 1.0)))


@rule("listening")
def own_cost(step: Context) -> str | None:
    if not step.capture.is_listened or step.recording.on_cpu or step.share(HOST) < MIN_GAIN:
        return None
    return (
        "The monitor listened to the operators of all these steps, so some of the idle time may be its own. On CUDA "
        "that usually ends after 15 steps. If the run was shorter than 30, ask again with a longer one."
    )


@rule("gc")
def garbage_collection(step: Context) -> Suggestion | None:
    if not step.capture.gc_s:
        return None
    # A pause costs nothing while the device still has kernels in its queue.
    exposed_s = min(step.capture.gc_s, sum(map(step.seconds, (HOST, BETWEEN, DATA))))
    return Suggestion(
        title="Collect garbage less often",
        evidence=f"Python's garbage collector stops the host for {step.describe(step.capture.gc_s)}.",
        change="gc.freeze() once the model and the data are built, or gc.disable() and a gc.collect() every few "
        "hundred steps",
        saved_s=Gain.of(exposed_s, (0.5, 0.95, 1.0)),
    )


def _allocating_s(step: Context) -> float:
    """The profiled steps may have had no retry. Then all that is known is the idle time that they can explain."""
    if not step.capture.allocator_retries:
        return 0.0
    return min(step.seconds(HOST), step.profile.host.allocating_s or step.seconds(HOST) / 2)


@rule("allocator")
def allocator_retries(step: Context) -> Suggestion | str | None:
    if not step.capture.allocator_retries:
        return None
    seen = (
        f"The allocator runs out of room {step.capture.allocator_retries:.3g} times a step. Each time it waits for "
        "the device, frees its cache and asks the driver for memory again."
    )
    change = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or a slightly smaller batch"
    lost_s = _allocating_s(step)
    if step.breakdown.share(lost_s) < MIN_GAIN:
        return f"{seen} That costs little so far, but memory is nearly full. Try {change}."
    return Suggestion("Leave the allocator room", seen, change, Gain(lost_s / 2, lost_s, step.seconds(HOST)))
