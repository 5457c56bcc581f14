"""What a step's autograd graph tells before backward runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mfu_monitor.flops import internals, registry

Source = tuple[str, int]  # where a tensor's gradient goes next, in a form that keeps no graph alive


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


def source_of(value: Any) -> Source:
    """Of a tensor, a gradient edge or a node."""
    if isinstance(value, torch.Tensor):
        return ("leaf", id(value)) if value.grad_fn is None else source_of(value.grad_fn)
    node = getattr(value, "node", value)
    return ("leaf", id(node.variable)) if hasattr(node, "variable") else ("node", internals.node_number(node))


def path_of(backward: internals.Backward) -> tuple[list[tuple[Any, Any, int]], set[Source] | None]:
    """The edges to the nodes that will run, and what gets a gradient. None stands for everything."""
    found = list(edges(backward.roots))
    if not backward.inputs:
        return found, None
    children: dict[Any, list[Any]] = defaultdict(list)
    for child, node, _ in found:
        children[node] += [] if child is None else [child]
    wanted = set(map(source_of, backward.inputs))
    pending = [child for node in children if source_of(node) in wanted for child in children[node]]
    running = set()
    while pending:
        if (node := pending.pop()) not in running:
            running.add(node)
            pending += children[node]
    return [edge for edge in found if edge[1] in running], wanted | set(map(source_of, running))


def hides_product(node: Any) -> bool:
    """A Triton or C++ kernel called from an autograd function passes no dispatch mode, so go by its looks."""
    name = node.name().removesuffix("Backward")
    inputs = [getattr(parent, "variable", None) for parent, _ in node.next_functions]
    weights = [tuple(t.shape) for t in inputs if isinstance(t, nn.Parameter) and t.ndim > 1]
    # One that returns the weight's own shape only transforms it, as a quantiser does.
    takes_weights = len(inputs) > 1 and bool(set(weights) - set(internals.output_shapes(node)))
    return registry.sounds_heavy(name) or (takes_weights and not registry.sounds_light(name))
