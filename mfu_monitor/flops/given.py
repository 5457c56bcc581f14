"""A count that the user gives: the `flops_per_batch` argument, or else the module's attribute of that name."""

from __future__ import annotations

from typing import Any

from torch import nn

from mfu_monitor.options import Options


class GivenFlops:
    def __init__(self, model: nn.Module, options: Options, *, trains: bool) -> None:
        self._argument = options.flops_per_batch
        self._model = model if trains else nn.Module()  # the attribute includes a backward pass
        self._model_dict = vars(self._model)
        # The class may compute it anew for each batch, as a property does.
        self.is_computed = getattr(type(self._model), "flops_per_batch", None) is not None
        self.look_again()

    def look_again(self) -> None:
        self._has_attribute = hasattr(self._model, "flops_per_batch")

    @property
    def source(self) -> str:
        if self._argument is None:
            return "the module's flops_per_batch attribute"
        return "flops_per_batch argument"

    def value(self) -> Any:
        """A number, a function of the batch, or None."""
        # A module looks long for an attribute that it lacks, so its `__dict__` is asked first.
        if self._argument is None and (self._has_attribute or "flops_per_batch" in self._model_dict):
            return getattr(self._model, "flops_per_batch", None)
        return self._argument
