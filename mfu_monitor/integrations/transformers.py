"""`MFUTrainerCallback`: tells the meter where the Hugging Face Trainer's batches and steps begin and end.

The Trainer's hooks are given neither the batch nor the Trainer. So the callback finds the Trainer on the call stack,
and wraps a few of its methods for the length of the run. If it is not found, the hooks alone do what they can.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mfu_monitor.batches import UNSEEN, sequences_per_example
from mfu_monitor.core.evaluation import Evaluation
from mfu_monitor.core.fetches import time_loaders, time_method
from mfu_monitor.core.meter import Meter
from mfu_monitor.core.session import GENERATION
from mfu_monitor.integrations import transformers_internals as internals
from mfu_monitor.integrations.adapter import HEADLINE, Adapter, caveat, resumed_totals
from mfu_monitor.monitor import build_evaluation_meter, build_meter
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import WarnOnce, describe
from mfu_monitor.schema.records import CHECKPOINT, OTHER, STARTUP, VALIDATION
from mfu_monitor.schema.run_log import FILE_NAME
from mfu_monitor.sinks.buffered import LogFunction
from mfu_monitor.sinks.wandb.sink import WandbTarget
from mfu_monitor.timing.clock import now

__all__ = ["MFUTrainerCallback"]

STATE_FILE = "mfu_monitor.json"
# The meter counts steps from 0, and the Trainer logs a step under the number that have been done.
_FIRST_STEP = 1


class MFUTrainerCallback(Adapter, internals.TrainerCallback):
    """Logs tokens/s, MFU and MAMFU for every optimizer step, and prints a summary at the end.

    It takes the arguments of `MFUCallback`. The run log is by default in the Trainer's `output_dir`.
    """

    def _reset(self) -> None:
        super()._reset()
        internals.around_evaluations(_evaluating)
        self._hooks_only = False  # the Trainer was not found
        self._skips_data = False
        self._folder = Path()  # which holds the run's checkpoints
        self._batch_size = 0  # by the Trainer's count, until the first batch has been compared with it

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()
        self._reset()
        self._begin_training()  # `eval_on_start` comes before the first epoch
        self._started = now()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        # Only now has every reporter started, wherever we are in the list.
        if not self._session.opened:
            self._session.open(lambda warn_once: self._build(args, state, model, warn_once))

    def _build(self, args: Any, state: Any, model: Any, warn_once: WarnOnce) -> Meter:
        device = _device(args)
        trainer, checkpoint = internals.running_trainer(state)
        self._hooks_only = trainer is None
        self._skips_data = state.global_step > 0
        if trainer is None:
            lacks = "batches are not seen, and the metrics reach only an active wandb run and later callbacks"
            warn_once("trainer", f"the Trainer was not found, so {lacks}. Pass tokens_per_batch= a number.")
        elif trainer.is_model_parallel:
            warn_once("devices", _spread_message(args))
        self._folder = internals.run_folder(trainer, args, state)
        self._batch_size = state.train_batch_size
        saved = Path(checkpoint or _checkpoint_folder(self._folder, state), STATE_FILE)
        callbacks = trainer.callback_handler.callbacks if trainer else []
        meter = build_meter(
            model,
            device,
            self._options,
            warn_once,
            loggers=_loggers(trainer, callbacks) if state.is_world_process_zero else {},
            console=self._keep_latest,
            wandb=_wandb_target(callbacks) if state.is_world_process_zero else None,
            run_log=self._options.run_log_path(self._folder / FILE_NAME),
            totals=resumed_totals(lambda: _read(saved) if state.global_step else None, warn_once),
            wrapper=trainer and trainer.model_wrapped,
            total_steps=state.max_steps or None,
            started=self._started,
            known_peaks=self._known_peaks,
            validation=self._inner.get(VALIDATION),
            precision=_precision(args),
        )
        if trainer is not None:
            self._wrap(trainer)
            time_method(self._patches, trainer, "get_batch_samples", meter.fetched)
        return meter

    def _keep_latest(self, metrics: dict[str, float], step: int) -> None:
        self._latest = metrics

    def _wrap(self, trainer: Any) -> None:
        """Patches go around all of an event's hooks, so that the order of the callbacks changes no figure."""
        patches = self._patches
        handler = trainer.callback_handler
        patches.around(trainer, "training_step", self._training_step)
        internals.around_engine(trainer, patches, partial(self.phase, GENERATION))
        for method in ("evaluate", "predict", "save_model"):  # whose hooks come only afterwards
            patches.before(trainer, method, partial(self._tell, Meter.before_gap))
        patches.before(handler, "on_substep_end", partial(self._tell, Meter.end_batch, False))
        patches.before(handler, "on_step_end", lambda: self._end_step(trainer.state))
        # Before it logs, the Trainer has just waited for the device.
        patches.before(handler, "on_log", partial(self._tell, Meter.poll))
        patches.before(
            handler, "on_save", lambda: self._save_totals(trainer.args, trainer.state, self._folder)
        )
        internals.after_ray_saves(trainer, patches, partial(self._save_totals, trainer.args, trainer.state))
        patches.after(handler, "on_evaluate", partial(self._tell, Meter.skip_gap, VALIDATION))
        patches.after(handler, "on_predict", partial(self._tell, Meter.skip_gap, VALIDATION))
        patches.after(handler, "on_save", partial(self._tell, Meter.skip_gap, CHECKPOINT))
        # Reporters close in their own hook, and the progress bar lets go of the terminal.
        patches.before(handler, "on_train_end", self._close)
        patches.after(handler, "on_train_end", lambda: self._end(trainer.state))
        internals.on_error(trainer, patches, lambda: self._end(trainer.state))
        for callback in filter(internals.reads_logs, handler.callbacks):
            if internals.is_console(callback):
                internals.add_to_logs(callback, patches, self._headline)
            elif callback is not self and not internals.is_reporter(callback):
                internals.add_to_logs(callback, patches, lambda: self._latest)

    def _headline(self) -> dict[str, Any]:
        figures: dict[str, Any] = {key: self._latest[key] for key in HEADLINE if key in self._latest}
        if note := caveat(self._latest):
            figures["perf/mfu_note"] = note
        return figures

    def _training_step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._start_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))
        return original(*args, **kwargs)

    def _start_batch(self, batch: Any) -> None:
        with self._session as meter:
            if meter:
                if self._skips_data:  # a resume first reads past the batches that it has trained on
                    self._skips_data = False
                    meter.skip_gap(STARTUP)
                if self._batch_size:
                    self._say_what_a_sample_is(batch)
                meter.start_batch(batch)

    def _say_what_a_sample_is(self, batch: Any) -> None:
        examples, self._batch_size = self._batch_size, 0
        if (each := sequences_per_example(batch, examples)) > 1:
            self._session.warn_once(
                "samples",
                f"samples are sequences here, and the Trainer counts {each} of them as one example, as it does "
                f"a preference pair. Divide samples/s by {each} to compare it with train_samples_per_second.",
            )

    def _end_step(self, state: Any) -> None:
        with self._session as meter:
            if meter:
                meter.end_batch()
                meter.end_step(state.global_step - _FIRST_STEP)

    def _save_totals(self, args: Any, state: Any, run_folder: Path) -> None:
        # Not `ExportableState`: the Trainer would replace this callback on a resume, and warn where it is absent.
        with self._session as meter:
            if meter:
                text = json.dumps(meter.totals().state(args.process_index))
                folder = _checkpoint_folder(run_folder, state)
                try:
                    if state.is_world_process_zero and folder.is_dir():
                        (folder / STATE_FILE).write_text(text + "\n")
                except ours(OSError) as error:
                    self._session.warn_once("state", f"the totals are not saved ({describe(error)})")

    def _close(self) -> None:
        self._tell(Meter.abandon_batch)
        self._close_training()

    def _finish(self) -> None:
        try:
            self._close()
        finally:
            self._patches.remove()

    def _end(self, state: Any) -> None:
        self._finish()
        if self._started is not None and state.is_world_process_zero:
            self._started = None  # an exception passes through several wrappers
            self._print(self._session.summary())

    @contextmanager
    def _evaluating(self, trainer: Any, stage: str) -> Iterator[None]:
        outer = self._evaluation
        if outer and outer.stage == stage:  # the next of several data sets, or the loop of this one
            outer.call(Meter.skip_gap, OTHER)
            yield
            return
        try:
            if outer:  # a callback may call `predict` from `on_evaluate`
                self._evaluation = None
                outer.call(Meter.before_gap)
            self._start_round(trainer, stage)
            yield
        except BaseException:
            if self._inner and not self._session.opened:  # `eval_on_start`, before `on_error` can hear of it
                self._finish()
            raise
        finally:
            ended = self._end_evaluation()
            if outer and outer.in_round:
                self._evaluation = outer
                self._tell(Meter.before_gap)
            if ended and trainer.state.is_world_process_zero:
                self._print(ended.summary())

    def _start_round(self, trainer: Any, stage: str) -> None:
        if evaluation := self._begin_evaluation(stage, partial(self._build_evaluation, trainer)):
            with evaluation:
                patches = evaluation.patches
                patches.around(trainer, "prediction_step", partial(self._prediction_step, evaluation))
                internals.around_engine(trainer, patches, partial(self.phase, GENERATION))
                time_loaders(patches, evaluation.fetched)

    def _prediction_step(self, evaluation: Evaluation, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if evaluation is not self._evaluation:
            return original(*args, **kwargs)
        evaluation.start_batch(args[1] if len(args) > 1 else kwargs.get("inputs"))
        result = original(*args, **kwargs)
        evaluation.end_batch()
        return result

    def _build_evaluation(self, trainer: Any, evaluation: Evaluation) -> Meter:
        args = trainer.args
        device = _device(args)
        if trainer.is_model_parallel:
            evaluation.warn_once("devices", _spread_message(args))
        has_log = trainer.state.is_world_process_zero and not evaluation.in_training
        return build_evaluation_meter(
            evaluation,
            trainer.model,
            device,
            self._options,
            known_peaks=self._known_peaks,
            training_log=self._options.run_log_path(Path(args.output_dir, FILE_NAME)) if has_log else None,
            precision=_precision(args),
        )

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._tell(Meter.before_gap)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "train_runtime" in logs:  # the last row: loading the best model is no part of the run
            self._close()
        elif self._hooks_only and logs and "loss" in logs:
            self._tell(Meter.poll)
            logs.update(self._latest)

    # Without the Trainer, these hooks stand in for the patches.

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._start_batch(UNSEEN)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._tell(Meter.end_batch, False)
            self._start_batch(UNSEEN)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._end_step(state)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._tell(Meter.skip_gap, VALIDATION)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._save_totals(args, state, self._folder)
            self._tell(Meter.skip_gap, CHECKPOINT)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hooks_only:
            self._end(state)


@contextmanager
def _evaluating(trainer: Any, stage: str) -> Iterator[None]:
    """Tells our callbacks of an evaluation. It wraps those of every Trainer, also of one without our callback."""
    with ExitStack() as stack:
        for callback in getattr(getattr(trainer, "callback_handler", None), "callbacks", ()):
            if isinstance(callback, MFUTrainerCallback):
                stack.enter_context(callback._evaluating(trainer, stage))
        yield


def _device(args: Any) -> torch.device:
    if args.n_gpu > 1:
        raise ValueError("nn.DataParallel cannot be measured: launch with torchrun, or make one GPU visible")
    return torch.device("cpu") if args.device.type == "cpu" else args.device


def _precision(args: Any) -> str | None:
    return "bf16" if args.bf16 else "fp16" if args.fp16 else None


def _spread_message(args: Any) -> str:
    return f"the model is spread over devices, and only {args.device} is measured"


def _wandb_target(callbacks: list[Any]) -> WandbTarget:
    if any(map(internals.is_wandb, callbacks)):
        return WandbTarget(axis="train/global_step", prefix="train/", first_step=_FIRST_STEP)
    return WandbTarget(first_step=_FIRST_STEP)


def _loggers(trainer: Any, callbacks: list[Any]) -> dict[str, LogFunction]:
    return {
        f"callback {index} ({type(callback).__name__})": partial(_report, trainer, callback)
        for index, callback in enumerate(callbacks)
        if internals.is_reporter(callback) and not internals.is_wandb(callback)
    }


def _report(trainer: Any, reporter: Any, metrics: dict[str, float], step: int) -> None:
    internals.report(trainer, reporter, metrics, step + _FIRST_STEP)


def _checkpoint_folder(run_folder: Path, state: Any) -> Path:
    return run_folder / f"checkpoint-{state.global_step}"


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None
