"""Puts an explanation together from a profile and its capture: the waterfall, the heaviest kernels and the advice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from mfu_monitor.core.mfu import rates
from mfu_monitor.explain.advice import Context, advise
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import DATA, MATMUL, Activity, Profile, Usage
from mfu_monitor.explain.waterfall import Breakdown, break_down, waterfall
from mfu_monitor.schema.explanation import Explanation, Kernel, Matmul
from mfu_monitor.text import percent

MAX_ROWS = 10

Key = TypeVar("Key", bound=Hashable)


def analyse(profile: Profile, capture: Capture) -> Explanation:
    breakdown = break_down(profile, capture)
    parts, notes = waterfall(breakdown, profile, capture)
    advice, remarks = advise(Context(breakdown, profile, capture))
    if profile.graphed_s:
        notes.append(
            f"CUDA graphs hide the operators behind {percent(profile.graphed_s / profile.seconds())} of the "
            "device's work. It is sorted by kernel name, and has no shapes to show or to re-time."
        )
    figures = rates(breakdown.step)
    return Explanation(
        steps=capture.recording.steps,
        step_time_s=breakdown.step.seconds,
        mfu=figures.get("perf/mfu"),
        padding_fraction=figures.get("perf/padding_fraction"),
        waterfall=tuple(parts),
        matmuls=tuple(_matmuls(profile, breakdown)),
        kernels=tuple(_kernels(profile, breakdown)),
        advice=tuple(advice),
        notes=(*breakdown.notes, *notes, *remarks),
        flops_incomplete="perf/flops_incomplete" in figures,
    )


def _heaviest(profile: Profile, key: Callable[[Activity], Key | None]) -> list[tuple[Key, Usage]]:
    """Adds up the activities that have the same key, and returns the groups that took longest."""
    groups: dict[Key, Usage] = defaultdict(Usage)
    for activity, used in profile.usage.items():
        if (group := key(activity)) is not None and used.seconds > 0:
            groups[group].add(used)
    return sorted(groups.items(), key=lambda item: -item[1].seconds)[:MAX_ROWS]


def _is_listed_matmul(activity: Activity) -> bool:
    signature = activity.signature
    return signature.flops > 0 and (activity.kind == MATMUL or signature.product is not None)


def _matmuls(profile: Profile, breakdown: Breakdown) -> list[Matmul]:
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
        )
        for (shape, dtype), used in _heaviest(profile, key)
    ]


def _kernels(profile: Profile, breakdown: Breakdown) -> list[Kernel]:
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
        )
        for name, used in _heaviest(profile, key)
    ]
