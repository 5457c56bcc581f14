"""`tune` on a first draft, beside the changes that an expert makes by hand.

    python benchmarks/tune.py resnet50 qwen lora moe [--known] [--tuned]

Each draft is tuned in a process of its own. One fresh process then times it with the recipe, and one as it is. With
--known, another times it with all the known changes, and with --tuned that one is tuned too, which should find
nothing. The processes compile side by side and take turns on the device, and the time that `tune` spends waiting for
its turn is left out.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import first_drafts
import torch

from mfu_monitor import tune
from mfu_monitor.schema.recipe import read_recipe
from mfu_monitor.torch_compat.patching import Patches
from mfu_monitor.tuning.tune import survey
from mfu_monitor.tuning.tune.changes.change import apply_all
from mfu_monitor.tuning.tune.rig import Rig
from mfu_monitor.tuning.tune.target import Target


class Turns:
    """Holds the device, except while the compiler works and between two trials."""

    def __init__(self, name):
        self.waited_s = 0.0
        self._name, self._start = name, time.monotonic()
        self._held = contextlib.ExitStack()

    def take(self):
        start = time.monotonic()
        self._held.enter_context(first_drafts.turn())
        self.waited_s += time.monotonic() - start

    def give_up(self):
        self._held.close()

    @contextlib.contextmanager
    def held(self):
        depth = 0

        def without_device(original, *args, **kwargs):
            nonlocal depth
            if first_drafts.DEVICE == "cuda" and torch.cuda.memory_allocated() > 12 * 2**30 and not depth:
                return original(*args, **kwargs)  # its activations would leave the others too little
            depth += 1
            self.give_up()
            try:
                return original(*args, **kwargs)
            finally:
                depth -= 1
                if not depth:
                    self.take()

        def between_trials(_, setting):
            own_s = time.monotonic() - self._start - self.waited_s
            print(
                f"{self._name}: {setting.change} at {own_s:.0f} s, and {self.waited_s:.0f} s waited",
                file=sys.stderr,
            )
            self.give_up()
            time.sleep(0.1)
            self.take()

        # The backward pass is compiled with the forward one, before there are activations.
        with Patches() as patches, torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            patches.around(torch._dynamo.convert_frame, "_compile", without_device)
            patches.around(survey, "read_profile", without_device)
            patches.listen(Rig, "trial_of", between_trials)
            self.take()
            try:
                yield self
            finally:
                self.give_up()


def step_time(step):
    def now():
        if first_drafts.DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def mean_of(steps):
        start = now()
        for _ in range(steps):
            step()
        return (now() - start) / steps

    mean_of(12)  # a loop over experts is slower in its first ten steps
    steps = max(3, round(0.8 / mean_of(1)))
    return statistics.median(mean_of(steps) for _ in range(3))


def tuned(draft, turns):
    waited_s = turns.waited_s
    result = tune(draft.step, draft.model, draft.optimizer, budget_s=3600, quiet=True)
    print(result, flush=True)
    return result, result.seconds - (turns.waited_s - waited_s)


def run_part(name, part, recipe, also_tune):
    draft = first_drafts.build(name, first_drafts.CHANGES[name] if part == "known" else ())
    with Turns(f"{name}, {part}").held() as turns:
        if part == "tune":
            result, seconds = tuned(draft, turns)
            result.recipe().save(recipe)
            return {"stated": result.speedup, "tune_s": seconds}
        if part == "known":
            figures = {"known_s": step_time(draft.step)}
            return figures | ({"found_in_tuned": tuned(draft, turns)[0].changes} if also_tune else {})
        changes = read_recipe(recipe).changes if part == "recipe" else ()
        with apply_all(changes, Target([draft.model], [draft.optimizer])):
            return {f"{part}_s": step_time(draft.step)}


def in_process(name, part, folder, *flags):
    command = [sys.executable, __file__, name, "--part", part, "--folder", folder, *flags]
    # Only the recipe's process may find what `tune` has compiled.
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path(folder, name, "by-hand" if part == "known" else "tuned"))}
    output = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=os.environ | cache
    ).stdout
    *text, figures = output.splitlines()
    print(f"== {name}, {part}: {figures}", *text, sep="\n", flush=True)
    return json.loads(figures)


def compare(name, folder, args):
    with ThreadPoolExecutor() as pool:
        flags = ["--tuned"] if args.tuned else []
        known = pool.submit(in_process, name, "known", folder, *flags) if args.known or args.tuned else None
        found = {}
        for part in ("tune", "recipe", "draft"):
            found |= in_process(name, part, folder)
        found |= known.result() if known else {}
    real = found["draft_s"] / found["recipe_s"]
    line = f"{name}: stated {found['stated']:.2f}x in {found['tune_s']:.0f} s, and a fresh process gets {real:.2f}x"
    if known:
        by_hand = found["draft_s"] / found["known_s"]
        line += f", {real / by_hand:.0%} of the {by_hand:.2f}x by hand"
    if args.tuned:
        line += f". Changes found after that: {found['found_in_tuned']}"
    return line


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("drafts", nargs="+", choices=first_drafts.DRAFTS)
    parser.add_argument("--known", action="store_true")
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        (name,) = args.drafts
        print(json.dumps(run_part(name, args.part, Path(args.folder, f"{name}.json"), args.tuned)))
        return
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        print(*pool.map(lambda name: compare(name, folder, args), args.drafts), sep="\n")


if __name__ == "__main__":
    main()
