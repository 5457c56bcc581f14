"""Fits the work that is not heard to the batch's shape and to the work that is, so that few batches are watched.

Matmul, attention and most convolution work is a low-degree polynomial of the sizes that vary, and what a batch
recomputes is a share of some of its products. Work that is neither, as with padding to whole chunks, has no fit.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from typing import NamedTuple

import numpy as np

from mfu_monitor.flops.count import Part

Dims = tuple[int, ...]
Parts = Mapping[Part, float]


class Witness(NamedTuple):
    """All that is known of a batch that was not watched."""

    dims: Dims  # the sizes of its arrays
    features: frozenset[tuple[Hashable, float]]  # `Sums.features` of what was heard


class Sample(NamedTuple):
    """A watched batch."""

    witness: Witness
    rest: Parts  # what it counted beyond what was heard
    flops: float  # its model FLOPs
    heard_flops: float  # those of them that were heard
    elements: float  # of its largest array

    @property
    def rest_flops(self) -> float:
        return self.flops - self.heard_flops


_CONFIRMED_WITHIN = 0.0025  # a fit is used once it predicts each watched shape from the others this well
_EXACT = 1e-7  # an error this small is only rounding
_MAX_VARIABLES = 32


class Proportion(NamedTuple):
    """The rest is a multiple of something that is heard, such as a fused loss's products. It holds for any shape."""

    sample: Sample
    amounts: dict[Hashable, float]  # that sample's, of each feature which it may be a multiple of

    def predict(self, witness: Witness) -> Parts | None:
        """Returns this batch's rest, or None if the features that it may be a multiple of disagree."""
        features = dict(witness.features)
        first, *others = (features.get(name, 0.0) / amount for name, amount in self.amounts.items())
        if not all(isclose(other, first, rel_tol=_CONFIRMED_WITHIN) for other in others):
            return None
        return {part: flops * first for part, flops in self.sample.rest.items()}


def proportion_of(samples: Sequence[Sample]) -> Proportion | None:
    features = [dict(sample.witness.features) for sample in samples]
    latest = samples[-1]

    def explains(name: Hashable) -> bool:
        amounts = [each.get(name, 0.0) for each in features]
        if not (latest.rest_flops and min(amounts) > 0 and max(amounts) > 1.01 * min(amounts)):
            return False
        expected = (latest.rest_flops * amount / amounts[-1] for amount in amounts)
        return all(isclose(s.rest_flops, e, rel_tol=1e-6) for s, e in zip(samples, expected, strict=True))

    amounts = {name: amount for name, amount in features[-1].items() if explains(name)}
    return Proportion(latest, amounts) if amounts else None


@dataclass(frozen=True)
class Fit:
    """The rest is a polynomial of the batch's sizes, plus a multiple of each feature."""

    error: float  # the worst relative miss on a watched batch when fitted without it
    columns: list[int]  # one of each group of sizes that vary together
    twins: np.ndarray  # for each size, the first that has always equalled it
    low: np.ndarray
    high: np.ndarray
    step: np.ndarray  # what all watched sizes are apart by a multiple of; a stride may round those between
    powers: np.ndarray
    scales: dict[Hashable, float]  # the greatest value of each feature
    span: np.ndarray  # an orthonormal basis of the terms that confirmed samples have pinned down
    parts: list[Part]
    weights: np.ndarray

    def covers(self, dims: Dims) -> bool:
        sizes = np.array(dims, dtype=float)
        # Only an exact polynomial is trusted beyond the watched sizes, and not far: code may switch paths.
        margin = np.where(self.low < self.high, 2.0 if self.error < _EXACT else 1.0, 1.0)
        if (sizes * margin < self.low).any() or (sizes > self.high * margin).any():
            return False
        is_on_the_grid = not ((sizes - self.low) % self.step).any()
        return is_on_the_grid and bool((sizes == sizes[self.twins]).all())

    def predict(self, witness: Witness) -> Parts | None:
        """Returns this batch's rest, or None where the watched batches do not settle it."""
        sizes, features = np.array(witness.dims, dtype=float), dict(witness.features)
        if not (self.covers(witness.dims) and features.keys() <= self.scales.keys()):
            return None
        terms = self._terms_at(sizes, features)
        if np.linalg.norm(terms - terms @ self.span.T @ self.span) > 1e-7 * np.linalg.norm(terms):
            return None
        values = terms @ self.weights
        nearest = sizes.clip(self.low, self.high)
        # A count that has not moved with a size may only be between two steps of it.
        is_beyond = not features and (nearest != sizes).any()
        if is_beyond and np.allclose(values, self._terms_at(nearest, features) @ self.weights, 1e-9):
            return None
        return {part: float(round(value)) for part, value in zip(self.parts, values, strict=True)}

    def _terms_at(self, sizes: np.ndarray, features: Mapping[Hashable, float]) -> np.ndarray:
        polynomial = _terms(sizes[None, self.columns] / self.high[self.columns], self.powers)[0]
        return np.concatenate([polynomial, _scaled(features, self.scales)])


def _scaled(features: Mapping[Hashable, float], scales: Mapping[Hashable, float]) -> list[float]:
    return [features.get(name, 0.0) / scale for name, scale in scales.items()]


def _terms(variables: np.ndarray, powers: np.ndarray) -> np.ndarray:
    return (variables[:, None, :] ** powers[None]).prod(axis=2)


def _up_to(variables: int, degree: int) -> list[tuple[int, ...]]:
    picks = (itertools.combinations_with_replacement(range(variables), d) for d in range(degree + 1))
    return [tuple(pick.count(i) for i in range(variables)) for pick in itertools.chain(*picks)]


def _candidates(variables: int) -> Iterator[list[tuple[int, ...]]]:
    """The polynomials to try, each as the exponents of its terms, from the simplest."""
    yield _up_to(variables, 0)
    yield _up_to(variables, 1)
    if not 0 < variables <= 5:
        return
    yield _up_to(variables, 2)
    # Linear in the batch size, whichever size that is, and quadratic in the rest.
    for batch in range(variables):
        for exponents in ((1,), (0, 1)):
            yield [(*p[:batch], e, *p[batch:]) for e in exponents for p in _up_to(variables - 1, 2)]
    if variables == 1:
        yield _up_to(1, 4)  # attention over the patches of a square image
    elif variables <= 3:
        yield list(itertools.product(range(3), repeat=variables))


def _decompose(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    left, strengths, right = np.linalg.svd(terms, full_matrices=False)
    rank = int((strengths > 1e-10 * strengths[0]).sum())
    return left[:, :rank], right[:rank]


def best_fit(samples: Sequence[Sample]) -> Fit | None:
    """The fit that best predicts each sample from the others, if one does so well with two samples to spare."""
    sizes = np.array([sample.witness.dims for sample in samples], dtype=float).reshape(len(samples), -1)
    low, high = sizes.min(axis=0), sizes.max(axis=0)
    first_seen: dict[bytes, int] = {}
    twins = np.array(
        [first_seen.setdefault(column.tobytes(), i) for i, column in enumerate(sizes.T)], dtype=int
    )
    twins = np.where(low < high, twins, np.arange(len(twins)))
    columns = [i for i in first_seen.values() if low[i] < high[i]]
    if len(columns) > _MAX_VARIABLES:
        return None
    parts = sorted({part for sample in samples for part in sample.rest})
    values = np.array([[sample.rest.get(part, 0.0) for part in parts] for sample in samples])
    rests, totals = np.array([(sample.rest_flops, sample.flops) for sample in samples]).T
    scales: dict[Hashable, float] = {}
    for name, amount in itertools.chain(*(sample.witness.features for sample in samples)):
        scales[name] = max(scales.get(name, 1.0), amount)
    features = [_scaled(dict(sample.witness.features), scales) for sample in samples]

    step = np.maximum(np.gcd.reduce((sizes - low).astype(int), axis=0), 1)
    best: Fit | None = None
    for candidate in _candidates(len(columns)):
        powers = np.array(candidate).reshape(len(candidate), len(columns))
        terms = np.hstack([_terms(sizes[:, columns] / high[columns], powers), features])
        basis, _ = _decompose(terms)
        if len(samples) - basis.shape[1] < 2:
            continue
        # Leave-one-out without refitting: a residual over (1 - its leverage) is the miss without that sample.
        slack = 1 - (basis**2).sum(axis=1)
        confirmed = slack > 1e-9  # the others alone would have given this sample's count
        misses = (rests - basis @ (basis.T @ rests))[confirmed] / slack[confirmed]
        error = float(np.max(np.abs(misses) / np.maximum(totals[confirmed], 1)))
        if best is None or error < best.error / 2:
            weights = np.linalg.lstsq(terms, values, rcond=1e-10)[0]
            _, span = _decompose(terms[confirmed])
            best = Fit(error, columns, twins, low, high, step, powers, scales, span, parts, weights)
        if best.error < _EXACT:
            break
    return best if best and best.error <= _CONFIRMED_WITHIN else None
