"""Reads samples, tokens, padding and shape from a batch, however it is packed."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from mfu_monitor.safety.interrupts import ours

Path = tuple[Any, ...]
Leaf = tuple[Path, Any, tuple[int, ...]]  # where it is, its dtype, its shape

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


class BatchInfo(NamedTuple):
    """Counts are NaN where the batch does not tell them."""

    samples: float
    tokens: float
    token_shapes: tuple[tuple[int, ...], ...]
    masks: tuple[int, ...]  # which leaves are padding masks
    structure: str  # all that must be equal for two batches to be the same kind
    dims: tuple[int, ...]  # every size of every array
    opaque: bool  # it has no array whose shape would tell the work, only text, say
    boundaries: int | None = None  # which leaf marks packed documents, and may be padded with empty ones


def _collect(value: Any, path: Path, leaves: list[Leaf], arrays: list[Any]) -> None:
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            leaves.append(((*path, "ragged"), value.dtype, (value.size(0), value.numel())))
        else:
            leaves.append((path, value.dtype, value.shape))
        arrays.append(value)
    elif value is UNSEEN:
        leaves.append((path, None, ()))
        arrays.append(value)
    elif isinstance(value, _SCALARS) or len(path) >= MAX_DEPTH:
        return
    elif type(value) is dict or isinstance(value, Mapping):
        for key, item in value.items():
            _collect(item, (*path, key), leaves, arrays)
    elif isinstance(value, PackedSequence):
        leaves.append(((*path, "ragged"), value.data.dtype, (int(value.batch_sizes[0]), value.data.numel())))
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


def _name(leaf: Leaf) -> str:
    return next((key.lower() for key in reversed(leaf[0]) if isinstance(key, str) and key != "ragged"), "")


def _is_ids(leaf: Leaf) -> bool:
    return str(leaf[1]).removeprefix("torch.") in _ID_DTYPES


def _main_input(leaves: tuple[Leaf, ...]) -> Leaf | None:
    inputs = [leaf for leaf in leaves if leaf[2] and not _NOT_INPUT.search(_name(leaf))]
    candidates = [leaf for leaf in inputs if len(leaf[2]) > 1] or inputs or [x for x in leaves if x[2]]
    return candidates[0] if candidates else None


def _token_leaves(leaves: tuple[Leaf, ...], main: Leaf | None) -> list[Leaf]:
    named = [
        leaf
        for leaf in leaves
        if _TOKENS.search(_name(leaf))
        and not re.search("decoder|label|target|num_", _name(leaf))
        and "int" in str(leaf[1])
        and leaf[2]
    ]
    if named:  # beside `input_ids` itself, a field such as `prompt_input_ids` is a part of it
        return [leaf for leaf in named if _name(leaf) == "input_ids"] or named
    # Without a telling name, only a main input of [rows, length] integers is text. Class labels are neither.
    is_text = main and len(main[2]) == 2 and _is_ids(main)
    if main and is_text and not _NOT_TEXT.search(_name(main)) and not _NOT_INPUT.search(_name(main)):
        return [main]
    return []


def _samples(leaves: tuple[Leaf, ...], main: Leaf | None, tokens: list[Leaf]) -> float:
    by_name = {_name(leaf): leaf for leaf in leaves}
    for boundaries in ("ptr", "cu_seqlens", "cu_seq_lens_q"):  # graphs or documents, packed end to end
        if boundaries in by_name and len(by_name[boundaries][2]) == 1:
            return by_name[boundaries][2][0] - 1
    if tokens:
        twins = [leaf for leaf in tokens if _name(leaf) == _name(tokens[0])]  # one for each combined loader
        return sum(shape[0] if len(shape) > 1 else 1 for _, _, shape in twins)
    if main is None:
        return math.nan
    return _listed_samples(leaves, main) or main[2][0]


def _listed_samples(leaves: tuple[Leaf, ...], main: Leaf) -> int:
    """How many, if the main input is the first of a list of samples and not of a list of the batch's fields."""
    path, dtype, shape = main
    if not path or not isinstance(path[-1], int):
        return 0
    items = [leaf for leaf in leaves if leaf[0][:-1] == path[:-1]]
    if any((leaf[1], len(leaf[2])) != (dtype, len(shape)) for leaf in items):
        return 0
    varies = [len(set(sizes)) > 1 for sizes in zip(*(leaf[2] for leaf in items), strict=True)]
    if len(path) == 1:  # more often the batch's fields, which share their first size
        are_images = len(shape) == 3 and shape[0] == 3 and varies == [False, True, True]
        return len(items) if are_images or (len(items) > 3 and varies[0] and not any(varies[1:])) else 0
    rows = {leaf[2][0] for leaf in leaves if leaf[2] and leaf[0][:-1] != path[:-1]}
    has_own_rows = varies[0] or (len(items) in rows and shape[0] not in rows)
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    return len(items) if is_image or has_own_rows or _TOKENS.search(_name(main)) else 0


@lru_cache(maxsize=1024)
def _understand(leaves: tuple[Leaf, ...]) -> BatchInfo:
    main = _main_input(leaves)
    tokens = _token_leaves(leaves, main)
    shapes = [tuple(shape) for _, _, shape in tokens]
    count = sum(shape[1] if path[-1:] == ("ragged",) else math.prod(shape) for path, _, shape in tokens)
    masks = [
        index
        for index, leaf in enumerate(leaves)
        if tuple(leaf[2]) in shapes and _MASK.search(_name(leaf)) and "decoder" not in _name(leaf)
    ]
    return BatchInfo(
        samples=float(_samples(leaves, main, tokens)),
        tokens=float(count) if tokens else math.nan,
        token_shapes=tuple(shapes),
        masks=tuple(masks) if len(masks) == len(tokens) else (),
        structure=str([(path, dtype, len(shape)) for path, dtype, shape in leaves]),
        dims=tuple(int(size) for _, _, shape in leaves for size in shape),
        opaque=bool(leaves) and all(dtype is None for _, dtype, _ in leaves),
        boundaries=next(
            (i for i, leaf in enumerate(leaves) if _name(leaf) == "cu_seq_lens_q" and len(leaf[2]) == 1), None
        ),
    )


def inspect(batch: Any) -> tuple[BatchInfo, list[Any]]:
    """What a batch holds, and its padding masks. No value is read, so the device is not waited for."""
    leaves: list[Leaf] = []
    arrays: list[Any] = []
    _collect(batch, (), leaves, arrays)
    info = _understand(tuple(leaves))
    return info, [arrays[index] for index in info.masks]


def count_samples(batch: Any, info: BatchInfo) -> Any:
    """A number, or a host tensor like that of `count_unpadded`."""
    if info.boundaries is None:
        return info.samples
    arrays: list[Any] = []
    _collect(batch, (), [], arrays)
    return count_unpadded([torch.as_tensor(arrays[info.boundaries]).diff()])


def sequences_per_example(batch: Any, examples: int) -> int:
    """How many rows of tokens a collator made of each example: 2 where it stacks preference pairs, else 1."""
    try:
        info, _ = inspect(batch)
    except ours():  # the meter reports a batch that cannot be read
        return 1
    stacked = info.token_shapes and info.boundaries is None and info.samples % examples == 0
    return int(info.samples // examples) if stacked else 1


def count_unpadded(masks: list[Any]) -> Any:
    """A host tensor that holds the number once the device has reached the next mark."""
    counts = [torch.count_nonzero(torch.as_tensor(mask)) for mask in masks]
    total = sum(counts[1:], counts[0])
    return total.to("cpu", non_blocking=True)
