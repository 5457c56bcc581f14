"""The share of the query-key pairs that a mask keeps, where it is a tensor or a function and must be evaluated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch

BLOCKED_BELOW = -5000.0  # additive masks use -inf, the dtype's minimum, -1e9 or -1e4
_CHUNK = 1 << 20  # elements at a time, so that counting does not move the run's peak memory
_MOST_CHUNKS = 256  # of a rule's evaluations; beyond that, queries are sampled


def _compact(mask: torch.Tensor) -> torch.Tensor:
    """Shrinks to 1 each dimension that was only expanded."""
    return mask.detach()[tuple(slice(0, 1) if step == 0 else slice(None) for step in mask.stride())]


def blocks_any(additive: torch.Tensor) -> bool:
    """Tells a mask from a position bias or any other summand, without a copy of it."""
    return additive.is_floating_point() and bool(_compact(additive).amin() <= BLOCKED_BELOW)


def allowed(mask: torch.Tensor) -> torch.Tensor:
    """Turns a boolean or additive mask into booleans."""
    compact = _compact(mask)
    return compact if compact.dtype == torch.bool else compact > BLOCKED_BELOW


def share_allowed(mask: torch.Tensor, causal: tuple[int, int, int] | None = None) -> float:
    """The pairs that a boolean or additive mask keeps, over all pairs.

    `causal` adds a causal rule to the mask: its numbers of queries and keys, and the last key that query 0 sees.

    Padding is work under either convention, so it must not lower the share. It shows as keys that no query sees. In
    padded self-attention the share is therefore that of the longest sequence: its kept pairs over its length squared.
    """
    mask = torch.atleast_2d(_compact(mask))
    queries, keys, diagonal = causal or (mask.shape[-2], mask.shape[-1], None)
    sequences = math.prod(mask.shape[:-2])
    if 0 in (sequences, queries, keys):
        return 1.0
    mask = mask.expand(*mask.shape[:-2], queries, keys)
    rows = max(1, _CHUNK // (sequences * keys))

    def chunks() -> Iterator[tuple[int, torch.Tensor]]:
        for first in range(0, queries, rows):
            part = mask[..., first : first + rows, :]
            part = allowed(part).expand(part.shape).reshape(sequences, -1, keys)
            yield first, part if diagonal is None else part.tril(first + diagonal)

    seen = mask.new_zeros(sequences, keys, dtype=torch.bool)
    seen_by_all = ~seen
    kept = []
    for _, part in chunks():
        seen |= part.any(dim=1)
        seen_by_all &= part.all(dim=1)
        kept.append(torch.count_nonzero(part))
    if not seen.all() and torch.equal(seen_by_all, seen):  # nothing but padding
        return 1.0
    # A real token sees itself. Where one does not, keys are picked by score, and an unseen one is no padding.
    if seen.all() or queries != keys or (seen & ~_sees_itself(mask)).any():
        return int(torch.stack(kept).sum()) / (sequences * queries * keys)
    real = seen.any(dim=0)  # the positions of the longest sequence
    kept = [
        torch.count_nonzero(p.any(dim=0) & real & real[first : first + rows, None]) for first, p in chunks()
    ]
    return int(torch.stack(kept).sum()) / int(real.sum()) ** 2


def _sees_itself(mask: torch.Tensor) -> torch.Tensor:
    diagonal = mask.diagonal(dim1=-2, dim2=-1)
    return allowed(diagonal).expand(diagonal.shape).reshape(-1, mask.shape[-1])


def share_allowed_by(rule: Callable[..., torch.Tensor], shape: Sequence[int], device: torch.device) -> float:
    """The same for flex attention's `mask_mod` over [batch, head, query, key], on evenly spaced queries if many."""
    batch, heads, queries, keys = shape
    rows_per_chunk = max(1, _CHUNK // (batch * heads * keys))
    sampled = min(queries, max(rows_per_chunk * _MOST_CHUNKS, 2048))
    rows = (2 * torch.arange(sampled, device=device) + 1) * queries // (2 * sampled)
    b, h, k = (torch.arange(n, device=device) for n in (batch, heads, keys))
    kept = []
    for q in rows.split(rows_per_chunk):
        mask = rule(b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), q.view(1, 1, -1, 1), k.view(1, 1, 1, -1))
        copies = batch * heads * len(q) * keys // mask.numel()  # along the dimensions that the rule ignores
        kept += [copies * torch.count_nonzero(part) for part in mask.reshape(-1).split(_CHUNK)]
    return int(torch.stack(kept).sum()) / (batch * heads * sampled * keys)
