"""Which parts of the waterfall, which modules and which kernels take longer, from the `explain` data of both sides.

An explanation lists only its heaviest rows, and divides the model as finely as suits its own step. So modules are first
joined to the coarsest row that either side has. A row that one side lacks took no more there than its lightest row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mfu_monitor.report.compare.causes import VISIBLE, PartChange, scale_of
from mfu_monitor.report.compare.sides import Pair, Side
from mfu_monitor.schema.explanation import ITSELF, MOST_KERNELS, THE_REST, Explanation

_MOST_ROWS = 5
_ODDER = 1.5  # than in BASE, for a block that stood out there already


class _Times(NamedTuple):
    by_name: dict[str, float]
    unlisted_s: float = 0.0  # the most that a row can take which is not among them


def explanations(side: Side) -> list[Explanation]:
    return [run.summary.explanation for run in side.runs if run.summary.explanation]


def waterfall_changes(pair: Pair) -> list[PartChange]:
    labels = {
        part.name: part.label for side in pair.sides for e in explanations(side) for part in e.waterfall
    }
    return _changes(pair, lambda e: _summed((labels[part.name], part.seconds) for part in e.waterfall))


def kernel_changes(pair: Pair) -> list[PartChange]:
    def listed(rows: Sequence[tuple[str, float]]) -> _Times:
        return _summed(rows, min(seconds for _, seconds in rows) if len(rows) >= MOST_KERNELS else 0.0)

    matmuls = _changes(
        pair, lambda e: listed([(f"matmul {m.shape}, {m.dtype}", m.seconds) for m in e.matmuls])
    )
    others = _changes(pair, lambda e: listed([(kernel.name, kernel.seconds) for kernel in e.kernels]))
    return _largest([*matmuls, *others])


def module_changes(pair: Pair) -> list[PartChange]:
    found = [e for side in pair.sides for e in explanations(side)]
    if not all(e.modules for e in found):
        return []
    names = sorted({row.name for e in found for row in e.modules}, key=_coarsest_first)

    def joined(e: Explanation) -> _Times:
        rows = [row for row in e.modules if row.name != THE_REST]
        unlisted_s = min(row.seconds for row in e.modules) if len(rows) < len(e.modules) else 0.0
        homes = (next(name for name in names if _contains(name, row.name)) for row in rows)
        return _summed(zip(homes, (row.seconds for row in rows), strict=True), unlisted_s)

    return _changes(pair, joined)


def _path(name: str) -> list[str]:
    return name.removesuffix(ITSELF).split(".")


def _coarsest_first(name: str) -> tuple[int, bool, int, str]:
    return len(_path(name)), name.endswith(ITSELF), -name.count("*"), name


def _contains(outer: str, inner: str) -> bool:
    """As `layers.*` contains `layers.3.mlp`. A module by itself contains none of its children."""
    outers, inners = _path(outer), _path(inner)
    if len(outers) > len(inners) or (
        outer.endswith(ITSELF) and (len(outers) < len(inners) or not inner.endswith(ITSELF))
    ):
        return False
    pairs = zip(outers, inners, strict=False)
    return all(
        a == b or (a.startswith("*") and b.isdecimal()) or (a == "*" and b[:1] == "*") for a, b in pairs
    )


def _summed(rows: Iterable[tuple[str, float]], unlisted_s: float = 0.0) -> _Times:
    by_name: dict[str, float] = defaultdict(float)
    for name, seconds in rows:
        by_name[name] += seconds
    return _Times(dict(by_name), unlisted_s)


def _changes(pair: Pair, times_of: Callable[[Explanation], _Times]) -> list[PartChange]:
    base, new = (list(map(times_of, explanations(side))) for side in pair.sides)
    if not (base and new):
        return []
    scale = scale_of(pair)
    least_s = VISIBLE * explanations(pair.base)[0].step_time_s
    found = []
    for name in dict.fromkeys(name for times in (*base, *new) for name in times.by_name):
        bounded = "base" if _is_bound(base, name) else "new" if _is_bound(new, name) else ""
        part = PartChange(name, _mean(base, name), _mean(new, name) * scale, bounded)
        sure_s = {"": abs(part.added_s), "base": part.added_s, "new": -part.added_s}[bounded]
        if sure_s >= least_s:
            found.append(part)
    return _largest(found)


def _is_bound(repeats: Sequence[_Times], name: str) -> bool:
    return all(name not in times.by_name and times.unlisted_s for times in repeats)


def _mean(repeats: Sequence[_Times], name: str) -> float:
    return sum(times.by_name.get(name, times.unlisted_s) for times in repeats) / len(repeats)


def _largest(parts: Sequence[PartChange]) -> list[PartChange]:
    """The largest changes either way, with the worst first."""
    largest = sorted(parts, key=lambda part: -abs(part.added_s))[:_MOST_ROWS]
    return sorted(largest, key=lambda part: -part.added_s)


def odd_blocks(pair: Pair) -> list[str]:
    """Joining rows hides which block it was, so those that have come to stand out are named."""
    base, new = (
        {row.name: row.times_usual for e in explanations(side) for row in e.modules if row.times_usual}
        for side in pair.sides
    )
    return [
        f"In NEW, {name} takes {times:,.1f} times as long as the others of its kind."
        for name, times in new.items()
        if times > _ODDER * base.get(name, 0.0)
    ]
