"""`BatchSizeSearch`: finds the batch size before a `fit`, with the run's own data, precision and optimizer.

Just before Lightning makes its optimizers, the callback rehearses training steps at several sizes. It then puts back
all that they changed, and sets the size that won. The search itself is in tuning/batch_size/.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mfu_monitor.core.batch_size_curves import remember
from mfu_monitor.hardware.devices import release_cached_memory
from mfu_monitor.integrations import lightning_internals as internals
from mfu_monitor.integrations.lightning_search_data import TrialData
from mfu_monitor.integrations.lightning_search_validation import TrialValidation
from mfu_monitor.options import check_positive
from mfu_monitor.safety.warn_once import warn
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning import distributed
from mfu_monitor.tuning.batch_size.search import BatchSizeResult, Settings, search
from mfu_monitor.tuning.batch_size.trials import Steps, Trials
from mfu_monitor.tuning.preserve import Saved, preserved, warn_of_one_shot

CHECKPOINT_KEY = "mfu_monitor_batch_size"
CHECKPOINT_VERSION = 1
_SAFE_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy"}
_UNSAFE_SUBCLASSES = {"DeepSpeedStrategy", "SingleDeviceXLAStrategy", "XLAStrategy"}


class BatchSizeSearch(internals.EitherCallback):
    """Sets `batch_size` on the module or datamodule to the smallest size within 1% of the best throughput.

    Args:
        global_batch_size: Hold this many samples per optimizer step over all devices, by choosing among its
            divisors and setting the Trainer's gradient accumulation.
        worst_case: A function of the batch size that gives the largest batch there can be, to check memory with.
        attribute: The name of what the dataloader takes its batch size from.

    The other arguments are those of `find_batch_size`. After `fit` has begun, `result` holds the trials.
    """

    def __init__(
        self,
        *,
        min_size: int = 1,
        max_size: int = 4096,
        objective: str = "throughput",
        headroom: float = 0.1,
        budget_s: float | None = None,
        global_batch_size: int | None = None,
        worst_case: Callable[[int], Any] | None = None,
        attribute: str = "batch_size",
    ) -> None:
        internals.accept_pytorch_lightning()
        self._settings = Settings(
            min_size=min_size, max_size=max_size, objective=objective, headroom=headroom, budget_s=budget_s
        )
        if global_batch_size is not None:
            check_positive("global_batch_size", global_batch_size, whole=True)
        if worst_case is not None and not callable(worst_case):
            raise TypeError(
                f"worst_case must be a function of the batch size that returns a batch, not {worst_case!r}"
            )
        self._global = global_batch_size
        self._worst_case = worst_case
        self._attribute = attribute
        self._size: int | None = None
        self.result: BatchSizeResult | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or trainer.fast_dev_run:
            return
        internals.accept_pytorch_lightning()
        if reason := self._obstacle(trainer, pl_module):
            raise ValueError(f"BatchSizeSearch cannot be used here: {reason}")
        self._size = None
        # The model is on its device by then, and nothing has yet been derived from the batch size.
        Patches().before_next(trainer.strategy, "setup_optimizers", lambda: self._choose(trainer, pl_module))

    def _obstacle(self, trainer: Any, module: Any) -> str | None:
        """Returns why this run cannot be searched, if it cannot."""
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        if not kinds & _SAFE_STRATEGIES or kinds & _UNSAFE_SUBCLASSES:
            name = type(trainer.strategy).__name__
            return f"{name} communicates inside a step, so one rank out of memory would hang the others"
        if not internals.loads_data_itself(trainer):
            return "a dataloader passed to fit() has a fixed batch size, so define train_dataloader() instead"
        if not internals.has_setting(module, self._attribute):
            return f"neither the module, its hparams nor the datamodule has a `{self._attribute}` to set"
        if internals.fetches_itself(module):
            return "its training_step takes dataloader_iter"
        if self._global is None:
            return None
        if not module.automatic_optimization:
            return "global_batch_size needs gradient accumulation, which manual optimisation does not have"
        if any(type(callback).__name__ == "GradientAccumulationScheduler" for callback in trainer.callbacks):
            return "global_batch_size sets the accumulation, and so does GradientAccumulationScheduler"
        if not self._sizes(trainer, self._settings.max_size):
            bounds = f"{self._settings.min_size} to {self._settings.max_size}"
            batch = f"a global batch of {self._global} over {trainer.world_size} device(s)"
            return f"no size from {bounds} divides {batch}"
        return None

    def _sizes(self, trainer: Any, largest: int) -> Sequence[int]:
        """Returns the sizes that may be tried."""
        if self._global is None:
            return range(self._settings.min_size, largest + 1)
        sizes = range(self._settings.min_size, min(largest, self._global) + 1)
        return [size for size in sizes if self._global % (size * trainer.world_size) == 0]

    def _choose(self, trainer: Any, module: Any) -> None:
        # A resumed run keeps its size: another would change what its step counts and schedules mean.
        if self._size is None and trainer.ckpt_path:
            self._size = internals.get_setting(module, self._attribute)
            warn(
                "the checkpoint has no searched batch size that this version can read, so there is no search "
                f"and the resumed run keeps {self._attribute}={self._size}"
            )
        elif self._size is None:
            self.result = self._search(trainer, module)
            self._size = self.result.batch_size
            remember([module], self.result)
            if trainer.is_global_zero:
                print(self.result, flush=True)
        internals.adopt_setting(trainer, self._attribute, self._size)
        if self._global:
            accumulation, rest = divmod(self._global, self._size * trainer.world_size)
            if rest:
                raise ValueError(
                    f"the resumed run's batch size, {self._size}, does not divide global_batch_size on these devices"
                )
            trainer.accumulate_grad_batches = accumulation

    def _search(self, trainer: Any, module: Any) -> BatchSizeResult:
        distributed.refuse_unsafe(list(module.modules()))
        device = trainer.strategy.root_device
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        objects = [module, scaler] if scaler else [module]
        others = [getattr(trainer.datamodule, "__dict__", {}), *trainer.callbacks]
        try:
            with preserved(objects, device, others) as saved:
                data = TrialData(trainer, self._attribute, self._settings.min_size)
                largest = min(distributed.from_all_ranks(data.length // trainer.world_size))
                sizes = self._sizes(trainer, min(self._settings.max_size, largest))
                if not sizes:
                    raise ValueError("the training data does not fill one batch of the smallest size")
                with (
                    data.borrowed(),
                    internals.rehearsal(trainer, data.borrowed) as step,
                    data.watching_for_loss(),
                ):
                    # A failed trial is rolled back to the module as its hooks set it up, and new optimizers.
                    start = Saved([*objects, *trainer.optimizers], values=False)
                    validation = TrialValidation(trainer, data, self._attribute, sizes)
                    trials = Trials(
                        partial(self._steps, data, step, validation), [module], device, start.tidy
                    )
                    result = search(trials, self._settings, sizes, device)
        finally:
            release_cached_memory(device)
        warn_of_one_shot(saved)
        if result.stopped_by == "max_size" and sizes[-1] < self._sizes(trainer, self._settings.max_size)[-1]:
            return dataclasses.replace(result, stopped_by="dataset")
        return result

    def _steps(
        self, data: TrialData, step: Callable[[Any], Any], validation: TrialValidation, size: int
    ) -> Steps:
        batches = data.batches(size)
        worst_case = self._worst_case
        return Steps(
            usual=lambda: step(next(batches)),
            worst=(lambda: step(worst_case(size))) if worst_case else None,
            validation=partial(validation.run, size) if validation.is_tried else None,
        )

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._size is not None:
            checkpoint[CHECKPOINT_KEY] = {"version": CHECKPOINT_VERSION, "batch_size": self._size}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get(CHECKPOINT_KEY)
        if state and state["version"] == CHECKPOINT_VERSION:
            self._size = state["batch_size"]
