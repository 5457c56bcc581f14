"""Every private Lightning API that the callback relies on. tests/test_lightning.py checks each one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero

# Whichever of the two Lightning packages is imported last takes over the other's log messages.
_their_log = rank_zero.log if "pytorch_lightning" in sys.modules else None
from lightning.pytorch import Callback  # noqa: E402

rank_zero.log = _their_log or rank_zero.log

if TYPE_CHECKING:
    EitherCallback = Callback
else:

    class EitherCallback(Callback):
        pass


def accept_pytorch_lightning() -> None:
    """A Trainer takes a bare callback only from its own package, so inherit from both if need be."""
    theirs = getattr(sys.modules.get("pytorch_lightning"), "Callback", None)
    if theirs is not None and not issubclass(EitherCallback, theirs):
        EitherCallback.__bases__ += (theirs,)


accept_pytorch_lightning()


def logger_step(trainer: Any) -> int:
    """The step under which the loggers get this batch's loss. It is not `global_step`."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Any) -> bool:
    # The epoch loop's own test: the fit loop's forwards to it.
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_training(trainer: Any) -> bool:
    """False in the epoch that weight averaging adds to update batch-norm statistics."""
    return not trainer.fit_loop._skip_backward


def live_metrics(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The progress bar's values and `callback_metrics`. Their public getters can wait for the device."""
    connector = trainer._logger_connector
    return connector._progress_bar_metrics, connector._callback_metrics


def after_each_call(owner: Any, name: str, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` after a method of one object, for lack of a hook there. Returns the undo."""
    original, was_own = getattr(owner, name), name in vars(owner)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            action()

    def undo() -> None:
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original) if was_own else delattr(owner, name)

    setattr(owner, name, wrapper)
    return undo
