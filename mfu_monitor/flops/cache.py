"""Decides which batches are watched, and gives the count of all the others from what was heard in them.

The first two batches of a kind are watched. Later ones are watched while that turns estimates into exact counts, and
now and then as a check.
"""

from __future__ import annotations

import dataclasses
import random
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

from mfu_monitor.flops.count import Count, count_of
from mfu_monitor.flops.fit import Dims, Witness
from mfu_monitor.flops.listening.sums import GRAPH, Sums
from mfu_monitor.flops.remainder import Evidence, Remainder
from mfu_monitor.flops.watching.step import SOURCE

MAX_KINDS = 32
MAX_COUNTS = 512  # of each kind
_COMPILERS_OWN = 1.05  # a batch that compiles and sounds this much larger than it is has timed some kernels
_UNREAD = "values that were not read"

# A watched batch costs about two, and ten if the host is the limit. So re-checks take 0.1% to 0.5% of a long run.
_FIRST_RECHECK = 400
_RECHECK_GAP = (1500, 2500)
_RUN_TIME_PER_REPLAY_TIME = 1000  # a replay takes longer than a step, and is kept under 0.1% of the run
_PROMPT_WATCHES = 12  # that follow an estimate soon. Then the gaps between them grow
# So many batches may be watched, and then a share of them: the first pair early in a run, the second later.
_ALLOWANCES = ((12, 1 / 4), (256, 1 / 100))


class Shape(NamedTuple):
    """What is known of a batch before it runs."""

    kind: Hashable  # equal for batches that differ in their sizes only
    dims: Dims
    elements: float  # of its largest array


class _Kind:
    def __init__(self) -> None:
        self.owed = 2  # batches still to be watched. The first may have initialised something
        self.remainders: dict[frozenset[str], Remainder] = {}  # by the names of the work that is not heard
        self.remainder: Remainder | None = None  # the one that learned last
        self.latest: Count | None = None  # of the last batch that was watched
        self.counts: dict[Hashable, Count] = {}  # of the batches since then, by shape and sound
        self.has_estimate = False  # since the last watched batch
        self.watches = 0  # which followed an estimate
        self.not_before = 0  # the next of those


class CountCache:
    def __init__(self, attention: str) -> None:
        self.is_recheck = False  # of the latest batch, if it is watched
        self._attention = attention
        self._kinds: dict[Hashable, _Kind] = {}
        self._batches = -1
        self._watches = 0
        self._recheck_at = _FIRST_RECHECK
        self._no_recheck_before = 0.0
        self._random = random.Random(0)  # never the user's generator

    def should_watch(self, shape: Shape) -> bool:
        """Call this as each batch begins."""
        self._batches += 1
        if self._batches >= self._recheck_at and time.monotonic() < self._no_recheck_before:
            self._recheck_at = self._batches + min(self._batches, _RECHECK_GAP[0])
        kind = self._kinds.get(shape.kind)
        is_first = kind is None or kind.owed > 0
        self.is_recheck = kind is not None and not is_first and not self._would_learn(kind, shape.dims)
        if self.is_recheck and self._batches < self._recheck_at:
            return False
        allowances = _ALLOWANCES[1:] if is_first else _ALLOWANCES
        if any(self._watches >= first + share * self._batches for first, share in allowances):
            return False
        self._watches += 1
        return True

    def _would_learn(self, kind: _Kind, dims: Dims) -> bool:
        if kind.has_estimate and self._batches >= kind.not_before:
            return True
        return kind.remainder is not None and kind.remainder.wants(dims)

    def repeats_allowed(self, shape: Shape) -> int:
        """How many more batches in a row like this one need not be asked about."""
        kind = self._kinds.get(shape.kind)
        if kind is None or kind.owed or kind.has_estimate:
            return 0
        return max(self._recheck_at - self._batches - 1, 0)

    def skip(self, batches: int) -> None:
        """Notes that so many batches have run as repeats, without a call of `should_watch`."""
        self._batches += batches

    def count(self, shape: Shape, heard: Sums) -> Count:
        """Returns the count of a batch that was not watched."""
        kind = self._kinds.get(shape.kind)
        if kind is None or kind.latest is None:
            return dataclasses.replace(count_of(heard.trace(), SOURCE), estimated=True)
        names = self._names(heard)
        key = shape.dims, names, frozenset(heard.flops.items()), frozenset(heard.unheard.items())
        count = kind.counts.get(key)
        if count is None:
            count = _derive(kind.remainders, kind.latest, names, _evidence(shape, heard))
            _put(kind.counts, key, count, MAX_COUNTS)
        kind.has_estimate |= count.estimated
        return count

    def _names(self, heard: Sums) -> frozenset[str]:
        """The sorts of work in a batch that listening cannot count."""
        names = {work.name for work in heard.unheard}
        if not heard.values_read or (self._attention == "masked" and not heard.masks_read):
            names.add(_UNREAD)
        return frozenset(names)

    def latest(self, shape: Shape) -> Count | None:
        """The count of the last batch of this kind that was watched."""
        kind = self._kinds.get(shape.kind)
        return kind.latest if kind else None

    def learn(
        self,
        shape: Shape,
        heard: Sums,
        count: Count,
        *,
        compiled: bool,
        generated: bool = False,
        replay_s: float = 0.0,
    ) -> None:
        """Takes a watched batch's count. If it `compiled` a graph, the compiler may have run products of its own."""
        if shape.kind not in self._kinds:
            _put(self._kinds, shape.kind, _Kind(), MAX_KINDS)
        kind = self._kinds[shape.kind]
        kind.latest = count
        if not (compiled and heard.total() > _COMPILERS_OWN * count.full_with_recomputation()):
            names = self._names(heard)
            if names not in kind.remainders:
                remainder = Remainder(self._attention, rests_on_values=_UNREAD in names)
                _put(kind.remainders, names, remainder, MAX_KINDS)
            kind.remainder = kind.remainders[names]
            kind.remainder.learn(_evidence(shape, heard), count)
        kind.counts.clear()
        # Runs that generate have few steps, so a second watched one would be much of their time.
        is_enough = generated and kind.remainder is not None and kind.remainder.hides_nothing
        kind.owed = 0 if is_enough else max(kind.owed - 1, 0)
        now = self._batches
        if kind.has_estimate:
            kind.has_estimate = False
            kind.watches += 1
            # At even gaps, work that comes in a cycle would always be met at the same point.
            longest_gap = 4 + 4 * max(kind.watches - _PROMPT_WATCHES, 0)
            kind.not_before = now + self._random.randint(2, longest_gap)
        if now >= self._recheck_at:
            self._recheck_at = now + self._random.randint(*_RECHECK_GAP)
        self._no_recheck_before = time.monotonic() + _RUN_TIME_PER_REPLAY_TIME * replay_s


def _evidence(shape: Shape, heard: Sums) -> Evidence:
    witness = Witness(shape.dims, frozenset(heard.features().items()))
    return Evidence(witness, count_of(heard.trace(), SOURCE), shape.elements)


def _derive(
    remainders: dict[frozenset[str], Remainder], latest: Count, names: frozenset[str], evidence: Evidence
) -> Count:
    if names in remainders:
        return remainders[names].count(evidence)
    # No such batch has been watched. A remainder with work that this one lacks would add too much.
    nearest = max((known for known in remainders if known < names), key=len, default=None)
    if GRAPH in names and GRAPH not in (nearest or ()):  # it hides what used to be heard
        count = latest
    elif nearest is None:
        count = dataclasses.replace(latest, parts=evidence.heard.parts)
    else:
        count = remainders[nearest].count(evidence)
    return dataclasses.replace(count, estimated=True)


def _put(table: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    """Adds an entry to a table of limited size. The oldest entry makes room."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
