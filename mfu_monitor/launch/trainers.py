"""Adds our callback to a Lightning or Hugging Face trainer for one training, unless it has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mfu_monitor.integrations.adapter import Adapter
from mfu_monitor.torch_compat.patching import Patches

NewCallback = Callable[[type], Any]


def with_callback(trainer: Any, new_callback: NewCallback) -> AbstractContextManager[None]:
    return (_hugging_face if hasattr(trainer, "callback_handler") else _lightning)(trainer, new_callback)


def _has_ours(callbacks: list[Any]) -> bool:
    return any(isinstance(callback, Adapter) for callback in callbacks)


@contextmanager
def _hugging_face(trainer: Any, new_callback: NewCallback) -> Iterator[None]:
    from mfu_monitor.integrations.transformers import MFUTrainerCallback

    if _has_ours(trainer.callback_handler.callbacks):
        yield
        return
    callback = new_callback(MFUTrainerCallback)
    trainer.add_callback(callback)
    try:
        yield
    finally:
        callback._finish()  # some versions call nothing of ours after an error
        trainer.pop_callback(callback)


@contextmanager
def _lightning(trainer: Any, new_callback: NewCallback) -> Iterator[None]:
    from mfu_monitor.integrations import lightning_internals
    from mfu_monitor.integrations.lightning import MFUCallback

    added = []

    def add() -> None:
        if trainer.state.fn == "fit" and not _has_ours(trainer.callbacks):
            added.append(new_callback(MFUCallback))
            lightning_internals.add_callback(trainer, *added)

    with Patches() as patches:
        lightning_internals.after_model_callbacks(trainer, patches, add)
        try:
            yield
        except BaseException as error:
            for callback in added:  # which is gone by the time that Lightning calls this hook
                callback.on_exception(trainer, trainer.lightning_module, error)
            raise
        finally:
            trainer.callbacks = [callback for callback in trainer.callbacks if callback not in added]
