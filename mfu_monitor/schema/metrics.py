"""The one table of logged keys. The sinks, the report, the wandb dashboard and the docs' table follow it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from mfu_monitor.text import duration, number, percent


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
    summarised_as: str = ""  # its field in `Summary`, where that is not its name
    compared: bool = False  # whether the report's comparison of runs has a column for it
    chart: str = ""  # the title of its chart in the report, if it has one
    section: str = ""  # the section of the wandb dashboard that draws it, if any
    panel: str = ""  # its panel's title there, where that is not its label. Equal titles share a panel

    @property
    def key(self) -> str:
        return f"perf/{self.name}"

    @property
    def summary_field(self) -> str:
        return self.summarised_as or self.name

    @property
    def is_loss(self) -> bool:
        """Whether it is a share that is wasted, and so at best 0."""
        return self.unit == FRACTION and self.better is LOWER

    @property
    def suffix(self) -> str:
        """What follows a number, where the label does not tell the unit."""
        return f" {self.unit}" if self.unit in ("s", "GiB", "GB/s", "W", "MHz", "kWh") else ""

    def text(self, value: float) -> str:
        if self.unit == FRACTION:
            return f"{value:.1%}" if self.is_loss else percent(value)
        if self.unit == "s":
            return duration(value)
        digits = f"{value:.3g}" if self.unit == "GiB" and value < 1000 else number(value)
        return digits + self.suffix


JOULES_PER_KWH = 3.6e6
FRACTION = "fraction"  # 1 is 100%

RATE, PER_STEP, READING = Aggregate.RATE, Aggregate.PER_STEP, Aggregate.READING
LATEST, FLAG = Aggregate.LATEST, Aggregate.FLAG
HIGHER, LOWER, NEITHER = Better.HIGHER, Better.LOWER, Better.NEITHER

UTILISATION, THROUGHPUT, STEP_TIME = "Utilisation", "Throughput", "Step time"
GENERATION, DEVICE, STRAGGLERS = "Generation", "Device", "Stragglers"
# The GPU's counters have no panel of their own, which would be empty on most devices.
_COUNTERS = "HFU, and any readings of the GPU's counters"
# Nor has the time between batches, which is told from the wait only where a loader can be seen.
_GAPS = "Share spent waiting for data, or between batches"
_SHARES = "Share spent generating, and any MBU and training MFU"
_LATENCY = "Time to first token, and per token (s)"

# Charts, panels and columns come in this order.
# fmt: off
_TABLE = (
    Metric("mfu", "MFU", FRACTION, RATE, HIGHER,
           "Ideal time at the theoretical peak, over step time", counted=True,
           compared=True, chart="MFU", section=UTILISATION),
    Metric("mamfu", "MAMFU", FRACTION, RATE, HIGHER,
           "Ideal time at the measured matmul peak, over step time", counted=True,
           compared=True, chart="MAMFU", section=UTILISATION),
    Metric("hfu", "HFU", FRACTION, RATE, NEITHER,
           "MFU with the recomputation of activation checkpointing added", counted=True,
           chart="HFU", section=UTILISATION, panel=_COUNTERS),
    Metric("ofu", "OFU", FRACTION, READING, NEITHER,
           "How busy the tensor cores were, by the GPU's own counters. Compare it with HFU",
           compared=True, chart="OFU", section=UTILISATION, panel=_COUNTERS),
    Metric("tokens_per_s", "Tokens/s", "1/s", RATE, HIGHER,
           "Tokens of the whole job, padding included",
           compared=True, chart="Tokens per second", section=THROUGHPUT),
    Metric("samples_per_s", "Samples/s", "1/s", RATE, HIGHER,
           "Samples of the whole job. Batches that are not text have only these",
           compared=True, chart="Samples per second", section=THROUGHPUT),
    Metric("tflops", "TFLOP/s", "TFLOP/s", RATE, HIGHER,
           "Model FLOPs a second, per device", counted=True,
           compared=True, chart="TFLOP/s per device", section=THROUGHPUT, panel="TFLOP/s per device"),
    Metric("peak_tflops", "Peak", "TFLOP/s", RATE, NEITHER,
           "The peak that MFU was divided by. For a mix of dtypes it is their peaks' harmonic mean, by FLOPs"),
    Metric("step_time_s", "Step time", "s", PER_STEP, LOWER,
           "From the end of one step to the end of the next, without validation and checkpoint saves",
           summarised_as="step_time_median_s", compared=True, chart="Step time", section=STEP_TIME),
    Metric("step_flops", "FLOPs a step", "FLOPs", PER_STEP, NEITHER,
           "Model FLOPs of the whole job", counted=True),
    Metric("step_tokens", "Tokens a step", "tokens", PER_STEP, NEITHER,
           "Tokens of the whole job, padding included"),
    Metric("step_real_tokens", "Real tokens a step", "tokens", PER_STEP, NEITHER,
           "The tokens that the attention mask keeps"),
    Metric("padding_fraction", "Padding", FRACTION, RATE, LOWER,
           "The share of tokens that the attention mask does not keep"),
    Metric("data_wait_fraction", "Data wait", FRACTION, RATE, LOWER,
           "The share of step time spent waiting for the next batch. Where no loader can be seen, all time between "
           "batches. On a GPU, only the part that the device really waited",
           compared=True, chart="Data wait, of step time", section=STEP_TIME, panel=_GAPS),
    Metric("between_batches_fraction", "Between batches", FRACTION, RATE, LOWER,
           "The share of step time between batches that is no wait for data: an EMA update, loggers, callbacks",
           compared=True, chart="Other work between batches, of step time", section=STEP_TIME, panel=_GAPS),
    Metric("flops_estimated", "Estimated count", "flag", FLAG, LOWER,
           "1 if the FLOP count was neither seen nor derived exactly. Otherwise absent"),
    Metric("flops_incomplete", "Incomplete count", "flag", FLAG, LOWER,
           "1 if the FLOP count lacks something, which makes MFU a lower bound. Otherwise absent"),

    Metric("generation_fraction", "Generation", FRACTION, RATE, NEITHER,
           "The share of step time spent generating. Like the next keys, it is only in steps that generate",
           compared=True, chart="Generation, of step time", section=GENERATION, panel=_SHARES),
    Metric("training_mfu", "Training MFU", FRACTION, RATE, HIGHER,
           "MFU of the FLOPs and the time outside generation", counted=True,
           compared=True, chart="MFU outside generation", section=GENERATION, panel=_SHARES),
    Metric("mbu", "MBU", FRACTION, RATE, HIGHER,
           "While decoding: bytes of weights and cache moved a second, over the peak memory bandwidth",
           compared=True, chart="MBU while decoding", section=GENERATION, panel=_SHARES),
    Metric("decode_gb_per_s", "Decoding bandwidth", "GB/s", RATE, HIGHER,
           "Those bytes a second, per device",
           chart="Decoding bandwidth, per device", section=GENERATION),
    Metric("generated_tokens_per_s", "Generated tokens/s", "1/s", RATE, HIGHER,
           "Generated tokens of the whole job, over the time spent generating",
           compared=True, chart="Generated tokens per second", section=GENERATION),
    Metric("step_generated_tokens", "Generated tokens a step", "tokens", PER_STEP, NEITHER,
           "Of the whole job. A sequence that has ended counts until its batch has"),
    Metric("time_to_first_token_s", "Time to first token", "s", RATE, LOWER,
           "From the start of a generation to its first token",
           compared=True, chart="Time to first token", section=GENERATION, panel=_LATENCY),
    Metric("time_per_token_s", "Time per token", "s", RATE, LOWER,
           "From each token of a sequence to its next",
           compared=True, chart="Time per token", section=GENERATION, panel=_LATENCY),

    Metric("total_tokens", "Total tokens", "tokens", LATEST, NEITHER,
           "Since the start of training, across resumes"),
    Metric("total_samples", "Total samples", "samples", LATEST, NEITHER,
           "Since the start of training, across resumes"),
    Metric("total_flops", "Total FLOPs", "FLOPs", LATEST, NEITHER,
           "Since the start of training, across resumes. It ends if a step has no count", counted=True),
    Metric("goodput", "Goodput", FRACTION, LATEST, HIGHER,
           "The share of the wall time so far that was spent in steps",
           section=STEP_TIME),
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

    Metric("dram_active", "Memory bandwidth", FRACTION, READING, NEITHER,
           "The share of memory bandwidth in use, by the GPU's own counters",
           compared=True, chart="Memory bandwidth in use", section=UTILISATION, panel=_COUNTERS),
    Metric("peak_memory_gib", "Peak memory", "GiB", LATEST, LOWER,
           "The allocator's high-water mark since you last reset it. Accelerators only",
           compared=True, chart="Peak memory", section=DEVICE),
    Metric("power_w", "Power", "W", LATEST, NEITHER,
           "Of an NVIDIA GPU",
           chart="Power", section=DEVICE),
    Metric("sm_clock_mhz", "SM clock", "MHz", LATEST, NEITHER,
           "Of an NVIDIA GPU",
           chart="SM clock", section=DEVICE),
    Metric("energy_kwh", "Energy", "kWh", LATEST, LOWER,
           "Of the job's NVIDIA GPUs, since this run began"),
    Metric("throttle_power_cap", "Power cap", "flag", LATEST, LOWER,
           "1 while the power cap lowers the GPU's clock, else 0",
           section=DEVICE, panel="Throttling"),
    Metric("throttle_thermal", "Thermal throttling", "flag", LATEST, LOWER,
           "1 while heat lowers the GPU's clock, else 0",
           section=DEVICE, panel="Throttling"),
    Metric("throttle_hardware", "Hardware slowdown", "flag", LATEST, LOWER,
           "1 while the hardware lowers the GPU's clock, else 0",
           section=DEVICE, panel="Throttling"),
    Metric("flops_contradicted", "Contradicted count", "flag", FLAG, LOWER,
           "1 while the GPU's counters contradict the FLOP count. Otherwise absent",
           section=UTILISATION, panel=_COUNTERS),

    Metric("straggler_spread", "Spread between ranks", FRACTION, READING, LOWER,
           "How long the first rank waits for the last, as a share of step time",
           chart="Spread between ranks, of step time", section=STRAGGLERS),
    Metric("slowest_rank", "Slowest rank", "rank", LATEST, NEITHER,
           "The rank that came last",
           section=STRAGGLERS),
)
# fmt: on

METRICS = {metric.key: metric for metric in _TABLE}
BY_NAME = {metric.name: metric for metric in _TABLE}


def keys_of(*aggregates: Aggregate) -> tuple[str, ...]:
    return tuple(key for key, metric in METRICS.items() if metric.aggregate in aggregates)
