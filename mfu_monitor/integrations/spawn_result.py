"""Brings the summary back from a process that `ddp_spawn` or `ddp_fork` started, through a temporary file."""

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


def _path(address: Address) -> Path:
    return Path(tempfile.gettempdir(), f"mfu-monitor-{address[1]}")


def _remove(address: Address) -> None:
    if address[0] == os.getpid():  # not from a forked copy
        with ignored(OSError):
            _path(address).unlink()


class SpawnResult:
    """No file exists unless a child has sent a summary that the parent has not read."""

    def __init__(self, reply_to: Address | None = None) -> None:
        self._reply_to = reply_to  # of the one that was pickled; a fork has the same address as its parent
        self._summary: Summary | None = None
        self._renew()

    def _renew(self) -> None:
        self.address = os.getpid(), secrets.token_hex(16)
        self._remove = weakref.finalize(self, _remove, self.address)

    def send(self, summary: Summary) -> None:
        address = self._reply_to if self._reply_to and self.address[0] == os.getpid() else self.address
        if address[0] == getattr(multiprocessing.parent_process(), "pid", None):
            with ignored(OSError):  # the summary has been printed
                path = _path(address)
                path.unlink(missing_ok=True)
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    pickle.dump(summary, file)

    def received(self) -> Summary | None:
        if self.address[0] == os.getpid():
            with ignored(OSError, EOFError, pickle.UnpicklingError):
                self._summary = pickle.loads(_path(self.address).read_bytes())
                self._remove()
                self._renew()  # the old name could be seen, and is now free for anyone to take
        return self._summary

    def forget(self) -> None:
        self.received()
        self._summary = None
