"""Every private Lightning API that the callbacks rely on. Their tests, on real Lightning, use each one."""

from __future__ import annotations

import copy
import importlib
import inspect
import itertools
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core import rank_zero

from mfu_monitor.core.fetches import Fetched, time_between, time_method
from mfu_monitor.flops.watching.objects import map_leaves
from mfu_monitor.flops.watching.snapshot import Snapshot
from mfu_monitor.torch_compat import deepspeed
from mfu_monitor.torch_compat.patching import Patches

# Whichever of the two Lightning packages is imported last takes over the other's log messages.
_their_log = rank_zero.log if "pytorch_lightning" in sys.modules else None
from lightning.pytorch import Callback  # noqa: E402

rank_zero.log = _their_log or rank_zero.log
_CALLBACK_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]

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


def is_accumulating(trainer: Any, engine: Any) -> bool:
    # DeepSpeed counts micro-batches across epochs, where Lightning starts again in each.
    if engine is not None:
        return deepspeed.is_accumulating(engine)
    return trainer.accumulate_grad_batches != 1 and trainer.fit_loop.epoch_loop._should_accumulate()


def training_step_number(trainer: Any) -> int | None:
    """`logger_step`, or None in the epoch that weight averaging adds to update batch-norm statistics."""
    loop = trainer.fit_loop.epoch_loop
    return None if loop.automatic_optimization._skip_backward else loop._batches_that_stepped


def live_metrics(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The progress bar's values and `callback_metrics`. Their public getters can wait for the device."""
    connector = trainer._logger_connector
    return connector._progress_bar_metrics, connector._callback_metrics


def key_prefix(logger: Any) -> str:
    return logger._prefix and logger._prefix + logger.LOGGER_JOIN_CHAR


def works_before_transfer(trainer: Any) -> bool:
    """Whether code of the user's gets a batch while it is still on the host."""
    overridden = _from(trainer, "utilities.model_helpers", "is_overridden")
    hooks = ("on_before_batch_transfer", "transfer_batch_to_device")
    return any(
        overridden(h, owner) for h in hooks for owner in (trainer.lightning_module, trainer.datamodule)
    )


def fetches_itself(module: Any, step: str = "training_step") -> bool:
    return "dataloader_iter" in inspect.signature(getattr(module, step)).parameters


def time_training_fetches(trainer: Any, patches: Patches, fetched: Fetched) -> None:
    """A fetch lasts from the loader's `next` until the batch is on the device and has passed the transfer hooks."""
    loop = trainer.fit_loop.epoch_loop
    time_between(patches, (loop, "_on_before_fetch"), (trainer.strategy, "batch_to_device"), fetched)
    time_method(patches, loop, "on_run_start", fetched)  # which starts an epoch's workers
    time_method(patches, trainer.fit_loop, "setup_data", fetched)  # as this does for a reloaded loader


def time_evaluation_fetches(trainer: Any, patches: Patches, fetched: Fetched) -> None:
    """Times the fetches of the validation, test or prediction that has just started."""
    fetcher = trainer._active_loop._data_fetcher
    time_between(patches, (fetcher, "_start_profiler"), (trainer.strategy, "batch_to_device"), fetched)


def _package(instance: Any) -> str:
    uses_old_name = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(instance).__mro__)
    return "pytorch_lightning" if uses_old_name else "lightning.pytorch"


def _from(instance: Any, module: str, name: str) -> Any:
    """Imports a name from the Lightning package that the trainer or module belongs to."""
    return getattr(importlib.import_module(f"{_package(instance)}.{module}"), name)


def has_setting(module: Any, name: str) -> bool:
    """Looks on the module, its hparams and the datamodule, as Lightning's own tuner does."""
    return _from(module, "utilities.parsing", "lightning_hasattr")(module, name)


def get_setting(module: Any, name: str) -> Any:
    return _from(module, "utilities.parsing", "lightning_getattr")(module, name)


def set_setting(module: Any, name: str, value: Any) -> None:
    _from(module, "utilities.parsing", "lightning_setattr")(module, name, value)


def adopt_setting(trainer: Any, name: str, value: Any) -> None:
    """Sets it for good: also in the hyperparameters that loggers get, and in a loader that was already made."""
    set_setting(trainer.lightning_module, name, value)
    for owner in (trainer.lightning_module, trainer.datamodule):
        if name in getattr(owner, "_hparams_initial", ()):
            owner._hparams_initial[name] = value
    trainer.fit_loop._combined_loader = None


def loads_data_itself(trainer: Any) -> bool:
    return trainer.fit_loop._data_source.is_module()


def train_loader(trainer: Any) -> Any:
    """Makes a new training loader, as a CombinedLoader."""
    loader = trainer.fit_loop._data_source.dataloader()
    combined = _from(trainer, "utilities", "CombinedLoader")
    return loader if isinstance(loader, combined) else combined(loader, "max_size_cycle")


def validates_own_data(trainer: Any) -> bool:
    """Whether the fit validates, on a loader that the module or the datamodule makes."""
    return trainer.enable_validation and trainer.fit_loop.epoch_loop.val_loop._data_source.is_module()


def validation_loader(trainer: Any) -> Any:
    """Makes a new validation loader, as a CombinedLoader."""
    loader = trainer.fit_loop.epoch_loop.val_loop._data_source.dataloader()
    combined = _from(trainer, "utilities", "CombinedLoader")
    return loader if isinstance(loader, combined) else combined(loader, "sequential")


def rehearse_validation(trainer: Any, loader: Any) -> None:
    """Inside a `rehearsal`, validates on the first batch of each of a CombinedLoader's parts.

    The hooks of the epoch's end are left out: they gather from all ranks and write results.
    """
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop.val_loop
    in_turn = loader._mode == "sequential" and len(loader.flattened) > 1

    def validate(loop: Any) -> None:
        module.on_validation_model_eval()
        module.on_validation_start()
        module.on_validation_epoch_start()
        for index, part in enumerate(loader.flattened if in_turn else [loader]):
            for item in itertools.islice(part, 1):
                batch = trainer.precision_plugin.convert_input(item if in_turn else item[0])
                batch = module._on_before_batch_transfer(batch, dataloader_idx=index)
                batch = trainer.strategy.batch_to_device(batch, dataloader_idx=index)
                arguments = loop._build_kwargs(batch, 0, index if in_turn else None)
                module.on_validation_batch_start(*arguments.values())
                step_arguments = loop._build_step_args_from_hook_kwargs(arguments, "validation_step")
                output = trainer.strategy.validation_step(*step_arguments)
                module.on_validation_batch_end(output, *arguments.values())

    trainer.validating = True
    try:
        _from(trainer, "loops.utilities", "_no_grad_context")(validate)(loop)
    finally:
        trainer.training = True
        loader.reset()  # ends its workers


@contextmanager
def rehearsal(
    trainer: Any, reading: Callable[[], AbstractContextManager[None]]
) -> Iterator[Callable[[Any], Any]]:
    """Gives a function that trains on one batch as `fit` would, but out of sight of callbacks and loggers.

    It has optimizers of its own and no DDP wrapper. The trainer is left as it was; the module is not.
    `reading` is entered while Lightning opens the training data.
    """
    module, strategy, fit_loop = trainer.lightning_module, trainer.strategy, trainer.fit_loop
    loop = fit_loop.epoch_loop
    automatic, manual = loop.automatic_optimization, loop.manual_optimization
    owners = (
        trainer,
        strategy,
        fit_loop,
        loop,
        loop.val_loop,
        automatic,
        manual,
        trainer._data_connector,
        trainer._logger_connector,
        trainer.state,
        *trainer.callbacks,
    )
    before = Snapshot()
    for owner in owners:
        before.add(vars(owner), 1)

    def step(batch: Any) -> Any:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        batch = strategy.batch_to_device(batch)
        given = map_leaves(batch, torch.Tensor, lambda tensor: tensor)  # the step may take it apart
        module.on_train_batch_start(batch, 0)
        arguments = loop._build_kwargs(OrderedDict(), batch, 0)
        outputs = (
            automatic.run(trainer.optimizers[0], 0, arguments)
            if module.automatic_optimization
            else manual.run(arguments)
        )
        module.on_train_batch_end(outputs, batch, 0)
        return given

    def setup_data() -> None:
        with reading():
            type(fit_loop).setup_data(fit_loop)
            if fit_loop._combined_loader is not None:
                fit_loop._combined_loader.reset()  # ends the workers

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, torch.Tensor | float | int):  # the module's hooks may read it back
            logged[name] = torch.as_tensor(value).detach()

    def log_dict(values: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in values.items():
            log(name, value)

    logged: dict[str, torch.Tensor] = {}
    folder = tempfile.TemporaryDirectory()
    dummy = _from(trainer, "loggers.logger", "DummyLogger")
    try:
        automatic.optim_progress = copy.deepcopy(automatic.optim_progress)
        manual.optim_step_progress = copy.deepcopy(manual.optim_step_progress)
        trainer.callbacks, trainer.accumulate_grad_batches = list(trainer.callbacks), 1
        for callback in trainer.callbacks:  # they stay, as the module's hooks may look them up
            vars(callback).update(dict.fromkeys(_CALLBACK_HOOKS, _ignore))
        trainer.save_checkpoint = strategy.save_checkpoint = strategy.remove_checkpoint = _ignore
        scratch_logger = type("ScratchLogger", (dummy,), {"log_dir": folder.name, "save_dir": folder.name})
        trainer.loggers = [scratch_logger()] if trainer.loggers else []
        trainer.profiler = _from(trainer, "profilers", "PassThroughProfiler")()
        trainer._logger_connector._callback_metrics = logged
        strategy.model = module
        fit_loop._combined_loader = None
        fit_loop.setup_data = setup_data  # configure_optimizers may call it too
        vars(module).update(log=log, log_dict=log_dict)
        strategy.setup_optimizers(trainer)
        for config in trainer.lr_scheduler_configs:
            config.scheduler.step = _ignore  # the trials may outnumber the run's steps
        module.on_fit_start()
        _set_up_data(trainer)
        module.on_train_start()
        module.on_train_epoch_start()
        yield step
    finally:
        before.restore()
        folder.cleanup()


def _set_up_data(trainer: Any) -> None:
    """As before `on_train_start`: gives the trainer its loaders and their numbers of batches."""
    fit_loop = trainer.fit_loop
    fit_loop.setup_data()
    if fit_loop.epoch_loop._should_check_val_epoch() and trainer.val_dataloaders is None:
        trainer.validating = True
        fit_loop.epoch_loop.val_loop.setup_data()
    trainer.training = True


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def after_model_callbacks(trainer: Any, patches: Patches, action: Callable[[], None]) -> None:
    """Runs `action` once the trainer has all its callbacks, with those of the module's `configure_callbacks`."""
    patches.after(trainer._callback_connector, "_attach_model_callbacks", action)


def add_callback(trainer: Any, callback: Any) -> None:
    """It goes before those that save checkpoints, as it would have if it had been passed to the trainer."""
    trainer.callbacks = trainer._callback_connector._reorder_callbacks([*trainer.callbacks, callback])
