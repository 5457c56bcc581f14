"""Puts an explanation together from a profile and its capture: the waterfall, the tables and the advice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from mfu_monitor.core.mfu import rates
from mfu_monitor.explain.advice import Context, advise
from mfu_monitor.explain.attribution import Attribution
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.modules import module_times
from mfu_monitor.explain.profile import DATA, MATMUL, Activity, Profile, Usage
from mfu_monitor.explain.roofline import Load, Roof, roofline
from mfu_monitor.explain.waterfall import Breakdown, break_down, waterfall
from mfu_monitor.schema.explanation import MOST_KERNELS, Explanation, Kernel, Matmul
from mfu_monitor.text import percent

Key = TypeVar("Key", bound=Hashable)
_LoadOf = Callable[[Callable[[Activity], Hashable], Hashable], Load]  # of the activities with this key


def analyse(profile: Profile, capture: Capture, attribution: Attribution | None = None) -> Explanation:
    """Without an `attribution` there are no modules, bytes or ceiling."""
    breakdown = break_down(profile, capture)
    parts, notes = waterfall(breakdown, profile, capture)
    advice, remarks = advise(Context(breakdown, profile, capture))
    if profile.graphed_s:
        notes.append(
            f"CUDA graphs hide the operators behind {percent(profile.graphed_s / profile.seconds())} of the "
            "device's work. It is sorted by kernel name, and has no shapes to show or to re-time."
        )
    if capture.recording.stays_attached:
        notes.append(
            "The profiler could not be detached, so launches stay slower until the process ends. That needs "
            "CUDA 12.6 or later, and TEARDOWN_CUPTI unset or 1."
        )
    modules, peaks = [], None
    load: _LoadOf = _no_load
    if attribution:
        roof = Roof(breakdown, capture, attribution)
        modules = module_times(attribution, roof)
        peaks = roofline(roof, breakdown, profile, capture, attribution)
        load = partial(_load, attribution, roof)
    figures = rates(breakdown.step)
    return Explanation(
        steps=capture.recording.steps,
        step_time_s=breakdown.step.seconds,
        mfu=figures.get("perf/mfu"),
        padding_fraction=figures.get("perf/padding_fraction"),
        waterfall=tuple(parts),
        matmuls=tuple(_matmuls(profile, breakdown, load)),
        kernels=tuple(_kernels(profile, breakdown, load)),
        advice=tuple(advice),
        notes=(*breakdown.notes, *notes, *remarks),
        flops_incomplete="perf/flops_incomplete" in figures,
        modules=tuple(modules),
        roofline=peaks,
    )


def _no_load(key: Callable[[Activity], Hashable], group: Hashable) -> Load:
    return Load(None, None, None)


def _load(attribution: Attribution, roof: Roof, key: Callable[[Activity], Hashable], group: Hashable) -> Load:
    pieces = [piece for piece in attribution.pieces if key(piece.activity) == group]
    return roof.load(pieces, sum(piece.idle_s for piece in pieces))


def _heaviest(profile: Profile, key: Callable[[Activity], Key | None]) -> list[tuple[Key, Usage]]:
    """Adds up the activities that have the same key, and returns the groups that took longest."""
    groups: dict[Key, Usage] = defaultdict(Usage)
    for activity, used in profile.usage.items():
        if (group := key(activity)) is not None and used.seconds > 0:
            groups[group].add(used)
    return sorted(groups.items(), key=lambda item: -item[1].seconds)[:MOST_KERNELS]


def _is_listed_matmul(activity: Activity) -> bool:
    signature = activity.signature
    return signature.flops > 0 and (activity.kind == MATMUL or signature.product is not None)


def _matmuls(profile: Profile, breakdown: Breakdown, load: _LoadOf) -> list[Matmul]:
    def key(activity: Activity) -> tuple[str, str] | None:
        signature = activity.signature
        return (signature.shape, signature.precision) if _is_listed_matmul(activity) else None

    return [
        Matmul(
            shape=shape,
            dtype=dtype,
            calls=used.calls,
            seconds=used.seconds * breakdown.scale,
            tflops=used.flops / used.own_seconds / 1e12,
            **load(key, (shape, dtype))._asdict(),
        )
        for (shape, dtype), used in _heaviest(profile, key)
    ]


def _kernels(profile: Profile, breakdown: Breakdown, load: _LoadOf) -> list[Kernel]:
    def key(activity: Activity) -> str | None:
        return None if _is_listed_matmul(activity) or activity.kind == DATA else activity.name

    total = sum(used.flops for used in profile.usage.values())
    return [
        Kernel(
            name=name,
            calls=used.calls,
            seconds=used.seconds * breakdown.scale,
            time_share=breakdown.share(used.seconds * breakdown.scale),
            flops_share=used.flops / total if total else 0.0,
            **load(key, name)._asdict(),
        )
        for name, used in _heaviest(profile, key)
    ]
