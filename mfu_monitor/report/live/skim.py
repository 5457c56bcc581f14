"""Passes quickly over the old steps of a long log, so that its first frame comes soon.

Of such steps the view needs only the last, whose totals cover the others, and the longest gap between two of them.
Headers, warnings and damaged lines are never passed over.
"""

from __future__ import annotations

from typing import Literal

import msgspec
import numpy as np


class _Timed(msgspec.Struct, gc=False):
    type: Literal["step"]
    time: float


_DECODE = msgspec.json.Decoder(_Timed).decode


def skimmed(lines: list[bytes]) -> list[bytes]:
    """Puts blank lines in the place of the steps that are not needed, which keeps the other lines' numbers."""
    try:
        gaps = np.diff([step.time for step in map(_DECODE, lines)], prepend=np.inf)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return lines
    longest = int(gaps.argmax())
    kept, previous = [], -1
    for place in sorted({0, max(longest - 1, 0), longest, len(lines) - 1}):
        if place > previous + 1:
            kept.append(b"\n" * (place - previous - 1))
        kept.append(lines[place])
        previous = place
    return kept
