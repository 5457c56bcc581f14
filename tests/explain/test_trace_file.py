"""`mfu-monitor explain TRACE`, on traces written here in the profiler's format. Times are in microseconds."""

import gzip
import json
from pathlib import Path

import pytest
import torch

from mfu_monitor.explain import trace_file
from tests.explain.test_explain_analysis import NCCL, Cuda
from tests.support.helpers import cli


def events(steps=2, marked=True):
    """A step of 1000 us on a device that lags: 600 of matmul, 300 of gelu, and 100 of 400 of all-reduce."""
    cuda = Cuda()
    cuda.device = 50.0
    for index in range(steps):
        with cuda.op(f"ProfilerStep#{index}" if marked else "train", cat="user_annotation"):
            cuda.mm(1000, 1000, 3000, 600)
            cuda.run("aten::gelu", 300)
            cuda.kernel(NCCL, 400, beside=300)
    if marked:
        cuda.mark(f"ProfilerStep#{steps}")  # which the profiler's stop cut short
    return cuda.events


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
    old = {"kernel": "Kernel", "cuda_driver": "Runtime", "cpu_op": "Operator", "user_annotation": "Operator"}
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


def test_the_hosts_side_of_a_gpu_run_gets_no_advice(capsys):
    result, _, notes = explain(capsys, as_bytes([event for event in events() if event["cat"] != "kernel"]))
    assert result["advice"] == [] and "ProfilerActivity.CUDA" in notes


def test_only_the_idle_part_of_a_fetch_is_a_wait_for_data(capsys):
    cuda = Cuda()
    with cuda.op("ProfilerStep#1", cat="user_annotation"):
        cuda.device = 0.0
        cuda.mm(64, 64, 64, 2000)
        with cuda.op("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", cat="user_annotation"):
            cuda.host = 5000.0
    result, parts, _ = explain(capsys, as_bytes(cuda.events))
    assert parts["data"] == pytest.approx(3000, abs=2) and result["advice"][0]["name"] == "data"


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


def test_a_config_is_not_a_trace_and_a_trace_takes_no_options_of_a_model(capsys):
    Path("config.json").write_text('{"model_type": "llama"}')
    Path("tiny").write_text("notes")
    assert not any(trace_file.is_trace(Path(name)) for name in ("config.json", "tiny", "org/model", "."))
    Path("trace.json").write_bytes(as_bytes(events()))
    status, _, err = cli(capsys, "explain", "trace.json", "--batch-size", "4")
    assert status == 2 and "--batch-size is for a model" in err
