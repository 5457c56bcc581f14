"""Rules whose gain is measured, by timing the step's own matmuls and attention again with the change."""

from __future__ import annotations

from collections.abc import Iterator

from mfu_monitor.explain import retiming
from mfu_monitor.explain.advice.gain import Cases
from mfu_monitor.explain.advice.rules import Context, Suggestion, rule

_MIN_SPEEDUP = 1.2  # a shape is re-timed only three times, so a smaller speed-up may be noise


def _saved_s(before_s: float, after_s: float) -> Cases:
    """A kernel that is timed alone has a cool device, and none of the copies that a model adds around it."""
    return max(0.0, before_s - 1.3 * after_s), before_s - after_s, before_s - 0.9 * after_s


def _retimed(
    step: Context,
    changes: list[retiming.Change],
    which: str,
    variant: str,
    title: str,
    fix: str,
    aside: str = "",
) -> Iterator[Suggestion | str]:
    """Suggests a change to some matmuls if it proved faster. The timed ones speak for the lighter rest."""
    before = after = 0.0
    for change in changes:
        if (timing := step.capture.retimings.get(change.key)) and timing.before_s > 0:
            before += change.seconds
            after += change.seconds * timing.after_s / timing.before_s
    spent = sum(change.seconds for change in changes) * step.breakdown.scale
    seen = f"{which} take {step.describe(spent)}."
    if not after:
        yield f"{seen} They may be faster {variant}, but that could not be tried."
    elif (speedup := before / after) >= _MIN_SPEEDUP:
        yield Suggestion(
            title=title,
            evidence=f"{seen} Re-timed {variant}{aside}, they run {speedup:.1f} times as fast.",
            change=fix,
            saved_s=step.gain(_saved_s(spent, spent / speedup)),
            measured=True,
        )


@rule("alignment")
def unaligned_sizes(step: Context) -> Iterator[Suggestion | str]:
    for size, changes in retiming.alignments(step.profile).items():
        better = retiming.aligned(size)
        yield from _retimed(
            step,
            changes,
            which=f"Matmuls with a side of {size}, such as {changes[0].before},",
            variant=f"at {better}",
            title=f"Pad the size {size} to {better}",
            fix=f"vocab_size={better}, or whichever width or length is {size}",
        )


@rule("precision")
def slow_precision(step: Context) -> Iterator[Suggestion | str]:
    for precision, changes in retiming.precisions(step.profile, step.recording).items():
        if precision == "fp32":
            title = "Turn on TF32"
            fix = 'torch.set_float32_matmul_precision("high"); bf16 autocast goes further'
        else:
            title = "Train in bf16"
            fix = 'Trainer(precision="bf16-mixed"), or torch.autocast("cuda", torch.bfloat16)'
        yield from _retimed(
            step,
            changes,
            which=f"{precision} matmuls",
            variant=f"in {retiming.FASTER_PRECISION[precision]}",
            aside=", which keeps fewer bits",
            title=title,
            fix=fix,
        )


@rule("attention")
def unfused_attention(step: Context) -> Suggestion | str | None:
    fusions = retiming.fusions(step.profile, step.recording)
    if not fusions:
        return None
    heaviest = fusions[0]
    scale = step.breakdown.scale
    timings = step.capture.retimings
    seen = (
        f"Attention writes out its {heaviest.scores.queries} x {heaviest.scores.keys} scores, which takes "
        f"{step.describe(scale * sum(fusion.seconds for fusion in fusions))}."
    )
    timed = [fusion for fusion in fusions if fusion.key in timings]
    if not timed:
        return f"{seen} A fused kernel may be faster, but it could not be tried."
    before = sum(fusion.seconds for fusion in timed)
    after = sum(fusion.passes * timings[fusion.key].after_s for fusion in timed)
    if not before >= _MIN_SPEEDUP * after > 0:
        return None
    launches = sum(used.launches for doing, used in step.profile.usage.items() if doing.scores)
    arguments = "q, k, v, is_causal=True" if heaviest.causal else "q, k, v"
    return Suggestion(
        title="Use fused attention",
        evidence=f"{seen} Re-timed as one kernel, it runs {before / after:.1f} times as fast.",
        change=f'F.scaled_dot_product_attention({arguments}), or attn_implementation="sdpa"; if you call it '
        "already, its mask or dtype forces the math back end",
        saved_s=step.gain(_saved_s(scale * before, scale * after), launches=(launches,) * 3),
        measured=True,
    )
