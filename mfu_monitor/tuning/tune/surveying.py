"""Runs the unchanged step a few times, to learn what the trials need to know of it."""

from __future__ import annotations

import itertools
from contextlib import nullcontext
from functools import partial

from mfu_monitor.flops.count import Count
from mfu_monitor.schema.precisions import precision_name
from mfu_monitor.torch_compat import dynamo
from mfu_monitor.torch_compat.checkpoints import bypass_checkpoints
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.tune.calls import Call, Recorded, recording
from mfu_monitor.tuning.tune.rig import Rig, Side
from mfu_monitor.tuning.tune.survey import Shares, Survey, profile_of, shares_of
from mfu_monitor.tuning.tune.target import Target


def measure_shares(rig: Rig, target: Target, side: Side) -> Shares:
    """Profiles one step. Every rank gets rank 0's shares, so that all choose the same trials."""

    def measure() -> Shares:
        feeds = rig.feeds
        waited_before_s = feeds.waited_s
        profile = profile_of(rig.step, target.device, side.step_s)
        waited_s = feeds.waited_s - waited_before_s
        if (floor_s := feeds.floor_s()) > 0.9 * side.step_s:  # this step has lived on prefetched batches
            waited_s = max(waited_s, floor_s / 2)
        return shares_of(profile, side.step_s, min(waited_s, side.step_s))

    return rig.on_all_ranks(side.settings, measure)[0]


def take_survey(rig: Rig, target: Target, side: Side, count: Count | None) -> tuple[Survey, list[Call]]:
    shares = measure_shares(rig, target, side)
    is_compiled = target.has_compiled_parts()
    recorded = Recorded()

    def record(*, eagerly: bool) -> tuple[bool, int]:
        nonlocal recorded
        checkpoints = itertools.count()

        def only_count() -> bool:
            next(checkpoints)
            return False

        with (
            dynamo.uncompiled() if eagerly else nullcontext(),
            recording(target, with_loss=shares.loss > 0 and not eagerly) as recorded,
            Patches() as patches,
        ):
            bypass_checkpoints(patches, only_count)
            rig.step()
        return any(call.module is not None for call in recorded.calls), next(checkpoints)

    for eagerly in (False, True):  # a compiled function hides the calls inside it
        has_calls, checkpoints = zip(*rig.on_all_ranks((), partial(record, eagerly=eagerly)), strict=True)
        if all(has_calls):
            break
        is_compiled = True
    else:
        raise ValueError(
            "no backward pass of the step went through a call of the model, so there is nothing to tune. The step "
            "must run forward, backward and the optimizer, and must not be replayed from a CUDA graph."
        )
    paths = (target.path_of(call.module) for call in recorded.calls if call.module is not None)
    survey = Survey(
        shares=shares,
        called=tuple(dict.fromkeys(filter(None, paths))),
        loss_callers=recorded.loss_callers,
        checkpoints=0 if eagerly else min(checkpoints),
        precisions=_precisions(count, recorded.calls, target),
        is_compiled=is_compiled,
        batches_vary=rig.batches_vary,
        tokens=recorded.tokens,
    )
    return rig.on_all_ranks((), lambda: survey)[0], recorded.calls


def _precisions(count: Count | None, calls: list[Call], target: Target) -> dict[str, float]:
    if count and (total := count.total("full")):
        return {name: flops / total for name, flops in count.by_precision("full").items()}
    weight = next(weight for weight in target.weights() if weight.requires_grad)
    dtype = calls[0].autocast or weight.dtype
    return {precision_name(dtype): 1.0} if dtype.is_floating_point else {}
