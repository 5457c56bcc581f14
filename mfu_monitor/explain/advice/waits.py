"""Rules for time in which the device waits for something other than a launch: data, callbacks or other ranks."""

from __future__ import annotations

from mfu_monitor.core.mfu import rates
from mfu_monitor.explain.advice.gain import AT_MOST, Gain
from mfu_monitor.explain.advice.rules import MIN_GAIN, TRAINER_S, Context, Suggestion, rule
from mfu_monitor.explain.profile import COMMUNICATION, DATA
from mfu_monitor.explain.waterfall import BETWEEN, GENERATION, HOST
from mfu_monitor.text import percent

_LOW_MBU = 0.3  # below this, memory is not what limits decoding


@rule("data")
def slow_loader(step: Context) -> Suggestion | None:
    waited, host_s = step.seconds(DATA), step.capture.host_s
    is_copying = min(step.profile.seconds(DATA), step.profile.patterns.pageable_s) > waited / 2
    if not step.waits_for_data or is_copying:
        return None
    # With batches at hand the host gets ahead, if it is the faster, and the gaps within a step close too.
    gaps = 0.0
    if host_s is not None and not step.recording.on_cpu:
        in_batches = (
            step.breakdown.profiled_s - waited - step.seconds(BETWEEN) - step.profile.between_batches_s
        )
        host_lead = in_batches - host_s
        gaps = min(step.seconds(HOST), max(0.0, host_lead))
    gain = Gain(0.85 * waited, waited + gaps, waited + gaps)
    if not step.breakdown.step.between_s and not step.profile.host.has_loader:
        return Suggestion(
            title="Shorten the time between batches",
            evidence=f"The device waits {step.describe(waited)} between one batch and the next. No loader was "
            "seen, so that is whatever your loop does there.",
            change="prepare the next batch on another thread, and log or save less often",
            saved_s=gain,
            measured=True,
        )
    workers = step.capture.loader_workers
    change = f"DataLoader(..., num_workers={workers or 'N'}, pin_memory=True, persistent_workers=True)"
    if not workers:
        change += ", with N about the number of cores that each rank has"
    if step.profile.host.loader_has_workers:
        change = "a higher num_workers if there are cores to spare, or less work for each sample"
    return Suggestion(
        title="Load batches ahead of the step",
        evidence=f"The device waits {step.describe(waited)} for the loader.",
        change=change,
        saved_s=gain,
        measured=True,
    )


@rule("pageable")
def pageable_copies(step: Context) -> Suggestion | None:
    """The driver copies pageable memory in pieces through a pinned buffer, at well under half the bus's speed."""
    spent = step.profile.patterns.pageable_s * step.breakdown.scale
    if not spent:
        return None
    return Suggestion(
        title="Copy to the device from pinned memory",
        evidence=f"Copies from pageable memory take {step.describe(spent)}, and the host waits for each.",
        change="pin_memory=True in the loader or tensor.pin_memory(), then .to(device, non_blocking=True)",
        saved_s=Gain.of(spent, (0.4, 0.7, 1.0)),
    )


@rule("between")
def work_between_batches(step: Context) -> Suggestion | None:
    avoidable = step.seconds(BETWEEN) - TRAINER_S
    if avoidable < TRAINER_S:
        return None
    return Suggestion(
        title="Do less between batches",
        evidence=f"{step.describe(step.seconds(BETWEEN))} passes between one batch and the next, and not in the "
        "loader. That is the most that can be gained.",
        change="run loggers, callbacks and any EMA update less often, or on another thread",
        saved_s=Gain.of(avoidable, AT_MOST),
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


@rule("communication")
def exposed_collectives(step: Context) -> Suggestion | None:
    if step.share(COMMUNICATION) < 0.1:  # nothing can hide the last bucket's all-reduce, even in a good run
        return None
    return Suggestion(
        title="Communicate less often, or behind more work",
        evidence=f"Collectives run for {step.describe(step.seconds(COMMUNICATION))} with no computation beside "
        "them. That includes waiting for a slower rank, and is the most that can be gained.",
        change="a larger batch on each device, accumulation under no_sync(), or gradients reduced in bf16",
        saved_s=Gain.of(step.seconds(COMMUNICATION), AT_MOST),
    )
