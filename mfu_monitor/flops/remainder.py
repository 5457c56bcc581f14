"""What watching counts beyond what listening hears, for batches of one kind.

    a batch's count = what was heard in it + the remainder

In most eager code the remainder is nothing. It has the kernels that pass no dispatcher (Triton, CUDA graphs, the
compiler's own), and it moves to recomputation the products that only watching can tell from gradients. For a batch that
was not watched it is derived from the watched ones where they settle it, and otherwise it is an estimate.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict, deque
from math import isclose

from mfu_monitor.flops.count import Count, Part
from mfu_monitor.flops.fit import CONFIRMED_WITHIN, Dims, Fit, Parts, Sample, Witness, best_fit

MAX_SAMPLES = 128
_AGREE = 0.005  # two counts that differ by less of the FLOPs are the same
_NEGLIGIBLE = 0.001
_LOOSE = 0.05  # a fit that has missed by more is no better than an average
_AGREEMENTS = (
    8  # in a row, after which work that once differed between equal witnesses has only changed for good
)
_SHAPES_FOR_MASKS = 8  # which are watched for the figure under the other attention convention alone


class Remainder:
    def __init__(self, attention: str, latest: Count) -> None:
        self.latest = latest  # of a watched batch, whose source and gaps all the others have too
        self._attention = attention
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._by_witness: dict[Witness, Sample] = {}
        self._sizes: dict[
            Witness, tuple[float, float]
        ] = {}  # the FLOPs that were heard, and the batch's elements
        self._fit: Fit | None = None
        self._is_nothing = True  # in the model FLOPs and the recomputation
        self._is_nothing_at_all = True
        self._has_repeated = False  # a witness has been watched twice, with one result
        self._doubts = 0  # agreements that are owed since that last failed

    @property
    def is_empty(self) -> bool:
        return not self._samples

    def wants(self, dims: Dims) -> bool:
        """Whether a batch of this shape would get no exact count unless it is watched."""
        is_new = all(sample.witness.dims != dims for sample in self._samples)
        if self._doubts:
            return False
        if not is_new:
            return not (self._has_repeated or self._is_nothing or len(self._samples) > 1)
        if self._is_nothing:
            return not self._is_nothing_at_all and len(self._samples) < _SHAPES_FOR_MASKS
        is_fitted = self._fit and self._fit.error <= CONFIRMED_WITHIN and self._fit.covers(dims)
        return not (is_fitted or self._shares())

    def count(self, witness: Witness, heard: Count, elements: float) -> Count:
        rest, is_exact = self._derive(witness), True
        if rest is None:
            rest, is_exact = self._estimate(witness, heard, elements), self._is_nothing and not self.is_empty
        parts = {part: heard.parts.get(part, 0.0) + rest.get(part, 0.0) for part in {*heard.parts, *rest}}
        parts = {part: flops for part, flops in parts.items() if flops > 0.5}
        return dataclasses.replace(self.latest, parts=parts, estimated=not is_exact)

    def _derive(self, witness: Witness) -> Parts | None:
        if self._doubts:
            return None
        if witness in self._by_witness and (self._has_repeated or self._is_nothing):
            return self._by_witness[witness].rest
        fitted = self._fit and self._fit.error <= CONFIRMED_WITHIN and self._fit.predict(witness)
        return fitted or self._in_proportion(witness)

    def _shares(self) -> dict[object, float]:
        """The features of which the remainder has been one share in all samples, such as a fused loss's products."""
        features = [dict(sample.witness.features) for sample in self._samples]
        shares = {}
        for name in features[0] if features else ():
            amounts = [each.get(name, 0.0) for each in features]
            if min(amounts) > 0 and max(amounts) > 1.01 * min(amounts):
                found = [sample.rest_flops / n for sample, n in zip(self._samples, amounts, strict=True)]
                if found[0] and all(isclose(share, found[0], rel_tol=1e-6) for share in found):
                    shares[name] = found[0]
        return shares

    def _in_proportion(self, witness: Witness) -> Parts | None:
        features = dict(witness.features)
        flops = [share * features.get(name, 0.0) for name, share in self._shares().items()]
        if not flops or not all(isclose(each, flops[0], rel_tol=_NEGLIGIBLE) for each in flops):
            return None
        latest = self._samples[-1]
        return {part: amount * flops[0] / latest.rest_flops for part, amount in latest.rest.items()}

    def _estimate(self, witness: Witness, heard: Count, elements: float) -> Parts:
        fit = None if self._doubts or self._is_nothing else self._fit
        if fit and fit.error <= _LOOSE and (fitted := fit.predict(witness, loosely=True)):
            return fitted
        # The mean, in proportion to what was heard, or where that is little of the work to the batch's size.
        alike = [sample for sample in self._samples if sample.witness == witness] if not self._doubts else []
        samples = alike or self._samples
        heard_flops, sizes = (sum(self._sizes[sample.witness][i] for sample in samples) for i in (0, 1))
        if 2 * heard_flops > sum(sample.flops for sample in samples):
            scale = heard.total(self._attention) / heard_flops
        else:
            scale = elements / (sizes or 1.0)
        total: defaultdict[Part, float] = defaultdict(float)
        for sample in samples:
            for part, flops in sample.rest.items():
                total[part] += flops * scale
        return total

    def learn(self, witness: Witness, heard: Count, elements: float, count: Count) -> None:
        parts = {*count.parts, *heard.parts}
        rest = {part: count.parts.get(part, 0.0) - heard.parts.get(part, 0.0) for part in parts}
        rest = {part: flops for part, flops in rest.items() if abs(flops) > 0.5}
        flops = count.total(self._attention)
        sample = Sample(witness, rest, flops - heard.total(self._attention), flops)
        before = self._by_witness.get(witness)
        if before and self._size(_minus(rest, before.rest)) <= _AGREE * flops:
            self._has_repeated = True
            if not self._doubts:
                return
            self._doubts -= 1
        elif before:
            if not self._doubts:  # the earlier batches may be of work that is over
                self._samples.clear()
            self._doubts = _AGREEMENTS
        self.latest = count
        self._samples.append(sample)
        self._by_witness = {each.witness: each for each in self._samples}
        self._sizes[witness] = heard.total(self._attention), elements
        self._sizes = {each: self._sizes[each] for each in self._by_witness}
        self._is_nothing = not self._doubts and all(
            self._size(s.rest) <= _NEGLIGIBLE * s.flops for s in self._samples
        )
        self._is_nothing_at_all = not any(each.rest for each in self._samples)
        self._fit = None if self._is_nothing_at_all else best_fit(list(self._by_witness.values()))

    def _size(self, parts: Parts) -> float:
        return sum(abs(flops) for part, flops in parts.items() if part[0] == self._attention)


def _minus(a: Parts, b: Parts) -> Parts:
    return {part: a.get(part, 0.0) - b.get(part, 0.0) for part in {*a, *b}}
