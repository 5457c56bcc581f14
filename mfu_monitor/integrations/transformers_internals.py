"""Everything that the Hugging Face callback needs of a Trainer beyond its hooks.

Any of it may change with a release of transformers, so it is kept in one file, and tests on a real Trainer use each
part. A reporter is a callback that sends logs to a tracker, such as TensorBoard.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from mfu_monitor.schema.records import PREDICTION, VALIDATION
from mfu_monitor.torch_compat.patching import Patches

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'MFUTrainerCallback needs an extra: pip install "mfu-monitor[transformers]"'
    ) from error

# What the training loop calls. The first covers the others, in the versions that have it.
_LOOP = ("_run_epoch", "get_batch_samples", "training_step", "_maybe_log_save_evaluate", "_finalize_training")
# The reporters that can be sent extra rows, under an earlier step. DVCLive, for one, counts its calls as steps.
_REPORTERS = ("Wandb", "TensorBoard", "MLflow", "Comet", "ClearML", "Neptune", "Trackio")

Evaluating = Callable[[Any, str], AbstractContextManager[object]]  # of the Trainer and the stage
_class_patches = Patches()


def running_trainer(state: Any) -> tuple[Any, str | None]:
    """Returns the Trainer that is calling a hook, and the checkpoint it resumed from. Hooks are given neither."""
    trainer = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            names = frame.f_locals
            attributes = getattr(names.get("self"), "__dict__", {})
            if attributes.get("state") is state and "callback_handler" in attributes:
                trainer = names["self"]
                if checkpoint := names.get("resume_from_checkpoint"):
                    return trainer, str(checkpoint)
    return trainer, None


def run_folder(trainer: Any, args: Any, state: Any) -> Path:
    """Returns the folder of this run's checkpoints. In a hyperparameter search, each trial has its own."""
    if trainer is None or not (state.is_hyper_param_search and trainer.hp_search_backend):
        return Path(args.output_dir)
    if state.trial_name:  # to ask the Trainer would call the user's `hp_name` once more
        return Path(args.output_dir, state.trial_name)
    return Path(trainer._get_output_dir(trainer._trial))


def after_ray_saves(trainer: Any, patches: Patches, action: Callable[[Path], None]) -> None:
    """Ray Tune resumes a trial from a checkpoint of its own, and no hook is told of that one."""

    def save(original: Any, /, checkpoint_dir: str) -> None:
        original(checkpoint_dir)
        action(Path(checkpoint_dir))

    if hasattr(trainer, "_tune_save_checkpoint"):
        patches.around(trainer, "_tune_save_checkpoint", save)


def on_error(trainer: Any, patches: Patches, action: Callable[[], None]) -> None:
    """Calls `action` when training raises an exception, after which the Trainer calls no hook."""
    for name in _LOOP:
        if hasattr(trainer, name):
            patches.on_error(trainer, name, action)
    patches.on_error(trainer.callback_handler, "call_event", action)


def around_evaluations(evaluating: Evaluating) -> None:
    """Puts every Trainer's evaluations inside this context, from now on. They nest, and each loop is one too.

    No hook comes before an evaluation's first batch, and none at all on `add_callback`. So the class is patched, once
    in a process. A subclass with an `evaluate` of its own still calls `evaluation_loop`.
    """
    if not _class_patches.links:
        for name, stage in (("evaluate", VALIDATION), ("predict", PREDICTION), ("evaluation_loop", None)):
            _class_patches.around(Trainer, name, partial(_evaluate, evaluating, stage))


def _evaluate(evaluating: Evaluating, stage: str | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if stage is None:
        description = args[2] if len(args) > 2 else kwargs.get("description")
        stage = PREDICTION if description == "Prediction" else VALIDATION
    with evaluating(args[0] if args else kwargs.get("self"), stage):
        return original(*args, **kwargs)


def around_engine(
    trainer: Any, patches: Patches, context: Callable[[], AbstractContextManager[None]]
) -> None:
    """Puts the calls in which a trainer of TRL's generates with vLLM inside this context."""

    def generate(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    if hasattr(engine := getattr(trainer, "vllm_generation", None), "generate"):
        patches.around(engine, "generate", generate)
    elif hasattr(trainer, "_generate_vllm"):  # OnlineDPOTrainer drives the engine itself
        patches.around(trainer, "_generate_vllm", generate)


def _bases(callback: Any) -> list[str]:
    classes = type(callback).__mro__
    return [base.__name__ for base in classes if base.__module__.startswith("transformers.integrations")]


def is_wandb(callback: Any) -> bool:
    return "WandbCallback" in _bases(callback)


def is_reporter(callback: Any) -> bool:
    return any(name.removesuffix("Callback") in _REPORTERS for name in _bases(callback))


def is_console(callback: Any) -> bool:
    return isinstance(callback, PrinterCallback | ProgressCallback)


def reads_logs(callback: Any) -> bool:
    return getattr(type(callback), "on_log", TrainerCallback.on_log) is not TrainerCallback.on_log


def report(trainer: Any, reporter: Any, metrics: dict[str, float], step: int) -> None:
    """Logs to one reporter, under a step that may be over. `Trainer.log` would also reset TRL's running means."""
    state = copy.copy(trainer.state)
    state.global_step = step
    names = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")
    given = {name: getattr(trainer.callback_handler, name, None) for name in names}
    reporter.on_log(trainer.args, state, copy.copy(trainer.control), logs=metrics, **given)


def add_to_logs(callback: Any, patches: Patches, metrics: Callable[[], Mapping[str, float]]) -> None:
    """Lets this callback, and no other, see the metrics in the Trainer's own rows of training loss."""

    def on_log(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        logs = kwargs.get("logs") or {}
        added = {key: value for key, value in metrics().items() if key not in logs} if "loss" in logs else {}
        logs.update(added)  # in place, since the callback may add keys for those after it
        try:
            return original(*args, **kwargs)
        finally:
            for key in added:
                logs.pop(key, None)

    patches.around(callback, "on_log", on_log)
