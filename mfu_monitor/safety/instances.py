"""Finds the live instances of a class, without breaking another thread.

`gc.get_objects()` also returns the tuples that other threads are still filling. If one of those threads runs while the
list exists, its `tuple(...)` fails with a SystemError, as a DataLoader's pinning thread then does. So the list is made,
sifted and emptied inside one call that runs no Python, during which no other thread gets a turn.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, starmap
from typing import Any


def instances_of(kind: type) -> list[Any]:
    everything: list[Any] = []
    # Each of these does its work only once `list` asks it for an item. The first and the last have none.
    fill: Iterator[Any] = filter(None, map(everything.extend, starmap(gc.get_objects, [()])))
    is_of_kind = partial(type.__subclasscheck__, kind)  # `isinstance` would wake lazy objects
    sift = compress(everything, map(is_of_kind, map(type, everything)))
    empty: Iterator[Any] = filter(None, starmap(everything.clear, [()]))
    return list(chain(fill, sift, empty))
