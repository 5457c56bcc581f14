"""Runs the functions in jobs/ as real ranks. A job is named MODULE:FUNCTION, and rank 0 writes FUNCTION.json.

`launch.py JOB...` is for torchrun, and `launch.py --fork RANKS,JOB,JOB...` starts the ranks itself.
"""

import datetime
import json
import multiprocessing
import os
import pkgutil
import socket
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

from mfu_monitor import MonitorWarning
from tests.distributed.training import rank


def load(names):
    return [pkgutil.resolve_name(f"tests.distributed.jobs.{name}") for name in names]


def run(jobs):
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", MonitorWarning)
    backend = "nccl" if jobs[0].__name__ == "nccl" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=120))
    for job in jobs:
        result = job()
        if rank() == 0:
            Path(f"{job.__name__}.json").write_text(json.dumps(result))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_as(index, jobs):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), GROUP_RANK="0", TORCHELASTIC_RUN_ID="tests")
    run(jobs)


def fork(ranks, jobs):
    """Forking saves each rank the imports, but CUDA does not survive it."""
    context = multiprocessing.get_context("spawn" if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else "fork")
    size = str(ranks)
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size
    )
    processes = [context.Process(target=run_as, args=[index, jobs]) for index in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


if __name__ == "__main__":
    if sys.argv[1] == "--fork":
        for group in sys.argv[2:]:
            ranks, *names = group.split(",")
            fork(int(ranks), load(names))
    else:
        run(load(sys.argv[1:]))
        dist.destroy_process_group()
