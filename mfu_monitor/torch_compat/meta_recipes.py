"""Works out on the CPU what a meta tensor would hold, from the operators that made it.

A `Recipe` is one operator with its arguments. Weights, and what is computed from them alone, have no recipe and read
as zeros. A large tensor is never made whole: one row of a mask needs only that row of each of its operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mfu_monitor.torch_compat import internals

_SMALL = 1 << 20  # elements; a tensor up to this size is computed whole, and kept
_LARGEST = 1 << 25
_ELEMENTWISE = {"_to_copy", "clone", "copy", "fill", "zero", "masked_fill", "where", "floor_divide", "rsub"}
_ELEMENTWISE |= {"__and", "__or", "__iand", "__ior", "tril", "triu"}
# These mix values along their `dim` only. By default that is the first for `cat`, and the last for the others.
_ALONG_DIM = {
    "cat",
    "topk",
    "sort",
    "scatter",
    "scatter_add",
    "gather",
    "cumsum",
    "max",
    "amax",
    "sum",
    "any",
}

Box = Sequence[range]  # a range of indices for each dimension


class TooLargeError(RuntimeError):
    pass


@dataclass(frozen=True, slots=True)
class View:
    """A tensor as it was at one moment: its place in the result of a recipe."""

    recipe: Recipe | None
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def is_small(self) -> bool:
        return math.prod(self.size) <= _SMALL and (self.recipe is None or self.recipe.is_small)

    def narrow(self, box: Box) -> View:
        skipped = sum(part.start * step for part, step in zip(box, self.stride, strict=True))
        return replace(self, size=tuple(map(len, box)), offset=self.offset + skipped)

    def read(self) -> torch.Tensor:
        """The values, which must not be written to."""
        if self.recipe is None or 0 in self.size:
            return torch.zeros((), dtype=self.dtype, device="cpu").expand(self.size)
        last = self.offset + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))
        values, start = self.recipe.span(self.offset, last)
        return values.as_strided(self.size, self.stride, values.storage_offset() + self.offset - start)


def map_nested(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Changes each `kind` among an operator's arguments. Lists become tuples, which can be hashed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list | tuple):
        return tuple([map_nested(item, kind, change) for item in tree])
    return tree


@dataclass(eq=False)
class Recipe:
    """What one storage holds. It is `values`, or `fill` everywhere, or else a result of `operator`."""

    layout: View
    values: torch.Tensor | None = None  # in the order of the storage
    fill: Any = None
    operator: Any = None
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()
    output: int = 0
    base: View | None = None  # the whole storage as it was, if the operator writes to a part of it
    is_guess: bool = False  # zeros stood in for something
    is_choice: bool = False  # and indices or booleans came of them, as in a top-k
    is_small: bool = True  # and so is all that it is made from
    latest: tuple[Box, torch.Tensor] | None = None  # the part last computed, which two operators may need

    def span(self, first: int, last: int) -> tuple[torch.Tensor, int]:
        """A run of the storage that covers these two positions, and where it starts."""
        size, stride = self.layout.size, self.layout.stride
        order = sorted(range(len(size)), key=lambda dim: -stride[dim])
        box = [range(n) for n in size]
        if self.values is None and not self.is_small:
            for dim in order:
                if size[dim] > 1:
                    box[dim] = range(first // stride[dim] % size[dim], last // stride[dim] % size[dim] + 1)
                    if len(box[dim]) > 1:
                        break
            if self.latest and self.latest[0] == box:
                return self.latest[1], self.layout.narrow(box).offset
            if (part := self._part(box)) is not None:
                part = part.permute(order).contiguous().view(-1)
                self.latest = (box, part) if len(part) <= _SMALL else None
                return part, self.layout.narrow(box).offset
        if self.values is None:
            self.values = self._whole().permute(order).contiguous().view(-1)
        return self.values, 0

    def _whole(self) -> torch.Tensor:
        _check_size(self.layout.size)
        if self.operator is None:
            return self._filled(self.layout.size)
        if self.base is None:
            return self._run(View.read)
        storage, target = self.base.read().clone(), self.args[0]
        written = storage.as_strided(target.size, target.stride, target.offset)
        self.operator(written, *map_nested(self.args[1:], View, View.read), **self._keywords(View.read))
        return storage

    def _filled(self, size: Sequence[int]) -> torch.Tensor:
        return torch.full(size, self.fill, dtype=self.layout.dtype, device="cpu")

    def _keywords(self, read: Callable[[View], torch.Tensor]) -> dict[str, Any]:
        return {name: "cpu" if name == "device" else map_nested(v, View, read) for name, v in self.kwargs}

    def _run(self, read: Callable[[View], torch.Tensor], args: tuple[Any, ...] | None = None) -> torch.Tensor:
        values = list(map_nested(args or self.args, View, read))
        if self.operator._schema.is_mutable:
            values[0] = values[0].clone()
        return internals.tensors_in(self.operator(*values, **self._keywords(read)))[self.output]

    def _mixed_dims(self, name: str) -> set[int] | None:
        """The dimensions in which a result depends on other places than its own. None if that is not known."""
        rank = len(self.layout.size)
        if name in _ELEMENTWISE or name == "searchsorted" or torch.Tag.pointwise in self.operator.tags:
            return set()
        if name == "constant_pad_nd":
            return set(range(rank - len(self.args[1]) // 2, rank))
        if name in _ALONG_DIM and len((self.args[0][0] if name == "cat" else self.args[0]).size) == rank:
            dims = internals.bind(self.operator, self.args, dict(self.kwargs)).get(
                "dim", 0 if name == "cat" else -1
            )
            return {dim % rank for dim in (dims if isinstance(dims, tuple) else (dims,))}
        return None

    def _part(self, box: Box) -> torch.Tensor | None:
        """Computes only this box of the result, if the operator allows that."""
        _check_size(list(map(len, box)))
        if self.operator is None:
            return self._filled(list(map(len, box)))
        name = short_name(self.operator)
        mixed = None if self.base else self._mixed_dims(name)
        if mixed is None:
            return None

        def read(view: View) -> torch.Tensor:
            if name == "searchsorted" and view is self.args[0]:
                return view.narrow([*box[: len(view.size) - 1], range(view.size[-1])]).read()
            dims = enumerate(view.size, len(box) - len(view.size))  # aligned at the end, as in broadcasting
            needed = view.narrow([range(n) if n == 1 or dim in mixed else box[dim] for dim, n in dims])
            _check_size(needed.size)
            return needed.read()

        args = self.args
        if name in ("tril", "triu"):
            args = (args[0], sum(args[1:]) + box[-2].start - box[-1].start)
        result = self._run(read, args)
        for dim in mixed:
            result = result.narrow(dim, box[dim].start, len(box[dim]))
        return result


def short_name(operator: Any) -> str:
    """The same for an operator and its in-place form, such as "add"."""
    return internals.operator_name(operator).partition("::")[2].rstrip("_")


def _check_size(size: Sequence[int]) -> None:
    if math.prod(size) > _LARGEST:
        raise TooLargeError(f"it needs the values of a tensor of {math.prod(size):,} elements")
