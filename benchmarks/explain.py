"""Plants six faults in GPT-2 small, one at a time, and checks what `explain` says against each fix's real effect.

    python benchmarks/explain.py                    # on a CPU, a small model: a check of the script only
    python benchmarks/explain.py --save DIR         # also writes DIR/explain.zip, with every input of the analysis
    python benchmarks/explain.py --load DIR/explain.zip

The well-tuned run is eager, in bf16 autocast, with fused attention and AdamW, an aligned vocabulary, a batch that
keeps the device busy and no loader. Each fault changes one thing in it. Compiling would still make it faster, so that
is the only advice that it may get.
"""

import argparse
import functools
import gc
import json
import lzma
import tempfile
import time
import traceback
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import msgspec
import torch

from mfu_monitor.bench.monitored import monitored
from mfu_monitor.cli.output import print_table
from mfu_monitor.explain import explainer
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import Capture
from mfu_monitor.explain.profile import read_profile
from mfu_monitor.explain.trace import Trace
from mfu_monitor.hardware.devices import find_device, identify, software, synchronize
from mfu_monitor.safety.warn_once import MonitorWarning, describe
from mfu_monitor.timing.runs import as_cuda_graph
from mfu_monitor.workloads.gpt import GPT2_SIZES, GPTConfig
from mfu_monitor.workloads.training import ModelSpec, Training

TUNED = "well-tuned"
PREDICTED = ("vocabulary 50257", "fp32 without TF32", "slow loader")
COMPILING = ("compile", "loss")
MAX_ARCHIVE_BYTES = 11.5 * 2**20


@dataclass(frozen=True)
class Setup:
    config: GPTConfig
    precision: str
    batch_size: int
    seq_len: int
    load_s: float = 0.0
    workers: int = 0
    graphed: bool = False

    def gpt(self, **changes):
        return replace(self, config=replace(self.config, **changes))


@dataclass(frozen=True)
class Case:
    name: str
    expected: str | None  # the top advice's name
    planted: Setup
    fixed: Setup | None
    steps: int = 15


def cases(device):
    """The host-bound one is first: its steps before the profile are the only ones that no profiler has touched."""
    if device.type == "cuda":
        tuned = Setup(GPT2_SIZES["124M"], "bf16-mixed", 16, 1024)
        fp32 = replace(tuned, precision="fp32", batch_size=8)
        tf32, long = replace(fp32, precision="tf32"), replace(tuned, batch_size=2, seq_len=4096)
        tiny = replace(tuned, batch_size=1, seq_len=128)
        launched_once, odd = replace(tiny, graphed=True), tuned.gpt(vocab=50257)
    else:  # which has neither TF32 nor CUDA graphs, and does not mind odd sizes
        tuned = fp32 = tf32 = Setup(GPTConfig(layers=2, width=128, heads=2, vocab=512), "fp32", 4, 64)
        long = replace(tuned, batch_size=1, seq_len=512)
        tiny = Setup(GPTConfig(layers=2, width=8, heads=1, vocab=16, context=8), "fp32", 1, 4)
        launched_once, odd = None, tuned.gpt(vocab=509)
    slow = replace(tuned, load_s=0.08)
    return [
        Case("tiny batch", "host", tiny, launched_once, steps=30),
        Case("vocabulary 50257", "alignment", odd, tuned, steps=62),
        Case("fp32 without TF32", "precision", fp32, tf32, steps=13),
        Case("slow loader", "data", slow, replace(slow, workers=8)),
        Case(TUNED, None, tuned, None),
        Case("explicit attention", "attention", long.gpt(explicit_attention=True), long, steps=13),
        Case("checkpointing", "recompute", tuned.gpt(checkpointing=True), tuned, steps=30),
    ]


@contextmanager
def prepared(setup, device, steps):
    torch.manual_seed(0)
    spec = ModelSpec("gpt", setup.config)
    training = Training(spec, precision=setup.precision, device=device, max_seq_len=setup.seq_len)
    batch = training.batch(setup.batch_size, setup.seq_len)

    def load(_):
        if setup.load_s:
            time.sleep(setup.load_s)
        return batch

    with ThreadPoolExecutor(setup.workers or 1) as workers:
        yield training, (workers.map if setup.workers else map)(load, range(steps))


@functools.cache
def step_time(setup, device, warmup=2, steps=8):
    """By the wall clock, without the monitor."""
    with prepared(setup, device, warmup + steps) as (training, batches), training.context():
        step, start = training.step, 0.0
        for index, batch in enumerate(batches):
            step(batch)
            if index == 1 and setup.graphed:
                training.optimizer.param_groups[0]["capturable"] = True
                replay = as_cuda_graph(lambda batch=batch: training.step(batch), 1)
                step = lambda _, replay=replay: replay()  # noqa: E731
            if index == warmup - 1:
                synchronize(device)
                start = time.perf_counter()
        synchronize(device)
        return (time.perf_counter() - start) / steps


def explain(case, device, result, files):
    """Runs the fault under `Monitor(explain=True)`, and keeps what the explainer hands to its analysis."""

    def keep_trace(text, recording):
        files["trace.json"] = text
        result["recording"] = msgspec.to_builtins(recording)
        return Trace(text, recording)

    def keep_capture(profile, capture, attribution):
        result["capture"] = msgspec.to_builtins(capture)
        return analyse(profile, capture, attribution)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(explainer, Trace=keep_trace, analyse=keep_capture),
        prepared(case.planted, device, case.steps) as (training, batches),
    ):
        log = Path(folder, "run.jsonl")
        summary = monitored(training, batches, explain=True, run_log=log)
        result["warnings"] = summary.warnings
        files["run.jsonl"] = log.read_text()
    if summary.explanation is None:
        raise RuntimeError("; ".join(summary.warnings))
    return summary.explanation


@contextmanager
def survived(result):
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        result["error"] = describe(error)


class Archive:
    """Compresses beside the measurements, and is a whole file after each addition."""

    def __init__(self, folder):
        self.path, self._workers = folder and folder / "explain.zip", ThreadPoolExecutor(1)
        if self.path:
            folder.mkdir(parents=True, exist_ok=True)
            zipfile.ZipFile(self.path, "w").close()

    def add(self, name, text):
        if self.path:
            self._workers.submit(self._write, name, text).add_done_callback(lambda done: done.result())

    def _write(self, name, text):
        data, method = text.encode(), zipfile.ZIP_DEFLATED
        if name.endswith("trace.json"):
            name, data, method = f"{name}.xz", lzma.compress(data, preset=2), zipfile.ZIP_STORED
            if self.path.stat().st_size + len(data) > MAX_ARCHIVE_BYTES:
                print(f"{name} is left out: the archive is full")
                return
        with zipfile.ZipFile(self.path, "a", method) as archive:
            archive.writestr(name, data)

    def close(self):
        self._workers.shutdown()
        if self.path:
            print(f"{self.path}: {self.path.stat().st_size / 2**20:.1f} MiB")


def folder_of(name):
    return name.replace(" ", "-")


def measure(chosen, device, archive, budget_s):
    began, rows, last = time.perf_counter(), [], []

    def fix(case, result):
        with survived(result):
            result["fixed_s"] = step_time(case.fixed, device)
            print(f"{case.name}: {result['fixed_s'] * 1e3:.2f} ms a step after the fix", flush=True)
        archive.add(f"{folder_of(case.name)}/fixed.json", json.dumps(result.get("fixed_s")))

    for case in chosen:
        result, files, explanation = {"name": case.name, "expected": case.expected}, {}, None
        if time.perf_counter() - began > budget_s:
            result["error"] = "not run: out of time"
        else:
            with survived(result):
                explanation = explain(case, device, result, files)
        for name, text in (files | {"case.json": json.dumps(result)}).items():
            archive.add(f"{folder_of(case.name)}/{name}", text)
        rows.append((result, explanation))
        show(result, explanation, f" (at {time.perf_counter() - began:.1f} s)")
        gc.collect()
        if case.fixed and "capture" in result:
            # A failed graph capture can spoil the device for whatever follows it.
            if case.fixed.graphed:
                last.append((case, result))
            else:
                fix(case, result)
    for case, result in last:
        fix(case, result)
    return rows


def load(path):
    rows = []
    with zipfile.ZipFile(path) as archive:
        print(archive.read("device.txt").decode())
        for name in [name for name in archive.namelist() if name.endswith("/case.json")]:
            folder, result, explanation = name.partition("/")[0], json.loads(archive.read(name)), None
            if f"{folder}/fixed.json" in archive.namelist():
                result["fixed_s"] = json.loads(archive.read(f"{folder}/fixed.json"))
            if "capture" in result:
                with survived(result):
                    capture = msgspec.convert(result["capture"], Capture)
                    text = lzma.decompress(archive.read(f"{folder}/trace.json.xz")).decode()
                    explanation = analyse(read_profile(text, capture.recording), capture)
            rows.append((result, explanation))
            show(result, explanation)
            if explanation:
                print(f"\n{explanation}\n")
    return rows


def show(result, explanation, suffix=""):
    if explanation is None:
        print(f"{result['name']}{suffix}: {result['error']}", flush=True)
        return
    parts = ", ".join(
        f"{part.name} {part.seconds * 1e3:.1f}" for part in explanation.waterfall if part.seconds
    )
    advice = ", ".join(
        f"{a.name} -> {a.fastest_step_time_s * 1e3:.1f} to {a.slowest_step_time_s * 1e3:.1f}"
        for a in explanation.advice
    )
    print(
        f"{result['name']}{suffix}: {explanation.step_time_s * 1e3:.2f} ms = {parts}; advice: {advice or 'none'}"
    )
    print(*(f"  warning: {message}\n" for message in result.get("warnings", ())), sep="", end="", flush=True)


def verdicts(rows):
    cells, found, close, sums, invented = [], 0, 0, [], None
    for result, explanation in rows:
        name, fixed_s = result["name"], result.get("fixed_s")
        if explanation is None:
            cells.append([name, "failed", *[""] * 6])
            continue
        top = explanation.advice[0].name if explanation.advice else None
        planted = next((a for a in explanation.advice if a.name == result["expected"]), None)
        error = planted.predicted_step_time_s / fixed_s - 1 if planted and fixed_s else None
        sums.append(abs(sum(part.seconds for part in explanation.waterfall) / explanation.step_time_s - 1))
        found += name != TUNED and top == result["expected"]
        close += name in PREDICTED and error is not None and abs(error) <= 0.15
        if name == TUNED:
            invented = sum(advice.name not in COMPILING for advice in explanation.advice)
        times = explanation.step_time_s, planted and planted.predicted_step_time_s, fixed_s
        cells.append(
            [
                name,
                top or "none",
                "" if explanation.mfu is None else f"{explanation.mfu:.1%}",
                *(f"{seconds * 1e3:.1f}" if seconds else "" for seconds in times),
                "" if error is None else f"{error:+.1%}",
                f"{sums[-1]:.2%}",
            ]
        )
    print()
    headers = ["Fault", "Top advice", "MFU", "Step ms", "Predicted ms", "Fixed ms", "Error", "Sum error"]
    print_table(headers, cells, text_columns=2)
    print()
    for passed, text in (
        (found >= 5, f"the planted fault is the top advice in {found} of 6 (target: 5)"),
        (close == 3, f"the prediction is within 15% for {close} of: {', '.join(PREDICTED)}"),
        (invented == 0, f"advice for the well-tuned run, other than to compile: {invented}"),
        (len(sums) == len(rows) and max(sums) <= 0.02, f"{len(sums)} waterfalls, to add up within 2%"),
    ):
        print("pass" if passed else "FAIL", text, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device")
    parser.add_argument("--save", type=Path, metavar="DIR")
    parser.add_argument("--load", type=Path, metavar="ARCHIVE")
    parser.add_argument("--only", help="run the cases whose name has this in it")
    parser.add_argument("--budget-s", type=float, default=float("inf"), help="begin no case after this")
    args = parser.parse_args()
    if args.load:
        verdicts(load(args.load))
        return
    warnings.simplefilter("ignore", MonitorWarning)  # each case prints its own
    gc.freeze()  # so that the collections between cases are quick
    device, archive = find_device(args.device), Archive(args.save)
    print(title := f"{identify(device)}, {software()}", flush=True)
    archive.add("device.txt", title)
    try:
        chosen = [case for case in cases(device) if (args.only or "") in case.name]
        verdicts(measure(chosen, device, archive, args.budget_s))
    finally:
        archive.close()


if __name__ == "__main__":
    main()
