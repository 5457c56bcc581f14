"""Splits a steady step's time into parts that add up to it, from the model's FLOPs at the peak to idle time.

The profiler slows the host, so the step time and the wait for data come from steps that were not profiled. The
profile gives only the kernels' times. What those leave of the step is the time that the device was idle.

In training, generation is timed and not profiled, since its trace would be huge. It is one part of the step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from mfu_monitor.explain.capture import Capture, Recording
from mfu_monitor.explain.mean_step import STALL, MeanStep, busy_s, mean_step
from mfu_monitor.explain.profile import ATTENTION, COMMUNICATION, DATA, MATMUL, OTHER, Profile
from mfu_monitor.schema.explanation import IDEAL, MAMF_GAP, Part
from mfu_monitor.schema.records import OPTIMIZER, RECOMPUTE, Work
from mfu_monitor.text import percent

HOST = "host"
BETWEEN = "between"
GENERATION = "generation"
SCORING = "scoring"  # what steps that generate take longer than the others, apart from the generation itself
UNSEEN = "unseen"  # in place of the profiled parts, where the profiler shows no kernels, as on MPS
NO_PEAK_NOTE = "The FLOP count or the device's peak is not known, so the waterfall does not start at it."

_LABELS = {
    IDEAL: "Model FLOPs at the peak",
    MAMF_GAP: "Gap from the peak to MAMF",
    MATMUL: "Matmuls below MAMF",
    ATTENTION: "Attention below MAMF",
    OTHER: "Other kernels",
    OPTIMIZER: "Optimizer",
    RECOMPUTE: "Recomputation",
    COMMUNICATION: "Exposed communication",
    GENERATION: "Generation",
    SCORING: "Other work in steps that generate",
    DATA: "Waiting for data",
    BETWEEN: "Other work between batches",
    HOST: "Device left idle by the host",
    UNSEEN: "Not seen by the profiler",
}
_WORK = (MATMUL, ATTENTION, OTHER, OPTIMIZER, RECOMPUTE, COMMUNICATION)
_LEAST_SCORING = 0.02  # of the step: less may be the noise between two means


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """Where a steady step's time went. `spent` adds up to it, and has matmuls and attention whole."""

    step: Work
    spent: dict[str, float]
    ideal_shares: dict[str, float]  # of the ideal time, for the parts that were not profiled
    scale: float  # from the profile's times to these
    notes: tuple[str, ...]

    def share(self, seconds: float) -> float:
        return seconds / self.step.seconds

    @property
    def profiled_s(self) -> float:
        """The time of the step that the profile stands for."""
        return self.step.seconds - sum(self.spent[part] for part in self.ideal_shares)


class _Split(NamedTuple):
    """The mean step, as what the profile stands for and the parts that it does not."""

    profiled: Work
    seconds: dict[str, float]
    ideal_shares: dict[str, float]


def _split(mean: MeanStep, recording: Recording) -> _Split:
    step = mean.work
    if recording.with_generation or not step.generation_s > 0:
        return _Split(step, {}, {})
    rest = replace(step, seconds=step.seconds - step.generation_s, flops=step.flops - step.generation_flops)
    seconds = {GENERATION: step.generation_s}
    shares = {GENERATION: 0.0}
    if math.isnan(step.generation_flops):  # a count that was given
        shares[GENERATION] = step.generation_s / step.seconds
    elif step.peak_s > 0:
        shares[GENERATION] = step.generation_peak_s / step.peak_s
    elif step.flops > 0:
        shares[GENERATION] = step.generation_flops / step.flops
    if usual := mean.without_generation:
        # Steps that generate also score the result, which a profile of the other steps knows nothing of.
        more_s = busy_s(rest) - busy_s(usual)
        share = (rest.flops - usual.flops) / step.flops if rest.flops > usual.flops else 0.0
        if more_s > _LEAST_SCORING * step.seconds and not more_s < share * step.peak_s:
            seconds[SCORING], shares[SCORING] = more_s, share
            rest = replace(rest, seconds=rest.seconds - more_s, flops=min(rest.flops, usual.flops))
    return _Split(rest, seconds, shares)


def _notes_on(mean: MeanStep, capture: Capture) -> list[str]:
    notes = []
    if mean.stalls:
        notes.append(f"Steps left out for taking over {STALL:.0f} times the usual time: {mean.stalls}.")
    if 0 < mean.generating_share < 1:
        notes.append(
            f"This is the mean step of a run that generates in one step of {1 / mean.generating_share:.3g}."
        )
    elif capture.generating_share and not mean.generating_share:
        notes.append(
            "No step that generates was steady, so generation is missing from this step and its MFU."
        )
    elif capture.generating_share and capture.generating_share < 1:
        notes.append("Only steps that generate were steady, so this one is longer than the run's mean step.")
    return notes


def _gaps(step: Work, profile: Profile, recording: Recording) -> dict[str, float]:
    """Returns the time between batches that is in no other part."""
    gap_s = step.wait_s + step.between_s
    left = min(max(gap_s - profile.between_batches_s, profile.seconds(DATA)), step.seconds)
    if recording.on_cpu:
        left = min(left, gap_s)
    if not step.between_s:
        return {DATA: left}
    waited = min(left, step.wait_s)
    return {DATA: waited, BETWEEN: left - waited}


def break_down(profile: Profile, capture: Capture) -> Breakdown:
    recording = capture.recording
    mean = mean_step(capture.steady, capture.generating_share)
    notes = _notes_on(mean, capture)
    step, unprofiled, ideal_shares = _split(mean, recording)
    if unprofiled and mean.work.flops > 0 and math.isnan(mean.work.generation_flops):
        notes.append("flops_per_batch does not say how much is generation's, so it is divided by time.")
    # Batches differ in length, so the profiled ones may have had more or less work than the mean.
    sized = step.flops / recording.flops if step.flops > 0 and recording.flops > 0 else 1.0
    spent = {part: profile.seconds(part) * sized for part in _WORK}
    busy = sum(spent.values())
    gaps = _gaps(step, profile, recording)
    room = step.seconds - sum(gaps.values())
    if not busy:
        if not unprofiled or room > mean.work.seconds / 2:
            notes.append(
                f"The profiler saw no work on the {recording.device_type} device, so most of the step is not sorted."
            )
        spent = unprofiled | gaps | {UNSEEN: room}
        return Breakdown(
            step=mean.work, spent=spent, ideal_shares=ideal_shares, scale=1.0, notes=tuple(notes)
        )

    # The profiler only ever slows the host. Any time beyond its idle time is kernels at a lower clock.
    idle = min(max(room - busy, 0.0), profile.idle_s)
    stretch = (room - idle) / busy
    if abs(stretch - 1) > 0.15 and (not unprofiled or room > 0.05 * mean.work.seconds):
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
        notes.append(
            "Compiled code or a fused loss hides its recomputation, so that time is estimated from its FLOPs."
        )
    return Breakdown(
        step=mean.work,
        spent=spent | unprofiled | gaps | {HOST: idle},
        ideal_shares=ideal_shares,
        scale=sized * stretch,
        notes=tuple(notes),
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
        notes.append(NO_PEAK_NOTE)
    if math.isnan(at_mamf):
        labels |= {MATMUL: "Matmuls below the peak", ATTENTION: "Attention below the peak"}
        at_mamf = at_peak
    at_mamf = max(at_peak, at_mamf)
    if capture.recording.on_cpu:
        labels[HOST] = "Python and dispatch"

    profiled = 1 - sum(breakdown.ideal_shares.values())
    seconds = {IDEAL: at_peak, MAMF_GAP: profiled * (at_mamf - at_peak), **breakdown.spent}
    for part, share in breakdown.ideal_shares.items():
        seconds[part] -= share * at_peak
    if UNSEEN in seconds:
        shares = {UNSEEN: 1.0}
    elif seconds[MATMUL] or seconds[ATTENTION]:
        attention = _attention_share(profile, capture, breakdown.spent)
        shares = {MATMUL: 1 - attention, ATTENTION: attention}
    else:
        shares = {OTHER: 1.0}
    for part, share in shares.items():
        seconds[part] -= share * profiled * at_mamf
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
