"""Tells whether the result of a call came from the operators that we saw inside it.

A C++ extension or NumPy leaves a trace even though it is not seen: values appear in memory that no operator wrote.
"""

from __future__ import annotations

import enum
import weakref
from typing import Any

import torch

from mfu_monitor.flops.formulas.calls import has_values
from mfu_monitor.torch_compat import internals


class _Content(enum.Enum):
    # Never written, or filled outside torch: whoever uses it relies on a writer that we did not see.
    UNSEEN = enum.auto()
    CONSTANT = enum.auto()  # zeros or a literal: worth using as it is, but a kernel may also add to it


_EMPTY = {
    f"aten::{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
}
_ZEROS = {"aten::zeros", "aten::zeros_like", "aten::new_zeros", "aten::zero_"}


class Provenance:
    """Follows one call. `given` are its arguments, and `to_fill` those of them that are there to take its results."""

    def __init__(self, given: Any, to_fill: Any = ()) -> None:
        self._given = internals.storage_ids(given)
        # By the storage's id. The reference tells whether the id has since gone to another storage.
        self._contents: dict[int, tuple[weakref.ref[Any], _Content]] = {}
        self._used_unseen = False
        self._to_fill = internals.storage_ids(to_fill)

    def _content(self, tensor: torch.Tensor) -> _Content | None:
        storage = internals.storage_of(tensor)
        reference, content = self._contents.get(id(storage), (None, None))
        return content if reference and reference() is storage and tensor.numel() else None

    def _mark(self, tensors: Any, content: _Content) -> None:
        for storage in map(internals.storage_of, internals.tensors_in(tensors)):
            if storage is not None:
                self._contents[id(storage)] = weakref.ref(storage), content

    def wrote(self, tensors: Any) -> None:
        written = internals.storage_ids(tensors)
        self._to_fill -= written
        self._given |= written
        for storage in map(internals.storage_of, internals.tensors_in(tensors)):
            self._contents.pop(id(storage), None)

    def follow(self, func: Any, name: str, args: Any, kwargs: Any, out: Any) -> None:
        """Call this for each operator inside the call."""
        if name in _EMPTY or name in _ZEROS:
            self._mark(out, _Content.UNSEEN if name in _EMPTY else _Content.CONSTANT)
        elif name == "aten::lift_fresh":  # `torch.tensor` or `from_numpy`
            self._mark(out, _Content.UNSEEN if out.ndim > 1 and _is_foreign(out) else _Content.CONSTANT)
        elif not name.startswith("aten::"):  # such as a collective, whose schema does not say what it writes
            self.wrote((args, kwargs))
        elif self._contents or self._to_fill:
            self._follow_values(func, name, args, kwargs, out)

    def _follow_values(self, func: Any, name: str, args: Any, kwargs: Any, out: Any) -> None:
        written = internals.written_tensors(func, args, kwargs)
        # Of these, the first argument gives only a shape or a background.
        ignores_first = kwargs.get("beta") == 0 or any(
            s in name for s in ("_like", "::new_", "scatter", "index_")
        )
        given = internals.tensors_in((args[1:] if ignores_first else args, kwargs))
        read = [self._content(t) for t in given if not any(t is each for each in written)]
        is_view = not written and internals.storage_ids(out) <= internals.storage_ids((args, kwargs))
        if is_view:
            return
        if read and all(read) and not written:  # a cast or a sum of it
            self._mark(out, _Content.UNSEEN if _Content.UNSEEN in read else _Content.CONSTANT)
        else:
            self._used_unseen |= _Content.UNSEEN in read
            self.wrote(written)

    def is_unseen(self, results: Any, may_read: bool) -> bool:
        if self._used_unseen or self._to_fill - {None}:
            return True
        for result in internals.tensors_in(results):
            content = self._content(result)
            if content is _Content.CONSTANT:
                if may_read and has_values(result) and result.is_floating_point() and result.any():
                    return True
            elif content or (_is_foreign(result) and not internals.storage_ids(result) <= self._given):
                return True
        return False


def _is_foreign(tensor: torch.Tensor) -> bool:
    """Whether its memory is another library's, such as NumPy's or CuPy's."""
    storage = internals.storage_of(tensor)
    return storage is not None and not storage.resizable()
