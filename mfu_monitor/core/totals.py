"""A run's tokens, samples and FLOPs since its start, and their state in a checkpoint (docs/formats.md)."""

from __future__ import annotations

from collections.abc import Mapping
from math import isnan, nan
from typing import Any

from mfu_monitor.safety.warn_once import warn
from mfu_monitor.schema.records import StepRecord


class Totals:
    VERSION = 1

    def __init__(self) -> None:
        self.tokens = self.samples = self.flops = 0.0
        self.steps = 0

    def load(self, state: Mapping[str, Any], rank: int) -> None:
        if state == {"version": self.VERSION}:
            self.forget()
            if rank == 0:
                warn("the totals are left out: the state is not rank 0's, which alone has them.")
            return
        if not isinstance(state, Mapping) or not {"version", "tokens", "samples", "flops"} <= state.keys():
            raise ValueError(f"this is not a monitor's state: {state!r:.100}")
        if state["version"] != self.VERSION:
            raise ValueError(f"the state's format version, {state['version']}, needs a newer mfu-monitor")
        values = (state[key] for key in ("tokens", "samples", "flops"))
        self.tokens, self.samples, self.flops = (nan if value is None else float(value) for value in values)
        self.steps = int(state.get("steps", 0))

    def add(self, record: StepRecord) -> None:
        work = record.work
        if not record.whole_job:
            self.forget()
        # A batch without tokens has none, but a batch without a FLOP count leaves the total unknown.
        tokens = 0 if isnan(work.tokens) else work.tokens
        samples = 0 if isnan(work.samples) else work.samples
        # No call between these, at which a signal handler could save half of a step.
        self.steps += 1
        self.tokens += tokens
        self.samples += samples
        self.flops += work.flops

    def forget(self) -> None:
        self.tokens = self.samples = self.flops = nan

    def put_into(self, metrics: dict[str, float]) -> None:
        if self.tokens > 0:
            metrics["perf/total_tokens"] = self.tokens
        if self.samples > 0:
            metrics["perf/total_samples"] = self.samples
        if self.flops > 0:
            metrics["perf/total_flops"] = self.flops

    def state(self, rank: int) -> dict[str, float | None]:
        if rank:  # no key of rank 0's, since torch.distributed.checkpoint keeps any one rank's value for each
            return {"version": self.VERSION}
        values = {"tokens": self.tokens, "samples": self.samples, "flops": self.flops}
        return {
            "version": self.VERSION,
            "steps": self.steps,
            **{key: None if isnan(value) else value for key, value in values.items()},
        }
