"""Carries rows of numbers and a few events from every rank to rank 0, on a thread, through the job's store.

The store is the key-value service that torch.distributed starts a job with, so using it takes no collective. Each
step's rows are appended to one key, and rank 0 makes a few calls a step however many ranks there are.

A store can outlive a job that is restarted. So the keys begin with a random prefix, which rank 0 announces in a
beacon that it keeps changing until it has heard from every rank. Rank 0 deletes the keys when it closes, and a rank
that finds it gone deletes what it has sent since.
"""

from __future__ import annotations

import atexit
import itertools
import json
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mfu_monitor.distributed.stores import Store, open_store
from mfu_monitor.safety.warn_once import describe

ROW_HEADER = ("rank", "index")  # the columns that come before each row that is sent
_RANK, _INDEX = range(len(ROW_HEADER))

INTERVAL_S = 0.1
_ROWS_PER_KEY = 64  # a small job's keys hold several steps, since each call takes the GIL from training
_MAX_UNSENT = 10_000
_TRUST_S = 30.0  # a sender that has seen rank 0 listen does not check again for this long
_CLOSING_INTERVAL_S = 0.01


class _Link:
    """One rank's end of a mailbox, with its thread. The ends that have the same `name` belong together."""

    def __init__(self, name: str, rank: int, world_size: int, connect: Callable[[], Any]) -> None:
        self.error: str | None = None
        self._name = name
        self._rank = rank
        self._connect = connect
        self._steps_per_key = max(_ROWS_PER_KEY // world_size, 1)
        self._store: Store
        self._beacon_key = f"mfu-monitor/calling/{name}"
        self._prefix = ""  # until rank 0 has drawn it, or a sender has read it
        self._closing = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mfu-monitor-ranks", daemon=True)
        self._thread.start()
        atexit.register(self.close, 1.0)  # a thread that is inside the store at exit aborts the process

    def _work(self) -> None:
        try:
            self._store = open_store(self._connect(), self._name)
            try:
                while not self._closing:
                    self._exchange(last=False)
                    self._wake.wait(INTERVAL_S)
                    self._wake.clear()
                self._exchange(last=True)
            finally:
                self._store.close(for_all=self._rank == 0)
        except Exception as error:
            self.error = describe(error)

    def _exchange(self, last: bool) -> None:
        raise NotImplementedError

    def _key(self, name: str | int) -> str:
        return f"mfu-monitor/{self._prefix}/{name}"

    def hurry(self) -> None:
        self._wake.set()

    def close(self, timeout: float) -> None:
        atexit.unregister(self.close)
        self._closing = True
        self._wake.set()
        self._thread.join(timeout)


class Sender(_Link):
    """The end of every rank but 0. `send` and `tell` only queue, and the thread does the rest."""

    def __init__(self, name: str, rank: int, world_size: int, connect: Callable[[], Any]) -> None:
        self.sent = 0
        self._trusted_until = 0.0
        self._rows: deque[tuple[float, ...]] = deque(maxlen=_MAX_UNSENT)
        self._events: deque[dict[str, Any]] = deque()
        self._last_beacon: bytes | None = None
        self._keys_in_doubt: set[str] = set()  # written to since rank 0 was last seen to listen
        super().__init__(name, rank, world_size, connect)

    @property
    def is_paired(self) -> bool:
        return bool(self._prefix)

    def wait_for_rank_0(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while not (self.is_paired or self.error) and time.monotonic() < until:
            self.hurry()
            time.sleep(_CLOSING_INTERVAL_S)

    def send(self, row: Sequence[float]) -> None:
        """Rows are numbered in the order of sending."""
        self._rows.append((self._rank, self.sent, *row))
        self.sent += 1

    def tell(self, **event: Any) -> None:
        self._events.append({"rank": self._rank, **event})

    def _find_rank_0(self) -> bool:
        """Trusts only a beacon that changes. One that does not may have been left by a rank 0 that was killed."""
        beacon = self._store.read(self._beacon_key)
        if beacon and self._last_beacon not in (None, beacon):
            self._prefix = beacon.decode().split()[0]
        self._last_beacon = beacon
        return self.is_paired

    def _check_rank_0(self) -> bool:
        """Returns whether rank 0 still listens. If not, deletes what nobody will collect."""
        listens = bool(self._store.read(self._key("listening")))
        keys, self._keys_in_doubt = self._keys_in_doubt, set()
        self._trusted_until = time.monotonic() + _TRUST_S if listens else 0.0
        if not listens:
            for key in keys:
                self._store.delete(key)
        return listens

    def _append(self, name: str | int, value: bytes) -> None:
        self._keys_in_doubt.add(self._key(name))
        self._store.append(self._key(name), value)

    def _exchange(self, last: bool) -> None:
        if not (self.is_paired or self._find_rank_0()):
            return
        events = len(self._events)  # counted first, so that the event that ends a round overtakes no row
        if not (self._rows or events):
            return
        if time.monotonic() >= self._trusted_until and not self._check_rank_0():
            return
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        for key, group in itertools.groupby(rows, lambda row: int(row[_INDEX]) // self._steps_per_key):
            self._append(key, np.array(list(group), "<f8").tobytes())
        if events:
            lines = (json.dumps(self._events.popleft()) + "\n" for _ in range(events))
            self._append("events", "".join(lines).encode())
            self._append("told", b".")  # much shorter than the events, for rank 0 to poll
        if events or last:  # there may be no later chance to clear up
            self._check_rank_0()


class Receiver(_Link):
    """Rank 0's end. `steps` gets a step's rows once each other rank has reported it, or will never run it."""

    def __init__(self, name: str, world_size: int, width: int, connect: Callable[[], Any]) -> None:
        self.steps: deque[np.ndarray] = deque()
        self.events: deque[dict[str, Any]] = deque()
        self.wanted: float = 0  # how many steps to look for
        self.silent = 1  # a rank that the next step waits for
        self.done = False  # every rank has left, and its steps were delivered
        self._width = len(ROW_HEADER) + width
        self._step_counts = np.full(world_size - 1, np.inf)  # of each rank from 1 on, once it has left
        self._next_step = 0
        self._event_writes = 0
        self._event_bytes = 0
        self._beacons = 0
        self.unheard = set(range(1, world_size))  # the ranks that have sent no event yet
        super().__init__(name, 0, world_size, connect)

    def _exchange(self, last: bool) -> None:
        if last:
            self._clear_up()
            return
        if not self._prefix:
            self._prefix = secrets.token_hex(8)
            self._store.write(self._key("listening"), b"1")
        if self.unheard:
            self._beacons += 1
            self._store.write(self._beacon_key, f"{self._prefix} {self._beacons}".encode())
        self._read_events()
        while self._next_step < min(self.wanted, self._step_counts.max()) and self._read_steps():
            pass
        self.done = self._next_step >= self._step_counts.max()

    def _clear_up(self) -> None:
        # "listening" goes first: a rank that still sees it knows that its keys will be deleted here.
        for key in (self._key("listening"), self._beacon_key, self._key("events"), self._key("told")):
            self._store.delete(key)
        unread = self._next_step // self._steps_per_key
        while self._store.delete(self._key(unread)):
            unread += 1

    def _read_events(self) -> None:
        writes = len(self._store.read(self._key("told")))
        if writes != self._event_writes:
            text = self._store.read(self._key("events"))
            events = list(map(json.loads, text[self._event_bytes :].splitlines()))
            self.unheard = self.unheard - {event["rank"] for event in events}  # anew: two threads read it
            for event in events:
                self.events.append(event)
                if "steps" in event:
                    self._step_counts[event["rank"] - 1] = event["steps"]
            self._event_writes = writes
            self._event_bytes = len(text)

    def _read_steps(self) -> bool:
        """Delivers the complete steps under the next step's key. Returns whether that key is used up."""
        number = self._next_step // self._steps_per_key
        key = self._key(number)
        rows = np.frombuffer(self._store.read(key), "<f8").reshape(-1, self._width)
        while self._next_step < min((number + 1) * self._steps_per_key, self._step_counts.max()):
            step = rows[rows[:, _INDEX] == self._next_step]
            due = self._step_counts > self._next_step
            if len(step) < due.sum():
                due[step[:, _RANK].astype(int) - 1] = False
                self.silent = int(due.argmax()) + 1
                return False
            self.steps.append(step)
            self._next_step += 1
        self._store.delete(key)
        return True
