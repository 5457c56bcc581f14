"""The share of an attention's query-key pairs that its mask keeps, read from the scores just before the softmax.

The scores themselves read as zero, so whatever is far below zero was masked. A long sequence has too many rows to look
at. But the number of keys that a row keeps changes along straight lines, so it is enough to find where those bend.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import pairwise

from mfu_monitor.flops.formulas.masks import BLOCKED_BELOW
from mfu_monitor.torch_compat.meta_recipes import View

_WHOLE = 1 << 22  # scores; up to so many are all looked at
_FIRST_ROWS = 32
_MOST_FOR_STAIRS = 160
_MOST_ROWS = 2048


def share_kept(scores: View, keys: int) -> tuple[float, bool]:
    """Returns the share, and whether it is exact. Columns past `keys` are sinks, and no pairs."""
    *leading, queries, _ = scores.size

    def kept(*box: range) -> int:
        return int((scores.narrow([*box, range(keys)]).read() > BLOCKED_BELOW).count_nonzero())

    if math.prod(scores.size) <= _WHOLE:
        return kept(*map(range, scores.size[:-1])) / (math.prod(leading) * queries * keys), True
    one_head = [range(n // 2, n // 2 + 1) for n in leading]
    pairs, is_exact = sum_of_lines(lambda row: kept(*one_head, range(row, row + 1)), queries)
    return pairs / (queries * keys), is_exact


def sum_of_lines(function: Callable[[int], int], length: int) -> tuple[float, bool]:
    """Sums a piecewise linear function over range(length). Where it bends too often, the rest is interpolated."""
    at = cache(function)
    pick = random.Random(0)  # evenly spaced rows could all fall at the same place of their chunks
    rows = sorted({0, length - 1, *pick.sample(range(length), min(length, _FIRST_ROWS))})
    pending = deque(pairwise(rows))
    total, is_exact = float(at(length - 1)), True
    while pending:
        first, end = pending.popleft()
        width = end - first
        slope = (at(end) - at(first)) / width
        middle, rows_read = first + width // 2, at.cache_info().currsize
        bend = abs(at(middle) - at(first) - slope * (middle - first))
        if bend or not slope.is_integer():
            # A compressed cache gains a key every few rows. Such stairs stay within one key of their line.
            if rows_read < (_MOST_ROWS if bend >= 1 else _MOST_FOR_STAIRS):
                pending += [(first, middle), (middle, end)]
                continue
            is_exact = False
        total += width * at(first) + slope * width * (width - 1) / 2
    return total, is_exact
