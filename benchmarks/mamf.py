"""Five runs of `mfu-monitor mamf`, in turn with the finders of stas00/ml-engineering if their paths are given.

    python benchmarks/mamf.py [--quick master/mamf-finder.py] [--fast fast-mamf/mamf-finder.py]

Times are of the whole process, Python's start included. Nothing is saved.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time

FIGURES = ("mamf", "burst", "sustained")


def timed(*command):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True).stdout
    return output, time.perf_counter() - start


def ours():
    output, seconds = timed("-m", "mfu_monitor", "mamf", "--no-save", "--json")
    result = json.loads(output)
    shown = ", ".join(
        f"{name} {result[f'{name}_tflops']:.1f} at {result[f'{name}_shape']}" for name in FIGURES
    )
    state = f"{result['power_w']} W, {result['sm_clock_mhz']} MHz"
    print(
        f"{result['device']}: {shown}; {state}; {seconds:.1f} s, {result['seconds']:.1f} s searching",
        flush=True,
    )
    return {name: result[f"{name}_tflops"] for name in FIGURES}


def reference(script, arguments, patterns):
    with tempfile.TemporaryDirectory() as folder:
        output, seconds = timed(script, *arguments.split(), "--output_file", f"{folder}/out.txt")
    outcome = output.rpartition("best outcomes were")[2]
    found = {
        name: float(re.search(rf"{label}.*?: +([\d.]+) TFLOPS", outcome)[1])
        for name, label in patterns.items()
    }
    print(f"reference {arguments or 'automatic search'}: {found}; {seconds:.1f} s", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick")
    parser.add_argument("--fast")
    args = parser.parse_args()
    runs, theirs = [ours(), ours()], {}
    if args.quick:
        theirs |= reference(args.quick, "--m_range 0 20480 256 --n 4096 --k 4096", {"mamf": "mean"})
    runs.append(ours())
    if args.fast:
        theirs |= reference(args.fast, "", {"burst": "MAMF", "sustained": "MSMF"})
    runs += [ours(), ours()]
    for name in FIGURES:
        values = [run[name] for run in runs]
        median = statistics.median(values)
        beside = f"; {median / theirs[name]:.1%} of the reference's" if name in theirs else ""
        print(
            f"{name}: median {median:.1f} TFLOP/s, highest over lowest {max(values) / min(values) - 1:+.1%}{beside}"
        )


if __name__ == "__main__":
    main()
