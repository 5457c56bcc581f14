"""Rules for arithmetic that the result does not need: a second forward pass, and padding."""

from __future__ import annotations

from mfu_monitor.explain.advice.gain import times
from mfu_monitor.explain.advice.rules import MIN_GAIN, Context, Suggestion, rule
from mfu_monitor.explain.profile import ATTENTION, MATMUL, OTHER
from mfu_monitor.schema.records import RECOMPUTE
from mfu_monitor.text import percent

_SHORTEST_KERNEL_S = 2e-6  # however little it has to do


@rule("recompute")
def checkpointing(step: Context) -> Suggestion | str | None:
    if step.share(RECOMPUTE) < MIN_GAIN:
        return None
    peak, total = step.recording.peak_memory_bytes, step.recording.memory_bytes
    seen = f"Running the forward pass again takes {step.describe(step.seconds(RECOMPUTE))}"
    if peak and total:
        seen += f", and memory peaks at {peak / 2**30:.1f} of {total / 2**30:.1f} GiB"
        if peak > 0.75 * total:
            return f"{seen}, so there is little room to checkpoint less."
    launches = sum(used.launches for doing, used in step.profile.usage.items() if doing.part == RECOMPUTE)
    return Suggestion(
        title="Turn off activation checkpointing, for as many layers as memory allows",
        evidence=f"{seen}.",
        change="block(x) in place of checkpoint(block, x), or model.activation_checkpointing_disable(), which "
        "older transformers call gradient_checkpointing_disable()",
        # Checkpointing also runs a Python hook for each saved tensor, in both forward passes.
        saved_s=step.gain(
            times(step.seconds(RECOMPUTE), (0.85, 1, 1.05)), times(launches, (1.5, 2, 2.5)), (0, 0, 1)
        ),
    )


@rule("padding")
def padded_batches(step: Context) -> Suggestion | None:
    work = step.breakdown.step
    if not (work.tokens > 0 and (padding := 1 - work.real_tokens / work.tokens) >= 0.1):
        return None
    # The optimizer, the collectives and the number of kernels are the same for any length.
    kernels_s = sum(map(step.seconds, (MATMUL, ATTENTION, OTHER, RECOMPUTE)))
    shrinks_s = max(0.0, kernels_s - step.profile.launches * _SHORTEST_KERNEL_S)
    # Packing removes all padding. Padding to the longest leaves some: that one is taken to be twice the mean
    # length, or halfway from the mean to today's length.
    to_longest = max(2 * padding - 1, padding / 2)
    gain = step.gain(times(shrinks_s, (to_longest, (to_longest + padding) / 2, padding)))
    evidence = f"{percent(padding)} of the tokens are padding, which costs as much as text."
    if gain.likely_s < 0.98 * gain.on_device_s:
        evidence += " With less of it the host sets the pace, so a larger batch would gain more."
    return Suggestion(
        title="Pack sequences, or batch them by length",
        evidence=evidence,
        change="padding to the batch's longest only, a sampler that groups by length, or packing, which gains most",
        saved_s=gain,
    )
