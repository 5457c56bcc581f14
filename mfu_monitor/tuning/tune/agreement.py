"""Whether a change leaves the loss and the gradients of one batch as they were.

Two runs are compared by the norm of their difference over the norm of the first, on an even sample of each tensor.
A fused kernel drops other values than plain dropout does, so dropout is off, except in compiled code.

Some models turn rounding into large differences, and some draws remain. So a change that misses the tolerance is set
beside what the unchanged model does to itself, under such rounding and other draws. Each side is then the mean of
several draws, since one alone can be as far off as a wrong result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mfu_monitor.flops.watching.isolation import same_randomness
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.tune.calls import Call
from mfu_monitor.tuning.tune.target import Target

_SAMPLE = 2**14  # values of each tensor
_OWN_RUNS = 4


class Difference(NamedTuple):
    loss: float
    # Or that of the outputs, where the loss is computed from them elsewhere, if it is larger.
    gradients: float

    def is_within(self, tolerance: Difference) -> bool:
        return self.loss <= tolerance.loss and self.gradients <= tolerance.gradients


class Precision(NamedTuple):
    rounding: float
    tolerance: Difference


FULL = Precision(2**-23, Difference(loss=1e-4, gradients=1e-3))
REDUCED = Precision(2**-8, Difference(loss=1e-2, gradients=5e-2))  # TF32 and less
_OVER_OWN = Difference(loss=4.0, gradients=1.5)  # one number varies more than the norm of many


class Outcome(NamedTuple):
    losses: Tensor
    outputs: Tensor
    gradients: Tensor

    def difference(self, other: Outcome) -> Difference:
        loss, outputs, gradients = map(_relative_distance, self, other)
        return Difference(loss, max(outputs, gradients))


def _relative_distance(reference: Tensor, other: Tensor) -> float:
    if reference.shape != other.shape:
        return math.inf
    finite = reference.isfinite()
    distance, size = (other - reference)[finite].norm().item(), reference[finite].norm().item()
    if distance == 0:
        return 0.0
    return distance / size if size > 0 and math.isfinite(distance) else math.inf


def _sample(tensor: Tensor) -> Tensor:
    """Returns an even sample, scaled so that its norm is about the tensor's."""
    values = (tensor.to_dense() if tensor.is_sparse else tensor).detach().flatten()
    values = torch.view_as_real(values).flatten() if values.is_complex() else values
    stride = (len(values) // _SAMPLE) | 1  # odd, so that it does not keep to one column
    return values[::stride].float() * math.sqrt(stride)


def _joined(samples: list[Tensor]) -> Tensor:
    return torch.cat([sample.cpu() for sample in samples]).double() if samples else torch.zeros(0)


@contextmanager
def without_dropout() -> Iterator[None]:
    """Turns dropout off by patches: a torch function mode would not reach what a checkpoint runs again."""

    def dropout(original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        return (args[0] if args else kwargs["input"]).clone()  # what follows may write to it

    def attention(original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) > 4:
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        return original(*args, **kwargs | {"dropout_p": 0.0})

    with Patches() as patches:
        patches.around(functional, "dropout", dropout)
        patches.around(functional, "scaled_dot_product_attention", attention)
        yield


class Replay:
    def __init__(self, calls: Sequence[Call], target: Target) -> None:
        self._calls = calls
        self._target = target

    def outcome(self, draws: int = 1) -> Outcome:
        """Runs the calls again. The random draws are the same each time, until a step is run."""
        with same_randomness({self._target.device}):
            return self._mean_of(draws)

    def own_randomness(self) -> Difference:
        with same_randomness({self._target.device}):
            return self._run().difference(self._run())

    def rehearse(self) -> None:
        """If there is too little memory, it shows here, where that can be caught."""
        self.outcome()

    def _mean_of(self, draws: int) -> Outcome:
        mean = self._run()
        for done in range(1, draws):
            mean = Outcome(*(a.lerp(b, 1 / (done + 1)) for a, b in zip(mean, self._run(), strict=True)))
        return mean

    def _run(self) -> Outcome:
        losses: list[Tensor] = []
        outputs: list[Tensor] = []
        gradients: list[Tensor] = []
        weights = self._target.weights()
        with self._nothing_trained(weights):
            for call in self._calls:
                results, of_inputs = call.run(self._target.device)
                losses += [_sample(result) for result in results if result.numel() == 1]
                outputs += [_sample(result) for result in results if result.numel() > 1]
                gradients += map(_sample, of_inputs)
                del results, of_inputs
            trained = (weight for weight in weights if weight.requires_grad)  # of which a draw may skip some
            gradients += [
                _sample(torch.zeros_like(each) if each.grad is None else each.grad) for each in trained
            ]
        return Outcome(_joined(losses), _joined(outputs), _joined(gradients))

    @contextmanager
    def _nothing_trained(self, weights: list[Tensor]) -> Iterator[None]:
        """Between two steps, a gradient is only waiting to be cleared. To keep its values would take memory."""
        buffers = [(each, each.clone()) for root in self._target.roots for each in root.buffers()]
        had_gradient = [weight.grad is not None for weight in weights]
        for weight in weights:
            weight.grad = None
        try:
            yield
        finally:
            for weight, had in zip(weights, had_gradient, strict=True):
                weight.grad = torch.zeros_like(weight) if had else None
            for buffer, values in buffers:
                if 0 not in buffer.stride():  # an expanded constant cannot be written
                    buffer.data.copy_(values)

    def own_tolerance(self, reference: Outcome, precision: Precision, draws: int) -> Difference:
        """Widens the tolerance to how far the model moves with rounding errors in its weights, and other draws."""
        weights = [each for each in self._target.weights() if each.is_floating_point()]
        originals = [weight.detach().to("cpu", copy=True) for weight in weights]
        differences = []
        try:
            with same_randomness({self._target.device}):
                for _ in range(_OWN_RUNS):
                    for weight, original in zip(weights, originals, strict=True):
                        error = torch.randn_like(weight).mul_(precision.rounding)
                        weight.data.copy_(original).addcmul_(weight.data, error)
                    differences.append(reference.difference(self._mean_of(draws)))
        finally:
            for weight, original in zip(weights, originals, strict=True):
                weight.data.copy_(original)
        loss, gradients = (
            max(filter(math.isfinite, values), default=0.0) for values in zip(*differences, strict=True)
        )
        return Difference(
            max(precision.tolerance.loss, _OVER_OWN.loss * loss),
            max(precision.tolerance.gradients, _OVER_OWN.gradients * gradients),
        )
