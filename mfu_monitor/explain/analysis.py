"""A profile and its capture in, the explanation out. It touches no device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from mfu_monitor.explain.advice import Adviser
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import DATA, MATMUL, Activity, Profile, Usage
from mfu_monitor.explain.waterfall import Account, account, waterfall
from mfu_monitor.schema.explanation import Explanation, Kernel, Matmul
from mfu_monitor.schema.records import rates
from mfu_monitor.text import percent

MAX_ROWS = 10

Key = TypeVar("Key", bound=Hashable)


def analyse(profile: Profile, capture: Capture) -> Explanation:
    found = account(profile, capture)
    parts, notes = waterfall(found, profile, capture)
    advice, remarks = Adviser(found, profile, capture).advise()
    if profile.graphed_s:
        notes.append(
            f"CUDA graphs hide the operators behind {percent(profile.graphed_s / profile.seconds())} of the "
            "device's work. It is sorted by kernel name, and has no shapes to show or to re-time."
        )
    figures = rates(found.step)
    return Explanation(
        steps=capture.recording.steps,
        step_time_s=found.step.seconds,
        mfu=figures.get("perf/mfu"),
        padding_fraction=figures.get("perf/padding_fraction"),
        waterfall=tuple(parts),
        matmuls=tuple(_matmuls(profile, found)),
        kernels=tuple(_kernels(profile, found)),
        advice=tuple(advice),
        notes=(*found.notes, *notes, *remarks),
        flops_incomplete="perf/flops_incomplete" in figures,
    )


def _heaviest(profile: Profile, key: Callable[[Activity], Key | None]) -> list[tuple[Key, Usage, float]]:
    """Each group's usage and FLOPs."""
    usage: dict[Key, Usage] = defaultdict(Usage)
    flops: dict[Key, float] = defaultdict(float)
    for activity, used in profile.usage.items():
        if (group := key(activity)) is not None and used.seconds > 0:
            usage[group].calls += used.calls
            usage[group].seconds += used.seconds
            usage[group].own_seconds += used.own_seconds
            flops[group] += used.calls * activity.signature.flops
    ranked = sorted(usage, key=lambda group: -usage[group].seconds)
    return [(group, usage[group], flops[group]) for group in ranked[:MAX_ROWS]]


def _is_listed_matmul(activity: Activity) -> bool:
    signature = activity.signature
    return signature.flops > 0 and (activity.kind == MATMUL or signature.product is not None)


def _matmuls(profile: Profile, found: Account) -> list[Matmul]:
    def key(activity: Activity) -> tuple[str, str] | None:
        return activity.signature[:2] if _is_listed_matmul(activity) else None

    return [
        Matmul(
            shape=shape,
            dtype=dtype,
            calls=used.calls,
            seconds=used.seconds * found.scale,
            tflops=flops / used.own_seconds / 1e12,
        )
        for (shape, dtype), used, flops in _heaviest(profile, key)
    ]


def _kernels(profile: Profile, found: Account) -> list[Kernel]:
    def key(activity: Activity) -> str | None:
        return None if _is_listed_matmul(activity) or activity.kind == DATA else activity.name

    total = sum(used.calls * activity.signature.flops for activity, used in profile.usage.items())
    return [
        Kernel(
            name=name,
            calls=used.calls,
            seconds=used.seconds * found.scale,
            time_share=found.share(used.seconds * found.scale),
            flops_share=flops / total if total else 0.0,
        )
        for name, used, flops in _heaviest(profile, key)
    ]
