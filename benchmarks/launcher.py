"""What the launcher costs a step of any script that trains in a plain loop.

    python benchmarks/launcher.py train.py ARGS      # the script must go on for about 100 steps a round

Two processes differ by more than the launcher costs. So the script runs once, and the launcher's hooks go in and out
through `attach`, in turns of shuffled order. A turn settles, and then times its steps between two optimizer steps.
Steps of over 1.5 times the turn's median, as at an epoch's end, are left out on both sides.

The ratio is the median over the rounds, with its 95% bootstrap interval. `--profile` also times the hooks on the host,
which adds a little to them.
"""

import argparse
import contextlib
import io
import os
import random
import runpy
import sys
import tempfile
from collections import Counter
from functools import partial
from time import perf_counter

import numpy as np
import torch
from overhead import ratio
from torch.optim.optimizer import register_optimizer_step_post_hook

from mfu_monitor import attach
from mfu_monitor.core.meter import Meter
from mfu_monitor.flops.streak import Streak
from mfu_monitor.launch.loop.events import Events
from mfu_monitor.launch.loop.follower import Follower
from mfu_monitor.launch.loop.training import Training
from mfu_monitor.timing.clock import Clock, EventClock
from mfu_monitor.timing.timeline import Timeline
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.torch_compat.patching import Patches

SETTLING = {True: 30, False: 10}  # steps. On a GPU, listening ends after about 15
PARTS = {
    "before a fetch": (Training, "before_fetch"),
    "after a fetch": (Training, "after_fetch"),
    "before a call": (Follower, "_see_call"),
    "before a backward pass": (Events, "_see_backward"),
    "after an update": (Events, "_see_turn"),
    "of those, marking the timeline": (Timeline, "end_batch"),
    "of those, reading the allocator": (Streak, "check"),
    "of those, aggregating and logging": (Meter, "poll"),
}
spent = Counter()  # seconds by part


def timed(label, original, *args):
    start = perf_counter()
    result = original(*args)
    spent[label] += perf_counter() - start
    return result


def turns(rounds, steps, folder):
    """Yields once for each of the script's steps."""
    clock = EventClock(torch.device("cuda")) if torch.cuda.is_available() else Clock()
    draw, seconds, graphs = random.Random(0), {True: [], False: []}, graphs_compiled()
    in_timed_steps = Counter()
    for number in range(rounds):
        for is_attached in draw.sample([True, False], 2):
            attached = attach(run_log=f"{folder}/{number}.jsonl") if is_attached else None
            for _ in range(SETTLING[is_attached] + 1):
                yield
            marks = [clock.mark()]
            spent.clear()
            for _ in range(steps):
                yield
                marks.append(clock.mark())
            in_timed_steps += spent
            clock.wait(marks[-1])
            times = np.array(list(map(clock.seconds, marks, marks[1:])))
            seconds[is_attached].append(times[times < 1.5 * np.median(times)].mean())
            if attached:
                with contextlib.redirect_stdout(io.StringIO()):
                    attached.close()
                summary = attached.summary()
    ours, theirs = np.array(seconds[True]), np.array(seconds[False])
    print(summary, file=sys.stderr)
    print(f"ms a step with:    {np.round(ours * 1000, 2)}", file=sys.stderr)
    print(f"ms a step without: {np.round(theirs * 1000, 2)}", file=sys.stderr)
    print(f"graphs compiled after the first step: {graphs_compiled() - graphs}", file=sys.stderr)
    for label in filter(in_timed_steps.get, PARTS):
        print(f"{in_timed_steps[label] / rounds / steps * 1e6:6.0f} us a step {label}", file=sys.stderr)
    print(f"overhead: {ratio(ours, theirs, lambda r: f'{r - 1:+.2%}')}", file=sys.stderr)
    sys.exit()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=30, help="that are timed in each turn")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Patches() as patches:
        if arguments.profile:
            for label, (owner, name) in PARTS.items():
                patches.around(owner, name, partial(timed, label))
        driver = turns(arguments.rounds, arguments.steps, folder)
        register_optimizer_step_post_hook(lambda *_: next(driver))
        sys.argv = arguments.script
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit("the script ended before the last round")


if __name__ == "__main__":
    main()
