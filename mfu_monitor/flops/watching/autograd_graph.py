"""Tells from the autograd graph, before backward runs, which nodes will run and what will get a gradient."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mfu_monitor.torch_compat import autograd

Source = tuple[str, int]  # where a tensor's gradient goes next, in a form that keeps no graph alive


class TooDeepError(RuntimeError):
    """A walk would take more nodes in a row than `autograd.MOST_NODES`."""


class Edge(NamedTuple):
    """A way by which a gradient reaches a node."""

    child: Any  # the node that it comes from, or None at a root
    node: Any
    output: int  # which of the node's outputs it is the gradient of


def edges(roots: tuple[Any, ...]) -> Iterator[Edge]:
    starts = [
        (getattr(root, "grad_fn", None) or getattr(root, "node", None), root.output_nr) for root in roots
    ]
    depths: dict[Any, int] = {}
    # The latest first, so that a node's depth is final when it is taken.
    pending: list[tuple[int, int, Any]] = []
    child = None
    depth = 0
    while True:
        for node, index in starts if child is None else child.next_functions:
            if node is not None:
                yield Edge(child, node, index)
                if node not in depths:
                    heapq.heappush(pending, (-autograd.node_number(node), len(depths), node))
                depths[node] = max(depths.get(node, 0), depth + 1)
        if not pending:
            return
        child = heapq.heappop(pending)[-1]
        depth = depths[child]
        if depth > autograd.MOST_NODES:
            raise TooDeepError


def source_of(value: Any) -> Source:
    """The `Source` of a tensor, a gradient edge or a node."""
    if isinstance(value, torch.Tensor):
        return ("leaf", id(value)) if value.grad_fn is None else source_of(value.grad_fn)
    node = getattr(value, "node", value)
    return ("leaf", id(node.variable)) if hasattr(node, "variable") else ("node", autograd.node_number(node))


def path_of(backward: autograd.Backward) -> tuple[list[Edge], set[Source] | None]:
    """The edges to the nodes that will run, and what gets a gradient. None stands for everything."""
    all_edges = list(edges(backward.roots))
    if not backward.inputs:
        return all_edges, None
    children: dict[Any, list[Any]] = defaultdict(list)
    for child, node, _ in all_edges:
        if child is not None:
            children[node].append(child)
    wanted = set(map(source_of, backward.inputs))
    pending = [child for node, after in children.items() if source_of(node) in wanted for child in after]
    running = set()
    while pending:
        if (node := pending.pop()) not in running:
            running.add(node)
            pending += children[node]
    return [edge for edge in all_edges if edge.node in running], wanted | set(map(source_of, running))
