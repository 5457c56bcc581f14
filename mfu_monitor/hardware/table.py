"""The table of peak rates in devices.json, and how the name that a driver reports finds its row.

Names must match whole, apart from letter case, punctuation and vendor words: an unknown device is better than
another device's peak.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources

import msgspec

Tflops = int | float  # so that `devices --json` gives each figure as the file has it

# "VF" is an AMD card inside a virtual machine. If it is only a part of the card, its CU count tells.
_IGNORED_WORDS = {"nvidia", "geforce", "tesla", "amd", "instinct", "intel", "vf"}


@dataclass(frozen=True, kw_only=True)
class Measurement:
    dtype: str
    tflops: Tflops
    method: str  # "mean" is MAMF; "burst" and "sustained" stand beside it
    shape: str
    software: str
    source: str
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class MigMemory:
    """MIG cuts a card's memory into equal slices, each with its own part of the bus.

    The figures are from NVIDIA's MIG user guide, or from the name of the card's largest profile.
    """

    gb: int
    slices: int


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The peak memory bandwidth of a row's devices, or only of those with the given names or SM counts."""

    gb_per_s: int | float
    reported_as: Sequence[str] = ()
    sm_counts: Sequence[int] = ()
    mig: MigMemory | None = None
    source: str = ""  # where it is not among the row's


@dataclass(frozen=True, kw_only=True)
class Row:
    """Dense peaks, with fp32 accumulation, of the unit that torch shows as one device."""

    name: str
    vendor: str
    reported_as: Sequence[str]
    tflops: Mapping[str, Tflops]
    confidence: str
    sources: Sequence[str]
    sm_count: int | None = None
    sm_count_varies: bool = False  # partitions or variants go by the same name
    shared_name: str | None = None  # a name that only the SM count can settle
    note: str = ""
    measurements: tuple[Measurement, ...] = ()
    memory: tuple[Memory, ...] = ()

    def mamf(self, dtype: str) -> Measurement | None:
        """The first listed figure that was taken by the MAMF method."""
        return next((m for m in self.measurements if (m.dtype, m.method) == (dtype, "mean")), None)

    def memory_of(self, name: str, sm_count: int | None) -> Memory | None:
        """The memory of the variant with this name and SM count, if they single one out."""
        fitting = [
            memory
            for memory in self.memory
            if (not memory.reported_as or _card_words(name) in map(_words, memory.reported_as))
            and (not memory.sm_counts or sm_count is None or sm_count in memory.sm_counts)
        ]
        return fitting[0] if len(fitting) == 1 else None


@dataclass(frozen=True)
class Match:
    row: Row | None
    share: float = 1.0  # of the row's SMs
    reason: str = ""  # why there is no row


@cache
def rows() -> tuple[Row, ...]:
    file = resources.files(__package__) / "devices.json"
    return msgspec.json.decode(file.read_bytes(), type=tuple[Row, ...])


def _words(name: str) -> tuple[str, ...]:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", " ", name.lower()))
    return tuple(word for word in words if word not in _IGNORED_WORDS)


def is_mig_slice(name: str) -> bool:
    return "mig" in _words(name)


def _card_words(name: str) -> tuple[str, ...]:
    """A MIG slice is named after its card, with "MIG" and its profile at the end."""
    words = _words(name)
    return words[: words.index("mig")] if is_mig_slice(name) else words


@cache
def _index() -> dict[tuple[str, ...], Row]:
    return {_words(name): row for row in rows() for name in (row.name, *row.reported_as)}


def _not_found(name: str) -> str:
    """Says so, and lists the rows with the same model number, such as the three H100s for "H100"."""
    model = next((word for word in _words(name) if re.search(r"\d", word)), None)
    similar = ", ".join(row.name for row in rows() if model in _words(row.name))
    reason = f"{name!r} is not in the device table"
    return f"{reason} (similar names: {similar})" if similar else reason


def card(name: str) -> Row | None:
    """The row with this name, or that of the card which a MIG slice is cut from."""
    return _index().get(_card_words(name))


def match(name: str, sm_count: int | None = None) -> Match:
    """Finds a device's row by its whole name: "L4" is inside "L40S", and a desktop part's name inside a laptop's."""
    words = _card_words(name)
    is_slice = is_mig_slice(name)
    row = card(name)
    if row is None:
        sharing = [r for r in rows() if r.shared_name and _words(r.shared_name) == words]
        row = next((r for r in sharing if r.sm_count == sm_count), None)
        if row is None and sharing:
            cards = " and ".join(r.name for r in sharing)
            return Match(None, reason=f"{name!r} is reported by both {cards}, which differ in their CU count")
    if row is None:
        return Match(None, reason=_not_found(name))
    if (is_slice or row.sm_count_varies) and sm_count and row.sm_count:
        return Match(row, sm_count / row.sm_count)
    if is_slice:
        return Match(None, reason=f"{name!r} is a MIG slice, and its share of the card's SMs is not known")
    return Match(row)
