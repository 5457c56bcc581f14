"""What the callbacks for Lightning and for the Hugging Face Trainer have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.options import Options, Parallelism, PerBatch, RunLog
from mfu_monitor.safety.interrupts import ignored, ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.summary import Summary
from mfu_monitor.torch_compat.distributed import rank_and_world_size
from mfu_monitor.torch_compat.patching import Patches

# All that fits a console.
HEADLINE = {"perf/mfu": "mfu", "perf/mamfu": "mamfu", "perf/tokens_per_s": "tokens/s"}


class Adapter:
    def __init__(
        self,
        *,
        flops_per_batch: PerBatch | None = None,
        tokens_per_batch: PerBatch | None = None,
        estimator: str = "auto",
        attention: str = "full",
        peak_tflops: float | None = None,
        mamf_tflops: float | None = None,
        log_every_n_steps: int = 1,
        run_log: RunLog = None,
        nvtx: bool = False,
        explain: bool = False,
        dashboard: bool | str = False,
        parallelism: Parallelism = None,
    ) -> None:
        """
        Args:
            flops_per_batch: Forward and backward FLOPs of one micro-batch of one replica: a number, or a function
                of the batch. By default the module's attribute of that name, or else they are counted.
            tokens_per_batch: Tokens in one micro-batch of one replica: a number, or a function of the batch.
            estimator: How FLOPs are counted: "auto", "operators", "formula", "thop" or "fvcore".
            attention: "full" counts every query-key pair, as PaLM does; "masked" only those that the mask keeps.
            peak_tflops: One device's theoretical dense peak, for whatever dtype the step runs in.
            mamf_tflops: One device's maximum achievable matmul rate, likewise.
            log_every_n_steps: Our own interval, whatever the Trainer's is. Values cover the whole interval.
            run_log: Path of the JSON Lines record, by default in the trainer's log folder. False for none.
            nvtx: Put each batch in an NVTX range, for Nsight.
            explain: Profile a few steady steps, and say where the step time goes and what to change.
            dashboard: Save a wandb workspace for the run's project. A string is the view's name.
            parallelism: A DeviceMesh or group sizes, such as {"context": 2}, for a layout that cannot be seen.
        """
        self._options = Options(
            flops_per_batch=flops_per_batch,
            tokens_per_batch=tokens_per_batch,
            estimator=estimator,
            attention=attention,
            peak_tflops=peak_tflops,
            mamf_tflops=mamf_tflops,
            log_every_n_steps=log_every_n_steps,
            run_log=run_log,
            nvtx=nvtx,
            explain=explain,
            dashboard=dashboard,
            parallelism=parallelism,
        )
        self._reset()

    def _reset(self) -> None:
        self._session = Session()
        self._patches = Patches()
        self._latest: dict[str, float] = {}
        self._started: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}  # a copy starts a run of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def summary(self) -> Summary:
        """The steady-state figures of the current or last training run."""
        return self._session.summary()

    def _poll(self) -> None:
        with self._session as meter:
            if meter:
                meter.poll()

    def _before_gap(self) -> None:
        with self._session as meter:
            if meter:
                meter.before_gap()

    def _skip_gap(self, cause: str) -> None:
        with self._session as meter:
            if meter:
                meter.skip_gap(cause)

    def _abandon_batch(self) -> None:
        with self._session as meter:
            if meter:
                meter.abandon_batch()

    def _print_summary(self) -> None:
        summary = self.summary()
        if summary.steps:
            # A closed pipe, or a console that lacks a character.
            with ignored(OSError, ValueError):
                print(summary, flush=True)


def caveat(metrics: Mapping[str, float]) -> str:
    """What a console must say beside the headline figures, if anything."""
    if "perf/flops_incomplete" in metrics:
        return "a lower bound"
    return "contradicted by the GPU" if "perf/flops_contradicted" in metrics else ""


def resumed_totals(read: Callable[[], Any], warn_once: WarnOnce) -> Totals:
    """`read` gives a checkpoint's state, or None."""
    totals = Totals()
    try:
        if (state := read()) is not None:
            totals.load(state, rank_and_world_size()[0])
        return totals
    except ours(KeyError, OSError, TypeError, ValueError) as error:
        warn_once("totals", f"the checkpoint's totals cannot be used, so they start at 0 ({describe(error)})")
        return Totals()
