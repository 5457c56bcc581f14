"""How many query-key pairs an attention mask keeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch

BLOCKED_BELOW = -5000.0  # additive masks use -inf, the dtype's minimum, -1e9 or -1e4
_CHUNK = 1 << 20  # elements at a time, so that counting does not move the run's peak memory
_MOST_CHUNKS = 256


def band_pairs(queries: int, keys: int, left: int | None, right: int | None, *, end_aligned: bool) -> int:
    """Pairs where the key is at most `left` before its query and `right` after it. Causal is right=0."""
    shift = keys - queries if end_aligned else 0

    def up_to(offset: int) -> int:  # pairs with key index <= query index + offset
        def triangle(n: int) -> int:
            return max(n, 0) * (max(n, 0) + 1) // 2

        return (
            triangle(queries + offset)
            - triangle(offset)
            - triangle(queries + offset - keys)
            + triangle(offset - keys)
        )

    upper = queries * keys if right is None else up_to(shift + right)
    return upper - (0 if left is None else up_to(shift - left - 1))


def chunked_pairs(queries: int, keys: int, left: int | None, right: int | None, chunk: int) -> int:
    """The same, where a query sees only the keys of its own chunk. The last query lines up with the last key."""
    first_query = keys - queries
    spans = ((start, min(start + chunk, keys)) for start in range(0, keys, chunk))
    return sum(
        band_pairs(max(end - max(start, first_query), 0), end - start, left, right, end_aligned=True)
        for start, end in spans
    )


def _compact(mask: torch.Tensor) -> torch.Tensor:
    """With the dimensions that were only expanded shrunk again."""
    return mask.detach()[tuple(slice(0, 1) if step == 0 else slice(None) for step in mask.stride())]


def blocks_any(additive: torch.Tensor) -> bool:
    """Tells a mask from a position bias or any other summand, without a copy of it."""
    return additive.is_floating_point() and bool(_compact(additive).amin() <= BLOCKED_BELOW)


def allowed(mask: torch.Tensor) -> torch.Tensor:
    """A boolean or additive mask as booleans."""
    compact = _compact(mask)
    return compact if compact.dtype == torch.bool else compact > BLOCKED_BELOW


def _true_values(mask: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.count_nonzero(part) for part in mask.reshape(-1).split(_CHUNK)]).sum()


def share_allowed(mask: torch.Tensor, causal: tuple[int, int, int] | None = None) -> float:
    """Of a boolean or additive mask. `causal` adds a rule: its queries, its keys, and the last key of query 0.

    Padding is work under either convention. It shows as keys that no query sees.
    """
    mask = torch.atleast_2d(_compact(mask))
    sequences, (queries, keys) = math.prod(mask.shape[:-2]), causal[:2] if causal else mask.shape[-2:]
    if not sequences * queries * keys:
        return 1.0
    mask, rows = mask.expand(*mask.shape[:-2], queries, keys), max(1, _CHUNK // (sequences * keys))

    def chunks() -> Iterator[tuple[int, torch.Tensor]]:
        for first in range(0, queries, rows):
            part = mask[..., first : first + rows, :]
            part = allowed(part).expand(part.shape).reshape(sequences, -1, keys)
            yield first, part.tril(first + causal[2]) if causal else part

    seen = mask.new_zeros(sequences, keys, dtype=torch.bool)
    seen_by_all, kept = ~seen, []
    for _, part in chunks():
        seen |= part.any(dim=1)
        seen_by_all &= part.all(dim=1)
        kept.append(torch.count_nonzero(part))
    if not seen.all() and torch.equal(seen_by_all, seen):  # nothing but padding
        return 1.0
    if seen.all() or queries != keys:
        return int(torch.stack(kept).sum()) / (sequences * queries * keys)
    real = seen.any(dim=0)  # the pattern of the longest sequence
    kept = [
        torch.count_nonzero(p.any(dim=0) & real & real[first : first + rows, None]) for first, p in chunks()
    ]
    return int(torch.stack(kept).sum()) / int(real.sum()) ** 2


def share_allowed_by(rule: Callable[..., torch.Tensor], shape: Sequence[int], device: torch.device) -> float:
    """For a flex-attention `mask_mod` over [batch, head, query, key]. Long inputs sample their queries."""
    batch, heads, queries, keys = shape
    rows_per_chunk = max(1, _CHUNK // (batch * heads * keys))
    sampled = min(queries, max(rows_per_chunk * _MOST_CHUNKS, 2048))
    rows = (2 * torch.arange(sampled, device=device) + 1) * queries // (2 * sampled)
    b, h, k = (torch.arange(n, device=device) for n in (batch, heads, keys))
    kept = []
    for q in rows.split(rows_per_chunk):
        mask = rule(b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), q.view(1, 1, -1, 1), k.view(1, 1, 1, -1))
        kept.append(_true_values(mask) * (batch * heads * len(q) * keys // mask.numel()))
    return int(torch.stack(kept).sum()) / (batch * heads * sampled * keys)
