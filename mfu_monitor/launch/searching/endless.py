"""Keeps a Lightning or Hugging Face trainer training for as long as a search needs, without validating or saving."""

from __future__ import annotations

from typing import Any

_STEPS = 10**7


def is_lightning(trainer: Any) -> bool:
    return hasattr(trainer, "fit_loop")


def before_training(trainer: Any) -> None:
    if is_lightning(trainer):
        return
    trainer.args.max_steps = _STEPS
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__module__.startswith("transformers.integrations."):  # wandb, MLflow and the like
            trainer.remove_callback(callback)


def in_training(trainer: Any) -> None:
    """By now, callbacks have checked the trainer's settings and schedules have been derived from them."""
    if is_lightning(trainer):
        from mfu_monitor.integrations.lightning_endless import train_for_ever

        train_for_ever(trainer)
    elif trainer is not None:
        args = trainer.args
        args.save_strategy, args.eval_strategy = (
            type(args.save_strategy)("no"),
            type(args.eval_strategy)("no"),
        )
