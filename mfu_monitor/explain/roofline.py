"""What limits a piece of work, and the MFU that the whole step could reach.

The roofline model (Williams, Waterman and Patterson, 2009): work of F FLOPs that moves B bytes takes at least

    max(F / peak FLOP/s, B / peak bandwidth)

It is limited by compute where the first term is the larger, and by memory otherwise. To these we add the host, which
limits work by leaving the device idle.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from mfu_monitor.explain.attribution import Attribution, Piece
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import ATTENTION, MATMUL, OTHER, Profile
from mfu_monitor.explain.waterfall import HOST as HOST_PART
from mfu_monitor.explain.waterfall import Breakdown
from mfu_monitor.schema.explanation import COMPUTE, HOST, MEMORY, Roofline
from mfu_monitor.schema.records import OPTIMIZER

_SIZED = 0.75  # work has a figure for its bytes if the kernels that have one take this share of its time


class Load(NamedTuple):
    """What some work did in a step."""

    flops: float | None
    bytes_moved: float | None
    limit: str | None


class Roof:
    """One device's peaks, and the scales from profiled times to those of a steady step."""

    def __init__(self, breakdown: Breakdown, capture: Capture, attribution: Attribution) -> None:
        step = breakdown.step
        self.scale = breakdown.scale
        # The profiler slows the host, so only the shares of its idle time hold.
        profiled_idle_s = attribution.idle_s()
        self.idle_scale = min(1.0, breakdown.spent.get(HOST_PART, 0.0) / (profiled_idle_s or math.inf))
        self.bytes_per_s = capture.peak_gb_per_s and capture.peak_gb_per_s * 1e9
        # A step that mixes dtypes has a mean peak: its FLOPs over their ideal time.
        self.flops_per_s = step.flops / step.peak_s if step.peak_s > 0 else None
        self._by_dtype = {p.dtype: p.theoretical_tflops * 1e12 for p in capture.peaks if p.theoretical_tflops}

    def peak_for(self, piece: Piece) -> float | None:
        return self._by_dtype.get(piece.activity.signature.precision, self.flops_per_s)

    def _limit_of(self, piece: Piece) -> str | None:
        if not self.bytes_per_s:
            return None
        flops, peak = piece.activity.signature.flops, self.peak_for(piece)
        if _multiplies_nothing(piece):
            return MEMORY
        if not flops or not peak or piece.bytes_per_call is None:
            return None
        return COMPUTE if flops / peak >= piece.bytes_per_call / self.bytes_per_s else MEMORY

    def load(self, pieces: Iterable[Piece], idle_s: float) -> Load:
        """The limit of several kernels is the one under which most of their time passes. `idle_s` is as profiled."""
        seconds: dict[str | None, float] = {None: 0.0, COMPUTE: 0.0, MEMORY: 0.0}
        flops = moved = sized_s = uncounted_s = 0.0
        for piece in pieces:
            usage = piece.usage
            seconds[self._limit_of(piece)] += usage.seconds * self.scale
            flops += usage.flops
            if not usage.flops and not _multiplies_nothing(piece):
                uncounted_s += usage.seconds * self.scale
            if piece.bytes_per_call is not None:
                moved += usage.calls * piece.bytes_per_call
                sized_s += usage.seconds * self.scale
        busy_s = sum(seconds.values())
        seconds[HOST] = idle_s * self.idle_scale
        return Load(
            flops=flops if uncounted_s <= 0.05 * busy_s else None,
            bytes_moved=moved if sized_s >= _SIZED * busy_s else None,
            limit=max(seconds, key=seconds.__getitem__),
        )


def _multiplies_nothing(piece: Piece) -> bool:
    """Attention that is written out has such kernels too: its mask, its softmax and its dropout."""
    activity = piece.activity
    return activity.kind == OTHER or (activity.scores is not None and not activity.signature.flops)


def roofline(
    roof: Roof, breakdown: Breakdown, profile: Profile, capture: Capture, attribution: Attribution
) -> Roofline:
    step = breakdown.step
    unknown = ""
    if not step.peak_s > 0:
        unknown = "the FLOP count or the device's peak is not known"
    elif step.incomplete:
        unknown = "the FLOP count is incomplete"
    elif breakdown.ideal_shares:
        unknown = "generation was not profiled"
    elif not attribution.pieces:
        unknown = "the profiler saw no work on the device"
    least_s = None if unknown else _least_step_s(roof, breakdown, profile, capture, attribution)
    return Roofline(
        peak_tflops=roof.flops_per_s and roof.flops_per_s / 1e12,
        peak_gb_per_s=capture.peak_gb_per_s,
        peak_gb_per_s_source=capture.peak_gb_per_s_source,
        ceiling_mfu=least_s and step.peak_s / least_s,
        ceiling_step_time_s=least_s,
        no_ceiling_because=unknown,
    )


def _least_step_s(
    roof: Roof, breakdown: Breakdown, profile: Profile, capture: Capture, attribution: Attribution
) -> float:
    """The time of this step with all overhead gone. The ceiling is the model's FLOPs at the peak, over this time.

    Tuning can remove recomputation and idle time, and hide loading and communication. It can fuse norms, activations,
    casts, losses and attention's scores into the products around them, so their traffic is taken to be free. Left are:

        arithmetic   the model's FLOPs at MAMF, without the pairs that attention masks out and a kernel may skip
      + waiting      for each matmul or convolution, what reading its factors and writing its result takes beyond that
      + update       one pass over weights, gradients and the optimizer's state

    No term is taken to be longer than it was measured, since a kernel may beat MAMF, or find its input in a cache.
    The shapes and dtypes stay as they are. Without a bandwidth only the first term is known, which is still a bound.
    """
    step, recording, spent = breakdown.step, capture.recording, breakdown.spent
    arithmetic_s = step.mamf_s if step.mamf_s > step.peak_s else step.peak_s
    below_peak = arithmetic_s / step.peak_s
    if recording.attention == "full" and recording.flops > recording.masked_out_flops:
        arithmetic_s *= 1 - recording.masked_out_flops / recording.flops
    products_s = spent.get(MATMUL, 0.0) + spent.get(ATTENTION, 0.0)
    waiting_s = update_s = 0.0
    if roof.bytes_per_s:
        for piece in attribution.pieces:
            peak = roof.peak_for(piece)
            if piece.activity.part == MATMUL and piece.bytes_per_call and piece.usage.flops and peak:
                moving_s = piece.usage.calls * piece.bytes_per_call / roof.bytes_per_s
                moving_s = min(moving_s, piece.usage.seconds * roof.scale)
                waiting_s += max(0.0, moving_s - piece.usage.flops / peak * below_peak)
        # Any update reads a weight and its gradient, and writes the weight. Adam reads and writes two moments too.
        passes = 7 if any("Adam" in name for name in profile.optimizers) else 3
        update_s = min(passes * attribution.gradient_bytes / roof.bytes_per_s, spent.get(OPTIMIZER, 0.0))
    return min(min(arithmetic_s + waiting_s, products_s or math.inf) + update_s, step.seconds)
