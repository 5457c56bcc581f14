"""What a step does, and where its time goes. The changes read from it whether they apply, and what they may gain."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Recording
from mfu_monitor.explain.profile import ATTENTION, MATMUL, OTHER, Profile, read_profile
from mfu_monitor.explain.recorder import Recorder, another_is_active
from mfu_monitor.hardware.devices import synchronize
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.schema.records import OPTIMIZER, RECOMPUTE

_LONGEST_PROFILED_S = 3.0  # a longer step's trace takes too long to read


@dataclass(frozen=True, kw_only=True)
class Shares:
    """Of the step's time. The defaults stand in where there is no profile."""

    matmul: float = 0.4
    attention: float = 0.2
    other: float = 0.3
    eager_other: float = 0.3  # of `other`, what is not compiled
    loss: float = 0.05  # of `eager_other`, the softmax of a cross-entropy
    optimizer: float = 0.1
    recompute: float = 0.25
    idle: float = 0.1
    data: float = 0.0


@dataclass(kw_only=True)
class Survey:
    shares: Shares = Shares()
    called: tuple[str, ...] = ()  # the paths of the outermost modules that train
    loss_callers: set[str] = field(default_factory=set)
    checkpoints: int = 0  # the calls of `torch.utils.checkpoint` in a step
    precisions: dict[str, float] = field(default_factory=dict)  # each one's share of the FLOPs
    is_compiled: bool = False  # some of the model is, by its user
    batches_vary: bool = False  # in shape
    tokens: float = 0.0  # that one rank trains on in a step, if the model is given token ids


def profile_of(step: Callable[[], object], device: torch.device, step_s: float) -> Profile | None:
    """Runs one step, whether or not it can be profiled."""
    recorder = None
    if step_s <= _LONGEST_PROFILED_S and not another_is_active():
        with ignored():  # trials can do without
            recorder = Recorder(device)
    if recorder is None:
        step()
        return None
    with ExitStack() as stack:
        stack.callback(recorder.discard)
        recorder.mark(BATCH_START)
        step()
        recorder.mark(BATCH_END)
        recorder.mark(STEP_END)
        synchronize(device)
        recording = Recording(device_type=device.type, device_index=device.index or 0, weights=(1.0,))
        with ignored():
            return None if recorder.displaced else read_profile(recorder.finish(), recording)
    return None


def shares_of(profile: Profile | None, step_s: float, waited_s: float) -> Shares:
    if profile is None or not profile.seconds():
        return Shares(data=waited_s / step_s)
    whole_s = max(step_s, profile.seconds())
    eager = {
        activity: used.seconds
        for activity, used in profile.usage.items()
        if activity.part == OTHER and activity.name.startswith("aten::")
    }
    return Shares(
        matmul=profile.seconds(MATMUL) / whole_s,
        attention=profile.seconds(ATTENTION) / whole_s,
        other=profile.seconds(OTHER) / whole_s,
        eager_other=sum(eager.values()) / whole_s,
        loss=sum(seconds for activity, seconds in eager.items() if "log_softmax" in activity.name) / whole_s,
        optimizer=profile.seconds(OPTIMIZER) / whole_s,
        recompute=profile.seconds(RECOMPUTE) / whole_s,
        idle=max(0.0, whole_s - profile.seconds() - waited_s) / whole_s,
        data=waited_s / whole_s,
    )
