"""Makes the table of modules: a few rows that do not overlap, out of the hundreds of modules that a model has.

Repeated blocks are folded into one path, such as `layers.*.mlp`. The heaviest rows are then split into their children
for as long as the table still shows most of the step. A block that takes much longer than its like gets its own row.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from mfu_monitor.explain.attribution import OUTSIDE, UPDATE, Attribution, Piece
from mfu_monitor.explain.roofline import Roof
from mfu_monitor.schema.explanation import ITSELF, THE_REST, ModuleTime
from mfu_monitor.schema.records import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE

MAX_ROWS = 10  # and one for the rest
_WORTH_A_ROW = 0.005  # of the time
_WORTH_SPLITTING = 0.1  # of the time
_SHOWN = 0.8  # the share of the time that the rows must still have after a split
_ODD = 1.5  # times the median of its like
_ODD_SHARE = 0.02  # of the time, which it must take beyond that median

_Path = tuple[str, ...]


class _Row(NamedTuple):
    path: _Path  # folded
    modules: tuple[str, ...]  # whose own time it has
    is_split: bool = False  # then its children have rows of their own
    times_usual: float | None = None  # of one that is singled out


def _parts(module: str) -> _Path:
    return tuple(module.split(".")) if module else ()


def _fold(modules: Iterable[str], classes: dict[str, str]) -> dict[str, _Path]:
    """Numbered children are repeats if all are of one class. In a list of several classes, it takes three of one."""
    paths = {module: _parts(module) for module in modules}
    numbered: dict[_Path, dict[str, str]] = defaultdict(dict)
    for path in [*paths.values(), *map(_parts, classes)]:
        for depth, part in enumerate(path):
            if part.isdecimal():
                numbered[path[:depth]][part] = classes.get(".".join(path[: depth + 1]), "")
    counts = {parent: Counter(children.values()) for parent, children in numbered.items()}

    def folded(parent: _Path, part: str) -> str:
        if not part.isdecimal():
            return part
        kind, count = numbered[parent][part], counts[parent]
        if len(count) == 1 and count[kind] > 1:
            return "*"
        return f"*({kind})" if count[kind] > 2 else part

    return {
        module: tuple(folded(path[:depth], part) for depth, part in enumerate(path))
        for module, path in paths.items()
    }


def _is_repeat(part: str) -> bool:
    return part.startswith("*")


class _Table:
    def __init__(self, attribution: Attribution, roof: Roof) -> None:
        self._attribution = attribution
        self._roof = roof
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in attribution.pieces:
            self._pieces[piece.module].append(piece)
        self._batches = [
            {module: t.busy_s * roof.scale + t.idle_s * roof.idle_scale for module, t in batch.items()}
            for batch in attribution.batches
        ]
        self._seconds: dict[str, float] = defaultdict(float)
        for batch in self._batches:
            for module, seconds in batch.items():
                self._seconds[module] += seconds
        self._total_s = sum(self._seconds.values())
        self._folded = _fold(self._seconds, attribution.classes)

    def _time(self, row: _Row) -> float:
        return sum(self._seconds[module] for module in row.modules)

    def _heaviest_first(self, rows: Iterable[_Row]) -> list[_Row]:
        return sorted(rows, key=self._time, reverse=True)

    def _children(self, row: _Row) -> list[_Row]:
        """A row for each child, and one for what the module does itself."""
        groups: dict[_Path, list[str]] = defaultdict(list)
        for module in row.modules:
            groups[self._folded[module][: len(row.path) + 1]].append(module)
        return [_Row(path, tuple(modules), is_split=path == row.path) for path, modules in groups.items()]

    def _may_split(self, row: _Row) -> bool:
        below = [part for module in row.modules for part in self._folded[module][len(row.path) :]]
        # A block's attention or MLP is the unit that people think in, unless it has repeats too, such as experts.
        is_unit = len(row.path) > 1 and _is_repeat(row.path[-2]) and not any(map(_is_repeat, below))
        return bool(below) and not is_unit and self._time(row) > _WORTH_SPLITTING * self._total_s

    def _shown_s(self, rows: list[_Row]) -> float:
        return sum(map(self._time, self._heaviest_first(rows)[:MAX_ROWS]))

    def _split(self) -> list[_Row]:
        rows = self._children(_Row((), tuple(self._seconds)))
        tried: set[_Row] = set()
        while left := [row for row in rows if row not in tried and self._may_split(row)]:
            row = max(left, key=self._time)
            tried.add(row)
            after = [*(other for other in rows if other is not row), *self._children(row)]
            if self._shown_s(after) >= min(_SHOWN * self._total_s, 0.999 * self._shown_s(rows)):
                rows = after
        return rows

    def _members(self, row: _Row) -> dict[_Path, _Row]:
        """The row's blocks, each under its own name."""
        groups: dict[_Path, list[str]] = defaultdict(list)
        for module in row.modules:
            groups[_parts(module)[: len(row.path)]].append(module)
        return {path: _Row(path, tuple(modules), row.is_split) for path, modules in groups.items()}

    def _slow_in_every_batch(self, members: Collection[_Row]) -> set[_Row]:
        """One that is slow only once has merely met a pause, such as a garbage collection."""
        slow = set(members)
        for batch in self._batches:
            seconds = {row: sum(batch.get(module, 0.0) for module in row.modules) for row in members}
            usual_s = statistics.median(seconds.values())
            slow = {row for row in slow if seconds[row] > _ODD * usual_s}
        return slow

    def _single_out(self, row: _Row) -> list[_Row]:
        members = self._members(row).values()
        usual_s = statistics.median(map(self._time, members))
        if len(members) < 3 or not usual_s:
            return [row]
        slow = self._slow_in_every_batch(members)
        odd = [
            member._replace(times_usual=self._time(member) / usual_s)
            for member in self._heaviest_first(members)[:3]
            if member in slow and self._time(member) > usual_s + _ODD_SHARE * self._total_s
        ]
        taken = {module for member in odd for module in member.modules}
        return [row._replace(modules=tuple(module for module in row.modules if module not in taken)), *odd]

    def _name(self, row: _Row) -> str:
        name = ".".join(row.path) or self._attribution.classes.get("") or "the model"
        return name + ITSELF if row.is_split and len(self._seconds.keys() - {"", UPDATE, OUTSIDE}) else name

    def _figures(
        self, name: str, modules: Iterable[str], count: int, times_usual: float | None
    ) -> ModuleTime:
        modules = list(modules)
        pieces = [piece for module in modules for piece in self._pieces[module]]
        seconds: dict[str, float] = defaultdict(float)
        for piece in pieces:
            seconds[piece.activity.phase] += piece.usage.seconds * self._roof.scale
        idle_s = self._attribution.idle_s(modules)
        load = self._roof.load(pieces, idle_s)
        return ModuleTime(
            name=name,
            count=count,
            forward_s=seconds[FORWARD],
            backward_s=seconds[BACKWARD],
            recompute_s=seconds[RECOMPUTE],
            update_s=seconds[OPTIMIZER],
            idle_s=idle_s * self._roof.idle_scale,
            flops=load.flops,
            bytes_moved=load.bytes_moved,
            limit=load.limit,
            times_usual=times_usual,
        )

    def rows(self) -> list[ModuleTime]:
        rows = self._heaviest_first(part for row in self._split() for part in self._single_out(row))
        shown = [row for row in rows[:MAX_ROWS] if self._time(row) >= _WORTH_A_ROW * self._total_s]
        rest = [row for row in rows[len(shown) :] if row.times_usual is None]
        rest = rest if len(rest) > 1 else []
        found = [
            self._figures(self._name(row), row.modules, len(self._members(row)), row.times_usual)
            for row in rows
            if row not in rest
        ]
        if rest:
            found.append(self._figures(THE_REST, (m for row in rest for m in row.modules), 1, None))
        return found


def module_times(attribution: Attribution, roof: Roof) -> list[ModuleTime]:
    return _Table(attribution, roof).rows() if attribution.classes and attribution.pieces else []
