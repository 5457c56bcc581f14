"""Reads samples, tokens, padding and shape from a batch, however it is packed.

Each batch is only taken apart into its leaves. What they mean is worked out once for each set of names and shapes.
"""

from __future__ import annotations

import dataclasses
import math
import re
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from mfu_monitor.safety.interrupts import ours

UNSEEN = object()  # stands for a batch that the step fetches itself
MAX_DEPTH = 5
_TOKENS = re.compile(r"(^|_)(input_ids|token_ids|tokens|input_tokens)$")
_MASK = re.compile(r"(^|_)(attention_mask|attn_mask)$")
_NOT_INPUT = re.compile(
    r"label|target|mask|position|type_ids|segment|^y$|ind(ex|ices)|lengths?$|lens$|seqlen|weights?$|^ptr$|^(sample_)?id$"
)
_NOT_TEXT = re.compile(r"image|img|pixel|feature|audio|video|categor")
_ID_DTYPES = ("int64", "int32", "int16", "uint16", "uint32")
_SCALARS = (str, bytes, int, float, type(None))


class Leaf(NamedTuple):
    """An array of a batch, or a list that stands for one and has no dtype."""

    path: tuple[Any, ...]
    dtype: Any
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return next(
            (key.lower() for key in reversed(self.path) if isinstance(key, str) and key != _RAGGED), ""
        )

    @property
    def elements(self) -> int:
        return self.shape[1] if self.path[-1:] == (_RAGGED,) else math.prod(self.shape)


_RAGGED = "ragged"  # ends the path of a leaf whose shape is (rows, elements in all of them)


@dataclasses.dataclass(frozen=True, slots=True)
class BatchInfo:
    """Counts are NaN where the batch does not tell them."""

    samples: float
    tokens: float
    token_shapes: tuple[tuple[int, ...], ...]
    masks: tuple[int, ...]  # which leaves are padding masks
    boundaries: int | None  # which leaf marks packed documents, and may be padded with empty ones
    positions: int | None  # which leaf marks them by starting again, where there is no such leaf
    has_values_to_count: bool  # in any of those
    first_tokens: int | None  # which leaf
    structure: str  # all that must be equal for two batches to be the same kind
    dims: tuple[int, ...]  # every size of every array
    leaves: tuple[Leaf, ...]
    is_not_text: bool  # its main input is integers under a name such as "categories"
    elements: int  # of the largest array, or 1
    opaque: bool  # it has no array whose shape would tell the work, only text, say


def _collect(value: Any, path: tuple[Any, ...], leaves: list[tuple[Any, ...]], arrays: list[Any]) -> None:
    """This can run at every batch, so a leaf is still a plain tuple."""
    if isinstance(value, Tensor):
        if value.is_nested:
            leaves.append(((*path, _RAGGED), value.dtype, (value.size(0), value.numel())))
        else:
            leaves.append((path, value.dtype, value.shape))
        arrays.append(value)
    elif value is UNSEEN:
        leaves.append((path, None, ()))
        arrays.append(value)
    elif isinstance(value, _SCALARS) or len(path) >= MAX_DEPTH:
        return
    elif isinstance(value, Mapping):
        for key, item in value.items():
            _collect(item, (*path, key), leaves, arrays)
    elif isinstance(value, PackedSequence):
        leaves.append(((*path, _RAGGED), value.data.dtype, (int(value.batch_sizes[0]), value.data.numel())))
        arrays.append(value.data)
    elif isinstance(value, tuple | list):
        if path and value and isinstance(value[0], _SCALARS):  # strings, or values that were not collated
            leaves.append((path, None, (len(value),)))
            arrays.append(value)
        elif value and all(isinstance(item, str) for item in value):
            _collect(value, ("text",), leaves, arrays)
        else:
            for key, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
                _collect(item, (*path, key), leaves, arrays)
    elif isinstance(value, np.ndarray):
        leaves.append((path, value.dtype, value.shape))
        arrays.append(value)
    elif dataclasses.is_dataclass(value):
        _collect({f.name: getattr(value, f.name) for f in dataclasses.fields(value)}, path, leaves, arrays)
    elif hasattr(value, "to_dict"):  # a graph batch, for one
        _collect(value.to_dict(), path, leaves, arrays)
    elif hasattr(value, "__dict__") and not hasattr(value, "__next__"):
        _collect({k: v for k, v in vars(value).items() if not k.startswith("_")}, path, leaves, arrays)


def _is_ids(leaf: Leaf) -> bool:
    return str(leaf.dtype).removeprefix("torch.") in _ID_DTYPES


def _main_input(leaves: tuple[Leaf, ...]) -> Leaf | None:
    inputs = [leaf for leaf in leaves if leaf.shape and not _NOT_INPUT.search(leaf.name)]
    candidates = [leaf for leaf in inputs if len(leaf.shape) > 1] or inputs or [x for x in leaves if x.shape]
    return candidates[0] if candidates else None


def _token_leaves(leaves: tuple[Leaf, ...], main: Leaf | None) -> list[Leaf]:
    named = [
        leaf
        for leaf in leaves
        if _TOKENS.search(leaf.name)
        and not re.search("decoder|label|target|num_", leaf.name)
        and "int" in str(leaf.dtype)
        and leaf.shape
    ]
    if named:  # beside `input_ids` itself, a field such as `prompt_input_ids` is a part of it
        return [leaf for leaf in named if leaf.name == "input_ids"] or named
    # Without a telling name, only a main input of [rows, length] integers is text. Class labels are neither.
    is_text = main and len(main.shape) == 2 and _is_ids(main)
    if main and is_text and not _NOT_TEXT.search(main.name) and not _NOT_INPUT.search(main.name):
        return [main]
    return []


def _samples(leaves: tuple[Leaf, ...], main: Leaf | None, tokens: list[Leaf]) -> float:
    by_name = {leaf.name: leaf for leaf in leaves}
    for boundaries in ("ptr", "cu_seqlens", "cu_seq_lens_q"):  # graphs or documents, packed end to end
        if boundaries in by_name and len(by_name[boundaries].shape) == 1:
            return by_name[boundaries].shape[0] - 1
    if tokens:
        twins = [leaf for leaf in tokens if leaf.name == tokens[0].name]  # one for each combined loader
        return sum(leaf.shape[0] if len(leaf.shape) > 1 else 1 for leaf in twins)
    if main is None:
        return math.nan
    if main.dtype is None and isinstance(main.path[0], int) and isinstance(main.path[-1], str):
        return math.nan  # a list inside one of several records that were not collated
    return _listed_samples(leaves, main) or main.shape[0]


def _listed_samples(leaves: tuple[Leaf, ...], main: Leaf) -> int:
    """Counts the list that the main input begins, if it holds samples and not the batch's fields. Or else 0."""
    path, dtype, shape = main
    if not path or not isinstance(path[-1], int):
        return 0
    items = [leaf for leaf in leaves if leaf.path[:-1] == path[:-1]]
    if any((leaf.dtype, len(leaf.shape)) != (dtype, len(shape)) for leaf in items):
        return 0
    varies = [len(set(sizes)) > 1 for sizes in zip(*(leaf.shape for leaf in items), strict=True)]
    if len(path) == 1:  # more often the batch's fields, which share their first size
        are_images = len(shape) == 3 and shape[0] == 3 and varies == [False, True, True]
        return len(items) if are_images or (len(items) > 3 and varies[0] and not any(varies[1:])) else 0
    rows = {leaf.shape[0] for leaf in leaves if leaf.shape and leaf.path[:-1] != path[:-1]}
    has_own_rows = varies[0] or (len(items) in rows and shape[0] not in rows)
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    return len(items) if is_image or has_own_rows or _TOKENS.search(main.name) else 0


@lru_cache(maxsize=1024)
def _understand(collected: tuple[tuple[Any, ...], ...]) -> BatchInfo:
    leaves = tuple(Leaf(path, dtype, tuple(shape)) for path, dtype, shape in collected)
    main = _main_input(leaves)
    tokens = _token_leaves(leaves, main)
    shapes = tuple(leaf.shape for leaf in tokens)
    masks = tuple(
        index
        for index, leaf in enumerate(leaves)
        if leaf.shape in shapes and _MASK.search(leaf.name) and "decoder" not in leaf.name
    )
    masks = masks if len(masks) == len(tokens) else ()
    packed = (i for i, leaf in enumerate(leaves) if leaf.name == "cu_seq_lens_q" and len(leaf.shape) == 1)
    boundaries = next(packed, None)
    restarts = (i for i, leaf in enumerate(leaves) if leaf.name == "position_ids" and (leaf.shape,) == shapes)
    positions = next(restarts, None) if boundaries is None and shapes and shapes[0][-1] > 1 else None
    return BatchInfo(
        samples=float(_samples(leaves, main, tokens)),
        tokens=float(sum(leaf.elements for leaf in tokens)) if tokens else math.nan,
        token_shapes=shapes,
        masks=masks,
        boundaries=boundaries,
        positions=positions,
        has_values_to_count=bool(masks) or boundaries is not None or positions is not None,
        first_tokens=leaves.index(tokens[0]) if tokens else None,
        structure=str([(leaf.path, leaf.dtype, len(leaf.shape)) for leaf in leaves]),
        dims=tuple(int(size) for leaf in leaves for size in leaf.shape),
        leaves=leaves,
        is_not_text=bool(main and not tokens and _is_ids(main) and _NOT_TEXT.search(main.name)),
        elements=max((leaf.elements for leaf in leaves), default=1) or 1,
        opaque=bool(leaves) and all(leaf.dtype is None for leaf in leaves),
    )


def inspect(batch: Any) -> tuple[BatchInfo, list[Any]]:
    """What a batch holds, and its arrays. No value is read, so the device is not waited for."""
    leaves: list[tuple[Any, ...]] = []
    arrays: list[Any] = []
    _collect(batch, (), leaves, arrays)
    return _understand(tuple(leaves)), arrays


def info_of(batch: Any) -> BatchInfo:
    info, _ = inspect(batch)
    return info


def token_ids(batch: Any) -> Tensor | None:
    info, arrays = inspect(batch)
    return None if info.first_tokens is None else arrays[info.first_tokens]


def signature_of(batch: Any) -> list[Any]:
    """Two are equal only if `inspect` says the same of both. It is quicker for a dict, list or tuple of tensors."""
    items: Iterable[tuple[Any, Any]] = ((None, batch),)
    if type(batch) is dict:
        items = batch.items()
    elif type(batch) in (list, tuple):
        items = enumerate(batch)
    signature: list[Any] = []
    for key, item in items:
        if type(item) is not Tensor or item.is_nested:
            return [info_of(batch)]
        signature += key, item.dtype, item.shape
    return signature


def count_values(info: BatchInfo, arrays: list[Any]) -> tuple[Any, Any]:
    """The samples and the tokens that are no padding.

    Each is a number, or a host tensor that holds it once the device has reached the next mark.
    """
    samples: Any = info.samples
    if info.boundaries is not None:
        samples = _count_nonzero(torch.as_tensor(arrays[info.boundaries]).diff())
    elif info.positions is not None:
        mask = arrays[info.masks[0]] if info.masks else None
        samples = _count_nonzero(*_document_starts(torch.as_tensor(arrays[info.positions]), mask))
    return samples, _count_nonzero(*[arrays[index] for index in info.masks]) if info.masks else math.nan


def _document_starts(positions: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    """A document is a stretch of rising positions. Padding has equal ones or is masked, and so is no document."""
    rises = positions[..., 1:] > positions[..., :-1]
    if mask is not None:
        rises = rises.logical_and(torch.as_tensor(mask)[..., 1:])
    return rises[..., 0], rises[..., 1:] > rises[..., :-1]


def _count_nonzero(first: Any, *others: Any) -> Tensor:
    total = torch.count_nonzero(first if isinstance(first, Tensor) else torch.as_tensor(first))
    for array in others:
        total = total + torch.count_nonzero(torch.as_tensor(array))
    return total if total.is_cpu else total.to("cpu", non_blocking=True)


def sequences_per_example(batch: Any, examples: int) -> int:
    """How many rows of tokens a collator made of each example: 2 where it stacks preference pairs, else 1."""
    try:
        info = info_of(batch)
    except ours():  # the meter reports a batch that cannot be read
        return 1
    stacked = info.token_shapes and info.boundaries is None and info.samples % examples == 0
    return int(info.samples // examples) if stacked else 1


class SeenRows:
    """Remembers data without keeping it alive. Views of the same rows are the same data, until they are refilled."""

    def __init__(self) -> None:
        self._wholes: dict[tuple[Any, ...], weakref.ref[Tensor]] = {}
        self.clear = self._wholes.clear

    def add(self, data: Tensor, use: object = None) -> None:
        self._wholes[_rows_of(data), use] = weakref.ref(_whole(data))

    def has(self, data: Tensor, use: object = None) -> bool:
        reference = self._wholes.get((_rows_of(data), use))
        return reference is not None and reference() is not None  # a new tensor may have a dead one's id


def _whole(data: Tensor) -> Tensor:
    return data if data._base is None else data._base


def _rows_of(data: Tensor) -> tuple[Any, ...]:
    version = 0 if data.is_inference() else data._version
    is_dense = data.layout is torch.strided and not data.is_nested
    return id(_whole(data)), version, (data.storage_offset(), data.shape[:1]) if is_dense else None
