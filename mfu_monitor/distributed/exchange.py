"""Adds up what every rank did in a step, on rank 0. No collective is issued, and no step waits."""

from __future__ import annotations

import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from mfu_monitor.distributed import sums
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.mailbox import Receiver, Sender
from mfu_monitor.notices import Notices
from mfu_monitor.records import StepRecord

# A rank is given up once rank 0 has trained this long, and for this many steps, beyond its last report.
PATIENCE_S, PATIENCE_STEPS = 30.0, 4
ASKING_PATIENCE_S, CLOSING_PATIENCE_S = 2.0, 5.0
ALONE_AFTER_S = 2.0  # of waiting in all, without a word from any rank

ONE_DEVICE_ONLY = (
    "MFU, MAMFU and TFLOP/s are those of rank 0's device, and the whole job's tokens and FLOPs are left out."
)


def _is_failing() -> bool:
    return isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)


class Reporter:
    """The side of every rank but 0."""

    def __init__(
        self, rank: int, layout: Layout, device: str, connect: Callable[[], Any], notices: Notices
    ) -> None:
        self._sender = Sender(rank, math.prod(layout), connect)
        self._notices, self._told = notices, 0
        self._sender.tell(device=device)

    def put(self, record: StepRecord) -> None:
        self._pass_on_warnings()
        self._sender.send(sums.row_of(record))

    def _pass_on_warnings(self) -> None:
        for topic, message in self._notices.items()[self._told :]:
            self._sender.tell(topic=topic, message=message)
            self._told += 1

    def hurry(self) -> None:
        self._sender.hurry()

    def close(self, *, failed: bool) -> None:
        self._pass_on_warnings()
        if failed or not _is_failing():  # rank 0 may be gone, and its store with it
            self._sender.tell(steps=self._sender.sent, failed=failed)
        self._sender.close(CLOSING_PATIENCE_S)


class Collector:
    """The side of rank 0."""

    def __init__(self, layout: Layout, device: str, connect: Callable[[], Any], notices: Notices) -> None:
        self.devices = Counter([device])
        self._layout, self._notices = layout, notices
        self._receiver = Receiver(math.prod(layout), sums.WIDTH, connect)
        self._adder = sums.Adder(layout)
        self._own: deque[tuple[StepRecord, float]] = deque()
        self._own_s = 0.0  # the summed time of those steps
        self._booked, self._last_step = 0, -1
        # The first step that a failed monitor lacks, and its rank.
        self._broken: tuple[float, int] = (math.inf, 0)
        self._staying = set(range(1, math.prod(layout)))
        self._unheard = set(self._staying)  # not a word, so far
        self._waited_s, self._gave_up = 0.0, False

    @property
    def is_behind(self) -> bool:
        return bool(self._own)

    def put(self, record: StepRecord) -> None:
        self._own.append((record, time.monotonic()))
        self._own_s += record.work.seconds
        self._receiver.wanted += 1

    def finished(self) -> list[StepRecord]:
        """The steps that all ranks have reported, or once one is given up, rank 0's own."""
        records: list[StepRecord] = []
        # Read in the reverse of the order in which the thread sets them.
        alone, ready = self._receiver.done, len(self._receiver.steps)
        self._read_events()
        while self._own and (self._gave_up or len(records) < ready or alone):
            record, _ = self._own.popleft()
            self._own_s -= record.work.seconds
            records.append(self._combine(record, len(records) < ready))
        if self._own and (self._receiver.error or self._is_overdue()):
            self._give_up(self._why_behind())
            return records + self.finished()
        return records

    def _is_overdue(self) -> bool:
        # Time alone would not do: a long validation holds back every rank's last report.
        waited_s = min(self._own_s, time.monotonic() - self._own[0][1])
        return len(self._own) > PATIENCE_STEPS and waited_s > PATIENCE_S / (3 if self._unheard else 1)

    def _why_behind(self) -> str:
        if self._receiver.error:
            return self._receiver.error
        if self._unheard:
            return f"rank {min(self._unheard)} seems to run no monitor, and every rank needs one"
        return f"rank {self._receiver.silent} has not reported step {self._own[0][0].step}"

    def _combine(self, own: StepRecord | None, reported: bool) -> StepRecord:
        self._last_step = own.step if own else self._last_step + 1
        if self._booked >= self._broken[0]:
            self._give_up(f"the monitor of rank {self._broken[1]} failed before step {self._last_step}")
        self._booked += 1
        if own and self._gave_up:
            return own._replace(whole_job=False)
        theirs = self._receiver.steps.popleft() if reported else np.empty((0, 2 + sums.WIDTH))
        return self._adder.add(self._last_step, own, theirs)

    def _read_events(self) -> None:
        while self._receiver.events:
            event = self._receiver.events.popleft()
            self._unheard.discard(event["rank"])
            if "device" in event:
                self.devices[event["device"]] += 1
            elif "topic" in event:
                if event["topic"] != "failure":  # which has a message of its own here
                    self._notices.once(event["topic"], f"on rank {event['rank']}, {event['message']}")
            else:
                self._staying.discard(event["rank"])
                if event["failed"]:
                    self._broken = min(self._broken, (event["steps"], event["rank"]))

    def _give_up(self, reason: str) -> None:
        self._gave_up = True
        self._receiver.close(0)
        self._notices.once("ranks", f"the ranks' work is no longer added up ({reason}). {ONE_DEVICE_ONLY}")

    def _wait(self, seconds: float, is_over: Callable[[], bool]) -> list[StepRecord]:
        began = time.monotonic()
        records, waited_s = self.finished(), 0.0
        while waited_s < seconds and not (is_over() or self._is_hopeless(self._waited_s + waited_s)):
            self._receiver.hurry()
            time.sleep(0.005)
            records += self.finished()
            waited_s = time.monotonic() - began
        self._waited_s += waited_s
        return records

    def _is_hopeless(self, waited_s: float) -> bool:
        seems_alone = waited_s >= ALONE_AFTER_S and len(self._unheard) == math.prod(self._layout) - 1
        return self._gave_up or seems_alone or bool(self._receiver.error)

    def catch_up(self) -> list[StepRecord]:
        """Waits a little for the steps that rank 0 has finished."""
        return self._wait(ASKING_PATIENCE_S, lambda: not self._own)

    def close(self) -> list[StepRecord]:
        """The last steps, with those that other ranks ran after rank 0 had finished."""
        try:
            self._receiver.wanted = math.inf
            # After an error the others are stuck in a collective, and will not finish.
            patience_s = 0 if _is_failing() else CLOSING_PATIENCE_S
            records = self._wait(patience_s, lambda: self._receiver.done) + self.finished()
            if self._own:
                self._give_up(self._why_behind())
                return records + self.finished()
            while self._receiver.steps and not self._gave_up and self._booked < self._broken[0]:
                records.append(self._combine(None, True))
            if self._staying and patience_s and not self._gave_up:
                message = f"rank {min(self._staying)} had not finished when rank 0 did"
                self._notices.once("ranks", f"{message}, so any later steps of its own are not counted.")
            return records
        finally:
            self._receiver.close(1.0)
