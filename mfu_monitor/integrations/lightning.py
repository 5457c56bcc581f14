"""`MFUCallback`: tells the meter where Lightning's batches and steps begin and end."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from mfu_monitor.batches import UNSEEN
from mfu_monitor.distributed.groups import Parallelism
from mfu_monitor.flops.registry import precision_of
from mfu_monitor.integrations import lightning_internals as internals
from mfu_monitor.meter import Meter
from mfu_monitor.notices import Notices, describe
from mfu_monitor.options import Options, PerBatch, RunLog
from mfu_monitor.records import CHECKPOINT, VALIDATION, Totals
from mfu_monitor.reporting.publisher import Sink
from mfu_monitor.reporting.run_log import FILE_NAME
from mfu_monitor.session import Session
from mfu_monitor.summary import Summary
from mfu_monitor.timing.clock import now

CHECKPOINT_KEY = "mfu_monitor"
_IN_PROGRESS_BAR = {"perf/mfu": "mfu", "perf/mamfu": "mamfu", "perf/tokens_per_s": "tokens/s"}


class MFUCallback(internals.EitherCallback):
    """Logs tokens/s, MFU and MAMFU for every optimizer step, and prints a summary at the end.

    Args:
        flops_per_batch: Forward and backward FLOPs of one micro-batch on one device: a number, or a function
            of the batch. By default the module's attribute of that name, or else they are counted.
        tokens_per_batch: Tokens in one micro-batch on one device: a number, or a function of the batch.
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
        internals.accept_pytorch_lightning()
        self._session = Session()
        self._totals: Any = None  # as a checkpoint holds them
        self._latest: dict[str, float] = {}
        self._fetches_itself = False
        self._started: float | None = None
        self._undo: list[Callable[[], None]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"_options": self._options}  # a spawned process starts a run of its own

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def summary(self) -> Summary:
        """The steady-state figures of the current or last `fit`."""
        return self._session.summary()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._started = now()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._session = Session()
        self._session.open(lambda notices: self._build(trainer, pl_module, notices))

    def _build(self, trainer: Any, module: Any, notices: Notices) -> Meter:
        device = trainer.strategy.root_device
        self._fetches_itself = internals.fetches_itself(module)
        if self._fetches_itself and self._options.tokens_per_batch is None:
            message = "a training_step that takes dataloader_iter fetches its own batches, so tokens are not counted."
            notices.once("batch", f"{message} Pass tokens_per_batch= a number.")
        # Checkpoints are written after every hook of ours, and some call no hook at all.
        self._undo = [
            internals.after_each_call(trainer, "save_checkpoint", lambda: self._skip_gap(CHECKPOINT)),
            internals.after_each_call(
                trainer.strategy, "remove_checkpoint", lambda: self._skip_gap(CHECKPOINT)
            ),
        ]
        sinks: dict[str, Sink] = {"the progress bar": lambda metrics, _: self._show(trainer, metrics)}
        for index, logger in enumerate(trainer.loggers):
            sinks[f"logger {index} ({type(logger).__name__})"] = _sink(logger)
        return Meter(
            module,
            device,
            self._options,
            notices,
            sinks=sinks,
            run_log=self._run_log(trainer, notices) if trainer.is_global_zero else None,
            totals=self._starting_totals(trainer, notices),
            wrapper=trainer.strategy.model,
            total_steps=_total_steps(trainer, module),
            started=self._started,
            precision=_precision(trainer.precision, device),
        )

    def _run_log(self, trainer: Any, notices: Notices) -> Path | None:
        if self._options.run_log not in (None, True):
            return self._options.run_log_path(None)
        # `trainer.log_dir` would do, but it is a broadcast.
        logger = trainer.logger
        folder = (
            getattr(logger, "log_dir", None) or getattr(logger, "save_dir", None) or trainer.default_root_dir
        )
        if "://" in str(folder).removeprefix("file://"):
            notices.once(
                "run log", f"no run log is written to the remote folder {folder}. Pass run_log= a local path."
            )
            return None
        return Path(str(folder).removeprefix("file://")) / FILE_NAME

    def _starting_totals(self, trainer: Any, notices: Notices) -> Totals:
        try:
            if trainer.global_step and self._totals is not None:
                return Totals(self._totals)
        except (KeyError, TypeError, ValueError) as error:
            notices.once(
                "totals", f"the checkpoint's totals cannot be used, so they start at 0 ({describe(error)})"
            )
        return Totals()

    def _show(self, trainer: Any, metrics: dict[str, float]) -> None:
        self._latest = metrics
        bar, _ = internals.live_metrics(trainer)
        for key, label in _IN_PROGRESS_BAR.items():
            if key in metrics:
                bar[label] = metrics[key]

    def _share_with_callbacks(self, trainer: Any) -> None:
        _, values = internals.live_metrics(trainer)
        values.update(
            {key: torch.tensor(v, dtype=torch.float64, device="cpu") for key, v in self._latest.items()}
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        with self._session as meter:
            if meter and internals.is_training(trainer):
                meter.start_batch(UNSEEN if self._fetches_itself else batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        with self._session as meter:
            if meter:
                meter.end_batch()
                if not internals.is_accumulating(trainer):
                    meter.end_step(internals.logger_step(trainer))

    def _skip_gap(self, cause: str) -> None:
        with self._session as meter:
            if meter:
                meter.skip_gap(cause)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        with self._session as meter:
            if meter:
                meter.poll()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._skip_gap(VALIDATION)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        with self._session as meter:
            if meter:
                meter.abandon_batch()  # one that the module's own hook skipped

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not `state_dict`, which would make Lightning warn when the checkpoint is loaded without us.
        self._keep_totals()
        if self._totals is not None:
            checkpoint[CHECKPOINT_KEY] = self._totals

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._totals = checkpoint.get(CHECKPOINT_KEY)

    def _keep_totals(self) -> None:
        with self._session as meter:
            if meter:
                self._totals = meter.totals().state()

    def _finish(self, trainer: Any) -> None:
        try:
            with self._session as meter:
                if meter:
                    meter.abandon_batch()
            self._keep_totals()
            self._session.close()
            with self._session:
                self._share_with_callbacks(trainer)
        finally:
            while self._undo:
                self._undo.pop()()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._print_summary(trainer)  # only now has the progress bar let go of the terminal

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        running = self._session.meter is not None
        self._finish(trainer)
        if running:
            self._print_summary(trainer)

    def _print_summary(self, trainer: Any) -> None:
        summary = self.summary()
        if trainer.is_global_zero and summary.steps:
            with contextlib.suppress(
                OSError, ValueError
            ):  # a closed pipe, or a console that lacks a character
                print(summary, flush=True)


def _sink(logger: Any) -> Sink:
    # Straight to the logger: `self.log` would put each value on the device, which waits for it.
    return lambda metrics, step: logger.log_metrics(metrics, step=step)


def _total_steps(trainer: Any, module: Any) -> int | None:
    """On the loggers' axis. None where the end is not known."""
    if any(type(callback).__name__ == "Timer" for callback in trainer.callbacks):
        return None
    if trainer.max_steps != -1 and not module.automatic_optimization and len(trainer.optimizers) > 1:
        return None  # max_steps then counts each optimizer's steps
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < math.inf else None


def _precision(setting: str, device: torch.device) -> str | None:
    if setting.startswith("32"):
        return precision_of("aten::mm", torch.empty(0, dtype=torch.float32, device=device))
    return {"bf16": "bf16", "16": "fp16", "64": "fp64"}.get(setting.partition("-")[0])
