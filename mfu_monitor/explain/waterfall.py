"""Splits a steady step's time into parts that add up to it, from the model's FLOPs at the peak to idle time.

The profiler slows the host, so the step time and the wait for data come from steps that were not profiled. The
profile gives only the kernels' times. What those leave of the step is the time that the device was idle.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import asdict

from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import ATTENTION, COMMUNICATION, DATA, MATMUL, OTHER, Profile
from mfu_monitor.schema.explanation import IDEAL, MAMF_GAP, Part
from mfu_monitor.schema.records import OPTIMIZER, RECOMPUTE, Work
from mfu_monitor.text import percent

HOST = "host"
UNSEEN = "unseen"  # in place of the profiled parts, where the profiler shows no kernels, as on MPS

_LABELS = {
    IDEAL: "Model FLOPs at the peak",
    MAMF_GAP: "Gap from the peak to MAMF",
    MATMUL: "Matmuls below MAMF",
    ATTENTION: "Attention below MAMF",
    OTHER: "Other kernels",
    OPTIMIZER: "Optimizer",
    RECOMPUTE: "Recomputation",
    COMMUNICATION: "Exposed communication",
    DATA: "Waiting for data",
    HOST: "Device left idle by the host",
    UNSEEN: "Not seen by the profiler",
}
_WORK = (MATMUL, ATTENTION, OTHER, OPTIMIZER, RECOMPUTE, COMMUNICATION)
_STALL = 3.0  # a step that takes this many times the median is left out of the mean
_LONG_RUN = 20  # from this many steps on, only the later half counts


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where a steady step's time went. `spent` adds up to it, and has matmuls and attention whole."""

    step: Work
    spent: dict[str, float]
    scale: float  # from the profile's times to these
    notes: tuple[str, ...]

    def share(self, seconds: float) -> float:
        return seconds / self.step.seconds


def steady_step(steps: Sequence[Work]) -> tuple[Work, int]:
    """Returns the mean step, and the number of stalls that it leaves out."""
    # A loader has batches in stock after any pause, which hides its pace from the earlier steps.
    steps = steps[len(steps) // 2 :] if len(steps) >= _LONG_RUN else steps
    paces = [(step.seconds - step.wait_s) / (step.flops if step.flops > 0 else 1) for step in steps]
    limit = _STALL * statistics.median(paces)
    kept = [step for step, pace in zip(steps, paces, strict=True) if pace <= limit]
    mean = Work(**{name: total / len(kept) for name, total in asdict(reduce(Work.plus, kept)).items()})
    return mean, len(steps) - len(kept)


def break_down(profile: Profile, capture: Capture) -> Breakdown:
    step, stalls = steady_step(capture.steady)
    recording = capture.recording
    notes = []
    if stalls:
        notes.append(f"Steps left out for taking over {_STALL:.0f} times the usual time: {stalls}.")
    # Batches differ in length, so the profiled ones may have had more or less work than the mean.
    sized = step.flops / recording.flops if step.flops > 0 and recording.flops > 0 else 1.0
    spent = {part: profile.seconds(part) * sized for part in _WORK}
    busy = sum(spent.values())
    waited = min(max(step.wait_s - profile.between_batches_s, profile.seconds(DATA)), step.seconds)
    if recording.on_cpu:
        waited = min(waited, step.wait_s)
    room = step.seconds - waited
    if not busy:
        notes.append(
            f"The profiler saw no work on the {recording.device_type} device, so most of the step is not sorted."
        )
        return Breakdown(step=step, spent={DATA: waited, UNSEEN: room}, scale=1.0, notes=tuple(notes))

    # The profiler only ever slows the host. Any time beyond its idle time is kernels at a lower clock.
    idle = min(max(room - busy, 0.0), profile.idle_s)
    stretch = (room - idle) / busy
    if abs(stretch - 1) > 0.15:
        notes.append(
            f"Kernels took {percent(1 / stretch) if stretch else 'many times'} of their steady time in the profiled "
            "steps, and are scaled to fit. Other work on the device, or steps that differ, can cause that."
        )
    spent = {part: seconds * stretch for part, seconds in spent.items()}
    if recording.recomputed_flops and not spent[RECOMPUTE] and recording.flops:
        share = recording.recomputed_flops / (recording.recomputed_flops + recording.flops)
        for part in (MATMUL, ATTENTION):
            spent[RECOMPUTE] += share * spent[part]
            spent[part] *= 1 - share
        notes.append("Compiled code does not mark recomputation, so its time is estimated from its FLOPs.")
    return Breakdown(
        step=step, spent=spent | {DATA: waited, HOST: idle}, scale=sized * stretch, notes=tuple(notes)
    )


def _attention_share(profile: Profile, capture: Capture, spent: dict[str, float]) -> float:
    """Returns attention's share of the model FLOPs. Where the trace lacks shapes, the count or the time tells."""
    matmuls, attention = profile.flops(MATMUL), profile.flops(ATTENTION)
    recording = capture.recording
    if not spent[ATTENTION]:
        return 0.0
    if matmuls and not profile.graphed_s:
        hidden = 0.0 if profile.seconds(RECOMPUTE) else recording.recomputed_flops or 0.0
        attention = attention or max(0.0, recording.flops + hidden - matmuls)
        return attention / (attention + matmuls)
    return spent[ATTENTION] / (spent[ATTENTION] + spent[MATMUL])


def waterfall(breakdown: Breakdown, profile: Profile, capture: Capture) -> tuple[list[Part], list[str]]:
    """Returns the parts, and notes on them. The FLOPs' time at MAMF is taken out of the kernels that did them."""
    labels = dict(_LABELS)
    notes = []
    at_peak, at_mamf = breakdown.step.peak_s, breakdown.step.mamf_s
    if math.isnan(at_peak):
        at_peak = 0.0 if math.isnan(at_mamf) else at_mamf
        labels[IDEAL] = "Model FLOPs at MAMF" if at_peak else "Model FLOPs (not known)"
        notes.append(
            "The FLOP count or the device's peak is not known, so the waterfall does not start at it."
        )
    if math.isnan(at_mamf):
        labels |= {MATMUL: "Matmuls below the peak", ATTENTION: "Attention below the peak"}
        at_mamf = at_peak
    at_mamf = max(at_peak, at_mamf)
    if capture.recording.on_cpu:
        labels[HOST] = "Python and dispatch"

    seconds = {IDEAL: at_peak, MAMF_GAP: at_mamf - at_peak, **breakdown.spent}
    if UNSEEN in seconds:
        shares = {UNSEEN: 1.0}
    elif seconds[MATMUL] or seconds[ATTENTION]:
        attention = _attention_share(profile, capture, breakdown.spent)
        shares = {MATMUL: 1 - attention, ATTENTION: attention}
    else:
        shares = {OTHER: 1.0}
    for part, share in shares.items():
        seconds[part] -= share * at_mamf
    for part in shares:
        # Work can beat MAMF, as when attention skips the masked pairs that the count includes.
        if (excess := -seconds[part]) > 0:
            for lender in (MAMF_GAP, *shares):
                lent = min(max(seconds[lender], 0.0), -seconds[part])
                seconds[lender] -= lent
                seconds[part] += lent
            if breakdown.share(excess) > 0.01:
                cause = (
                    "the count includes masked pairs" if part == ATTENTION else "a peak or the count is off"
                )
                notes.append(f"Counted work under '{labels[part]}' ran faster than MAMF: {cause}.")
    return [Part(name=name, label=labels[name], seconds=spent) for name, spent in seconds.items()], notes
