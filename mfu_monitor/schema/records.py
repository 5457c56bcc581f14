"""What a step did and how long it took, and the other records of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import nan
from operator import add
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple

# The kinds of step. Only steady ones are in the summary. One whose every batch raised an error is never logged.
STEADY, WARM_UP, WATCHED, COMPILE, PROFILED = "steady", "warm-up", "watched", "compile", "profiled"
FAILED = "failed"

# The causes of time that belongs to no step.
VALIDATION, CHECKPOINT, STARTUP, OTHER = "validation", "checkpoint", "startup", "other"
CAUSES = (VALIDATION, CHECKPOINT, STARTUP, OTHER)

# The stages that a summary can be of, with VALIDATION. A loop of your own that trains nothing is inference.
TRAINING, INFERENCE, TEST, PREDICTION = "training", "inference", "test", "prediction"

# The parts of a step in which an operator can run.
FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER = "forward", "backward", "recompute", "optimizer"

# In a summary's `missing`. It leaves the training part's MFU exact.
UNSEEN_GENERATION = "generation that was not seen, as in another process or in compiled code"

# What the GPU's own counters say of the FLOP count.
CONFIRMED, TOO_HIGH, TOO_LOW = "confirmed", "count too high", "count too low"

# The families of model. Published runs are all of the first: a dense transformer with causal attention.
DECODER, ENCODER, EXPERTS = "decoder", "encoder", "experts"
CONVOLUTIONAL, RECURRENT = "convolutional", "recurrent"

# Limits that are checked when a stored record is read. No run gives a figure beyond them, and no sum or product of
# two figures within them overflows.
LARGEST = 1e40
Amount = Annotated[float, Meta(ge=0, le=LARGEST)]
Share = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]  # a remainder can be rounded to below 0

Outside = tuple[tuple[str, float], ...]  # pairs of a cause and its seconds


class Work(Struct, frozen=True, gc=False):
    """Everything that adds up over batches, steps and ranks. NaN is "not known", and stays so in a sum."""

    flops: float = nan
    peak_s: float = nan  # the ideal time of the model FLOPs at the theoretical peak
    mamf_s: float = nan  # and at MAMF
    hardware_s: float = nan  # the ideal time of model FLOPs and recomputation at the theoretical peak
    other_peak_s: float = nan  # `peak_s` under the other attention convention
    other_flops: float = nan
    incomplete: float = 0.0  # batches whose count lacks something
    estimated_flops: float = 0.0  # those of `flops` that were neither seen nor derived exactly
    samples: float = nan
    tokens: float = nan
    real_tokens: float = nan  # without padding
    seconds: float = 0.0
    wait_s: float = 0.0  # the part of `seconds` spent waiting for data
    between_s: float = 0.0  # and on all else between batches, where the loader can be seen
    # Generation. Its FLOPs and seconds are a part of those above, and its tokens are not.
    generation_s: float = 0.0
    generation_flops: float = 0.0
    generation_peak_s: float = 0.0
    generated_tokens: float = 0.0
    prompts: float = 0.0  # batches of prompts that were continued
    first_token_s: float = 0.0  # from each of those to its first token
    later_tokens: float = 0.0  # for one sequence of each, the tokens after the first
    decode_s: float = 0.0  # in which those were decoded
    decode_bytes: float = 0.0  # of weights and cache that one device moved for them
    decode_peak_s: float = 0.0  # the time that those bytes take at the peak bandwidth

    def plus(self, other: Work) -> Work:
        return Work(*map(add, astuple(self), astuple(other)))


class Straggler(Struct, frozen=True):
    seconds: float  # from the first rank's arrival to the last one's
    rank: int  # which came last


class Position(Struct, frozen=True):
    """How far a rank had come when a batch began. It keeps the ranks' steps in line after an error."""

    collectives: int = 0
    batches: int = 0
    errors: int = 0  # this batch's included


class StepRecord(Struct, gc=False):
    """A finished step: first one rank's, which observers add to, and then the whole job's."""

    step: int
    kind: str
    work: Work
    devices: int = 1  # whose work is summed in `work`; its times are one device's
    whole_job: bool = True  # False if other ranks' work is missing
    outside: Outside = ()  # since the step before
    energy_j: float = nan  # since the run began
    arrivals: tuple[float, ...] = ()  # one rank's seconds to each point of distributed/stragglers.py
    position: Position = Position()  # one rank's, at its last batch
    straggler: Straggler | None = None
    gauges: dict[str, float] = {}  # rank 0's, such as power, which are logged as they are


class Row(Struct, gc=False):
    """What a sink logs: the `perf/` keys of one step, or of the `steps` steps that end with it."""

    step: int
    metrics: dict[str, float]
    kind: str = STEADY
    steps: int = 1
    # What the rates were made from, so that rows can be joined. See `StepRecord`.
    work: Work = Work()
    devices: int = 1
    whole_job: bool = True


@dataclass(frozen=True, kw_only=True)
class DevicePeak:
    """Dense TFLOP/s in one dtype. Where a figure is None, its source says why."""

    device: str = ""
    dtype: str = ""
    theoretical_tflops: Amount | None = None
    theoretical_source: str = ""
    mamf_tflops: Amount | None = None
    mamf_source: str = ""
    # Only `device_peak` fills these in. A run has one memory bandwidth for all dtypes, which is in its summary.
    peak_gb_per_s: Amount | None = field(default=None, compare=False)
    peak_gb_per_s_source: str = field(default="", compare=False)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What a run computes, as of its first step."""

    model: str = ""  # the name of its class
    family: str = ""  # "decoder", "encoder", "experts", "convolutional" or "recurrent", where that is clear
    parameters: Amount = 0  # as they are stored: packed or flattened weights count as fewer
    trained_parameters: Amount = 0
    fingerprint: str = ""  # of the weights' shapes, and of which are trained
    weights_dtype: str = ""  # of most of them
    device_type: str = ""
    batch: str = ""  # the shapes of the first, such as "input_ids 8x1024, labels 8x1024"
    batches_per_step: int = 1


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The code that ran."""

    command: str = ""  # with *** for what may be a secret
    git_commit: str = ""
    git_dirty: bool = False  # whether tracked files differed from that commit


@dataclass(frozen=True, kw_only=True)
class Header:
    """What is known of a run as its first step ends."""

    stage: str = TRAINING
    started: str = ""  # in UTC
    environment: dict[str, str] = field(default_factory=dict)
    device: str = ""
    world_size: int = 1
    layout: str = ""
    attention: str = "full"
    estimator: str = "auto"
    flops_source: str | None = None
    batch_flops_by_dtype: dict[str, float] = field(default_factory=dict)
    peaks: tuple[DevicePeak, ...] = ()
    workload: Workload | None = None
    origin: Origin = Origin()


@dataclass(frozen=True, kw_only=True)
class RunWarning:
    message: str
    time: float = 0.0  # Unix seconds


@dataclass(frozen=True, kw_only=True)
class Drop:
    """The figures of the warning that throughput has dropped."""

    since: int  # the step
    lost: Amount  # the share of the throughput
