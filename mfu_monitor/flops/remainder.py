"""What watching counts beyond what listening hears, for batches of one kind.

    a batch's count = what was heard in it + the remainder

In most eager code the remainder is nothing. It has the kernels that pass no dispatcher (Triton, CUDA graphs, the
compiler's own), and it moves to recomputation the products that only watching can tell from gradients.

For a batch that was not watched, the remainder is exact if a watched batch looked and sounded the same, or if the
watched ones follow a law (fit.py). Otherwise it is estimated from the watched batches that are most like it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from math import log
from typing import NamedTuple

from mfu_monitor.flops.count import Count, Part
from mfu_monitor.flops.fit import Dims, Fit, Parts, Proportion, Sample, Witness, best_fit, proportion_of
from mfu_monitor.flops.listening.sums import Site
from mfu_monitor.schema.records import BACKWARD

MAX_SAMPLES = 128
_AGREE = 0.005  # two counts that differ by less of the FLOPs are the same
_NEGLIGIBLE = 0.001
_NEAR = 0.1  # an estimate uses the sample that is nearest in size, and those within this much more
# Agreements in a row that end a doubt. One surprise may be a change for good, but a second one is hardly that.
_AGREEMENTS = 8
_AGREEMENTS_AFTER_A_SECOND_SURPRISE = 64
_SHAPES_FOR_MASKS = 8  # which are watched for the figure under the other attention convention alone


class Evidence(NamedTuple):
    """What is known of a batch without watching it."""

    witness: Witness
    heard: Count
    elements: float  # of its largest array


class Remainder:
    def __init__(self, attention: str, *, rests_on_values: bool) -> None:
        """`rests_on_values` says that the work depends on values which only watching reads, such as a mask's."""
        self._attention = attention
        self._rests_on_values = rests_on_values
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._has_repeated = False  # a witness has been watched twice, with one result
        self._doubts = 0  # agreements that are owed since one was watched twice with two results
        # The rest follows from the samples.
        self._latest = Count({}, "")  # whose source and gaps the other batches have too
        self._by_witness: dict[Witness, Sample] = {}
        self._shapes: set[Dims] = set()
        self._fit: Fit | None = None
        self._proportion: Proportion | None = None
        self._is_empty = True
        self._is_negligible = True  # under the attention convention that is logged
        self._only_moves = False  # FLOPs from backward to recomputation
        self._follows_heard = True  # rather than the batch's size

    @property
    def hides_nothing(self) -> bool:
        """Whether all of the work is heard, if only as another phase's."""
        return self._is_negligible or self._only_moves

    def wants(self, dims: Dims) -> bool:
        """Whether a batch of this shape would get no exact count unless it is watched."""
        if self._doubts or self._is_empty or dims in self._shapes:
            return False
        if self._is_negligible:
            return len(self._samples) < _SHAPES_FOR_MASKS
        return not (self._proportion or (self._fit and self._fit.covers(dims)))

    def count(self, evidence: Evidence) -> Count:
        evidence = evidence._replace(witness=self._telling(evidence.witness))
        rest = self._derive(evidence.witness)
        is_exact = self._is_negligible or (rest is not None and not self._rests_on_values)
        if rest is None:
            rest = self._estimate(evidence)
        parts = {
            part: flops for part, flops in _sum((1, evidence.heard.parts), (1, rest)).items() if flops > 0
        }
        return dataclasses.replace(self._latest, parts=parts, estimated=not is_exact)

    def _telling(self, witness: Witness) -> Witness:
        """What backward recomputes does not depend on the passes that have no backward, such as a teacher's."""
        if not self._only_moves:
            return witness
        return witness._replace(features=frozenset(filter(_is_backward, witness.features)))

    def _derive(self, witness: Witness) -> Parts | None:
        if self._doubts:
            return None
        if self._is_empty:
            return {}
        if witness in self._by_witness and (self._has_repeated or self.hides_nothing):
            return self._by_witness[witness].rest
        scaled = self._proportion.predict(witness) if self._proportion else None
        return scaled or (self._fit.predict(witness) if self._fit else None)

    def _estimate(self, evidence: Evidence) -> Parts:
        """The mean of the nearest samples, scaled to this batch. Far ones would make attention's share wrong."""
        if evidence.witness in self._by_witness:
            alike = [sample for sample in self._samples if self._telling(sample.witness) == evidence.witness]
            return _sum(*((1 / len(alike), sample.rest) for sample in alike))
        size = self._size(evidence.heard.total(self._attention), evidence.elements)
        sized = [(self._size(sample.heard_flops, sample.elements), sample) for sample in self._samples]
        reach = min(abs(log(other / size)) for other, _ in sized) + _NEAR
        near = [(other, sample) for other, sample in sized if abs(log(other / size)) <= reach]
        scale = size / sum(other for other, _ in near)
        return _sum(*((scale, sample.rest) for _, sample in near))

    def _size(self, heard_flops: float, elements: float) -> float:
        return max(heard_flops if self._follows_heard else elements, 1.0)

    def learn(self, evidence: Evidence, count: Count) -> None:
        """Takes the count of a watched batch."""
        sample = Sample(
            evidence.witness,
            rest=_sum((1, count.parts), (-1, evidence.heard.parts)),
            flops=count.total(self._attention),
            heard_flops=evidence.heard.total(self._attention),
            elements=evidence.elements,
        )
        if before := self._by_witness.get(self._telling(sample.witness)):
            if self._logged(_sum((1, sample.rest), (-1, before.rest))) > _AGREE * sample.flops:
                self._doubt()
            elif self._doubts:
                self._doubts -= 1
                self._has_repeated = True
            else:  # the earlier one is kept, as a mere re-check may not have read the masks
                self._has_repeated = True
                return
        self._latest = count
        self._samples.append(sample)
        self._draw_conclusions()

    def _doubt(self) -> None:
        if self._doubts:
            self._doubts = _AGREEMENTS_AFTER_A_SECOND_SURPRISE
        else:
            self._doubts = _AGREEMENTS
            self._samples.clear()  # they may be of work that is over

    def _draw_conclusions(self) -> None:
        samples = self._samples
        self._only_moves = all(map(self._adds_nothing, samples))
        told = [sample._replace(witness=self._telling(sample.witness)) for sample in samples]
        self._by_witness = {sample.witness: sample for sample in told}
        self._shapes = {witness.dims for witness in self._by_witness}
        self._is_empty = not any(sample.rest for sample in samples)
        is_small = all(self._logged(sample.rest) <= _NEGLIGIBLE * sample.flops for sample in samples)
        self._is_negligible = is_small and not self._doubts
        self._follows_heard = _follows_heard(list(samples))
        self._fit = self._proportion = None
        if not (self._is_empty or self._doubts):
            distinct = list(self._by_witness.values())
            self._fit = best_fit(distinct)
            self._proportion = proportion_of(distinct)

    def _adds_nothing(self, sample: Sample) -> bool:
        """Whether the remainder has recomputation, and as much less of the model's FLOPs."""
        logged = {part: flops for part, flops in sample.rest.items() if part[0] == self._attention}
        recomputed = sum(flops for (_, is_recomputed, _), flops in logged.items() if is_recomputed)
        return abs(sum(logged.values())) < _NEGLIGIBLE * recomputed

    def _logged(self, parts: Parts) -> float:
        """How much these parts change the model FLOPs and the recomputation that are logged."""
        return sum(abs(flops) for (convention, _, _), flops in parts.items() if convention == self._attention)


def _is_backward(feature: tuple[Hashable, float]) -> bool:
    name, _ = feature
    return isinstance(name, Site) and name.phase == BACKWARD


def _follows_heard(samples: list[Sample]) -> bool:
    """Whether the FLOPs that are heard tell more of a batch's work than its size does."""
    if all(2 * sample.heard_flops > sample.flops for sample in samples):
        return True
    if not all(sample.heard_flops and sample.flops for sample in samples):
        return False
    by_heard = _spread(sample.flops / sample.heard_flops for sample in samples)
    return by_heard < _spread(sample.flops / sample.elements for sample in samples)


def _spread(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[-1] / ordered[0]


def _sum(*terms: tuple[float, Parts]) -> Parts:
    """Adds up multiples of parts. The sums are whole FLOPs, and those of nothing are dropped."""
    total: defaultdict[Part, float] = defaultdict(float)
    for factor, parts in terms:
        for part, flops in parts.items():
            total[part] += factor * flops
    return {part: float(round(flops)) for part, flops in total.items() if abs(flops) > 0.5}
