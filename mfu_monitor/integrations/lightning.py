"""`MFUCallback`: tells the meter where Lightning's batches and steps begin and end."""

from __future__ import annotations

import math
import multiprocessing
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mfu_monitor.batches import UNSEEN
from mfu_monitor.core.evaluation import Evaluation
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import Session
from mfu_monitor.core.totals import Totals
from mfu_monitor.flops.formulas.registry import fp32_matmul_precision
from mfu_monitor.integrations import lightning_internals as internals
from mfu_monitor.integrations.adapter import HEADLINE, Adapter, caveat, resumed_totals
from mfu_monitor.integrations.spawn_result import SpawnResult
from mfu_monitor.monitor import build_evaluation_meter, build_meter
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import CHECKPOINT, PREDICTION, TEST, VALIDATION
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.sinks.buffered import LogFunction
from mfu_monitor.sinks.wandb.sink import WandbTarget
from mfu_monitor.timing.clock import now
from mfu_monitor.torch_compat import deepspeed

CHECKPOINT_KEY = "mfu_monitor"
_STEP_METHODS = {VALIDATION: "validation_step", TEST: "test_step", PREDICTION: "predict_step"}


class MFUCallback(Adapter, internals.EitherCallback):
    """Logs tokens/s, MFU and MAMFU for every optimizer step, and prints a summary at the end."""

    def _reset(self) -> None:
        super()._reset()
        internals.accept_pytorch_lightning()
        self._totals: Any = None  # as a checkpoint holds them
        self._running: Totals | None = None  # during a fit
        self._log_path: Path | None = None
        self._fetches_itself = False
        self._evaluation_fetches_itself = False
        self._unreported: Evaluation | None = None
        self._engine: Any = None  # DeepSpeed's
        self._step = 0  # the loggers' step when the last batch began
        self._spawn_result = SpawnResult()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "address": self._spawn_result.address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_options": state["_options"]})
        self._spawn_result = SpawnResult(reply_to=state.get("address"))

    def _collect(self) -> None:
        for summary in self._spawn_result.take():
            if summary.validation:
                self._remember(VALIDATION, Session(final=summary.validation))
            self._remember(summary.stage, Session(final=summary))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._started = now()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_training()
        self._session.open(lambda warn_once: self._build(trainer, pl_module, warn_once))

    def _build(self, trainer: Any, module: Any, warn_once: WarnOnce) -> Meter:
        device = trainer.strategy.root_device
        self._engine = deepspeed.as_engine(trainer.strategy.model)
        self._fetches_itself = internals.fetches_itself(module)
        # Checkpoints are written after every hook of ours, and some call no hook at all.
        self._patches.after(trainer, "save_checkpoint", lambda: self._tell(Meter.skip_gap, CHECKPOINT))
        self._patches.after(
            trainer.strategy, "remove_checkpoint", lambda: self._tell(Meter.skip_gap, CHECKPOINT)
        )
        if multiprocessing.parent_process():  # under ddp_spawn, only the parent's callbacks hear of an error
            self._patches.on_error(trainer.fit_loop, "advance", lambda: self._abort(trainer))
        saved = self._totals if trainer.global_step else None
        self._log_path = self._run_log(trainer, saved, warn_once) if trainer.is_global_zero else None
        totals = resumed_totals(lambda: saved, warn_once)
        meter = build_meter(
            module,
            device,
            self._options,
            warn_once,
            loggers=_loggers(trainer),
            console=partial(self._show, trainer),
            wandb=_wandb_target(trainer),
            run_log=self._log_path,
            totals=totals,
            wrapper=trainer.strategy.model,
            total_steps=_total_steps(trainer, module),
            started=self._started,
            known_peaks=self._known_peaks,
            validation=self._inner[VALIDATION],
            precision=_precision(trainer.precision, device),
        )
        if not self._fetches_itself:
            internals.time_training_fetches(trainer, self._patches, meter.fetched)
        self._running = totals
        return meter

    def _run_log(self, trainer: Any, saved: Any, warn_once: WarnOnce) -> Path | None:
        if self._options.run_log not in (None, True):
            return self._options.run_log_path(None)
        # `trainer.log_dir` would do, but it is a broadcast.
        logger = trainer.logger
        folder = (
            getattr(logger, "log_dir", None) or getattr(logger, "save_dir", None) or trainer.default_root_dir
        )
        if "://" in str(folder).removeprefix("file://"):
            warn_once(
                "run log", f"no run log is written to the remote folder {folder}. Pass run_log= a local path."
            )
            return None
        path = Path(str(folder).removeprefix("file://")) / FILE_NAME
        return _earlier_log(saved, path) or path

    def _show(self, trainer: Any, metrics: dict[str, float], step: int) -> None:
        self._latest = metrics
        bar, _ = internals.live_metrics(trainer)
        for key, label in HEADLINE.items():
            if key in metrics:
                bar[label] = metrics[key]
        if note := caveat(metrics):
            bar["mfu_note"] = note
        else:
            bar.pop("mfu_note", None)

    def _share_with_callbacks(self, trainer: Any) -> None:
        _, values = internals.live_metrics(trainer)
        values.update(
            {key: torch.tensor(v, dtype=torch.float64, device="cpu") for key, v in self._latest.items()}
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        try:
            meter = self._session.meter
            if meter and (step := internals.training_step_number(trainer)) is not None:
                if meter.batch:
                    self._end_failed_step(trainer, meter)
                self._step = step
                meter.start_batch(UNSEEN if self._fetches_itself else batch)
        except ours() as error:
            self._session.fail(error)

    def _end_failed_step(self, trainer: Any, meter: Meter) -> None:
        """No hook ends a batch whose error was caught around Lightning's loop, but the loggers move on."""
        if meter.batch and internals.logger_step(trainer) != self._step:
            meter.fail_batch()
            meter.end_step(self._step)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        try:
            if meter := self._session.meter:
                updated = not internals.is_accumulating(trainer, self._engine)
                meter.end_batch(updated)
                if updated:
                    meter.end_step(self._step)
        except ours() as error:
            self._session.fail(error)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        with self._session as meter:
            if meter:
                self._end_failed_step(trainer, meter)
                meter.abandon_batch()  # one that the module's own hook skipped

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not `state_dict`, which would make Lightning warn when the checkpoint is loaded without us.
        self._keep_totals(trainer)
        if self._totals is not None:
            checkpoint[CHECKPOINT_KEY] = self._totals

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":  # the other stages load the weights, and leave the step count as it is
            self._totals = checkpoint.get(CHECKPOINT_KEY)

    def _keep_totals(self, trainer: Any) -> None:
        totals = self._running
        with self._session as meter:
            if meter:
                totals = meter.totals()
        if totals:
            self._totals = totals.state(trainer.global_rank)
            if self._log_path:
                self._totals["run_log"] = os.path.abspath(self._log_path)

    def _finish(self, trainer: Any) -> None:
        try:
            self._tell(Meter.abandon_batch)
            self._keep_totals(trainer)
            self._close_training()
            with self._session:
                self._share_with_callbacks(trainer)
        finally:
            self._running = self._engine = None
            self._patches.remove()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._report(trainer, self._session)  # only now has the progress bar let go of the terminal

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._abort(trainer)

    def _abort(self, trainer: Any) -> None:
        running = self._session if self._session.meter else self._end_evaluation()
        self._finish(trainer)
        if running:
            self._report(trainer, running)

    def _report(self, trainer: Any, run: Session) -> None:
        if trainer.is_global_zero:
            summary = run.summary()
            self._print(summary)
            self._spawn_result.send(summary)

    # Validation, tests and prediction, inside `fit` or on their own.

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._start_round(VALIDATION, trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_round(TEST, trainer, pl_module)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_round(PREDICTION, trainer, pl_module)

    def _start_round(self, stage: str, trainer: Any, module: Any) -> None:
        if evaluation := self._begin_evaluation(stage, partial(self._build_evaluation, trainer, module)):
            with evaluation:
                self._evaluation_fetches_itself = internals.fetches_itself(module, _STEP_METHODS[stage])
                if not self._evaluation_fetches_itself:
                    internals.time_evaluation_fetches(trainer, evaluation.patches, evaluation.fetched)

    def _build_evaluation(self, trainer: Any, module: Any, evaluation: Evaluation) -> Meter:
        device = trainer.strategy.root_device
        has_log = trainer.is_global_zero and not evaluation.in_training
        return build_evaluation_meter(
            evaluation,
            module,
            device,
            self._options,
            known_peaks=self._known_peaks,
            training_log=self._run_log(trainer, None, evaluation.warn_once) if has_log else None,
            precision=_precision(trainer.precision, device),
        )

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._evaluation:
            self._evaluation.start_batch(UNSEEN if self._evaluation_fetches_itself else batch)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._evaluation:
            self._evaluation.end_batch()
        self._tell(Meter.poll)  # for the training steps that a device had not finished when the round began

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._unreported = self._end_evaluation()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        evaluation, self._unreported = self._unreported, None
        if evaluation:  # only now has Lightning printed its table of results
            self._report(trainer, evaluation)


def _earlier_log(saved: Any, new: Path) -> Path | None:
    """The log of the checkpoint's run, where the logger has only moved on to its next `version_` folder."""
    name = saved.get("run_log") if isinstance(saved, dict) else None
    if not isinstance(name, str) or not re.fullmatch(r"version_\d+", new.parent.name):
        return None
    old = Path(name)
    is_sibling = old.name == new.name and old.parent.parent == Path(os.path.abspath(new)).parent.parent
    return old if is_sibling and os.access(old, os.W_OK) else None


def _wandb_logger(trainer: Any) -> Any:
    """A subclass that logs in a way of its own is called like any other logger."""
    names = ((logger, getattr(logger.log_metrics, "__qualname__", "")) for logger in trainer.loggers)
    return next((logger for logger, name in names if name == "WandbLogger.log_metrics"), None)


def _wandb_target(trainer: Any) -> WandbTarget | None:
    logger = _wandb_logger(trainer)
    if logger is None:
        return WandbTarget()
    if not trainer.is_global_zero:
        return None
    return WandbTarget(run=logger.experiment, axis="trainer/global_step", prefix=internals.key_prefix(logger))


def _loggers(trainer: Any) -> dict[str, LogFunction]:
    wandb = _wandb_logger(trainer)
    return {
        f"logger {index} ({type(logger).__name__})": partial(_log, logger)
        for index, logger in enumerate(trainer.loggers)
        if logger is not wandb
    }


def _log(logger: Any, metrics: dict[str, float], step: int) -> None:
    # Straight to the logger: `self.log` would put each value on the device, which waits for it.
    logger.log_metrics(metrics, step=step)


def _total_steps(trainer: Any, module: Any) -> int | None:
    """Returns the run's length in the loggers' steps, or None where the end is not known."""
    if any(type(callback).__name__ == "Timer" for callback in trainer.callbacks):
        return None
    if trainer.max_steps != -1 and not module.automatic_optimization and len(trainer.optimizers) > 1:
        return None  # max_steps then counts each optimizer's steps
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < math.inf else None


def _precision(setting: str, device: torch.device) -> str | None:
    if setting.startswith("32"):
        return fp32_matmul_precision(device)
    return {"bf16": "bf16", "16": "fp16", "64": "fp64"}.get(setting.partition("-")[0])
