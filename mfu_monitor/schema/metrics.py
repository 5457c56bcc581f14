"""The one table of logged keys. The sinks, the report, the wandb dashboard and the docs' table follow it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Aggregate(Enum):
    """How the values of several steps become one."""

    RATE = "summed work over summed time"  # like PER_STEP, made anew by `core.mfu.rates`
    PER_STEP = "mean per step"
    READING = "mean over time"
    LATEST = "latest"
    FLAG = "1 if any step had it"


class Better(Enum):
    HIGHER = "higher"
    LOWER = "lower"
    NEITHER = ""


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    unit: str
    aggregate: Aggregate
    better: Better
    description: str
    counted: bool = False  # made from the FLOP count, and so a lower bound if that is incomplete

    @property
    def key(self) -> str:
        return f"perf/{self.name}"


FRACTION = "fraction"  # 1 is 100%

RATE, PER_STEP, READING = Aggregate.RATE, Aggregate.PER_STEP, Aggregate.READING
LATEST, FLAG = Aggregate.LATEST, Aggregate.FLAG
HIGHER, LOWER, NEITHER = Better.HIGHER, Better.LOWER, Better.NEITHER

# fmt: off
_TABLE = (
    Metric("mfu", "MFU", FRACTION, RATE, HIGHER,
           "Ideal time at the theoretical peak, over step time", counted=True),
    Metric("mamfu", "MAMFU", FRACTION, RATE, HIGHER,
           "Ideal time at the measured matmul peak, over step time", counted=True),
    Metric("hfu", "HFU", FRACTION, RATE, NEITHER,
           "MFU with the recomputation of activation checkpointing added", counted=True),
    Metric("tflops", "TFLOP/s", "TFLOP/s", RATE, HIGHER,
           "Model FLOPs a second, per device", counted=True),
    Metric("peak_tflops", "Peak", "TFLOP/s", RATE, NEITHER,
           "The peak that MFU was divided by. For a mix of dtypes it is their peaks' harmonic mean, by FLOPs"),
    Metric("tokens_per_s", "Tokens/s", "1/s", RATE, HIGHER,
           "Tokens of the whole job, padding included"),
    Metric("samples_per_s", "Samples/s", "1/s", RATE, HIGHER,
           "Samples of the whole job. Batches that are not text have only these"),
    Metric("step_time_s", "Step time", "s", PER_STEP, LOWER,
           "From the end of one step to the end of the next, without validation and checkpoint saves"),
    Metric("step_flops", "FLOPs a step", "FLOPs", PER_STEP, NEITHER,
           "Model FLOPs of the whole job", counted=True),
    Metric("step_tokens", "Tokens a step", "tokens", PER_STEP, NEITHER,
           "Tokens of the whole job, padding included"),
    Metric("step_real_tokens", "Real tokens a step", "tokens", PER_STEP, NEITHER,
           "The tokens that the attention mask keeps"),
    Metric("padding_fraction", "Padding", FRACTION, RATE, LOWER,
           "The share of tokens that the attention mask does not keep"),
    Metric("data_wait_fraction", "Data wait", FRACTION, RATE, LOWER,
           "The share of step time between batches: loading, transfer, loggers and other callbacks. On a GPU, "
           "only the part that the device really waited"),
    Metric("flops_incomplete", "Incomplete count", "flag", FLAG, LOWER,
           "1 if the FLOP count lacks something, which makes MFU a lower bound. Otherwise absent"),

    Metric("total_tokens", "Total tokens", "tokens", LATEST, NEITHER,
           "Since the start of training, across resumes"),
    Metric("total_samples", "Total samples", "samples", LATEST, NEITHER,
           "Since the start of training, across resumes"),
    Metric("total_flops", "Total FLOPs", "FLOPs", LATEST, NEITHER,
           "Since the start of training, across resumes. It ends if a step has no count", counted=True),
    Metric("goodput", "Goodput", FRACTION, LATEST, HIGHER,
           "The share of the wall time so far that was spent in steps"),
    Metric("validation_fraction", "Validation", FRACTION, LATEST, LOWER,
           "The share of the wall time so far that was spent in validation"),
    Metric("checkpoint_fraction", "Checkpoints", FRACTION, LATEST, LOWER,
           "The share of the wall time so far that was spent saving checkpoints"),
    Metric("startup_fraction", "Start-up", FRACTION, LATEST, LOWER,
           "The share of the wall time so far that passed before the first step"),
    Metric("other_fraction", "Other pauses", FRACTION, LATEST, LOWER,
           "The share of the wall time so far that was spent in any other pause"),
    Metric("time_left_s", "Time left", "s", LATEST, NEITHER,
           "To the end of the run, where its length is known"),

    Metric("straggler_spread", "Spread between ranks", FRACTION, READING, LOWER,
           "How long the first rank waits for the last, as a share of step time"),
    Metric("slowest_rank", "Slowest rank", "rank", LATEST, NEITHER,
           "The rank that came last"),

    Metric("peak_memory_gib", "Peak memory", "GiB", LATEST, LOWER,
           "The allocator's high-water mark since you last reset it. Accelerators only"),
    Metric("power_w", "Power", "W", LATEST, NEITHER,
           "Of an NVIDIA GPU"),
    Metric("sm_clock_mhz", "SM clock", "MHz", LATEST, NEITHER,
           "Of an NVIDIA GPU"),
    Metric("energy_kwh", "Energy", "kWh", LATEST, LOWER,
           "Of the job's NVIDIA GPUs, since this run began"),
    Metric("throttle_power_cap", "Power cap", "flag", LATEST, LOWER,
           "1 while the power cap lowers the GPU's clock, else 0"),
    Metric("throttle_thermal", "Thermal throttling", "flag", LATEST, LOWER,
           "1 while heat lowers the GPU's clock, else 0"),
    Metric("throttle_hardware", "Hardware slowdown", "flag", LATEST, LOWER,
           "1 while the hardware lowers the GPU's clock, else 0"),
    Metric("ofu", "OFU", FRACTION, READING, NEITHER,
           "How busy the tensor cores were, by the GPU's own counters. Compare it with HFU"),
    Metric("dram_active", "Memory bandwidth", FRACTION, READING, NEITHER,
           "The share of memory bandwidth in use, by the GPU's own counters"),
    Metric("flops_contradicted", "Contradicted count", "flag", FLAG, LOWER,
           "1 while the GPU's counters contradict the FLOP count. Otherwise absent"),
)
# fmt: on

METRICS = {metric.key: metric for metric in _TABLE}


def keys_of(*aggregates: Aggregate) -> tuple[str, ...]:
    return tuple(key for key, metric in METRICS.items() if metric.aggregate in aggregates)


# The rates that are work over time.
RATES = ("mfu", "mamfu", "hfu", "tflops", "tokens_per_s", "samples_per_s", "data_wait_fraction")
