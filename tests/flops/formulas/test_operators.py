import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import register_flop_formula

from mfu_monitor import MFUCallback, MonitorWarning, count_flops, register_flops
from tests.support.features import Orthogonalising, needs_fp8_matmul, needs_grouped_matmul
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, Tiny, fit, flops_of, ids, monitored

r = torch.randn
sizes = st.integers(1, 5)


def eight_bit(*shape):
    return r(*shape).to(torch.float8_e4m3fn)


def half(*shape):
    return r(*shape, dtype=torch.bfloat16)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


MULTIPLY_ADDS = {
    "mm": (lambda: r(3, 5) @ r(5, 7), 3 * 5 * 7),
    "broadcast": (lambda: r(2, 1, 3, 5) @ r(4, 5, 7), 2 * 4 * 3 * 5 * 7),
    "matrix-vector": (lambda: r(3, 5) @ r(5), 15),
    "dot": (lambda: r(5) @ r(5), 5),
    "addmv": (lambda: torch.addmv(r(3), r(3, 5), r(5)), 15),
    "addmm in place": (lambda: r(3, 7).addmm_(r(3, 5), r(5, 7)), 105),
    "addbmm": (lambda: torch.addbmm(r(3, 7), r(2, 3, 5), r(2, 5, 7)), 210),
    "baddbmm": (lambda: torch.baddbmm(r(1), r(2, 3, 5), r(2, 5, 7)), 210),
    "out=": (lambda: torch.mm(r(3, 5), r(5, 7), out=torch.empty(3, 7)), 105),
    "einsum": (lambda: torch.einsum("bij,bkj->bik", r(2, 3, 5), r(2, 7, 5)), 210),
    "tensordot": (lambda: torch.tensordot(r(3, 4, 5), r(4, 5, 7)), 3 * 20 * 7),
    "bilinear": (lambda: functional.bilinear(r(6, 3), r(6, 5), r(7, 3, 5)), 6 * 7 * 3 * 5),
    "complex": (lambda: r(3, 5, dtype=torch.cfloat) @ r(5, 7, dtype=torch.cfloat), 4 * 105),
    "sparse": (lambda: torch.sparse.mm(torch.eye(9).to_sparse(), r(9, 7)), 9 * 7),
    "sparse csr": (lambda: torch.eye(9).to_sparse_csr() @ r(9, 7), 9 * 7),
    "scaled": (
        lambda: torch._scaled_mm(
            eight_bit(16, 32), eight_bit(48, 32).t(), r(()), r(()), out_dtype=torch.float32
        ),
        16 * 32 * 48,
    ),
    "grouped rows": (lambda: torch._grouped_mm(half(24, 16), half(2, 16, 32), offsets(8, 24)), 24 * 16 * 32),
    "grouped, rows unused": (
        lambda: torch._grouped_mm(half(24, 16), half(2, 16, 32), offsets(8, 16)),
        16 * 16 * 32,
    ),
    "grouped inner": (lambda: torch._grouped_mm(half(16, 24), half(24, 32), offsets(8, 24)), 24 * 16 * 32),
    "grouped columns": (lambda: torch._grouped_mm(half(2, 8, 16), half(16, 32), offsets(8, 32)), 8 * 16 * 32),
    "jagged": (
        lambda: functional.linear(
            torch.nested.nested_tensor([r(2, 5), r(4, 5)], layout=torch.jagged), r(7, 5)
        ),
        6 * 35,
    ),
}
NEEDS = {"scaled": needs_fp8_matmul, "grouped": needs_grouped_matmul}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=NEEDS.get(form.split()[0].rstrip(","), ())) for form in MULTIPLY_ADDS]
)
def test_matmul_forms(form):
    compute, multiply_adds = MULTIPLY_ADDS[form]
    count = flops_of(compute)
    assert (count.total, count.complete) == (2 * multiply_adds, True)


@given(
    st.integers(1, 3),
    st.booleans(),
    sizes,
    sizes,
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 2),
    st.booleans(),
)
def test_convolutions(dims, transposed, ins, outs, groups, kernel, stride, input_gradient):
    layer = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")(
        ins * groups, outs * groups, kernel, stride, groups=groups
    )
    x = r(2, ins * groups, *[5] * dims, requires_grad=input_gradient)
    positions = 5 if transposed else (5 - kernel) // stride + 1
    forward = 2 * 2 * groups * ins * outs * (kernel * positions) ** dims
    count = count_flops(layer, x)
    assert (count.forward, count.backward) == (forward, forward * (1 + input_gradient))


@given(st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]), sizes, sizes, sizes, st.booleans(), st.booleans())
def test_recurrent_layers(kind, rows, length, hidden, both_ways, frozen):
    layer = kind(6, hidden, batch_first=True, bidirectional=both_ways).requires_grad_(not frozen)
    gates = {nn.LSTM: 4, nn.GRU: 3, nn.RNN: 1}[kind] * hidden * 2 * rows * (1 + both_ways)
    forward = gates * length * (6 + hidden)
    backward = gates * (length * 6 + (length - 1) * hidden) + forward * (not frozen)
    count = count_flops(layer, r(rows, length, 6, requires_grad=True))
    assert (count.forward, count.backward) == (forward, backward)


@pytest.mark.parametrize("mode", ["train", "no_grad", "inference_mode"])
def test_an_encoder_layer_has_one_forward_count_in_every_mode(mode):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).train(mode == "train")

    def step(x):
        with getattr(torch, mode, torch.enable_grad)():
            layer(x)
            layer.self_attn(x, x, x)

    attention = 4 * 32 * 32 + 2 * 10 * 32
    count = count_flops(layer, r(2, 10, 32), step=step)
    assert (count.forward, count.complete) == (2 * 20 * (2 * attention + 2 * 32 * 48), True)


def keep_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize(
    ("options", "recomputed_layers"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": False, "context_fn": keep_matmuls}, 0),
    ],
)
@pytest.mark.parametrize("as_function", [False, True])
def test_recomputation_is_kept_apart(options, recomputed_layers, as_function):
    net = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.Tanh())
    block = (lambda x: ((x @ net[0].weight).tanh() @ net[2].weight).tanh()) if as_function else net
    count = count_flops(net, r(4, 8, requires_grad=True), step=lambda x: checkpoint(block, x, **options))
    layer = 2 * 4 * 8 * 8
    assert (count.total, count.recomputed) == (6 * layer, recomputed_layers * layer)


def test_a_gradient_penalty_is_model_work():
    net = nn.Linear(8, 6, bias=False)

    def step(x):
        (gradient,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return gradient.square().sum()

    count = count_flops(net, r(4, 8, requires_grad=True), step=step)
    assert (count.total, count.recomputed) == (3 * 2 * 4 * 8 * 6, 0)


def test_a_functional_gradient_is_no_recomputation():
    net = nn.Linear(8, 6, bias=False)
    count = count_flops(
        net, r(4, 8), step=lambda x: torch.func.grad(lambda x: net(x).sum())(x).square().sum()
    )
    assert (count.total, count.recomputed) == (3 * 2 * 4 * 8 * 6, 0)


def test_jagged_rows_in_backward():
    net = nn.Linear(5, 7, bias=False)
    x = torch.nested.nested_tensor([r(2, 5), r(4, 5)], layout=torch.jagged, requires_grad=True)
    count = count_flops(net, step=lambda _: net(x).values())
    assert (count.total, count.complete) == (3 * 2 * 6 * 35, True)


def test_a_quantiser_of_weights_hides_no_product():
    class Round(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight, scale: (weight / scale).round() * scale)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    net = nn.Linear(5, 7)
    assert count_flops(net, r(3, 5), step=lambda x: x @ Round.apply(net.weight, r(7, 1)).T).complete


def test_muon_is_not_model_work_but_a_teacher_inside_its_closure_is():
    class WithMuon(Tiny):
        def training_step(self, batch, batch_idx):
            with torch.no_grad():
                r(3, 5) @ r(5, 7)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            return Orthogonalising([self.net[2].weight])

    rows = fit(MFUCallback(**PEAKS), WithMuon(), [ids()] * 3)
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN + 210] * 3


@needs_fp8_matmul
def test_each_precision_counts_against_its_own_peak(pretend_device, clock):
    pretend_device("NVIDIA H100 80GB HBM3")

    def step(_):
        for _ in range(4):
            MULTIPLY_ADDS["scaled"][0]()
        with torch.autocast("cpu", torch.bfloat16):
            r(16, 32) @ r(32, 48)
        clock.advance(1e-9)

    rows, summary = monitored(
        nn.Linear(1, 1).bfloat16(), [None] * 3, step, peak_tflops=None, mamf_tflops=None
    )
    flops = 5 * 2 * 16 * 32 * 48
    peak = 1 / (0.8 / 1978.9 + 0.2 / 989.4)
    assert rows.values("perf/peak_tflops")[-1] == pytest.approx(peak)
    assert rows.values("perf/mfu")[-1] == pytest.approx(flops / 1e-9 / 1e12 / peak)
    assert summary.mamfu == pytest.approx(flops / 1e-9 / 1e12 * (0.8 / 1402.6 + 0.2 / 794.5))
    assert "fp8 peak" in str(summary) and "bf16 peak" in str(summary)


def test_a_given_count_still_finds_the_dtype_of_autocast(pretend_device, clock):
    pretend_device("NVIDIA A100-SXM4-80GB")
    net = nn.Linear(4, 4)
    step = torch.autocast("cpu", torch.bfloat16)(lambda x: (net(x), clock.advance(1)))
    rows, _ = monitored(net, [r(2, 4)] * 2, step, flops_per_batch=156e12, peak_tflops=None)
    assert rows.values("perf/mfu") == pytest.approx([0.5, 0.5])


def custom_product(name):
    @torch.library.custom_op(f"mfu_test::{name}", mutates_args=())
    def operator(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    return operator


def test_an_unknown_kernel_is_named_until_it_has_a_formula():
    operator = custom_product("mystery")
    net = nn.Linear(5, 5)

    def step(x):
        operator(net(x).detach(), r(5, 7))

    with pytest.warns(MonitorWarning, match="incomplete.*mfu_test::mystery") as caught:
        rows, summary = monitored(net, [r(3, 5)] * 3, step)
    assert (
        len(caught) == 1 and summary.missing == ("mfu_test::mystery",) and "mfu_test::mystery" in str(summary)
    )
    assert rows.values("perf/flops_incomplete") == [1] * 3

    register_flops(operator, lambda a, b: 2 * a.numel() * b.shape[1])
    count = count_flops(net, r(3, 5), step=step)
    assert count.complete and count.by_operator == {"aten::addmm": 150, "mfu_test::mystery": 210}


def test_a_formula_registered_with_torch_is_honoured():
    operator = custom_product("known_to_torch")
    register_flop_formula(torch.ops.mfu_test.known_to_torch)(
        lambda a, b, out_shape: 1000 * a[0] * out_shape[1]
    )
    assert flops_of(lambda: operator(r(3, 5), r(5, 7))).total == 21_000


def test_a_formula_that_raises_marks_the_count_incomplete():
    operator = custom_product("badly_described")
    register_flops("mfu_test::badly_described", lambda a: 0)
    with pytest.warns(MonitorWarning, match="badly_described.*TypeError"):
        assert not flops_of(lambda: operator(r(3, 5), r(5, 7))).complete


def test_a_kernel_that_passes_no_dispatcher_is_named():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return torch.from_numpy(x.numpy() @ weight.detach().numpy())

        @staticmethod
        def backward(ctx, gradient):
            return None, torch.zeros(5, 5)

    net = nn.Linear(5, 5)
    with pytest.warns(MonitorWarning, match=r"autograd function \S+\.Opaque of"):
        assert not count_flops(net, r(3, 5), step=lambda x: Opaque.apply(x, net.weight)).complete


@pytest.mark.parametrize("function", [torch.prod, torch.cumprod])
def test_watching_changes_no_bit_of_gradients_that_torch_computes_otherwise_under_a_mode(function):
    net = nn.Linear(30, 30)
    x = r(50, 30)
    gradients = []

    def step(x):
        gradients.append(torch.autograd.grad(function(net(x).sigmoid() + 0.5, 1).sum(), net.weight)[0])

    rows, _ = monitored(net, [x] * 3, step)
    assert torch.equal(gradients[0], gradients[2])
    assert rows.values("perf/step_flops") == [2 * 2 * 50 * 30 * 30] * 3


def test_registering_something_else_is_refused():
    with pytest.raises(TypeError, match="not a torch operator"):
        register_flops(print, lambda: 0)


@pytest.mark.gpu
@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_told_from_fp32(tf32):
    net = nn.Sequential(nn.Conv1d(8, 8, 1), nn.Linear(16, 16)).cuda()
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=not tf32):
            count = count_flops(net, r(2, 8, 16).cuda(), backward=False)
    finally:
        torch.set_float32_matmul_precision("highest")
    convolution, linear = 2 * 2 * 16 * 8 * 8, 2 * 2 * 8 * 16 * 16
    assert count.by_dtype == dict(
        zip(("fp32", "tf32")[:: 1 if tf32 else -1], (convolution, linear), strict=True)
    )


@pytest.mark.gpu
def test_fp8_and_grouped_products_on_the_gpu():
    with torch.device("cuda"):
        a, b = half(64, 32).requires_grad_(), half(2, 32, 48).requires_grad_()
        grouped = flops_of(lambda: torch._grouped_mm(a, b, offsets(16, 64)))
        scaled = flops_of(MULTIPLY_ADDS["scaled"][0])
    assert (grouped.by_dtype, scaled.by_dtype) == ({"bf16": 6 * 64 * 32 * 48}, {"fp8": 2 * 16 * 32 * 48})


@pytest.mark.parametrize("outputs", [16, 24])
def test_a_matmul_that_an_autograd_function_runs_again_is_recomputation(outputs):
    class SquaredOutputs(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(x, weight)
            return (x @ weight).square().sum()

        @staticmethod
        def backward(context, gradient):
            x, weight = context.saved_tensors
            # With 16 outputs nothing is run again, and a gradient has the very layout of the forward matmul.
            inner = 2 * gradient * (x @ weight if outputs == 24 else x)
            return inner @ weight.T.contiguous(), x.T @ inner

    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, outputs, requires_grad=True)
    counted = flops_of(lambda: SquaredOutputs.apply(x, weight))
    product = 2 * 8 * 16 * outputs
    assert (counted.total, counted.recomputed) == (3 * product, product * (outputs == 24))


class TiedPair(torch.autograd.Function):
    """x W^T W. Each gradient has the layout of one of its forward matmuls."""

    @staticmethod
    def forward(context, x, weight):
        hidden = x @ weight.T
        context.save_for_backward(x, weight, hidden)
        return hidden @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight, hidden = context.saved_tensors
        inner = gradient.contiguous() @ weight.T
        return inner @ weight, hidden.T @ gradient + inner.T @ x


class ScoresAgain(torch.autograd.Function):
    """q k^T v, without keeping the scores."""

    @staticmethod
    def forward(context, q, k, v):
        context.save_for_backward(q, k, v)
        return q @ k.mT @ v

    @staticmethod
    def backward(context, gradient):
        q, k, v = context.saved_tensors
        inner = gradient.contiguous() @ v.mT
        return inner @ k, inner.mT @ q, (q @ k.mT).mT @ gradient


def test_a_repeat_is_told_from_a_gradient_of_the_same_layout():
    def leaves(*shapes):
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    tied = flops_of(lambda: TiedPair.apply(*leaves((8, 16), (24, 16))))
    assert (tied.total, tied.recomputed) == (6 * 2 * 8 * 16 * 24, 0)
    attention = flops_of(lambda: ScoresAgain.apply(*leaves(*[(2, 8, 4)] * 3)))
    product = 2 * 2 * 8 * 8 * 4
    assert (attention.total, attention.recomputed) == (6 * product, product)


def test_batched_gradients_pass_through_an_autograd_function():
    net = nn.Linear(16, 24)
    gradients = []
    x, directions = r(8, 16), r(3, 8, 16)

    def step(x):
        output = TiedPair.apply(x, net.weight)
        gradients.append(torch.autograd.grad(output, net.weight, directions, is_grads_batched=True))

    step(x)
    rows, summary = monitored(net, [x], step)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert rows.values("perf/step_flops") == [(2 + 3 * 4) * 2 * 8 * 16 * 24] and summary.warnings == ()


@pytest.mark.parametrize("points", [5, 30])
def test_distances_cost_one_product_by_either_of_torchs_ways(points):
    assert flops_of(lambda: torch.cdist(r(points, 7), r(4, 7)), backward=False).total == 2 * points * 4 * 7


def test_a_function_is_not_taken_for_experts_by_its_models_name():
    class PhimoeMultiplier(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    assert flops_of(lambda: PhimoeMultiplier.apply(torch.ones(2, requires_grad=True))).complete
