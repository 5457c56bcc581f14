"""Runs a validation step in the batch-size search's trials, where `val_dataloader()` shares the batch size.

Validation that cannot be rehearsed does not end the search. It is left out, with a warning.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mfu_monitor.hardware.memory import is_out_of_memory
from mfu_monitor.integrations import lightning_internals as internals
from mfu_monitor.integrations.lightning_search_data import TrialData, have_same_sizes, one_shot_streams
from mfu_monitor.safety.interrupts import ours
from mfu_monitor.safety.warn_once import describe, warn


class TrialValidation:
    """It is made and used inside a rehearsal. `is_tried` says whether there is anything to `run`."""

    def __init__(self, trainer: Any, data: TrialData, attribute: str, sizes: Sequence[int]) -> None:
        self._trainer = trainer
        self._data = data
        self._attribute = attribute
        self.is_tried = False
        if internals.validates_own_data(trainer):
            with self._or_left_out(), data.borrowed():
                self.is_tried = self._shares_size(sizes[0], sizes[-1])

    def run(self, size: int) -> None:
        with self._or_left_out():
            loader = self._loader(size)
            with self._data.borrowed(loader.flattened):
                internals.rehearse_validation(self._trainer, loader)

    def _shares_size(self, smallest: int, largest: int) -> bool:
        """A loader that does not tell its batch size is taken to share it."""
        large, small = self._loader(largest + 1).flattened, self._loader(smallest).flattened
        if have_same_sizes(small, large):
            return False
        if internals.fetches_itself(self._trainer.lightning_module, "validation_step"):
            raise ValueError("validation_step takes dataloader_iter")
        if one_shot_streams(small).keys() & one_shot_streams(large).keys():
            raise ValueError("the validation data can be read only once")
        return True

    def _loader(self, size: int) -> Any:
        internals.set_setting(self._trainer.lightning_module, self._attribute, size)
        return internals.validation_loader(self._trainer)

    @contextmanager
    def _or_left_out(self) -> Iterator[None]:
        try:
            yield
        except ours() as error:
            if is_out_of_memory(error):
                raise
            self.is_tried = False
            warn(
                f"the search could not try a validation step ({describe(error)}), so validation may not fit at "
                f"the size that it finds. Give val_dataloader() a batch size other than `{self._attribute}`."
            )
