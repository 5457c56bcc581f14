"""Adds up the steps of data-parallel ranks on rank 0.

Records travel through the job's key-value store, on a thread: no collective is issued and no step waits.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from typing import Any

import torch.distributed as dist
from torch import nn

from mfu_monitor.notices import Notices, describe
from mfu_monitor.records import STEADY, StepRecord, Work

INTERVAL_S = 0.1
PATIENCE_S = 60.0  # for a rank's record of a step that rank 0 has finished
CLOSING_PATIENCE_S = 10.0


def rank_and_world_size() -> tuple[int, int]:
    return (
        (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    )


def is_data_parallel(model: nn.Module) -> bool:
    """Whether each rank is seen to be one whole replica."""
    wrappers = [m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
    return bool(wrappers) and all(
        dist.get_world_size(m.process_group) == dist.get_world_size() for m in wrappers
    )


def _store() -> Any:
    # A connection of our own, so that the training never queues behind us.
    return dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


class Exchange:
    def __init__(self, notices: Notices) -> None:
        self._rank, self._world_size = rank_and_world_size()
        self._notices = notices
        self._store = _store()
        # Every rank opens its monitors in the same order, so equal numbers mean the same run.
        self._prefix = f"mfu-monitor/{self._store.add(f'mfu-monitor/opened/{self._rank}', 1)}"
        self._own: deque[tuple[StepRecord, float]] = deque()
        self._theirs: dict[int, deque[Any]] = {rank: deque() for rank in range(1, self._world_size)}
        self._next_message = [0] * self._world_size
        self._failed = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mfu-monitor-ranks", daemon=True)
        self._thread.start()

    def put(self, record: StepRecord) -> None:
        if self._rank == 0 or not self._failed:
            self._own.append((record, time.monotonic()))

    def _run(self) -> None:
        try:
            while not self._failed:
                last = self._stop.wait(INTERVAL_S)
                if self._rank == 0:
                    self._receive()
                else:
                    self._send(last)
                if last:
                    break
        except Exception as error:
            self._give_up(describe(error))

    def _send(self, last: bool) -> None:
        steps: list[Any] = [self._own.popleft()[0][1:3] for _ in range(len(self._own))]
        if steps or last:
            self._store.set(self._key(self._rank), json.dumps(steps + [None] * last))  # None: no more steps
            self._next_message[self._rank] += 1

    def _receive(self) -> None:
        for rank, steps in self._theirs.items():
            while self._store.check([key := self._key(rank)]):
                steps.extend(json.loads(self._store.get(key)))
                self._store.delete_key(key)
                self._next_message[rank] += 1

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/{rank}/{self._next_message[rank]}"

    def _give_up(self, reason: str) -> None:
        self._failed = True
        self._notices.once("ranks", f"the ranks' work is no longer added up ({reason}). {ONE_DEVICE_ONLY}")

    def finished(self, *, wait: bool = False) -> list[StepRecord]:
        """On rank 0, the steps that all ranks have reported."""
        records = []
        deadline = time.monotonic() + CLOSING_PATIENCE_S
        while self._rank == 0 and self._own:
            record, since = self._own[0]
            silent = next((rank for rank, steps in self._theirs.items() if not steps), None)
            if silent is None and not self._failed:
                records.append(self._combine(record))
            elif self._failed:
                records.append(record._replace(whole_job=False))
            elif time.monotonic() > min(since + PATIENCE_S, deadline):
                self._give_up(f"rank {silent} has not reported step {record.step}")
                continue
            elif wait:
                time.sleep(INTERVAL_S / 5)
                continue
            else:
                break
            self._own.popleft()
        return records

    def _combine(self, record: StepRecord) -> StepRecord:
        kind, work = record.kind, record.work
        for rank, steps in self._theirs.items():
            if steps[0] is None:
                self._give_up(f"rank {rank} stopped reporting before step {record.step}")
                return record._replace(whole_job=False)
            their_kind, theirs = steps.popleft()
            kind = their_kind if kind == STEADY else kind  # one watched rank slows them all
            work = work.plus(Work._make(theirs))
        work = work._replace(seconds=record.work.seconds, wait_s=record.work.wait_s)
        return StepRecord(record.step, kind, work, self._world_size)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=CLOSING_PATIENCE_S)


ONE_DEVICE_ONLY = (
    "MFU, MAMFU and TFLOP/s are those of rank 0's device, and the whole job's tokens and FLOPs are left out."
)
