"""Brings summaries back from a process that `ddp_spawn` or `ddp_fork` started.

Under those strategies training runs on a copy of the callback, and Lightning sends none of its state back. So rank 0
writes the summary to a temporary file, whose name it has from the parent, and the parent's `summary()` reads it.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import secrets
import tempfile
import weakref
from pathlib import Path

from mfu_monitor.safety.interrupts import ignored
from mfu_monitor.schema.summary import Summary

Address = tuple[int, str]  # the parent's process id, and a name that nobody else can guess


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"mfu-monitor-{name}")


def _remove(pid: int, name: str) -> None:
    if pid == os.getpid():  # not from a forked copy
        with ignored(OSError):
            _path(name).unlink()


def _read(path: Path) -> list[Summary]:
    with ignored(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(path.read_bytes())
    return []


class SpawnResult:
    """No file exists unless a child has sent a summary that the parent has not read."""

    def __init__(self, reply_to: Address | None = None) -> None:
        """A spawned copy is given its original's address. A forked one has that as its own."""
        self._reply_to = reply_to
        self._renew()

    def _renew(self) -> None:
        self._pid = os.getpid()
        self._name = secrets.token_hex(16)
        self._remove = weakref.finalize(self, _remove, self._pid, self._name)

    @property
    def address(self) -> Address:
        return self._pid, self._name

    def send(self, summary: Summary) -> None:
        pid, name = self._reply_to if self._reply_to and self._pid == os.getpid() else self.address
        if pid == getattr(multiprocessing.parent_process(), "pid", None):
            with ignored(OSError):  # the summary has been printed
                path = _path(name)
                unread = [earlier for earlier in _read(path) if earlier.stage != summary.stage]
                path.unlink(missing_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    pickle.dump([*unread, summary], file)

    def take(self) -> list[Summary]:
        """The last of each stage that was sent since the last call, oldest first."""
        summaries = _read(_path(self._name)) if self._pid == os.getpid() else []
        if summaries:
            self._remove()
            self._renew()  # the old name could be seen, and is now free for anyone to take
        return summaries
