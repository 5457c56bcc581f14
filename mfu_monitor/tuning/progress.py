"""A progress bar on stderr."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress_bar(
    *, enabled: bool = True, rapid: bool = False, as_lines: bool = False
) -> Iterator[Callable[[str, float | None], None]]:
    """Gives a function of the new text and the fraction done. Without a terminal, each update is a line.

    It is drawn only on updates, since a drawing thread would take the GIL from the calls being timed.
    With `rapid`, updates that follow closely on another are dropped.
    """
    console = Console(stderr=True)
    shown_at = -math.inf
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    drawn = enabled and console.is_terminal and not as_lines

    def update(text: str, done: float | None) -> None:
        nonlocal shown_at
        if not enabled or (rapid and time.monotonic() - shown_at < (0.1 if drawn else 1.0)):
            return
        shown_at = time.monotonic()
        if drawn:
            bar.update(
                task, description=text, completed=done, total=None if done is None else 1, refresh=True
            )
        else:
            console.out(text, highlight=False)

    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    with bar if drawn else nullcontext():
        task = bar.add_task("", total=None)
        yield update
