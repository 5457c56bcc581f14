"""Brings every rank's steps to rank 0, which adds them up. No collective is issued, and no step waits.

Each other rank has a `StepSender`, and rank 0 a `Collector`, which holds its own step until the others have reported
theirs. If one never does, rank 0 warns and goes on with its own figures.

Steps are matched by their order within a round. Each DDP `join()` ends a round, as ranks may run uneven numbers of
steps in it. failures.py keeps that order when a batch raises an error.
"""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mfu_monitor.distributed import reduce
from mfu_monitor.distributed.layout import Layout
from mfu_monitor.distributed.mailbox import ROW_HEADER, Receiver, Sender
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import FAILED, StepRecord, Work
from mfu_monitor.torch_compat.distributed import store_connector

# A rank is given up once rank 0 has trained this long, and for this many steps, beyond its last report.
PATIENCE_S, PATIENCE_STEPS = 30.0, 4
# How long rank 0 waits for the others' reports:
ASKING_PATIENCE_S = 2.0  # when the user asks for the totals
CLOSING_PATIENCE_S = 5.0  # at the end of a round
GAP_PATIENCE_S = 0.5  # before one pause
_GAP_BUDGET = 0.005  # before all pauses, as a share of the wall time
ALONE_AFTER_S = 2.0  # neither side waits longer, in all, for one that it has never heard from

ONE_DEVICE_ONLY = (
    "MFU, MAMFU and TFLOP/s are those of rank 0's device, and the whole job's tokens and FLOPs are left out."
)
_NO_ROWS = np.empty((0, len(ROW_HEADER) + reduce.WIDTH))


def _is_failing() -> bool:
    return isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt)


def _round_names(name: str) -> Iterator[str]:
    return (f"{name}/{number}" for number in itertools.count())


class StepSender:
    """Sends one rank's steps and warnings to rank 0."""

    def __init__(self, name: str, rank: int, layout: Layout, device: str, warn_once: WarnOnce) -> None:
        self._round_names = _round_names(name)
        self._rank = rank
        self._world_size = layout.world_size
        self._connect = store_connector()
        self._warn_once = warn_once
        self._warnings_sent = 0
        self._begin_round(device=device)

    def _begin_round(self, **greeting: str) -> None:
        self._mailbox = Sender(next(self._round_names), self._rank, self._world_size, self._connect)
        self._mailbox.tell(**greeting)  # even an empty one shows rank 0 that this rank has a monitor
        self._ran_out = False

    def put(self, record: StepRecord) -> None:
        self._pass_on_warnings()
        self._mailbox.send(reduce.row_of(record))

    def _pass_on_warnings(self) -> None:
        for topic, message in self._warn_once.items()[self._warnings_sent :]:
            self._mailbox.tell(topic=topic, message=message)
            self._warnings_sent += 1

    def hurry(self) -> None:
        self._mailbox.hurry()

    def run_out(self, *, failed: bool = False) -> None:
        """Tells rank 0 that this rank has no more steps in this round."""
        if not self._ran_out:
            self._ran_out = True
            self._pass_on_warnings()
            self._mailbox.tell(steps=self._mailbox.sent, failed=failed)
            self._mailbox.hurry()

    def next_round(self) -> bool:
        """Returns whether rank 0 still listens."""
        self.close(failed=False)
        if listens := self._mailbox.is_paired:
            self._begin_round()
        return listens

    def close(self, *, failed: bool) -> None:
        self._pass_on_warnings()
        if failed or not _is_failing():  # rank 0 may be gone, and its store with it
            self.run_out(failed=failed)
            self._mailbox.wait_for_rank_0(ALONE_AFTER_S)
        self._mailbox.close(CLOSING_PATIENCE_S)


class _OwnStep(NamedTuple):
    record: StepRecord
    waiting_since: float


class _Failure(NamedTuple):
    """A rank's monitor has failed, after it had sent this many steps of the round."""

    steps: float
    rank: int


class Collector:
    """Adds the other ranks' steps to rank 0's. Methods that return steps give each once, and in order."""

    def __init__(self, name: str, first_step: int, layout: Layout, device: str, warn_once: WarnOnce) -> None:
        self.devices = Counter([device])
        self.lacks_steps = False  # at the end: another rank may have trained on
        self._round_names = _round_names(name)
        self._world_size = layout.world_size
        self._warn_once = warn_once
        self._connect = store_connector()
        self._reducer = reduce.Reducer(layout)
        self._own: deque[_OwnStep] = deque()  # those that wait for the other ranks' reports
        self._own_s = 0.0  # the summed time of those steps
        self._idle_s = 0.0
        self._last_step = first_step - 1
        self._gave_up = False
        self._credit_s = GAP_PATIENCE_S  # what the next pause may wait
        self._credited_at = time.monotonic()
        self._begin_round()

    def _begin_round(self) -> None:
        self._mailbox = Receiver(next(self._round_names), self._world_size, reduce.WIDTH, self._connect)
        self._steps_combined = 0
        self._waited_s = 0.0
        self._first_failure = _Failure(steps=math.inf, rank=0)
        self._unfinished_ranks = set(range(1, self._world_size))

    @property
    def is_behind(self) -> bool:
        return bool(self._own)

    def put(self, record: StepRecord) -> None:
        self._own.append(_OwnStep(record, time.monotonic()))
        self._own_s += record.work.seconds
        self._mailbox.wanted += 1

    def finished(self) -> list[StepRecord]:
        """Returns the steps that all ranks have reported, or once one is given up, rank 0's own."""
        records: list[StepRecord] = []
        # Read in the reverse of the order in which the thread sets them.
        others_are_done = self._mailbox.done
        ready = len(self._mailbox.steps)
        self._read_events()
        while self._own and (self._gave_up or len(records) < ready or others_are_done):
            record = self._own.popleft().record
            self._own_s -= record.work.seconds
            records.append(self._combine(record, reported=len(records) < ready))
        if self._own and (self._mailbox.error or self._is_overdue()):
            self._give_up(self._why_behind())
            return records + self.finished()
        return records

    def _is_overdue(self) -> bool:
        # Time alone would not do: a long validation holds back every rank's last report.
        waited_s = min(self._own_s, time.monotonic() - self._own[0].waiting_since)
        return len(self._own) > PATIENCE_STEPS and waited_s > PATIENCE_S / (3 if self._mailbox.unheard else 1)

    def _why_behind(self) -> str:
        if self._mailbox.error:
            return self._mailbox.error
        if unheard := self._mailbox.unheard:
            advice = "every rank needs one, opened at the same point of the script"
            return f"rank {min(unheard)} seems to run no monitor of these steps: {advice}"
        return f"rank {self._mailbox.silent} has not reported step {self._own[0].record.step}"

    def _why_failed(self, step: int) -> str:
        return f"the monitor of rank {self._first_failure.rank} failed before step {step}"

    def _combine(self, own: StepRecord | None, *, reported: bool) -> StepRecord:
        """Makes the job's next step from rank 0's, if it ran one, and the others', if they `reported` one."""
        self._last_step = own.step if own else self._last_step + 1
        if self._steps_combined >= self._first_failure.steps:
            self._give_up(self._why_failed(self._last_step))
        self._steps_combined += 1
        if own and self._gave_up:
            return replace(own, whole_job=False)
        theirs = self._mailbox.steps.popleft() if reported else _NO_ROWS
        try:
            return self._reducer.add(self._last_step, own, theirs)
        except reduce.OutOfLineError as error:
            self._give_up(str(error))
            return replace(own or StepRecord(self._last_step, FAILED, Work()), whole_job=False)

    def _read_events(self) -> None:
        while self._mailbox.events:
            event = self._mailbox.events.popleft()
            if "device" in event:
                self.devices[event["device"]] += 1
            elif "topic" in event:
                if event["topic"] != "failure":  # which has a message of its own here
                    self._warn_once(event["topic"], f"on rank {event['rank']}, {event['message']}")
            elif "steps" in event:
                self._unfinished_ranks.discard(event["rank"])
                if event["failed"]:
                    self._first_failure = min(self._first_failure, _Failure(event["steps"], event["rank"]))

    def _give_up(self, reason: str) -> None:
        self._gave_up = True
        self._mailbox.close(0)
        self._warn_once("ranks", f"the ranks' work is no longer added up ({reason}). {ONE_DEVICE_ONLY}")

    def _wait(self, seconds: float, is_over: Callable[[], bool]) -> list[StepRecord]:
        began = time.monotonic()
        records = self.finished()
        waited_s = 0.0
        while waited_s < seconds and not (is_over() or self._is_hopeless(self._waited_s + waited_s)):
            self._mailbox.hurry()
            time.sleep(0.005)
            records += self.finished()
            waited_s = time.monotonic() - began
        self._waited_s += waited_s
        return records

    def _is_hopeless(self, waited_s: float) -> bool:
        no_word = len(self._mailbox.unheard) == self._world_size - 1
        return self._gave_up or (no_word and waited_s >= ALONE_AFTER_S) or bool(self._mailbox.error)

    def catch_up(self) -> list[StepRecord]:
        """Waits a little for the steps that rank 0 has finished."""
        return self._wait(ASKING_PATIENCE_S, lambda: not self._own)

    def before_gap(self) -> list[StepRecord]:
        """Catches up before a pause, in which nothing is logged. A budget keeps frequent pauses from slowing a run."""
        now = time.monotonic()
        self._credit_s = min(self._credit_s + _GAP_BUDGET * (now - self._credited_at), GAP_PATIENCE_S)
        records = self._wait(self._credit_s, lambda: not self._own)
        self._credited_at = time.monotonic()
        self._credit_s -= self._credited_at - now
        return records

    def run_out(self) -> list[StepRecord]:
        """Rank 0 has no more steps in this round. Returns its last ones, and those that the others go on to run."""
        self._mailbox.wanted = math.inf
        records = self.finished()
        if self._own:
            return records
        while self._mailbox.steps and not self._gave_up and self._steps_combined < self._first_failure.steps:
            records.append(self._combine(None, reported=True))
            self._idle_s += records[-1].work.seconds
        return records

    def take_idle_s(self) -> float:
        """Returns the time of the steps that only other ranks ran, since the last call."""
        seconds, self._idle_s = self._idle_s, 0.0
        return seconds

    def next_round(self) -> list[StepRecord]:
        """Begins a new round, and returns the last steps of the old one."""
        records = self._end_round(CLOSING_PATIENCE_S)
        if self._first_failure.steps < math.inf:
            self._give_up(self._why_failed(self._last_step + 1))
        elif self._unfinished_ranks:
            rank = min(self._unfinished_ranks)
            self._give_up(self._mailbox.error or f"rank {rank} has not reported a join()")
        self.lacks_steps = self._gave_up
        if not self._gave_up:
            self._begin_round()
        return records

    def _end_round(self, patience_s: float) -> list[StepRecord]:
        try:
            self._mailbox.wanted = math.inf
            records = self._wait(patience_s, lambda: self._mailbox.done) + self.run_out()
            if self._own:
                self._give_up(self._why_behind())
                records += self.finished()
            return records
        finally:
            self._mailbox.close(1.0)

    def close(self) -> list[StepRecord]:
        """Returns the last steps, with those that other ranks ran after rank 0 had finished."""
        # After an error the others are stuck in a collective, and will not finish.
        patience_s = 0 if _is_failing() else CLOSING_PATIENCE_S
        records = self._end_round(patience_s)
        if self._unfinished_ranks and patience_s and not self._gave_up:
            self.lacks_steps = True
            rank = min(self._unfinished_ranks)
            self._warn_once(
                "ranks",
                f"rank {rank} had not finished when rank 0 did, so any later steps of its own are "
                "not counted and the totals are left out. Under DDP's join(), open the Monitor outside it.",
            )
        return records
