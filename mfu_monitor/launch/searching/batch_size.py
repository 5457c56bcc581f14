"""The batch-size search in a script: its DataLoader is answered with batches of each size."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from mfu_monitor.launch.plan import Plan
from mfu_monitor.launch.searching.endless import is_lightning
from mfu_monitor.launch.searching.journal import Journal
from mfu_monitor.schema.batch_sizes import Trial
from mfu_monitor.text import number
from mfu_monitor.torch_compat.distributed import get_rank
from mfu_monitor.torch_compat.loading import Loading
from mfu_monitor.tuning.batch_size.search import Settings, search
from mfu_monitor.tuning.batch_size.trials import Steps, Trials
from mfu_monitor.tuning.feeds import STEPS_TO_KNOW, Feeds
from mfu_monitor.tuning.progress import progress_bar
from mfu_monitor.tuning.tune.target import Target


class _ScriptTrials(Trials):
    """A size that runs out of memory ends the script, so the trials of its earlier starts are answered first."""

    def __init__(
        self, run_step: Callable[[], None], trainer: Any, target: Target, plan: Plan, journal: Journal
    ) -> None:
        assert target.feeds
        self._run_step = run_step
        self._feeds: Feeds = target.feeds
        self._plan, self._journal = plan, journal
        self.batches_vary = False
        self._earlier, journal.sizes = journal.sizes, []
        for _ in range(STEPS_TO_KNOW):
            self._step()
        self.size_in_script = _batch_size(self._feeds)
        self._trainer = trainer if _shares_size(trainer, self.size_in_script) else None
        super().__init__(self._steps, target.roots, target.device, lambda: None, may_communicate=True)

    @property
    def validates(self) -> bool:
        return self._trainer is not None

    def _step(self) -> Any:
        self._run_step()
        self._feeds.end_step()
        return self._feeds.latest_batch

    def _validation(self) -> None:
        from mfu_monitor.integrations.lightning_endless import validating_after_each_batch

        with validating_after_each_batch(self._trainer), self._feeds.also_changing(self.size_in_script):
            self._step()

    def _on_largest_batch(self) -> None:
        self._feeds.giving = "largest"
        self._step()
        self._feeds.giving = "typical"
        self._step()  # which is the one that gets it, if the script reads ahead

    def _steps(self, size: int) -> Steps:
        return Steps(
            self._step,
            worst=self._on_largest_batch if self._feeds.examples else None,
            validation=self._validation if self.validates else None,
        )

    def run(self, size: int, *, with_fragmentation: bool) -> Trial:
        if self._earlier and self._earlier[0].batch_size == size:
            return self._earlier.pop(0)
        self._journal.size_on_trial = size
        self._journal.save(self._plan)
        self._feeds.loading = Loading(batch_size=size)
        self._feeds.drop_unused()
        self.batches_vary |= self._feeds.find_examples()
        self._step()  # the script may have fetched a batch ahead
        trial = super().run(size, with_fragmentation=with_fragmentation)
        batches = self._feeds.batches_per_step
        return dataclasses.replace(
            trial,
            samples_per_s=trial.samples_per_s and trial.samples_per_s * batches,
            tokens_per_s=trial.tokens_per_s and trial.tokens_per_s * batches,
        )


def _batch_size(feeds: Feeds) -> int:
    sizes = {source.batch_size for source in feeds.sources}
    if not sizes:
        raise ValueError(
            "the script's batches do not come from a torch DataLoader on the training's thread, so their size "
            "cannot be changed. Use `find_batch_size` in the script."
        )
    size = sizes.pop()
    if size is None or sizes:
        raise ValueError(
            "the script's DataLoader has no one batch_size to change. Use `find_batch_size` in the script."
        )
    return size


def _shares_size(trainer: Any, size: int) -> bool:
    if not is_lightning(trainer):
        return False
    from mfu_monitor.integrations.lightning_endless import validation_batch_sizes

    return size in validation_batch_sizes(trainer)


def search_batch_size(
    plan: Plan,
    run_step: Callable[[], None],
    trainer: Any,
    target: Target,
    journal: Journal,
    arguments: dict[str, Any],
) -> None:
    def see(trial: Trial) -> None:
        journal.sizes.append(trial)
        journal.size_on_trial = None
        speed = f"{number(trial.samples_per_s)} samples/s" if trial.samples_per_s else trial.status
        update(f"mfu-monitor: batch {trial.batch_size}: {speed}", None)

    assert target.feeds
    settings = Settings(**arguments)
    trials = _ScriptTrials(run_step, trainer, target, plan, journal)
    has_batch_norm = any(isinstance(module, nn.BatchNorm1d) for module in target.modules.values())
    largest = min(settings.max_size, *(source.rows for source in target.feeds.sources))
    sizes = range(max(settings.min_size, 2 if has_batch_norm else 1), int(largest) + 1)
    if not sizes:
        raise ValueError(f"the training data does not fill one batch of the smallest size, {sizes.start}")
    with progress_bar(enabled=get_rank() == 0, as_lines=True) as update:
        result = search(trials, settings, sizes, target.device, see)
    if result.stopped_by == "max_size" and largest < settings.max_size:
        result = dataclasses.replace(result, stopped_by="dataset")
    remark = f"The script has a batch size of {trials.size_in_script}."
    if trials.batches_vary:
        remark += " Its batches vary in shape, so memory was read on the largest of up to 200 at each size."
    if not trials.validates:
        remark += " No validation step was tried, so give validation a batch size of its own."
    journal.text = f"{result}\n\n{remark}"
    journal.figures = {**dataclasses.asdict(result), "script_batch_size": trials.size_in_script}
