"""Model FLOPs utilisation (MFU), and the other rates of a stretch of training.

Chowdhery et al., "PaLM: Scaling Language Modeling with Pathways" (2022), appendix B, define

    MFU = model FLOPs / (seconds x devices x peak FLOP/s)

Model FLOPs are what forward and backward need, without recomputation. A step may run in several dtypes, each with a
peak of its own, so we divide first: FLOPs / peak is the ideal time, which adds up over dtypes, batches and ranks.

    MFU = ideal time / (seconds x devices)

MAMFU puts the measured matmul peak in place of the theoretical one. HFU counts recomputation too.

Decoding reads every weight to make one token of each sequence, so memory limits it and not arithmetic. Its measure is
memory-bandwidth utilisation (MBU), as in Databricks' "LLM Inference Performance Engineering" (2023):

    MBU = (weights read + cache read and written) / (seconds of decoding x peak bytes/s)
"""

from __future__ import annotations

from collections.abc import Mapping
from math import isnan, nan

from mfu_monitor.schema.records import Work

# A step does more than generate only if its FLOPs exceed those of generation by this factor.
ROUNDING_MARGIN = 1.000001


def ideal_seconds(flops: Mapping[str, float], peak_tflops: Mapping[str, float | None]) -> float:
    """Both are by dtype. The result is NaN if a peak is not known."""
    return sum(amount / (peak_tflops[dtype] or nan) / 1e12 for dtype, amount in flops.items())


def rates(work: Work, devices: int = 1, steps: int = 1, *, whole_job: bool = True) -> dict[str, float]:
    """Summed work over summed time, for one step or the sum of many. What is not known is left out."""
    seconds = work.seconds if work.seconds > 0 else nan
    device_seconds = seconds * devices if work.flops else nan
    values = {
        "perf/mfu": work.peak_s / device_seconds,
        "perf/mamfu": work.mamf_s / device_seconds,
        "perf/hfu": work.hardware_s / device_seconds,
        "perf/tflops": work.flops / device_seconds / 1e12,
        "perf/peak_tflops": work.flops / (work.peak_s or nan) / 1e12,
        "perf/step_time_s": work.seconds / steps,
        "perf/data_wait_fraction": work.wait_s / seconds,
        "perf/padding_fraction": 1 - work.real_tokens / (work.tokens or nan),
    }
    if whole_job:
        values["perf/tokens_per_s"] = work.tokens / seconds
        values["perf/samples_per_s"] = work.samples / seconds
        values["perf/step_flops"] = (work.flops or nan) / steps
        values["perf/step_tokens"] = work.tokens / steps
        values["perf/step_real_tokens"] = work.real_tokens / steps
    if work.between_s:
        values["perf/between_batches_fraction"] = work.between_s / seconds
    if work.generation_s > 0:
        values |= _generation_rates(work, devices, steps, whole_job)
    if work.estimated_flops:
        values["perf/flops_estimated"] = 1.0
    if work.incomplete:
        values["perf/flops_incomplete"] = 1.0
    return {key: value for key, value in values.items() if not isnan(value)}


def _generation_rates(work: Work, devices: int, steps: int, whole_job: bool) -> dict[str, float]:
    training_s = work.seconds - work.generation_s
    values = {"perf/generation_fraction": work.generation_s / (work.seconds or nan)}
    if work.flops > ROUNDING_MARGIN * work.generation_flops and training_s > 0:
        values["perf/training_mfu"] = (work.peak_s - work.generation_peak_s) / (training_s * devices)
    if work.prompts:
        values["perf/time_to_first_token_s"] = work.first_token_s / work.prompts
    if work.later_tokens and work.decode_s > 0:
        values["perf/time_per_token_s"] = work.decode_s / work.later_tokens
        values["perf/decode_gb_per_s"] = (work.decode_bytes or nan) / work.decode_s / 1e9
        values["perf/mbu"] = (work.decode_peak_s or nan) / work.decode_s
    if whole_job and work.generated_tokens:
        values["perf/step_generated_tokens"] = work.generated_tokens / steps
        values["perf/generated_tokens_per_s"] = work.generated_tokens / work.generation_s
    return values
