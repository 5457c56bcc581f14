"""Counts the host's waits for the device by the line of the user's code that led to them."""

from __future__ import annotations

import re
import sys
import sysconfig
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from types import FrameType

import torch

from mfu_monitor.explain.capture import BATCH_END, STEP_END
from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.text import printable
from mfu_monitor.torch_compat.autograd import works_for

_OURS = Path(__file__).parents[1]
_TORCH = Path(torch.__file__).parent
_STANDARD = Path(sysconfig.get_path("stdlib"))
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\](.*)")
_GENERATED = re.compile(r"<(frozen |eval_with_key)|.*[/\\]torchinductor_")

_Place = tuple[str, int]  # a file and a line


class SyncLines:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._batches: list[Counter[tuple[_Place, ...]]] = []
        self._since_mark: Counter[tuple[_Place, ...]] = Counter()

    def hear(self) -> None:
        """Notes the call stack of a wait. It runs inside the user's call, so it must not raise."""
        with ignored():
            if works_for(self._thread):
                places = []
                frame: FrameType | None = sys._getframe(1)
                while frame:
                    places.append((frame.f_code.co_filename, frame.f_lineno))
                    frame = frame.f_back
                self._since_mark[tuple(places)] += 1

    def mark(self, name: str) -> None:
        """As in the trace, a batch has the gap before it, and a step's last batch also the rest of the step."""
        if name == BATCH_END:
            self._batches.append(Counter())
        if name in (BATCH_END, STEP_END) and self._batches:
            self._batches[-1] += self._since_mark
            self._since_mark = Counter()

    def per_step(self, weights: Sequence[float]) -> tuple[tuple[str, float], ...]:
        waits: dict[str, float] = defaultdict(float)
        for weight, stacks in zip(weights, self._batches, strict=False):
            for stack, count in stacks.items():
                if weight and (line := _describe(stack)):
                    waits[line] += weight * count
        return tuple(sorted(waits.items(), key=lambda item: -item[1]))


def _describe(stack: Sequence[_Place]) -> str:
    """The user's innermost line. If it is a library that waits, the library's line follows."""
    inside: list[_Place] = []
    for file, line in stack:
        if _is_machinery(file):
            continue
        if not _is_library(file):
            own = f"{_short(file)}:{line}"
            return f"{own} (in {_culprit(inside)})" if inside else own
        inside.append((file, line))
    return _culprit(inside) if inside else ""


def _culprit(places: Sequence[_Place]) -> str:
    file, line = next((place for place in places if not PurePath(place[0]).is_relative_to(_TORCH)), places[0])
    return f"{_short(file)}:{line}"


def _is_machinery(file: str) -> bool:
    """Whether the file only passes calls on, as a tensor's `__format__` does."""
    path = PurePath(file)
    in_torch = path.is_relative_to(_TORCH) and path.relative_to(_TORCH).parts[0].startswith(
        ("_dynamo", "_tensor")
    )
    return in_torch or path.is_relative_to(_OURS) or bool(_GENERATED.match(file))


def _is_library(file: str) -> bool:
    path = PurePath(file)
    return bool(_INSTALLED.match(file)) or path.is_relative_to(_TORCH) or path.is_relative_to(_STANDARD)


def _short(file: str) -> str:
    if installed := _INSTALLED.match(file):
        file = installed[1]
    else:
        with ignored(ValueError, OSError):
            file = str(PurePath(file).relative_to(Path.cwd()))
    return printable(file)
