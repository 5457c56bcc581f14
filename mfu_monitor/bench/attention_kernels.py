"""The ways of computing attention that are compared. Tensors are (batch, heads, positions, head size)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

Kernel = Callable[[Tensor, Tensor, Tensor, bool], Tensor]

TILE = 512
BACKENDS = {
    "sdpa-math": SDPBackend.MATH,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
}
IMPLEMENTATIONS = ("explicit", "compiled", *BACKENDS, "tiled")


def _scores(q: Tensor, k: Tensor, causal: bool, stride: int = 1) -> Tensor:
    scores = (q @ k.mT) * q.shape[-1] ** -0.5
    if not causal:
        return scores
    queries, keys = (torch.arange(t.shape[-2], device=t.device) for t in (q, k))
    return scores.masked_fill(keys > stride * queries[:, None], -math.inf)


def explicit(q: Tensor, k: Tensor, v: Tensor, causal: bool, stride: int = 1) -> Tensor:
    """The textbook formula. With a `stride`, `q` holds only every such query of the sequence."""
    return _scores(q, k, causal, stride).softmax(-1) @ v


def tiled(q: Tensor, k: Tensor, v: Tensor, causal: bool, tile: int = TILE) -> Tensor:
    """FlashAttention's algorithm without its kernel. Backward recomputes one row of tiles at a time."""
    keys, values = k.split(tile, -2), v.split(tile, -2)
    rows = []
    for index, queries in enumerate(q.split(tile, -2)):
        seen = index + 1 if causal else len(keys)
        row = partial(_online_softmax, keys=keys[:seen], values=values[:seen], causal=causal)
        rows.append(checkpoint(row, queries, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(rows, -2)


def _online_softmax(q: Tensor, keys: tuple[Tensor, ...], values: tuple[Tensor, ...], causal: bool) -> Tensor:
    largest = torch.full((*q.shape[:-1], 1), -math.inf, device=q.device)
    total, out = torch.zeros_like(largest), torch.zeros_like(q, dtype=torch.float32)
    for index, (k, v) in enumerate(zip(keys, values, strict=True), 1):
        scores = _scores(q, k, causal and index == len(keys)).float()  # only the last tile is on the diagonal
        # The shift cancels in the quotient, so it needs no gradient.
        before, largest = largest, torch.maximum(largest, scores.detach().amax(-1, keepdim=True))
        weights, rescale = (scores - largest).exp(), (before - largest).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        out = out * rescale + weights.to(v.dtype) @ v
    return (out / total).to(q.dtype)


@contextmanager
def kernel(name: str) -> Iterator[Kernel]:
    """A back end is chosen once, outside the calls: choosing takes longer than a small call does."""
    if name in BACKENDS:
        with sdpa_kernel(BACKENDS[name]):
            yield lambda q, k, v, causal: scaled_dot_product_attention(q, k, v, is_causal=causal)
    elif name == "compiled":
        torch.compiler.reset()  # or a long sweep would pass Dynamo's recompile limit
        yield torch.compile(explicit, dynamic=False, fullgraph=True)
    else:
        yield explicit if name == "explicit" else tiled
