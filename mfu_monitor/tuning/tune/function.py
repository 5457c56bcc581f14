"""`tune` for a step that is a function. Whatever the trials train is put back."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mfu_monitor.flops.watching.objects import with_submodules
from mfu_monitor.hardware.devices import release_cached_memory
from mfu_monitor.options import check_positive
from mfu_monitor.safety.instances import instances_of
from mfu_monitor.schema.tuning import NEEDS_CONSENT, SKIPPABLE, Request, Tuning, names_in
from mfu_monitor.torch_compat.distributed import get_rank, get_world_size, unsynchronised
from mfu_monitor.torch_compat.internals import is_hookable
from mfu_monitor.torch_compat.modes import watching
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.feeds import Feeds
from mfu_monitor.tuning.preserve import preserved, warn_of_one_shot
from mfu_monitor.tuning.tune.changes.change import apply_all
from mfu_monitor.tuning.tune.rig import Rig
from mfu_monitor.tuning.tune.showing import showing_progress
from mfu_monitor.tuning.tune.target import Target
from mfu_monitor.tuning.tune.tuner import Host, Tuner

_MOST_STEPS = 25  # in one turn


@dataclass(frozen=True, kw_only=True)
class TuneResult(Tuning):
    _unapplied: list[Target] = field(default_factory=list, repr=False, compare=False)

    def apply(self) -> None:
        """Makes the changes to the model, the optimizer and the loader. A second call does nothing."""
        if self._unapplied:
            apply_all([trial.setting for trial in self.kept], self._unapplied[0])
            self._unapplied.clear()


def tune(
    run_step: Callable[[], Any],
    model: nn.Module,
    optimizer: Optimizer | Iterable[Optimizer],
    skip: Iterable[str] = (),
    allow: Iterable[str] = (),
    budget_s: float = 300,
    *,
    preserve: Iterable[Any] = (),
    quiet: bool = False,
) -> TuneResult:
    """Try changes that may speed up a training step, and report those that do. `apply()` on the result makes them.

    Args:
        run_step: Runs one whole training step.
        optimizer: One, or a list of them.
        skip: Changes not to try: "attention", "experts", "checkpointing", "channels_last", "cudnn_benchmark",
            "fused_optimizer", "compile", "loader", "tf32" or "bf16".
        allow: "tf32" and "bf16" are measured and shown, but chosen only if they are named here.
        budget_s: No trial starts unless it is likely to end within this many seconds.
        preserve: More to put back afterwards, as for `find_batch_size`. Schedulers, gradient scalers and the
            modules that `run_step` names are found without it.
        quiet: Print neither progress nor the result.
    """
    check_positive("budget_s", budget_s)
    request = Request(
        skip=names_in("skip", skip, SKIPPABLE),
        allow=names_in("allow", allow, NEEDS_CONSENT),
        budget_s=budget_s,
    )
    if not callable(run_step):
        raise TypeError(f"run_step must be a function without arguments, not {type(run_step).__name__}")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. Put several in an nn.ModuleList."
        )
    optimizers = _optimizers(optimizer)
    target = Target([model], optimizers, Feeds())
    target.refuse_unsafe()
    is_shown = not quiet and get_rank() == 0
    try:
        with showing_progress(request, enabled=is_shown) as show:
            tuning = _run(run_step, target, request, [*preserve, *_found_beside(run_step, optimizers)], show)
    finally:
        release_cached_memory(target.device)
    if is_shown:
        print(tuning, flush=True)
    found = {each.name: getattr(tuning, each.name) for each in fields(tuning)}
    return TuneResult(**found, _unapplied=[Target([model], optimizers)])


def _run(
    run_step: Callable[[], Any], target: Target, request: Request, others: list[Any], show: Any
) -> Tuning:
    assert target.feeds
    objects = [*target.roots, *target.optimizers, *others]
    modules = with_submodules(objects)
    is_checked = get_world_size() == 1

    @contextmanager
    def alone() -> Iterator[None]:
        """A trial that fails on one rank must leave no other one waiting for it."""
        with unsynchronised(modules), distributed.no_python_collectives():
            yield

    def step() -> None:
        nonlocal is_checked
        saved.schedulers.restore()  # one may refuse to pass its last step
        with nullcontext() if is_checked else watching(distributed.NoCollectives()):
            run_step()
        is_checked = True

    def rewind() -> None:
        saved.restore()
        saved.tidy()

    with unsynchronised(modules):  # DDP settles its buckets here, before its state is saved
        pass
    with preserved(objects, target.device) as saved, target.feeds.serving():
        rig = Rig(step, target, most_steps=_MOST_STEPS)
        rig.alone = alone
        tuning = Tuner(rig, target, request, Host(report=show, rewind=rewind)).run()
    warn_of_one_shot(saved)
    return tuning


def _optimizers(given: Any) -> list[Optimizer]:
    optimizers = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer must be a torch optimizer or a list of them, not {type(each).__name__}"
            )
        # Accelerate and Lightning wrap it.
        while not is_hookable(each) and hasattr(each, "optimizer"):
            each = each.optimizer
        optimizers.append(each)
    return optimizers


def _found_beside(run_step: Any, optimizers: list[Optimizer]) -> list[Any]:
    """What else a step is likely to move: schedulers, scalers, and such as a moving average of the weights."""
    named: list[Any] = []
    while isinstance(run_step, functools.partial):
        named += [*run_step.args, *run_step.keywords.values()]
        run_step = run_step.func
    named += getattr(getattr(run_step, "__self__", run_step), "__dict__", {}).values()
    with suppress(TypeError, ValueError):  # not written in Python, or a variable is still unset
        variables = inspect.getclosurevars(run_step)
        named += [*variables.nonlocals.values(), *variables.globals.values()]
    schedulers = [
        each for each in instances_of(LRScheduler) if getattr(each, "optimizer", None) in optimizers
    ]
    return [*filter(_has_training_state, named), *schedulers, *instances_of(torch.amp.GradScaler)]


def _has_training_state(value: Any) -> bool:
    kind = type(value)
    is_loadable = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    return kind is torch.Generator or (is_loadable and not kind.__module__.startswith("mfu_monitor.monitor"))
