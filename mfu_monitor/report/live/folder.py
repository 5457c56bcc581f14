"""Chooses the run log to follow in a folder: the one in or below it that was written last."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mfu_monitor.report.reader import candidates_below, is_run_log

_SEARCH_INTERVAL_S = 2.0
_SEARCH_SHARE = 0.02  # of the time at most, so that a large tree or a slow server is searched less often


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._logs: set[Path] = set()  # at the last search
        self._next_search = 0.0

    def choose(self, current: Path | None, *, is_running: bool) -> Path | None:
        """A run that goes on is left only for a new log, or else two that run at once would take turns."""
        started = time.monotonic()
        if started < self._next_search:
            return current
        written = dict(self._search())
        self._next_search = started + max(_SEARCH_INTERVAL_S, (time.monotonic() - started) / _SEARCH_SHARE)
        candidates = written.keys() - self._logs if is_running and current in written else written.keys()
        self._logs = set(written)
        # Of two with the same time, version_10 is newer than version_9.
        return max(candidates, key=lambda log: (written[log], len(str(log)), log), default=current)

    def _search(self) -> Iterator[tuple[Path, float]]:
        """Yields each log with the time of its last change."""
        for log in candidates_below(self._path):
            with suppress(OSError):  # it has just gone, or is somebody else's
                if log in self._logs or is_run_log(log):
                    yield log, log.stat().st_mtime
