import csv
import io
import json
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mfu_monitor.bench import attention, attention_kernels, cases, columns, matmul, probes, report
from mfu_monitor.workloads.training import Training, custom_spec, model_spec
from tests.support.features import needs_grouped_matmul
from tests.support.helpers import cli

CPU = torch.device("cpu")
SMALL = "model --layers 1 --width 16 --heads 2 --vocab 32 --peak-tflops 2 --mamf-tflops 1"
HEADS = "attention --batch-sizes 1 --heads 2 --d_heads 8"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 32,
}


@pytest.fixture
def bench(capsys):
    def run(line, device="cpu", form="--json"):
        status, out, err = cli(
            capsys, "bench", *line.split(), "--device", device, "--repeats", 2, *form.split()
        )
        assert status == 0, err
        return json.loads(out)["rows"] if form == "--json" else out

    return run


@pytest.fixture
def graphs(monkeypatch):
    """Compiles without Inductor, and lists for each graph whether its shapes were static."""
    seen, real = [], torch.compile

    def backend(graph, inputs):
        seen.append(not any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    monkeypatch.setattr(torch, "compile", lambda fn, **options: real(fn, backend=backend, **options))
    with torch._dynamo.config.patch(cache_size_limit=1):  # `recompile_limit`, by its name in every torch
        yield seen
    torch.compiler.reset()


def test_model_figures_follow_from_the_step_time(bench):
    rows = bench(f"{SMALL} --batch-sizes 3 --seq-lens 8 --precisions fp32,bf16-mixed,BF16,tf32")
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "unsupported"]
    flops = 3 * 8 * (6 * (12 * 16 * 16 + 16 * 32) + 12 * 8 * 16)  # the PaLM paper's formula
    for row in rows[:3]:
        assert row["step_flops"] == flops
        assert row["mfu"] == pytest.approx(flops / row["step_s"] / 2e12)
        assert row["mamfu"] == pytest.approx(flops / row["step_s"] / 1e12)
        assert row["tokens_per_s"] == pytest.approx(24 / row["step_s"])
        assert 0 < row["forward_s"] + row["backward_s"] + row["optimizer_s"] <= row["step_s"]
    assert rows[0]["peak_memory_bytes"] >= 16 * rows[0]["parameters"] > rows[2]["peak_memory_bytes"]


def test_forward_only_counts_a_third_and_may_outgrow_the_context(bench):
    (row,) = bench(f"{SMALL} --batch-sizes 1 --seq_lens 1030 --forward-only")
    assert row["step_flops"] == 1030 * (2 * (12 * 16 * 16 + 16 * 32) + 4 * 1030 * 16)
    assert not {"backward_s", "optimizer_s"} & row.keys()


def test_every_compiled_case_gets_a_static_graph(bench, graphs):
    rows = bench(f"{SMALL} --seq-lens 4,8 --modes compiled") + bench(
        f"{HEADS} --seq-lens 4,8 --impl compiled"
    )
    assert [row["status"] for row in rows] == ["ok"] * 4
    assert graphs == [True] * 4


def test_mixed_precision_sees_the_updated_weights():
    training = Training(custom_spec(1, 16, 2, 32), precision="bf16-mixed", device=CPU)
    batch = training.batch(2, 4)
    with training.context():
        training.step(batch)
        training.model.tokens.weight.data.zero_()  # the head too, so every token is as likely as any other
        assert training.step(batch).exp() == pytest.approx(32, rel=0.01)


def test_sizes_by_any_name():
    assert [model_spec(name).name for name in ("Small", "355m", "LARGE", "xl")] == [
        "124M",
        "355M",
        "774M",
        "1558M",
    ]
    assert model_spec("small").parameters == 124_439_808 + (50304 - 50257) * 768


def test_a_hugging_face_config_with_a_name_like_a_formula(bench):
    Path("=llama.json").write_text(json.dumps(LLAMA))
    out = bench("model --model =llama.json --seq-lens 8 --peak-tflops 2 --mamf-tflops 1", form="--csv")
    (row,) = csv.DictReader(io.StringIO(out))
    assert (row["model"], row["status"]) == ("'=llama.json", "ok")
    weights = 4 * 16 * 16 + 3 * 16 * 32 + 16 * 32
    assert int(row["step_flops"]) == pytest.approx(16 * (6 * weights + 12 * 8 * 16), rel=0.01)


def test_a_config_without_transformers_names_the_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = cli(capsys, "bench", "model", "--model", "gpt2")
    assert status == 2 and "mfu-monitor[transformers]" in err


@pytest.mark.parametrize(
    "line",
    [
        f"{SMALL} --seq-lens 8 --batch-sizes 2000000000,1",
        f"{HEADS} --impl explicit --seq-lens 10000000,8",
        "matmul --shapes 10000000x10000000x8,8x8x8",
    ],
)
def test_what_cannot_fit_is_a_row(bench, line):
    first, second = bench(line)
    assert (first["status"], second["status"]) == ("OOM", "ok")
    assert "GiB is free" in first["note"]


def test_a_failed_case_keeps_its_figures_and_frees_its_tensors():
    held = []

    def overflow(row):
        tensor = torch.ones(4)
        held.append(weakref.ref(tensor))
        row["mean_s"] = 1.0
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")

    row = cases.run_case(cases.Case({}, overflow), CPU)
    assert (row["status"], row["mean_s"], held[0]()) == ("OOM", 1.0, None)
    assert row["note"].endswith("2.00 GiB")


def test_ctrl_c_keeps_the_rows_so_far():
    def interrupt(row):
        raise KeyboardInterrupt

    result = report.sweep([cases.Case({"m": 1}, len), cases.Case({"m": 2}, interrupt)], columns.MATMUL, CPU)
    assert result.as_json()["rows"] == [{"m": 1, "status": "ok"}] and result.interrupted


def test_peak_memory_on_a_cpu():
    def twice():
        for _ in range(2):
            torch.empty(1000, dtype=torch.uint8)

    assert probes.peak_bytes(twice, CPU) == 1000


@pytest.mark.parametrize("causal", [False, True])
def test_tiled_attention_and_its_gradients(causal):
    inputs = [torch.randn(2, 2, 11, 4, requires_grad=True) for _ in "qkv"]
    outputs = (
        attention_kernels.tiled(*inputs, causal, 4),
        scaled_dot_product_attention(*inputs, is_causal=causal),
    )
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outputs))


def test_attention_rows(bench):
    names = "tiled,explicit,sdpa-flash,sdpa-cudnn"
    rows = bench(
        f"{HEADS} --seq_lens 16 --impl {names} --dtypes fp16,bfloat16 --causal yes,no --attention masked"
    )
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "unsupported"] * 4
    explicit, tiled = rows[:2]
    assert tiled["relative"] == pytest.approx(explicit["mean_s"] / tiled["mean_s"])
    assert (tiled["flops"], rows[4]["flops"]) == (4 * 2 * 136 * 8, 4 * 2 * 256 * 8)
    assert tiled["backward_s"] > 0 and tiled["peak_memory_bytes"] > 0


@pytest.mark.parametrize("scores", [2**24, 50])
def test_a_wrong_output_is_not_timed(bench, monkeypatch, scores):
    monkeypatch.setattr(attention, "REFERENCE_SCORES", scores)
    monkeypatch.setattr(attention_kernels, "tiled", lambda q, k, v, _: scaled_dot_product_attention(q, k, v))
    right, wrong = bench(f"{HEADS} --seq-lens 16 --impl sdpa-math,tiled")
    assert (right["status"], wrong["status"]) == ("ok", "mismatch")
    assert "mean_s" not in wrong


def test_routing():
    assert matmul.group_sizes(10, 4, 0) == [3, 3, 2, 2]
    assert matmul.group_sizes(30, 4, 1) == [14, 7, 5, 4]
    assert matmul.group_sizes(10, 3, 1000) == [8, 1, 1]


def test_a_torch_without_grouped_matmuls_still_times_the_dense_ones(bench, monkeypatch):
    monkeypatch.delattr(torch, "_grouped_mm", raising=False)
    rows = bench("matmul --shapes 30x8x16 --experts 4")
    assert [row["status"] for row in rows] == ["ok", "unsupported", "unsupported"]
    assert "has no grouped matmul" in rows[1]["note"]


@needs_grouped_matmul
def test_matmul_rows(bench):
    rows = bench("matmul --shapes 30x8x16,30x8x7 --experts 4")
    assert [row["routing"] for row in rows] == ["dense", "even", "skewed"] * 2
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["unsupported"] * 2
    assert rows[2]["tflops"] == pytest.approx(2 * 30 * 8 * 16 / rows[2]["mean_s"] / 1e12)
    assert rows[2]["imbalance"] == pytest.approx(14 / 7.5)
    table = bench("matmul --shapes 30x8x7 --experts 4", form="")
    assert "TFLOP/s" in table and "[1] a grouped matmul in fp32 needs N and K in multiples of 4" in table


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model --layers 2", "--width"),
        ("model --layers 2 --width 10 --heads 3", "3 heads"),
        ("model --precisions fp16", "bf16-mixed"),
        ("model --model ./missing.json", "124M"),
        ("model --batch-sizes 1,0", "--batch-sizes"),
        ("model --nvtx --device cpu", "CUDA"),
        ("attention --d_heads ,", "empty"),
        ("attention --impl fast", "tiled"),
        ("attention --csv --json", "not both"),
        ("matmul --shapes 4x4", "MxNxK"),
        ("matmul --shapes 4x4x4 --skew 2", "--experts"),
        ("matmul --device abacus", "abacus"),
    ],
)
def test_a_mistake_is_one_line(capsys, line, said):
    status, out, err = cli(capsys, "bench", *line.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert said in err


@pytest.mark.gpu
def test_model_on_a_gpu(bench):
    before = torch.backends.cuda.matmul.fp32_precision
    rows = bench("model --model tiny --precisions fp32,tf32,bf16 --nvtx --memory-snapshot m.pickle", "cuda")
    assert [row["status"] for row in rows] == ["ok"] * 3
    assert all(0 < row["mamfu"] < 1 for row in rows)
    assert torch.backends.cuda.matmul.fp32_precision == before
    assert any(pickle.loads(Path("m-3.pickle").read_bytes())["device_traces"])


@pytest.mark.gpu
def test_attention_on_a_gpu_goes_on_after_running_out_of_memory(bench):
    rows = bench("attention --batch-sizes 1 --heads 8 --seq-lens 262144,1024 --impl explicit", "cuda")
    assert [row["status"] for row in rows] == ["OOM", "ok"]
    rows = bench("attention --seq-lens 1024 --impl sdpa-flash,tiled --dtypes fp16,fp32", "cuda")
    assert [row["status"] for row in rows] == ["ok", "ok", "unsupported", "ok"]


@pytest.mark.gpu
def test_grouped_matmul_on_a_gpu_takes_groups_of_any_size(bench):
    rows = bench("matmul --shapes 1001x256x512 --experts 7", "cuda")
    assert [row["status"] for row in rows] == ["ok"] * 3
