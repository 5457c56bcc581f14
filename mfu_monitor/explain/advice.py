"""What to change to make the step faster. Each rule looks at a profiled step for one kind of waste.

To add a rule, write one function with `@rule` in this file, as docs/development/extending.md shows.

A rule that sees a cost, but no gain that it can stand behind, returns a string, which is shown as a note. One with
several findings yields them. `advise` ranks the suggestions, and drops those that gain less than `MIN_GAIN`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mfu_monitor.core.mfu import rates
from mfu_monitor.explain import retiming
from mfu_monitor.explain.capture import Capture, Recording
from mfu_monitor.explain.profile import ATTENTION, COMMUNICATION, DATA, MATMUL, OTHER, Profile
from mfu_monitor.explain.waterfall import BETWEEN, GENERATION, HOST, Breakdown
from mfu_monitor.schema.explanation import Advice
from mfu_monitor.schema.records import OPTIMIZER, RECOMPUTE
from mfu_monitor.text import duration, percent

MIN_GAIN = 0.05  # of the step time: less is lost in the noise between steps
_MIN_SPEEDUP = 1.2  # a shape is re-timed only three times, so a smaller speed-up may be noise
_TRAINER_S = 0.001  # a trainer's own work between batches takes nearly this long
_LOW_MBU = 0.3  # below this, memory is not what limits decoding


@dataclass(frozen=True)
class Context:
    """All that a rule may look at. A part is one of the waterfall's, and times are per step."""

    breakdown: Breakdown
    profile: Profile
    capture: Capture

    @property
    def recording(self) -> Recording:
        return self.capture.recording

    @property
    def host_bound(self) -> bool:
        # A good run has some gaps between kernels too. On a CPU, Python never overlaps the work.
        return self.seconds(HOST) > (0.35 if self.recording.on_cpu else 0.15) * self.breakdown.profiled_s

    def seconds(self, part: str) -> float:
        return self.breakdown.spent.get(part, 0.0)

    def share(self, part: str) -> float:
        return self.breakdown.share(self.seconds(part))

    def describe(self, seconds: float) -> str:
        return f"{duration(seconds)} a step ({percent(self.breakdown.share(seconds))})"


class Suggestion(NamedTuple):
    title: str
    evidence: str
    change: str
    saved_s: float
    measured: bool = False  # whether the gain was timed, or only estimated
    needs_busy_device: bool = False  # it only makes kernels faster, which gains nothing while the host lags


Rule = Callable[[Context], Suggestion | str | Iterator[Suggestion | str] | None]
RULES: dict[str, Rule] = {}


def rule(name: str) -> Callable[[Rule], Rule]:
    """Registers a rule. Its advice is stored and shown under `name`."""

    def register(function: Rule) -> Rule:
        if name in RULES:
            raise ValueError(f"there is already an advice rule named {name!r}")
        RULES[name] = function
        return function

    return register


def advise(step: Context) -> tuple[list[Advice], list[str]]:
    """Runs every rule. Returns the advice, with the largest gain first, and the notes."""
    # If the host never waits for the device, faster kernels would only leave the device idle for longer.
    host_lags = step.host_bound and not step.profile.syncs and not step.recording.on_cpu
    advice, notes, for_later = [], [], []
    for name, function in RULES.items():
        result = function(step)
        for finding in result if isinstance(result, Iterator) else [result]:
            if isinstance(finding, str):
                notes.append(finding)
            elif finding and step.breakdown.share(finding.saved_s) >= MIN_GAIN:
                if finding.needs_busy_device and host_lags:
                    for_later.append(f"Once the host keeps up: {finding.title}. {finding.evidence}")
                else:
                    advice.append(_as_advice(name, finding, step))
    notes += for_later
    if len(advice) > 1:
        notes.append("Each gain is for that change alone. Gains overlap, and one limit can hide another.")
    return sorted(advice, key=lambda item: -item.saved_s), notes


def _as_advice(name: str, finding: Suggestion, step: Context) -> Advice:
    return Advice(
        name=name,
        title=finding.title,
        evidence=finding.evidence,
        change=finding.change,
        saved_s=finding.saved_s,
        predicted_step_time_s=step.breakdown.step.seconds - finding.saved_s,
        measured=finding.measured,
    )


@rule("data")
def slow_loader(step: Context) -> Suggestion | None:
    waited, host_s = step.seconds(DATA), step.capture.host_s
    if waited < _TRAINER_S or step.share(DATA) < MIN_GAIN:
        return None
    # With batches at hand the host gets ahead, if it is the faster, and the gaps within a step close too.
    gaps = 0.0
    if host_s is not None and not step.recording.on_cpu:
        in_batches = (
            step.breakdown.profiled_s - waited - step.seconds(BETWEEN) - step.profile.between_batches_s
        )
        host_lead = in_batches - host_s
        gaps = min(step.seconds(HOST), max(0.0, host_lead))
    cause = "between one batch and the next, for the loader or for whatever else the loop does there"
    if step.breakdown.step.between_s:
        cause = "for the loader"
    return Suggestion(
        title="Load batches ahead of the step",
        evidence=f"The device waits {step.describe(waited)} {cause}.",
        change="DataLoader(..., num_workers=8, pin_memory=True, persistent_workers=True)",
        saved_s=waited + gaps,
        measured=True,
    )


@rule("between")
def work_between_batches(step: Context) -> Suggestion | None:
    avoidable = step.seconds(BETWEEN) - _TRAINER_S
    if avoidable < _TRAINER_S:
        return None
    return Suggestion(
        title="Do less between batches",
        evidence=f"{step.describe(step.seconds(BETWEEN))} passes between one batch and the next, and not in the "
        "loader. That is the most that can be gained.",
        change="run loggers, callbacks and any EMA update less often, or on another thread",
        saved_s=avoidable,
    )


@rule("generation")
def generation(step: Context) -> str | None:
    if step.share(GENERATION) < MIN_GAIN:
        return None
    seen = (
        f"Generation takes {step.describe(step.seconds(GENERATION))}, with its FLOPs at the peak. It is not "
        "profiled, so the tables and the advice leave it out."
    )
    mbu = rates(step.breakdown.step).get("perf/mbu")
    if mbu is None or mbu >= _LOW_MBU:
        return seen
    return (
        f"{seen} Its MBU is only {percent(mbu)}: more sequences at once, a static cache with CUDA graphs, or an "
        "engine such as vLLM may shorten it."
    )


@rule("host")
def idle_device(step: Context) -> Suggestion | None:
    if not step.host_bound:
        return None
    profile, idle = step.profile, step.describe(step.seconds(HOST))
    title = "Give each launch more work"
    evidence = f"The device is idle for {idle} while the host launches {profile.launches:,.0f} kernels."
    change = 'a larger batch (mfu-monitor batch-size), or torch.compile(model, mode="reduce-overhead")'
    if step.recording.on_cpu:
        title = "Give each operator more work"
        evidence = f"{idle} goes to Python and to calling operators, and not to their work."
        change = "a larger batch, or torch.compile(model)"
    elif profile.graphed_s > profile.seconds() / 2:
        title = "Do less on the host"
        change = "move logging and other Python work out of the step"
    if profile.syncs:
        waits = ", ".join(f"{name} ({calls:.3g} a step)" for name, calls in sorted(profile.syncs.items()))
        evidence += f" The host cannot run ahead, since it waits for the device in {waits}."
        change = f"no .item() or .cpu() in the step, and pinned, non_blocking copies; then {change}"
    return Suggestion(title, evidence, change, saved_s=step.seconds(HOST))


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
        yield f"{seen} They may be faster {variant}, but there was no memory or time to try."
    elif (speedup := before / after) >= _MIN_SPEEDUP:
        yield Suggestion(
            title=title,
            evidence=f"{seen} Re-timed {variant}{aside}, they run {speedup:.1f} times as fast.",
            change=fix,
            saved_s=spent * (1 - 1 / speedup),
            measured=True,
            needs_busy_device=True,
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
    arguments = "q, k, v, is_causal=True" if heaviest.causal else "q, k, v"
    return Suggestion(
        title="Use fused attention",
        evidence=f"{seen} Re-timed as one kernel, it runs {before / after:.1f} times as fast.",
        change=f'F.scaled_dot_product_attention({arguments}), or attn_implementation="sdpa"; if you call it '
        "already, its mask or dtype forces the math back end",
        saved_s=scale * (before - after),
        measured=True,
    )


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
    return Suggestion(
        title="Turn off activation checkpointing, for as many layers as memory allows",
        evidence=f"{seen}.",
        change="block(x) in place of checkpoint(block, x), or model.gradient_checkpointing_disable()",
        saved_s=step.seconds(RECOMPUTE),
    )


@rule("optimizer")
def unfused_optimizer(step: Context) -> Suggestion | None:
    kernels = [activity.name for activity in step.profile.usage if activity.part == OPTIMIZER]
    fusable = [name for name in step.profile.optimizers if name in ("Adam", "AdamW", "SGD")]
    if not fusable or any("fused" in name.lower() for name in kernels):
        return None
    return Suggestion(
        title="Use the fused optimizer",
        evidence=f"{fusable[0]} takes {step.describe(step.seconds(OPTIMIZER))}, in several passes over the "
        "weights. One pass is taken to save half.",
        change=f"torch.optim.{fusable[0]}(..., fused=True)",
        saved_s=step.seconds(OPTIMIZER) / 2,
    )


@rule("communication")
def exposed_collectives(step: Context) -> Suggestion | None:
    if step.share(COMMUNICATION) < 0.1:  # nothing can hide the last bucket's all-reduce, even in a good run
        return None
    return Suggestion(
        title="Communicate less often, or behind more work",
        evidence=f"Collectives run for {step.describe(step.seconds(COMMUNICATION))} with no computation beside "
        "them. That includes waiting for a slower rank, and is the most that can be gained.",
        change="a larger batch on each device, accumulation under no_sync(), or gradients reduced in bf16",
        saved_s=step.seconds(COMMUNICATION),
    )


@rule("padding")
def padded_batches(step: Context) -> Suggestion | None:
    work = step.breakdown.step
    if work.tokens > 0 and (padding := 1 - work.real_tokens / work.tokens) >= 0.1:
        return Suggestion(
            title="Pack sequences, or batch them by length",
            evidence=f"{percent(padding)} of the tokens are padding, which costs as much as text.",
            change="a sampler that groups by length, padding to the batch's longest only, or packing",
            saved_s=padding * sum(map(step.seconds, (MATMUL, ATTENTION, OTHER, RECOMPUTE))),
            needs_busy_device=True,
        )
    return None


@rule("compile")
def unfused_kernels(step: Context) -> Suggestion | str | None:
    """A well-tuned eager run spends up to about half of its step in these kernels, so that much is only a note."""
    if step.profile.compiled or step.share(OTHER) < 0.25:
        return None
    seen = f"Elementwise, norm and loss kernels take {step.describe(step.seconds(OTHER))}."
    if step.share(OTHER) < 0.6:
        return f"{seen} That is usual in eager mode. torch.compile fuses them; its gain is not measured here."
    return Suggestion(
        title="Compile the model",
        evidence=f"{seen} Fusing them is taken to save a third.",
        change="torch.compile(model)",
        saved_s=step.seconds(OTHER) / 3,
    )
