"""Decides which batches are watched, and gives the count of all the others.

The first batches of a kind are watched, and so is each new shape until a polynomial predicts the count from the shape.
Where work differs at equal shapes, as with layer drop, a burst of batches is watched and their average is used.
"""

from __future__ import annotations

import dataclasses
import random
import time
from collections import deque
from collections.abc import Hashable

from mfu_monitor.flops.count import Count, LabelKind
from mfu_monitor.flops.fit import CONFIRMED_WITHIN, Dims, Fit, Sample, best_fit
from mfu_monitor.flops.graph_sizes import GraphSizes, put

MAX_KINDS = 32
MAX_SAMPLES = 128
BURST = 16  # consecutive batches watched once work is seen to vary, which shows a cycle of up to 8
PROBE = 8  # and to find out whether it does, when the autograd graph's size has changed

# A watched batch costs about two, so these keep re-checks under 0.25% of a run of any length.
_FIRST_RECHECK = 400
_RECHECK_GAP = (1500, 2500)
_RUN_TIME_PER_REPLAY_TIME = 1000  # a replay takes longer than a step, and is kept under 0.1% of the run
_REPEATS_WHILE_A_RECHECK_WAITS = 20  # for that share of the run to pass
_SAMPLING_GAP = (20, 60)  # while an average is being refined
# After this many watched batches, at most one in `_BATCHES_PER_WATCH` is. The rest get the best fit, or no count.
_WATCH_ALLOWANCE = 256
_BATCHES_PER_WATCH = 100


class _Kind:
    """What is known of the batches that differ in their sizes only. It is in one of three states:

    - At first, the shape is taken to settle the work. A count is the watched one, or else fitted to the shape.
    - `varies`: two batches of one shape have disagreed. After a burst of watched batches, their average is used, and
      it is refined now and then. If the burst shows one lasting change instead, the first state comes back.
    - `varies` and `cyclic`: the burst has shown a cycle, whose average is exact and needs no more samples.

    In the first, an autograd graph of unknown size may start a probe, once between two re-checks (`may_probe`).
    """

    def __init__(self, attention: str, opaque: bool) -> None:
        self._attention = attention
        self._watched: dict[Dims, Count] = {}
        self._predicted: dict[Dims, Count] = {}
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._fit: Fit | None = None
        self._strays = 0  # watched batches in a row with a shape that the cycle did not have
        self._odd_graph = self._probed = (-1, 0)  # a graph's size, and its batch
        self.graphs = GraphSizes(self.lookup)
        self.may_probe = True
        self.varies = False
        self.cyclic = False
        # Batches still to be watched in a row. The first may have initialised something.
        self.owed = PROBE if opaque else 2

    @property
    def wants_samples(self) -> bool:
        return self.varies and not self.cyclic and len(self._samples) < MAX_SAMPLES

    def lookup(self, dims: Dims, *, loosely: bool = False) -> Count | None:
        known = self._predicted.get(dims) or (None if self.varies else self._watched.get(dims))
        if known or self._fit is None:
            return known
        fit = self._fit
        _, latest = self._samples[-1]
        if self.varies:
            label = f"an average of {len(self._samples)} watched batches, as work differs at equal shapes"
            kind = LabelKind.AVERAGE
        elif fit.error <= CONFIRMED_WITHIN:
            label = "fitted to the batch's shape"
            kind = LabelKind.FITTED
        elif loosely:
            label = f"approximate: a fit to the batch's shape that has been up to {fit.error:.1%} off"
            kind = LabelKind.LOOSELY_FITTED
        else:
            return None
        parts = fit.predict(dims, loosely=loosely or self.varies)
        if parts is None:
            return None
        count = dataclasses.replace(latest, parts=parts, label=label, label_kind=kind)
        put(self._predicted, dims, count)
        return count

    def is_settled(self, dims: Dims, nodes: int, batch: int) -> bool:
        is_waiting = self.owed or self.graphs.due > batch
        return not (self.varies or is_waiting) and self.graphs.usual(dims) == nodes

    def see_graph(self, dims: Dims, nodes: int, batch: int) -> Count | None:
        """After an unwatched batch: its count, if its graph tells it from the others of its shape."""
        if not self.varies and self.graphs.is_usual(dims, nodes):
            return None
        known = self.graphs.count_for(dims, nodes)
        if self.varies:
            return known
        if known is None:
            self.graphs.expect_again(nodes, batch)
            self._probe(dims, nodes, batch)
        typical = self.lookup(dims)
        return known if known and typical and not self.agrees(known, typical) else None

    def _probe(self, dims: Dims, nodes: int, batch: int) -> None:
        """Watches the next batches, in the hope that this unknown graph comes again."""
        is_lasting = self._odd_graph == (nodes, batch - 1)
        self._odd_graph = (nodes, batch)
        probed, when = self._probed
        is_fresh = nodes != probed or batch - when > _RECHECK_GAP[0]
        if self.may_probe and is_fresh and self.graphs.usual(dims) is not None:
            self.owed = PROBE
            self.may_probe = False
            self._probed = (nodes, batch)
        elif self.may_probe and is_lasting:
            self.owed = 1
            self.may_probe = False

    def agrees(self, a: Count, b: Count) -> bool:
        convention = self._attention if a.masks_read and b.masks_read else "full"
        ours, theirs = a.by_precision(convention), b.by_precision(convention)
        difference = sum(abs(ours.get(p, 0) - theirs.get(p, 0)) for p in ours.keys() | theirs.keys())
        return difference <= 0.005 * max(a.total(convention), b.total(convention))

    def learn(self, dims: Dims, count: Count, nodes: int) -> None:
        in_burst = self.varies and self.owed > 0
        self.owed = max(self.owed - 1, 0)
        before = self._watched.get(dims)
        if self.cyclic:
            self._strays = 0 if before else self._strays + 1  # a short last batch is no news; a new shape is
            if 0 < self._strays < BURST or any(self.agrees(c, count) for _, c in self._samples):
                return  # the cycle goes on, and one more sample of it would only skew its mean
        expected = self.lookup(dims) if self.graphs.is_uncommon(nodes) else before
        if self.cyclic or (not self.varies and expected and not self.agrees(expected, count)):
            self.varies = self.may_probe = True
            self.cyclic = False
            self.owed = BURST
            self.graphs.forget_usual()
            self._samples.clear()
            self._watched.clear()
            self._predicted.clear()
            self._fit = None
            return
        if before and not self.varies:
            if count.masks_read or not before.masks_read:
                self._watched[dims] = count
            return
        put(self._watched, dims, count)
        self._samples.append((dims, count))
        if in_burst and self.owed == 0:
            self._end_burst()
        self._fit = best_fit(self._samples, self._attention)
        self._predicted.clear()

    def _end_burst(self) -> None:
        samples = list(self._samples)
        if len({dims for dims, _ in samples}) > 1:
            fit = best_fit(samples, self._attention)
            self.varies = fit is None or fit.error > CONFIRMED_WITHIN
            return
        for period in range(1, BURST // 2 + 1):
            if all(self.agrees(a, b) for (_, a), (_, b) in zip(samples, samples[period:], strict=False)):
                # A period of 1 is a lasting change, such as a loss that is switched on.
                self.varies = self.cyclic = period > 1
                whole_cycles = BURST // period * period if self.cyclic else 1
                self._samples = deque(samples[-whole_cycles:], maxlen=MAX_SAMPLES)
                return


class CountCache:
    def __init__(self, attention: str) -> None:
        self._attention = attention
        self._kinds: dict[Hashable, _Kind] = {}
        self._batches = -1
        self._watches = 0
        self._recheck_at = _FIRST_RECHECK
        self._no_recheck_before = 0.0
        self._random = random.Random(0)  # never the user's generator

    def varies(self, key: Hashable) -> bool:
        return key in self._kinds and self._kinds[key].varies

    def next_batch(self, key: Hashable, dims: Dims) -> tuple[Count | None, bool]:
        """The best count there is for this batch, and whether to watch it."""
        self._batches += 1
        kind = self._kinds.get(key)
        count = kind.lookup(dims) if kind else None
        if kind and count and not (kind.owed or kind.graphs.due == self._batches or self._recheck_is_due()):
            return count, False
        if self._watches >= _WATCH_ALLOWANCE + self._batches / _BATCHES_PER_WATCH:
            return (kind.lookup(dims, loosely=True) if kind else None), False
        self._watches += 1
        return count, True

    def _recheck_is_due(self) -> bool:
        return self._batches >= self._recheck_at and time.monotonic() >= self._no_recheck_before

    def see_graph(self, key: Hashable, dims: Dims, nodes: int) -> Count | None:
        """After an unwatched batch: its count, if its autograd graph tells it from others of its shape."""
        return self._kinds[key].see_graph(dims, nodes, self._batches)

    def repeats_allowed(self, key: Hashable, dims: Dims, nodes: int) -> int:
        """How many more batches in a row like this one, with a graph of this size, need not be asked about."""
        kind = self._kinds[key]
        if not (kind.is_settled(dims, nodes, self._batches) and kind.lookup(dims)):
            return 0
        until_recheck = self._recheck_at - self._batches - 1
        return until_recheck if until_recheck >= 0 else _REPEATS_WHILE_A_RECHECK_WAITS

    def skip(self, batches: int) -> None:
        """So many repeats have run."""
        self._batches += batches

    def learn(
        self,
        key: Hashable,
        dims: Dims,
        count: Count,
        *,
        nodes: int = 0,
        replay_s: float = 0.0,
        opaque: bool = False,
    ) -> None:
        if key not in self._kinds:
            put(self._kinds, key, _Kind(self._attention, opaque), MAX_KINDS)
        kind = self._kinds[key]
        kind.graphs.learn(dims, nodes, count, kind.agrees)
        # A rare step that came as expected changes nothing else.
        if kind.graphs.due != self._batches or kind.owed:
            kind.learn(dims, count, nodes)
        now = self._batches
        if now >= self._recheck_at:
            self._recheck_at = now + self._random.randint(*_RECHECK_GAP)
            kind.may_probe = True
        if kind.wants_samples:
            self._recheck_at = min(self._recheck_at, now + self._random.randint(*_SAMPLING_GAP))
        self._no_recheck_before = time.monotonic() + _RUN_TIME_PER_REPLAY_TIME * replay_s
