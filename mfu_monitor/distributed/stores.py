"""Where the mailbox keeps its keys: the job's store, or a file beside it if that is a FileStore.

A FileStore is a log of every write ever made, and deleting a key only adds to it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, Protocol, cast

import msgspec
import torch.distributed as dist

if sys.platform != "win32":
    import fcntl

_ABSENT = "mfu-monitor: no such key"


class Store(Protocol):
    def read(self, key: str) -> bytes:
        """Returns nothing for a key that is missing. It never waits for one."""

    def write(self, key: str, value: bytes) -> None: ...

    def append(self, key: str, value: bytes) -> None: ...

    def delete(self, key: str) -> bool:
        """Returns whether the key was there."""

    def close(self, *, for_all: bool) -> None:
        """`for_all` says that no rank needs the keys any more."""


def open_store(job_store: Any, name: str) -> Store:
    """Ranks that give the same name see the same keys."""
    if isinstance(job_store, dist.FileStore) and sys.platform != "win32":
        with contextlib.suppress(PermissionError):  # the job may have been given a file, and not its folder
            return _SideFile(f"{cast(Any, job_store).path}.mfu-monitor-{name.replace('/', '-')}")
    return _JobStore(job_store)


class _JobStore:
    def __init__(self, store: Any) -> None:
        self._store = store

    def read(self, key: str) -> bytes:
        # `get` would wait for a key that another rank has just deleted. This sets nothing, and answers at once.
        value = self._store.compare_set(key, _ABSENT, _ABSENT)
        return b"" if value == _ABSENT.encode() else value

    def write(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def append(self, key: str, value: bytes) -> None:
        self._store.append(key, value)

    def delete(self, key: str) -> bool:
        return self._store.delete_key(key)

    def close(self, *, for_all: bool) -> None:
        pass


class _SideFile:
    """Holds only the keys that exist, which are a few steps' rows. It takes the lock that a FileStore takes."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0)

    @contextlib.contextmanager
    def _keys(self) -> Iterator[dict[str, bytes]]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            self._file.seek(0)
            try:
                before = msgspec.msgpack.decode(self._file.read(), type=dict[str, bytes])
            except msgspec.DecodeError:  # new, or left by a rank that was killed while it wrote
                before = {}
            keys = before.copy()
            yield keys
            if keys != before:
                self._file.seek(0)
                self._file.write(msgspec.msgpack.encode(keys))
                self._file.truncate()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def read(self, key: str) -> bytes:
        with self._keys() as keys:
            return keys.get(key, b"")

    def write(self, key: str, value: bytes) -> None:
        with self._keys() as keys:
            keys[key] = value

    def append(self, key: str, value: bytes) -> None:
        with self._keys() as keys:
            keys[key] = keys.get(key, b"") + value

    def delete(self, key: str) -> bool:
        with self._keys() as keys:
            return keys.pop(key, None) is not None

    def close(self, *, for_all: bool) -> None:
        with self._file, self._keys() as keys, contextlib.suppress(FileNotFoundError):
            if for_all or not keys:
                os.unlink(self._path)
