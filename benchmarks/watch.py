"""What a refresh of `mfu-monitor watch` costs on a short log and on a long one, and how long its first frame takes.

Both logs are made up, with the keys of a run on eight GPUs. They gain the same steps in turn, and a refresh reads those
and lays out a frame of 80 x 24. It needs 1.3 GB in the temporary folder.

    python benchmarks/watch.py [--steps 1000000]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from report import step_metrics, write_log

from mfu_monitor.report.live.charts import BLOCKS
from mfu_monitor.report.live.follower import Follower
from mfu_monitor.report.live.frame import frame
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.records import Row
from mfu_monitor.sinks.run_log import RunLogSink

SHORT, ROUNDS, NEW_STEPS = 2000, 200, 15  # 15 steps of 35 ms pass between two refreshes


def first_frame(log):
    """The command in a process of its own: its wall time, and its memory in bytes."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "mfu_monitor", "watch", log, "--once"]
    memory = 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            memory = max(memory, process.memory_info().rss)
            time.sleep(0.01)
        assert b"MFU" in process.stdout.read()
    return time.perf_counter() - started, memory


def refreshes(log, steps):
    """Yields the CPU seconds of one refresh after another."""
    follower, sink, noise = Follower(log), RunLogSink(log, WarnOnce()), random.Random(0).random
    follower.read()
    while True:
        sink.write([Row(step, step_metrics(step, 0.035, noise)) for step in range(steps, steps + NEW_STEPS)])
        steps += NEW_STEPS
        started = time.process_time()
        status = follower.read()
        frame(status, 80, 24, BLOCKS)
        seconds = time.process_time() - started
        assert status.window.last_step.step == steps - 1
        yield seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    lengths = SHORT, parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("short.jsonl", "long.jsonl")]
        rows = []
        for log, steps in zip(logs, lengths, strict=True):
            write_log(log, steps, {})
            rows.append((steps, log.stat().st_size, *first_frame(log)))
        in_turn = zip(range(ROUNDS), *map(refreshes, logs, lengths), strict=False)
        _, *times = zip(*in_turn, strict=True)
    medians = [statistics.median(own) for own in times]
    for (steps, size, wall_s, memory), refresh_s in zip(rows, medians, strict=True):
        print(
            f"{steps:>9,} steps, {size / 1e6:>5,.0f} MB: first frame {wall_s:.2f} s in {memory / 1e6:.0f} MB "
            f"of memory; refresh {refresh_s * 1e3:.1f} ms of CPU"
        )
    print(f"A refresh of the long log costs {medians[1] / medians[0]:.2f} of one of the short log")


if __name__ == "__main__":
    main()
