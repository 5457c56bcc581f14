"""What rank 0 pays a step in a large job, by simulation.

Rank 0 is real: its monitor, its thread, its run log and the job's TCP store. A second process plays all the other
ranks, and makes each one's call to the store. Steps sleep, and the cost is CPU time.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (a process group that sends nothing)

from mfu_monitor import Monitor
from mfu_monitor.distributed.mailbox import Sender
from mfu_monitor.distributed.reduce import row_of
from mfu_monitor.distributed.stores import open_store
from mfu_monitor.distributed.stragglers import POINTS
from mfu_monitor.schema.records import STEADY, StepRecord, Work

TOKENS, FLOPS = 4096, 1e12
NAME = "0-False-1-0"  # of a process's first monitor, in a job without collectives


class Driven(Sender):
    """A sender without a thread of its own."""

    def _work(self) -> None:
        pass


def other_ranks(
    port: int, world_size: int, steps: int, started: "multiprocessing.synchronize.Semaphore"
) -> None:
    store, random = dist.TCPStore("127.0.0.1", port), np.random.default_rng(0)
    senders = [Driven(f"{NAME}/0", rank, world_size, lambda: store) for rank in range(1, world_size)]
    for sender in senders:
        sender._store = open_store(store, NAME)
        sender.tell(device="simulated")
    work = Work(FLOPS, 0.1, 0.1, 0.1, 0.1, FLOPS, 0, 4, TOKENS, TOKENS, 1.0, 0.0)
    for step in range(steps):
        started.acquire()
        for sender in senders:
            sender.send(row_of(StepRecord(step, STEADY, work, arrivals=tuple(random.random(POINTS)))))
            if step == steps - 1:
                sender.tell(steps=steps, failed=False)
            sender._exchange(last=False)


def cpu_seconds(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--step-time", type=float, default=1.0)
    args = parser.parse_args()

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.init_process_group("fake", store=store, rank=0, world_size=args.ranks)
    context = multiprocessing.get_context("spawn")
    started = context.Semaphore(0)
    others = context.Process(target=other_ranks, args=(store.port, args.ranks, args.steps, started))
    others.start()

    model, batch, rows = torch.nn.Embedding(10, 4), torch.zeros(4, TOKENS // 4, dtype=torch.long), []
    options = {
        "flops_per_batch": FLOPS,
        "peak_tflops": 10,
        "mamf_tflops": 10,
        "parallelism": {"data": args.ranks},
    }
    readings = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Monitor(
            model, log=lambda row, _: rows.append(row), run_log=Path(folder, "log"), **options
        ) as monitor,
    ):
        for _ in range(args.steps):
            with monitor.step(batch, accumulating=False):
                time.sleep(args.step_time)
            started.release()
            exchange = next(thread for thread in threading.enumerate() if thread.name == "mfu-monitor-ranks")
            readings.append(
                (len(rows), time.thread_time(), cpu_seconds(exchange), sum(psutil.Process().cpu_times()[:2]))
            )
    others.join()

    assert [row["perf/step_tokens"] for row in rows] == [TOKENS * args.ranks] * args.steps
    first = next(reading for reading in readings if reading[0] >= 5)  # the other process has caught up
    steps, training, thread, process = np.subtract(readings[-1], first)
    print(f"{args.ranks} ranks, {steps:.0f} steps of {args.step_time} s; rank 0's CPU time a step")
    for label, seconds in (
        ("training thread", training),
        ("exchange thread", thread),
        ("both", training + thread),
        ("the store's server (no GIL)", process - training - thread),
    ):
        print(f"  {label:<28}{seconds / steps * 1000:7.2f} ms {seconds / steps / args.step_time:7.2%}")


if __name__ == "__main__":
    main()
