"""What a step's autograd graph tells before backward runs."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from mfu_monitor.torch_compat import autograd

Source = tuple[str, int]  # where a tensor's gradient goes next, in a form that keeps no graph alive


class TooDeepError(RuntimeError):
    """A walk would take more nodes in a row than `autograd.MOST_NODES`."""


def edges(roots: tuple[Any, ...]) -> Iterator[tuple[Any, Any, int]]:
    """Each way by which a gradient reaches a node: from where, the node, and for which of its outputs."""
    starts = [
        (getattr(root, "grad_fn", None) or getattr(root, "node", None), root.output_nr) for root in roots
    ]
    depths: dict[Any, int] = {}
    pending: list[
        tuple[int, int, Any]
    ] = []  # the latest first, so that a node's depth is final when it is taken
    child, depth = None, 0
    while True:
        for node, index in starts if child is None else child.next_functions:
            if node is not None:
                yield child, node, index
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
    """Of a tensor, a gradient edge or a node."""
    if isinstance(value, torch.Tensor):
        return ("leaf", id(value)) if value.grad_fn is None else source_of(value.grad_fn)
    node = getattr(value, "node", value)
    return ("leaf", id(node.variable)) if hasattr(node, "variable") else ("node", autograd.node_number(node))


def path_of(backward: autograd.Backward) -> tuple[list[tuple[Any, Any, int]], set[Source] | None]:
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
