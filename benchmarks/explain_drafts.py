"""Sets what `explain` says about a first draft beside what each single change really gains.

python benchmarks/explain_drafts.py                          # every draft and change; on a CPU, a check of the script
python benchmarks/explain_drafts.py qwen --changes compile   # several such processes take turns on the GPU
python benchmarks/explain_drafts.py --no-compile --save DIR  # also keeps each trace and capture
python benchmarks/explain_drafts.py --load DIR               # analyses those again, without a GPU
"""

import argparse
import gzip
import json
import statistics
import time
import warnings
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import msgspec
import torch
from first_drafts import CHANGES, DEVICE, DRAFTS, build, turn
from tune import Turns

from mfu_monitor import Monitor
from mfu_monitor.explain import explainer
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import read_profile
from mfu_monitor.explain.recorder import Recorder
from mfu_monitor.hardware.devices import synchronize

ADVICE = {  # that suggests each change
    "channels_last": "channels_last",
    "compile": "compile",
    "fused_optimizer": "optimizer",
    "fused_loss": "loss",
    "no_checkpointing": "recompute",
    "grouped_experts": "experts",
    "pad_to_longest": "padding",
    "no_item": "sync",
}
COMPILING = ("compile", "fused_loss")
STEPS = 30  # the monitor's listening slows the host in the first half


def patiently(work):
    """Another process may hold most of the memory while it compiles."""
    for _ in range(20):
        try:
            return work()
        except torch.OutOfMemoryError:
            pass
        torch.cuda.empty_cache()
        time.sleep(3)
    return work()


def step_time(draft):
    """The median of three rounds of three steps, by the wall clock and without the monitor."""
    rounds = []
    with turn():
        for steps in (2, 3, 3, 3):
            start = time.perf_counter()
            for _ in range(steps):
                draft.step()
            synchronize(torch.device(DEVICE))
            rounds.append((time.perf_counter() - start) / steps)
    return statistics.median(rounds[1:])


def built(name):
    """Even the kernels that fill the weights would hold up another process's waits for the device."""
    with turn():
        return build(name)


def changed_step_time(name, change):
    with Turns(name).held():
        return step_time(build(name, [change]))


def explained(draft):
    """Returns the explanation, and its trace and capture. Others have the device while the trace is read."""
    kept, held = {}, ExitStack()
    finish, retime = Recorder.finish, explainer.retime

    def keep_trace(recorder):
        held.close()
        kept["trace"] = finish(recorder)
        return kept["trace"]

    def retime_in_turn(*args):
        held.enter_context(turn())
        return retime(*args)

    def keep_capture(profile, capture, attribution):
        kept["capture"] = capture
        return analyse(profile, capture, attribution)

    with (
        held,
        mock.patch.object(Recorder, "finish", keep_trace),
        mock.patch.multiple(explainer, retime=retime_in_turn, analyse=keep_capture),
    ):
        held.enter_context(turn())
        # The advice does not depend on MAMF, so no time goes to measuring it.
        with Monitor(draft.model, explain=True, run_log=False, mamf_tflops=700) as monitor:
            for _ in range(STEPS):
                with monitor.step(draft.batch):
                    draft.step()
    summary = monitor.summary()
    if summary.explanation is None:
        raise RuntimeError("; ".join(summary.warnings))
    return summary.explanation, kept["trace"], kept["capture"]


def measure(name, changes, folder):
    draft = patiently(lambda: built(name))
    explanation, trace, capture = patiently(lambda draft=draft: explained(draft))
    # Right after the steps that were explained, since a mixture's routing, and so its step, changes as it trains.
    times = {"draft": patiently(lambda draft=draft: step_time(draft))}
    del draft
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.trace.json.gz").write_bytes(gzip.compress(trace.encode(), 5))
        (folder / f"{name}.capture.json").write_text(json.dumps(msgspec.to_builtins(capture)))
        (folder / f"{name}.txt").write_text(str(explanation))
    for change in changes:
        times[change] = patiently(lambda change=change: changed_step_time(name, change))
    if folder:
        (folder / f"{name}.times.json").write_text(json.dumps(times))
    return explanation, times


def load(name, folder):
    capture = msgspec.convert(json.loads((folder / f"{name}.capture.json").read_text()), Capture)
    trace = gzip.decompress((folder / f"{name}.trace.json.gz").read_bytes()).decode()
    times = json.loads((folder / f"{name}.times.json").read_text())
    return analyse(read_profile(trace, capture.recording), capture), times


def show(name, explanation, times):
    """Gains are speed-ups over the draft."""
    step_s, draft_s = explanation.step_time_s, times.pop("draft")
    real = {ADVICE.get(change, change): draft_s / seconds for change, seconds in times.items()}
    ranges = {
        advice.name: (step_s / advice.slowest_step_time_s, step_s / advice.fastest_step_time_s)
        for advice in explanation.advice
    }
    lines = [f"{name}: {draft_s * 1e3:.1f} ms a step, and {step_s * 1e3:.1f} ms under explain"]
    for key in ranges | real:
        said = "{:.2f} to {:.2f}".format(*ranges[key]) if key in ranges else "no advice"
        gained = (
            f"really {real[key]:.2f} ({draft_s / real[key] * 1e3:.1f} ms)" if key in real else "not timed"
        )
        lines.append(f"  {key:16} {said:14} {gained}")
    if real:
        best, first = max(real, key=real.get), next(iter(ranges), None)
        low, high = ranges.get(best, (1, 1))
        lines.append(
            f"  the best of those timed is first: {best == first}; inside its range: {low <= real[best] <= high}; "
            f"top over bottom: {high / low:.2f}"
        )
    print("\n".join(lines), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("drafts", nargs="*", default=DRAFTS, help=", ".join(DRAFTS))
    parser.add_argument("--changes", nargs="*", help="time only these, where the draft has them")
    parser.add_argument("--no-compile", action="store_true", help="leave out the changes that compile")
    parser.add_argument("--save", type=Path, metavar="DIR")
    parser.add_argument("--load", type=Path, metavar="DIR")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.drafts:
        changes = [change for change in CHANGES[name] if args.changes is None or change in args.changes]
        changes = [change for change in changes if not (args.no_compile and change in COMPILING)]
        show(name, *(load(name, args.load) if args.load else measure(name, changes, args.save)))


if __name__ == "__main__":
    main()
