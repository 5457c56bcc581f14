"""How many query-key pairs a causal, sliding-window or chunked mask keeps, in closed form and without torch."""

from __future__ import annotations


def band_pairs(queries: int, keys: int, left: int | None, right: int | None, *, end_aligned: bool) -> int:
    """The pairs whose key is at most `left` before its query and `right` after it. Causal attention is right=0.

    The first query lines up with the first key, or with `end_aligned` the last with the last. A band is all that
    lies up to its right edge, less all that lies before its left edge.
    """
    shift = keys - queries if end_aligned else 0
    pairs = queries * keys if right is None else _up_to_diagonal(queries, keys, shift + right)
    if left is not None:
        pairs -= _up_to_diagonal(queries, keys, shift - left - 1)
    return pairs


def _up_to_diagonal(queries: int, keys: int, offset: int) -> int:
    """The pairs with key index <= query index + offset.

    With no last key, query i would see i + offset + 1 keys, and the sum of that over the queries is a difference of
    two triangular numbers. The pairs past the last key are the same sum, with an offset that is `keys` smaller.
    """
    without_last_key = _triangle(queries + offset) - _triangle(offset)
    past_last_key = _triangle(queries + offset - keys) - _triangle(offset - keys)
    return without_last_key - past_last_key


def _triangle(n: int) -> int:
    return n * (n + 1) // 2 if n > 0 else 0


def chunked_pairs(queries: int, keys: int, left: int | None, right: int | None, chunk: int) -> int:
    """Where a query sees only the keys of its own chunk, each chunk is an end-aligned band of its own."""
    first_query = keys - queries
    spans = ((start, min(start + chunk, keys)) for start in range(0, keys, chunk))
    return sum(
        band_pairs(max(end - max(start, first_query), 0), end - start, left, right, end_aligned=True)
        for start, end in spans
    )
