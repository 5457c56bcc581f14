"""`mfu-monitor explain TRACE`, on traces written here in the profiler's format. Times are in microseconds."""

import gzip
import json
from pathlib import Path

import pytest
import torch

from mfu_monitor.explain.saved import trace_file
from tests.support.helpers import FIXTURES, cli

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def span(cat, name, ts, dur, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": tid, "args": args}


def step(number, ts, dur):
    return span("user_annotation", f"ProfilerStep#{number}", ts, dur)


def launch(at, ts, dur, name="gelu"):
    """A kernel and its launch, whose time also serves as their id."""
    call = span("cuda_runtime", "cudaLaunchKernel", at, 5, correlation=at)
    return [call, span("kernel", name, ts, dur, tid=7, correlation=at, device=0)]


def events(steps=2, marked=True):
    """A step of 1000 us on a device that lags: 600 of matmul, 300 of gelu, and 100 of 400 of all-reduce."""
    factors = {"Input Dims": [[1000, 3000], [3000, 1000]], "Input type": ["c10::BFloat16"] * 2}
    found = []
    for index in range(steps):
        host, device = 40 * index, 50 + 1000 * index
        found += [span("cpu_op", "aten::mm", host + 1, 8, **factors), *launch(host + 2, device, 600, "nvjet")]
        found += [span("cpu_op", "aten::gelu", host + 11, 8), *launch(host + 12, device + 600, 300)]
        found += launch(host + 22, device + 600, 400, NCCL)
        if marked:
            found.append(step(index, host, 40))
    if marked:
        found.append(step(steps, 40 * steps, 1))  # which the profiler's stop cut short
    return found


def as_bytes(found):
    return json.dumps({"deviceProperties": [{"name": "GPU"}], "traceEvents": found}).encode()


def explain(capsys, data, name="trace.json"):
    Path(name).write_bytes(data)
    status, out, err = cli(capsys, "explain", name, "--json")
    assert status == 0, err
    result = json.loads(out)
    parts = {part["name"]: round(part["seconds"] * 1e6) for part in result["waterfall"]}
    return result, {name: us for name, us in parts.items() if us}, " ".join(result["notes"])


STEP = {"matmul": 600, "other": 300, "communication": 100}


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data,
        gzip.compress,
        lambda data: data.decode().encode("utf-8-sig"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data)["traceEvents"]).encode(),
    ],
)
def test_a_trace_is_divided_into_its_steps(capsys, saved):
    result, parts, notes = explain(capsys, saved(as_bytes(events())))
    assert (result["steps"], result["mfu"], parts) == (2, None, STEP)
    assert result["matmuls"][0]["tflops"] == pytest.approx(2 * 3e9 / 600e-6 / 1e12)
    assert "75.0% of it behind other work" in notes and "no shapes" not in notes


def test_an_old_trace_without_shapes_says_what_it_cannot_show(capsys):
    old = {"kernel": "Kernel", "cuda_runtime": "Runtime", "cpu_op": "Operator", "user_annotation": "Operator"}
    found = events()
    for event in found:
        event["cat"] = old.get(event["cat"], event["cat"])
        event["args"] = {key.lower(): value for key, value in event["args"].items() if "Input" not in key}
    result, parts, notes = explain(capsys, as_bytes(found))
    assert parts == STEP and not result["matmuls"] and "record_shapes=True" in notes
    assert [kernel["flops_share"] for kernel in result["kernels"]] == [None] * 3


def test_kernels_alone_are_one_step_sorted_by_name(capsys):
    kernels = [event for event in events(marked=False) if event["cat"] == "kernel"]
    result, parts, notes = explain(capsys, as_bytes(kernels))
    assert {name: parts[name] for name in STEP} == {name: 2 * us for name, us in STEP.items()}
    assert not result["has_steps"] and "marks no steps" in notes and "no operators" in notes


def test_the_hosts_side_of_a_gpu_run_gets_no_rates_and_no_advice(capsys):
    result, _, notes = explain(capsys, as_bytes([event for event in events() if event["cat"] != "kernel"]))
    assert result["advice"] == result["matmuls"] == [] and "ProfilerActivity.CUDA" in notes


def test_only_the_idle_part_of_a_fetch_is_a_wait_for_data(capsys):
    found = [step(1, 0, 5000), *launch(1, 10, 1990), span("user_annotation", LOADER, 20, 4980)]
    result, parts, _ = explain(capsys, as_bytes(found))
    assert parts["data"] == 3000 and result["advice"][0]["name"] == "data"


TIMELINES = {
    # A kernel ends every 1000, at 1800 and 2800. The one that ends at 800 is of a step before the trace.
    "a device that is a step behind": (
        [
            step(1, 100, 1000),
            step(2, 1100, 1000),
            span("kernel", "gelu", 110, 690, correlation=3),
            *launch(120, 800, 1000),
            *launch(1120, 1800, 1000),
        ],
        {"other": 1000},
        "",
    ),
    # The collective runs behind that earlier kernel, and so adds nothing.
    "a collective behind the step before": (
        [
            step(1, 100, 1000),
            span("kernel", "gelu", 110, 690, correlation=3),
            *launch(110, 200, 500, NCCL),
            *launch(120, 900, 900),
        ],
        {"other": 900, "host": 100},
        "100.0% of it behind",
    ),
    # A kernel ends every 1000, while the host spends its first step waiting for the earlier one too.
    "a host that lets the device catch up": (
        [
            step(1, 100, 1700),
            step(2, 1800, 1000),
            span("kernel", "gelu", 110, 690, correlation=3),
            *launch(120, 800, 1000),
            *launch(1801, 1810, 990),
        ],
        {"other": 995, "host": 5},
        "",
    ),
    # Of the two gaps, 120 to 720 has a kernel queued. The one from 820 to 900 does not.
    "a gap that is not the host's": (
        [step(1, 0, 1000), *launch(10, 20, 100), *launch(30, 720, 100), *launch(890, 900, 100)],
        {"other": 300, "unseen": 600, "host": 100},
        "For 60.0% of the step no kernel is seen",
    ),
    # Together they run from 100 to 700, and the computation covers 100 to 250.
    "two collectives at once": (
        [step(1, 0, 700), *launch(1, 10, 240), *launch(7, 100, 500, NCCL), *launch(13, 200, 500, NCCL)],
        {"other": 240, "communication": 450, "host": 10},
        "runs for 600 us a step, 25.0% of it behind",
    ),
    "a first step with most of the events": (
        [step(1, 0, 4000), step(2, 4000, 1000), step(3, 5000, 1000)]
        + [event for at in (*range(100, 2900, 100), 4100, 5100) for event in launch(at, at + 10, 10)],
        {"other": 30 * 10 / 3, "host": (6000 - 300) / 3},
        "ProfilerStep#1 takes 4 ms and the median step 1 ms",
    ),
    "start-up": (
        [step(1, 0, 10000), span("cuda_runtime", "cudaFree", 10, 9000), *launch(9100, 9200, 100)],
        {"other": 100, "host": 9900},
        "idle for 9 ms a step during slow calls to its driver, most of all cudaFree",
    ),
    "a loader on another thread": (
        [step(1, 0, 1000), span("user_annotation", LOADER, 200, 700, tid=2), *launch(10, 20, 100)],
        {"other": 100, "host": 900},
        "",
    ),
    "a library with gemm in its name": (
        [step(1, 0, 100), *launch(1, 10, 60, "fbgemm_gpu::permute"), *launch(7, 70, 30, "volta_sgemm_nn")],
        {"other": 60, "matmul": 30, "host": 10},
        "",
    ),
    # The profiler synchronizes a GPU that the run did not use. The loader's own operator is part of the wait.
    "a CPU run beside a GPU": (
        [
            step(1, 0, 1000),
            span("user_annotation", LOADER, 10, 500),
            span("cpu_op", "aten::stack", 20, 400),
            span("cpu_op", "aten::gelu", 600, 300),
            span("cuda_runtime", "cudaDeviceSynchronize", 1010, 5),
        ],
        {"data": 500, "other": 300, "host": 200},
        "taken to be on a CPU",
    ),
    "a CPU run on two threads": (
        [step(1, 0, 1000), span("cpu_op", "aten::gelu", 10, 300), span("cpu_op", "aten::mm", 10, 800, tid=2)],
        {"other": 300, "host": 700},
        "other threads take 800 us",
    ),
}


@pytest.mark.parametrize("case", TIMELINES)
def test_a_timeline_that_can_be_added_up_by_hand(capsys, case):
    found, expected, note = TIMELINES[case]
    result, parts, notes = explain(capsys, as_bytes(found))
    assert parts == expected and note in notes
    assert result["step_time_s"] * 1e6 == pytest.approx(sum(expected.values()))
    if case in ("start-up", "a gap that is not the host's"):
        assert result["advice"] == []


def test_no_gain_is_promised_from_idle_time_that_may_be_the_profilers(capsys):
    found = [step(1, 0, 2000)]
    for at in range(10, 2000, 50):
        found += [span("cpu_op", "aten::mul", at - 1, 10), *launch(at, at + 10, 10)]
    result, _, _ = explain(capsys, as_bytes(found))
    assert {one["name"]: one["slowest_step_time_s"] for one in result["advice"]} == {
        "host": 0.002,
        "compile": 0.002,
    }


def test_a_matmul_without_shapes_among_others_has_no_share_of_the_flops(capsys):
    result, _, notes = explain(capsys, as_bytes([*events(1, False), *launch(900, 1050, 70, "volta_sgemm")]))
    shares = {kernel["name"]: kernel["flops_share"] for kernel in result["kernels"]}
    assert (shares["volta_sgemm"], shares["aten::gelu"]) == (None, 0) and "FLOPs of 70 us" in notes


def test_a_folder_of_traces_names_one(capsys):
    Path("log").mkdir()
    Path("log/a.pt.trace.json").touch()
    status, _, err = cli(capsys, "explain", "log")
    assert status == 2 and "is a folder" in err and "a.pt.trace.json" in err
    Path("log/config.json").touch()
    assert not trace_file.is_trace(Path("log"))


def test_what_the_profiler_writes_on_a_cpu_is_read(capsys):
    layer, rows = torch.nn.Linear(256, 128), torch.ones(512, 256)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        layer(rows)
    run.export_chrome_trace("own.json")
    result, _, notes = explain(capsys, Path("own.json").read_bytes())
    assert [(row["shape"], row["calls"]) for row in result["matmuls"]] == [("512 x 128 x 256", 1)]
    assert "on a CPU" in notes


def test_names_stay_text(capsys):
    data = (
        as_bytes(events()).replace(b"aten::gelu", rb"aten::\u001b[2J\nx").replace(b"GPU", rb"\u001b]0;\nGPU")
    )
    Path("trace.json").write_bytes(data)
    status, out, _ = cli(capsys, "explain", "trace.json")
    assert status == 0 and "aten::?[2J?x" in out and "?]0;?GPU" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (as_bytes(events())[:-40], "cut short"),
        (gzip.compress(as_bytes(events()))[:-40], "cut short"),
        (b"[" * 50000, "not JSON"),
        (b'{"traceEvents": "\xe9"}', "not UTF-8 text at byte 17"),
        (as_bytes(events() + events()), "steps overlap"),
        (b'{"nodes": []}', "neither a trace"),
        (b'{"traceEvents": []}', "no operators and no kernels"),
        (b'[{"ph": "X", "name": "a", "ts": NaN}]', "would not write"),
        (as_bytes(events()).replace(b'"device": 0', b'"device": []'), "not as torch.profiler writes it"),
        (b" " * 200001, "too much to read"),
        (gzip.compress(b" " * 150000), "times its size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_line(capsys, monkeypatch, data, message):
    monkeypatch.setattr(trace_file, "MAX_BYTES", 200000)
    monkeypatch.setattr(trace_file, "_SMALL_BYTES", 1000)
    if data is not None:
        Path("trace.json").write_bytes(data)
    status, out, err = cli(capsys, "explain", "trace.json")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize(
    ("name", "command"), [("train.py", "run --explain"), ("runs/a/run.jsonl", "report"), ("runs", "report")]
)
def test_a_script_or_a_run_log_is_sent_to_its_command(capsys, name, command):
    Path("train.py").write_text("import torch")
    Path("runs/a").mkdir(parents=True)
    Path("runs/a/run.jsonl").write_bytes((FIXTURES / "run_log_v1.jsonl").read_bytes())
    status, _, err = cli(capsys, "explain", name)
    assert (status, err.count("\n")) == (2, 1) and f"`mfu-monitor {command} {name}`" in err


def test_a_config_is_not_a_trace_and_a_trace_takes_no_options_of_a_model(capsys):
    Path("config.json").write_text('{"model_type": "llama"}', encoding="utf-16")
    Path("tiny").write_text("notes")
    assert not any(trace_file.is_trace(Path(name)) for name in ("config.json", "tiny", "org/model", "."))
    Path("trace.json").write_bytes(as_bytes(events()))
    status, _, err = cli(capsys, "explain", "trace.json", "--batch-size", "4")
    assert status == 2 and "--batch-size is for a model" in err
