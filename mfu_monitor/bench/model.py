"""Times a whole training step, and gives its phases, throughput, MFU and memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from mfu_monitor.bench.cases import Case, Row, add_note, require_precision
from mfu_monitor.bench.probes import PhaseTimer, add_conditions, peak_bytes
from mfu_monitor.core.ideal_time import IdealTime
from mfu_monitor.core.mfu import rates
from mfu_monitor.flops.count import Count, Part
from mfu_monitor.flops.one_step import count_flops
from mfu_monitor.hardware.benchmark import benchmark
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.torch_compat.allocations import memory_snapshot
from mfu_monitor.workloads.training import ModelSpec, Training

MODES = ("eager", "compiled")
_BUDGET_S = 0.5
_FIRST_STEPS = 2  # one compiles and creates the optimizer's state; the next is like all later ones


@dataclass(frozen=True, kw_only=True)
class ModelSweep:
    device: torch.device
    options: Options
    forward_only: bool = False
    repeats: int | None = None
    nvtx: bool = False
    snapshot: Path | None = None

    def cases(self, specs: Sequence[ModelSpec], settings: Sequence[Row]) -> list[Case]:
        """Each of `settings` has a precision, a mode, a batch size and a length."""
        grid = list(itertools.product(specs, settings))
        cases = []
        for number, (spec, setting) in enumerate(grid, 1):
            path = self.snapshot
            if path and len(grid) > 1:
                path = path.with_stem(f"{path.stem}-{number}")
            cases.append(Case({"model": spec.name} | setting, partial(self._measure, spec, path)))
        return cases

    def _measure(self, spec: ModelSpec, snapshot: Path | None, row: Row) -> None:
        device = self.device
        batch_size, seq_len = row["batch_size"], row["seq_len"]
        row |= {"forward_only": self.forward_only, "parameters": spec.parameters}
        require_precision(device, row["precision"])
        with ExitStack() as recording:  # it slows each allocation, so it ends before the timing starts
            if snapshot:
                recording.enter_context(memory_snapshot(snapshot))
                row["snapshot"] = str(snapshot)
            training = Training(
                spec,
                precision=row["precision"],
                device=device,
                compiled=row["mode"] == "compiled",
                forward_only=self.forward_only,
                max_seq_len=seq_len,
                must_fit=batch_size,
            )
            with training.context():
                count = self._count(training, batch_size, seq_len)
                batch = training.batch(batch_size, seq_len)
                for _ in range(_FIRST_STEPS):
                    training.step(batch)

        phases = PhaseTimer(device, nvtx=self.nvtx)
        with training.context():
            if (extra := peak_bytes(lambda: training.step(batch), device)) is not None:
                row["peak_memory_bytes"] = _held_bytes(training) + extra
            timing = benchmark(
                lambda: training.step(batch, phases),
                device=device,
                repeats=self.repeats,
                budget_s=_BUDGET_S,
                flush_cache=False,  # nothing flushes it between real steps
            )
        row |= phases.means(timing)
        row |= {"step_s": timing.mean, "step_std_s": timing.std, "runs": len(timing.samples)}
        row["tokens_per_s"] = batch_size * seq_len / timing.mean
        add_conditions(row, timing)
        self._add_utilisation(row, count, timing.mean)

    def _count(self, training: Training, batch_size: int, seq_len: int) -> Count:
        """Counts one sequence and multiplies: counting runs eagerly, where a batch that fits when compiled may not."""
        counted = count_flops(
            training.model,
            training.batch(1, seq_len),
            step=partial(training.loss, eager=True),
            backward=not self.forward_only,
            estimator="operators",
            attention=self.options.attention,
        )
        parts = {
            Part(counted.attention, recomputed=False, precision=precision): float(flops * batch_size)
            for precision, flops in counted.by_dtype.items()
        }
        return Count(parts, counted.source, counted.missing)

    def _add_utilisation(self, row: Row, count: Count, seconds: float) -> None:
        warn_once = WarnOnce(quiet=True)
        ideal_time = IdealTime(self.device, self.options, warn_once)
        work = replace(ideal_time.work_of(count), seconds=seconds)
        figures = rates(work)
        row |= {"attention": self.options.attention, "step_flops": round(work.flops)}
        row |= {name: figures.get(f"perf/{name}") for name in ("tflops", "mfu", "mamfu")}
        peaks = ideal_time.used.values()
        for name, ideal_s, sources in (
            ("peak", work.peak_s, [peak.theoretical_source for peak in peaks]),
            ("mamf", work.mamf_s, [peak.mamf_source for peak in peaks]),
        ):
            row[f"{name}_source"] = "; ".join(dict.fromkeys(sources))
            if math.isnan(ideal_s):
                add_note(row, f"{row[f'{name}_source']}: pass --{name}-tflops")
            elif ideal_s:
                row[f"{name}_tflops"] = work.flops / ideal_s / 1e12
        add_note(row, *(f"not counted: {gap}" for gap in count.missing))


def _held_bytes(training: Training) -> int:
    """Adds up what stays between steps: weights, buffers and the optimizer's state."""
    state = [value for values in training.optimizer.state.values() for value in values.values()]
    return sum(t.nbytes for t in (*training.model.parameters(), *training.model.buffers(), *state))
