"""Rules that do the same arithmetic in fewer kernels. Their gains come from what `patterns` found in the trace."""

from __future__ import annotations

import operator

from mfu_monitor.explain.advice.gain import Cases, times
from mfu_monitor.explain.advice.rules import Context, Suggestion, rule
from mfu_monitor.explain.patterns.fusion import Fusable
from mfu_monitor.schema.records import BACKWARD, OPTIMIZER

_WORTH_COMPILING = 1 - 1 / 1.1  # a speed-up of 10%
# A joined kernel's time, over that of the heaviest one that it replaces. It may have more inputs and outputs than
# that one had, or narrower ones, since casts go too.
_JOINED = (1.7, 0.9, 0.65)
_CHEAPER_LAUNCH = (0.1, 0.25, 0.5)  # by this share, with no modules and no autograd around it
_NORM_SPEED = (0.4, 0.6, 0.8)  # of memory's, for a batch norm with the channels last
_GROUPED_LAUNCHES = 40  # to sort the tokens, multiply them and put them back, forward or backward


def _saved_by_fusing(step: Context, kernels: Fusable) -> Cases:
    worst, likely, best = (max(0.0, kernels.seconds - left) for left in times(kernels.fused_seconds, _JOINED))
    # A CPU's caches already hold much of what lies between two operators.
    return times(step.breakdown.scale, (0.0 if step.recording.on_cpu else worst, likely, best))


def _launches_saved_by_compiling(step: Context) -> Cases:
    """Compiling saves the launches of the kernels that it joins, and a share of the model's others."""
    profile, kernels = step.profile, step.profile.patterns.elementwise
    joined = kernels.launches - kernels.fused_launches
    # A trace does not tell the forward pass from a script's other work. It has about half the backward's kernels.
    in_model = 1.5 * sum(used.launches for doing, used in profile.usage.items() if doing.phase == BACKWARD)
    others = 0.0 if profile.compiled else max(0.0, in_model - joined - profile.patterns.experts.launches)
    worst, likely, best = map(operator.add, times(joined, (0.7, 1, 1.2)), times(others, _CHEAPER_LAUNCH))
    return worst, likely, best


def _saved_by_layout(step: Context) -> Cases:
    found = step.profile.patterns.layout
    worst, likely, best = (
        found.conversions_s
        - found.new_conversions_s
        + max(0.0, found.batch_norm_s - found.batch_norm_at_best_s / speed)
        for speed in _NORM_SPEED
    )
    return times(step.breakdown.scale, (worst, likely, best))


@rule("compile")
def unfused_kernels(step: Context) -> Suggestion | None:
    kernels, loss = step.profile.patterns.elementwise, step.profile.patterns.loss
    worst, likely, best = _saved_by_fusing(step, kernels)
    launches = _launches_saved_by_compiling(step)
    # Compiled as a whole, a model may have its loss fused and its convolutions' layout changed as well.
    _, loss_s, _ = _saved_by_fusing(step, loss)
    worst_layout_s, _, _ = _saved_by_layout(step)
    layout_s = max(0.0, worst_layout_s)
    as_a_whole = step.gain((worst, likely + loss_s, best), launches)
    if not kernels.seconds or step.breakdown.share(as_a_whole.likely_s) < _WORTH_COMPILING:
        return None
    return Suggestion(
        title="Compile the rest of the model" if step.profile.compiled else "Compile the model",
        evidence=f"{kernels.launches:,.0f} elementwise and norm kernels take "
        f"{step.describe(kernels.seconds * step.breakdown.scale)}. A compiler can join them into about "
        f"{kernels.fused_launches:,.0f}.",
        change="block.compile() for each repeated block, or torch.compile(model), which takes longer to start",
        saved_s=step.gain((worst, likely + loss_s / 2, best + loss_s + layout_s), launches),
    )


@rule("loss")
def unfused_loss(step: Context) -> Suggestion | None:
    loss = step.profile.patterns.loss
    if not loss.seconds:
        return None
    return Suggestion(
        title="Fuse the loss",
        evidence=f"Cross-entropy casts, reads and writes all the logits several times, which takes "
        f"{step.describe(loss.seconds * step.breakdown.scale)}.",
        change="torch.compile a function of the output layer and the loss, or use Liger's fused cross-entropy",
        saved_s=step.gain(_saved_by_fusing(step, loss)),
    )


@rule("channels_last")
def channels_first(step: Context) -> Suggestion | None:
    found, scale = step.profile.patterns.layout, step.breakdown.scale
    if not found.conversions_s:
        return None
    evidence = (
        f"cuDNN converts the layout around convolutions for {step.describe(found.conversions_s * scale)}."
    )
    if found.batch_norm_s > found.batch_norm_at_best_s / _NORM_SPEED[1]:
        evidence += (
            f" Batch norm takes {step.describe(found.batch_norm_s * scale)}, which is "
            f"{found.batch_norm_s / found.batch_norm_at_best_s:.1f} times what memory needs for it."
        )
    return Suggestion(
        title="Keep images with the channels last",
        evidence=f"{evidence} Some models get slower with this change, so time it.",
        change="model.to(memory_format=torch.channels_last), and the same for each batch of images",
        saved_s=step.gain(_saved_by_layout(step)),
    )


@rule("experts")
def loop_over_experts(step: Context) -> Suggestion | None:
    loop, scale = step.profile.patterns.experts, step.breakdown.scale
    if not loop.launches:
        return None
    launches = max(0.0, loop.launches - loop.passes * _GROUPED_LAUNCHES)
    # The work on each expert's own tokens stays. Grouping fills the device better, but has to sort the tokens.
    own_s = loop.seconds - loop.repeated_s
    worst, likely, best = (scale * (loop.repeated_s + own_s * share) for share in (-0.1, 0.0, 0.25))
    gone = launches / max(step.profile.launches, launches, 1.0)
    return Suggestion(
        title="Run the experts as one grouped matmul",
        evidence=f"A loop over experts makes {loop.products:,.0f} small matmuls, and launches {loop.launches:,.0f} "
        f"of the step's {step.profile.launches:,.0f} kernels.",
        change='experts_implementation="grouped_mm" in transformers, or sort the tokens by expert and call '
        "F.grouped_mm",
        saved_s=step.gain((worst, likely, best), (launches,) * 3, stall_share=(gone, 1, 1)),
    )


@rule("optimizer")
def unfused_optimizer(step: Context) -> Suggestion | None:
    updates = {doing: used for doing, used in step.profile.usage.items() if doing.part == OPTIMIZER}
    fusable = [name for name in step.profile.optimizers if name in ("Adam", "AdamW", "SGD")]
    if not fusable or any("fused" in doing.name.lower() for doing in updates):
        return None
    shares = (0.35, 0.5, 0.7)
    return Suggestion(
        title="Use the fused optimizer",
        evidence=f"{fusable[0]} takes {step.describe(step.seconds(OPTIMIZER))}, in several passes over the "
        "weights. The host's time to launch those kernels is not in that figure. One pass is taken to save "
        "about half of both.",
        change=f"torch.optim.{fusable[0]}(..., fused=True)",
        saved_s=step.gain(
            times(step.seconds(OPTIMIZER), shares),
            launches=times(sum(used.launches for used in updates.values()), shares),
        ),
    )
