"""Waits for a process to show that it trains. Until then it loads only the standard library.

The signs are a new optimizer, a backward pass, the start of a trainer, and a monitor of the script's own. Their
wrappers are not `Patches`, which would import the compiler, and which a fork removes: a forked child may train too.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from mfu_monitor.launch.imports import Imports
from mfu_monitor.launch.plan import Fact, Plan
from mfu_monitor.launch.stopping import exit_when_told

if TYPE_CHECKING:
    from mfu_monitor.launch.attachment import Attachment
    from mfu_monitor.launch.searching.takeover import Takeover

# The method that runs a whole training, by the module of its `Trainer`.
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": "_run",
    "pytorch_lightning.trainer.trainer": "_run",
    "transformers.trainer": "train",
}


def start(folder: str) -> None:
    plan = Plan.load(folder)
    plan.tell(Fact.PYTHON)
    if plan.steps or plan.search:
        exit_when_told(plan)
    if plan.search:
        _prepare_for_search(plan)
    Sentry(plan, started=time.perf_counter())


def _prepare_for_search(plan: Plan) -> None:
    """Keeps the trials out of wandb, and tells the launcher of the error with which one ends the script."""

    def init(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs | {"mode": "disabled"})

    def report(original: Any, kind: type, error: BaseException, traceback: Any) -> None:
        lines = str(error).strip().splitlines() or [""]
        is_childs = kind.__name__ == "ProcessRaisedException"  # whose text is the child's traceback
        plan.tell(Fact.ERROR, lines[-1][:200] if is_childs else f"{kind.__name__}: {lines[0][:200]}")
        original(kind, error, traceback)

    def wrap_wandb(wandb: Any) -> None:
        if hasattr(wandb, "init"):
            _wrap(wandb, "init", init)

    os.environ["WANDB_MODE"] = "disabled"
    Imports().when_imported("wandb", wrap_wandb)
    _wrap(sys, "excepthook", report)


class Sentry:
    def __init__(self, plan: Plan, *, started: float | None = None) -> None:
        self._plan = plan
        self._started = started
        self._attachment: Any = None  # under a search, a `Takeover` with the same methods
        self._attached_in: int | None = None  # which process
        self._imports = Imports()
        self._undo = contextlib.ExitStack()
        self._until_attached = self._undo.enter_context(contextlib.ExitStack())
        self._when_imported("torch", self._wrap_torch)
        for module, method in _TRAINERS.items():
            self._when_imported(module, partial(self._wrap_trainer, method))
        self._when_imported("mfu_monitor.monitor", lambda _: self.attachment())

    def attachment(self) -> Attachment | None:
        """This process's own. It is None if attaching has failed, or is what imports the monitor."""
        if self._attached_in != os.getpid():
            self._attached_in, self._attachment = os.getpid(), None
            self._until_attached.close()
            with self._guarded():
                self._attachment = self._attach()
        return self._attachment

    def _attach(self) -> Attachment | Takeover:
        if self._plan.search:
            from mfu_monitor.launch.searching.takeover import Takeover

            return Takeover(self._plan)
        from mfu_monitor.launch.attachment import Attachment

        return Attachment(self._plan, self._started)

    def close(self) -> None:
        self._imports.cancel()
        self._undo.close()
        attachment, self._attachment = self._attachment, None
        if attachment:
            attachment.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            from mfu_monitor.safety.interrupts import is_users

            if is_users(error):
                raise
            self._plan.tell(Fact.FAILED, f"{type(error).__name__}: {error}")

    def _when_imported(self, name: str, action: Callable[[Any], object]) -> None:
        self._imports.when_imported(name, self._guarded()(action))

    def _wrap_torch(self, torch: Any) -> None:
        def init(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if attachment := self.attachment():
                attachment.see_optimizer(optimizer)

        def backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if kwargs.get("accumulate_grad") and (attachment := self.attachment()):
                attachment.see_backward_without_optimizer()
            return result

        self._plan.tell(Fact.TORCH)
        self._undo.callback(_wrap(torch.optim.Optimizer, "__init__", init))
        self._until_attached.callback(_wrap(torch.autograd, "_engine_run_backward", backward))

    def _wrap_trainer(self, method: str, module: Any) -> None:
        def train(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            attachment = self.attachment()
            with attachment.under(trainer) if attachment else contextlib.nullcontext():
                return original(trainer, *args, **kwargs)

        self._undo.callback(_wrap(module.Trainer, method, train))


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """`around` gets the original, and then the arguments. Returns the undo."""
    original = getattr(owner, name)
    is_on = True

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if getattr(owner, name) is wrapper:  # or else another has wrapped it in turn
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    return undo
