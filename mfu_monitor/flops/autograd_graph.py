"""What a step's autograd graph tells before backward runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from mfu_monitor.flops import internals, registry


def edges(roots: tuple[Any, ...]) -> Iterator[tuple[Any, Any, int]]:
    """Each way by which a gradient reaches a node: from where, the node, and for which of its outputs."""
    pending = [
        (None, getattr(root, "grad_fn", None) or getattr(root, "node", None), root.output_nr)
        for root in roots
    ]
    seen = set()
    while pending:
        child, node, index = pending.pop()
        if node is not None:
            yield child, node, index
            if node not in seen:
                seen.add(node)
                pending += [(node, *edge) for edge in node.next_functions]


def hides_product(node: Any) -> bool:
    """A Triton or C++ kernel called from an autograd function passes no dispatch mode, so go by its looks."""
    name = node.name().removesuffix("Backward")
    inputs = [getattr(parent, "variable", None) for parent, _ in node.next_functions]
    weights = [tuple(t.shape) for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1]
    # One that returns the weight's own shape only transforms it, as a quantiser does.
    takes_weights = len(inputs) > 1 and bool(set(weights) - set(internals.output_shapes(node)))
    return registry.sounds_heavy(name) or (takes_weights and not registry.sounds_light(name))
