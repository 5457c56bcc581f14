"""Real kernels that no dispatch mode sees. Each library's tests are skipped where it is not installed."""

import pytest
import torch
from torch import nn

from mfu_monitor import register_flops
from mfu_monitor.flops.formulas import registry
from tests.support.helpers import flops_of, monitored

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:mfu-monitor")]
LAYER = 2 * 4 * 32 * 32 * 32


@pytest.fixture(autouse=True)
def _no_search(monkeypatch):
    """Compiling all of an autotuner's candidates takes minutes."""
    tuner = pytest.importorskip("triton.runtime.autotuner").Autotuner
    prune = tuner.prune_configs
    monkeypatch.setattr(tuner, "prune_configs", lambda self, kwargs: prune(self, kwargs)[:1])


def r(*shape, dtype=torch.bfloat16):
    return (torch.randn(shape, device="cuda", dtype=dtype) / 8).requires_grad_()


def test_a_bf16_product_into_an_fp32_sum():
    total = torch.zeros(8, 32, device="cuda")
    a, b = r(8, 64).detach(), r(64, 32).detach()
    count = flops_of(lambda: torch.addmm(total, a, b, out_dtype=torch.float32, out=total))
    assert count.by_dtype == {"bf16": 2 * 8 * 64 * 32}


def with_kernel(kernel, compiled):
    torch.compiler.reset()
    layer = nn.Linear(32, 32, bias=False, device="cuda")

    def forward(x):
        return kernel(layer(x)).sum() + layer.weight.sum()

    call = torch.compile(forward) if compiled else forward
    rows, summary = monitored(
        layer, [torch.randn(4, 32, 32, device="cuda")] * 3, lambda x: call(x).backward()
    )
    return rows.values("perf/step_flops"), summary


@pytest.mark.parametrize("compiled", [False, True])
def test_a_triton_product_is_named_and_a_triton_norm_is_not(compiled):
    kernels = pytest.importorskip("tests.support.toy_triton")
    flops, summary = with_kernel(kernels.Normalise.apply, compiled)
    assert flops == [2 * LAYER] * 3 and summary.warnings == ()
    in_function = "Triton kernel _square, in autograd function Square of tests.support.toy_triton"
    assert with_kernel(kernels.Square.apply, compiled)[1].missing == (in_function,)
    assert with_kernel(lambda y: kernels.square(y.detach()), compiled)[1].missing == (
        "Triton kernel _square",
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_triton_product_with_a_formula(compiled, monkeypatch):
    kernels = pytest.importorskip("tests.support.toy_triton")
    monkeypatch.setattr(registry, "_USER_FUNCTIONS", {})
    register_flops("tests.support.toy_triton.Square", lambda x: 2 * x.numel() * 32)
    flops, summary = with_kernel(kernels.Square.apply, compiled)
    assert flops == [5 * LAYER] * 3 and summary.missing == ()
    assert flops_of(lambda: kernels.Square.apply(r(4, 32, 32, dtype=torch.float32))).by_dtype == {
        "tf32": 3 * LAYER
    }


@pytest.mark.parametrize("recorded_in_a_step", [False, True])
def test_a_replayed_cuda_graph_is_counted_or_named(recorded_in_a_step):
    layer = nn.Linear(32, 32, bias=False, device="cuda")
    x = torch.randn(4, 32, 32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    results = []

    @torch.no_grad()
    def step(x):
        if not results:
            with torch.cuda.graph(graph):
                results.append(layer(x))
        graph.replay()
        layer(x)

    layer(x)
    if not recorded_in_a_step:
        step(x)
    rows, summary = monitored(layer, [x] * 3, step)
    assert rows.values("perf/step_flops") == [LAYER * (1 + recorded_in_a_step)] * 3
    assert ("CUDA graph" in str(summary.missing)) != recorded_in_a_step and torch.equal(results[0], layer(x))


def test_cut_cross_entropy():
    loss = pytest.importorskip("cut_cross_entropy").linear_cross_entropy
    labels = torch.randint(4096, (2, 128), device="cuda")
    labels[:, :28] = -100
    count = flops_of(lambda: loss(r(2, 128, 256), r(4096, 256), labels))
    logits = 2 * 200 * 256 * 4096
    assert count.complete and (count.by_dtype, count.recomputed) == ({"bf16": 3 * logits}, logits)


def test_ligers_mlp():
    mlp = pytest.importorskip("liger_kernel.ops.mlp").LigerMLPFunction
    count = flops_of(lambda: mlp.apply(r(2, 128, 256), r(512, 256), r(512, 256), r(256, 512)).sum())
    assert count.complete and count.by_dtype == {"bf16": 3 * 3 * 2 * 256 * 256 * 512}


def test_ligers_experts():
    experts = pytest.importorskip("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    weights, chosen = r(256, 8).softmax(-1).topk(2)
    count = flops_of(
        lambda: experts.apply(r(256, 128), r(8, 512, 128), r(8, 128, 256), chosen.int(), weights).sum()
    )
    assert count.complete and count.by_dtype == {"bf16": 3 * 3 * 2 * 256 * 2 * 128 * 256}


@pytest.mark.parametrize(
    ("family", "name", "products"),
    [
        ("simple_gla", "chunk_simple_gla", 2),
        ("simple_gla", "fused_recurrent_simple_gla", 2),
        ("delta_rule", "chunk_delta_rule", 3),
    ],
)
def test_flash_linear_attention(family, name, products):
    attend = getattr(pytest.importorskip(f"fla.ops.{family}"), name)
    gates = {"beta": r(2, 256, 4).sigmoid()} if products == 3 else {}
    count = flops_of(lambda: attend(*(r(2, 256, 4, 64) for _ in range(3)), **gates)[0].sum())
    assert count.complete and count.by_dtype == {"bf16": 3 * products * 2 * 2 * 256 * 4 * 64 * 64}
