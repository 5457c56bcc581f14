"""Work that passes no dispatch mode is counted or named, and nothing else is."""

import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_monitor import MFUCallback, MonitorWarning, count_flops, register_flops
from mfu_monitor.flops.formulas import registry
from mfu_monitor.flops.watching.hidden.triton import product_precisions
from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import PEAKS, Tiny, flops_of, ids, loader, monitored, trainer

pytestmark = pytest.mark.filterwarnings("ignore:mfu-monitor")
PRODUCT = 2 * 8 * 16 * 16


@pytest.fixture(autouse=True)
def _own_formulas(monkeypatch):
    monkeypatch.setattr(registry, "_USER_FUNCTIONS", {})


def function(forward, backward=lambda gradient, weight: gradient, name="Norm"):
    """Of x and a weight. Its name says nothing true."""

    def save_and_run(context, x, weight):
        context.save_for_backward(weight)
        return forward(x.detach(), weight.detach())

    def run_backward(context, gradient):
        return backward(gradient, *context.saved_tensors), None

    members = {"forward": staticmethod(save_and_run), "backward": staticmethod(run_backward)}
    return type(name, (torch.autograd.Function,), {**members, "__module__": "mylib.ops"})


def outside(x, weight):
    """NumPy stands in for a C++ extension: neither passes a dispatch mode."""
    return x.detach().numpy() @ weight.detach().numpy()


def into(buffer, x, weight):
    buffer.numpy()[:] = outside(x, weight)
    return buffer


def operands(weight_trains=True):
    return torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=weight_trains)


HIDDEN = {
    "returned": lambda x, w: torch.from_numpy(outside(x, w)),
    "copied": lambda x, w: torch.tensor(outside(x, w)),
    "by dlpack": lambda x, w: torch.from_dlpack(outside(x, w)),
    "into empty memory": lambda x, w: into(torch.empty_like(x), x, w),
    "into zeros, then cast": lambda x, w: into(torch.zeros(8, 16).double(), x, w).float(),
    "with a residual": lambda x, w: x + into(x.new_empty(8, 16), x, w),
    "before a counted product": lambda x, w: into(torch.empty(8, 16), x, w) @ w,
}
HARMLESS = {
    "straight through": lambda x, w: x.round(),
    "identity": lambda x, w: x.view_as(x),
    "a mask": lambda x, w: torch.zeros_like(x).masked_fill_(x > 0, 1),
    "nothing": lambda x, w: torch.zeros_like(x),
    "noise": lambda x, w: torch.empty_like(x).normal_(),
    "into a buffer": lambda x, w: torch.mm(x, w, out=torch.empty(8, 16)),
    "without an addend": lambda x, w: torch.addmm(torch.empty(8, 16), x, w, beta=0),
    "piece by piece": lambda x, w: (
        torch.empty_like(x).index_copy(0, torch.arange(8), x) * torch.tensor([[2.0]])
    ),
}


@pytest.mark.parametrize("way", HIDDEN)
@pytest.mark.parametrize("where", ["forward", "backward", "no_grad"])
def test_a_result_that_came_from_no_operator_is_named(way, where):
    hiding = function(HARMLESS["identity"], HIDDEN[way]) if where == "backward" else function(HIDDEN[way])
    alias = torch.set_grad_enabled(where != "no_grad")(hiding.apply)
    assert flops_of(lambda: alias(*operands())).missing == ("autograd function Norm of mylib.ops",)


@pytest.mark.parametrize("way", HARMLESS)
def test_a_function_of_torchs_own_operators_raises_no_alarm(way):
    harmless = function(HARMLESS[way], HARMLESS[way], name="FlashAttentionMatmul")
    assert flops_of(lambda: harmless.apply(*operands())).complete


def test_only_the_innermost_function_is_named():
    inner = function(HIDDEN["returned"], name="Inner")
    outer = function(lambda x, w: inner.apply(x, w) * 2, name="Outer")
    assert flops_of(lambda: outer.apply(*operands())).missing == ("autograd function Inner of mylib.ops",)


@pytest.mark.parametrize(
    ("name", "body", "is_named"),
    [
        ("rms_norm", lambda x, w: x @ w, True),
        ("loss", lambda x, w: torch.tensor(outside(x, w)), True),
        ("attention", lambda x, w: x * w[0], False),
    ],
)
def test_a_custom_operator_is_judged_by_what_it_does(name, body, is_named):
    operator = torch.library.custom_op(
        f"hidden::{name}", body, mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor"
    )
    count = flops_of(lambda: operator(*operands()), backward=False)
    assert (count.missing, count.total) == ((f"hidden::{name}",) if is_named else (), 0)


@pytest.mark.parametrize("way", ["class", "apply", "name", "exported name", "base"])
def test_an_autograd_function_takes_a_formula(way, monkeypatch):
    mixed = function(HIDDEN["before a counted product"], lambda gradient, weight: gradient @ weight.T)
    monkeypatch.setitem(sys.modules, "mylib", types.SimpleNamespace(Mixed=mixed))
    names = {"apply": mixed.apply, "name": "mylib.ops.Norm", "exported name": "mylib.Mixed"}
    register_flops(names.get(way, mixed), lambda x, weight: 4 * x.numel() * weight.shape[1])
    called = type("Derived", (mixed,), {}) if way == "base" else mixed
    count = flops_of(lambda: called.apply(*operands()))
    assert count.complete and (count.forward, count.backward) == (2 * PRODUCT, 4 * PRODUCT)


def test_the_name_in_the_warning_takes_a_formula_for_a_local_class():
    class Local(function(HIDDEN["returned"])):
        pass

    (missing,) = flops_of(lambda: Local.apply(*operands())).missing
    name, module = missing.removeprefix("autograd function ").split(" of ")
    register_flops(f"{module}.{name}", lambda x, weight: PRODUCT)
    count = flops_of(lambda: Local.apply(*operands()))
    assert count.complete and count.total == 3 * PRODUCT


@pytest.mark.parametrize("binding", [staticmethod, classmethod])
def test_a_function_is_unpatched_while_it_runs_and_after(binding):
    def forward(*args):
        assert vars(product)["forward"] is own
        return torch.from_numpy(outside(*args[-2:]))

    members = {
        "forward": (own := binding(forward)),
        "backward": staticmethod(lambda _, gradient: (gradient, None)),
    }
    product = type("Product", (torch.autograd.Function,), members)
    register_flops(product, lambda x, weight: PRODUCT)
    assert flops_of(lambda: product.apply(*operands())).total == 3 * PRODUCT
    assert vars(product)["forward"] is own


def test_its_backward_follows_what_needs_a_gradient_or_its_own_formula():
    hiding = function(HIDDEN["returned"])
    register_flops(hiding, lambda x, weight: PRODUCT)
    assert flops_of(lambda: hiding.apply(*operands(weight_trains=False))).backward == PRODUCT
    assert flops_of(lambda: hiding.apply(*operands()).detach()).backward == 0
    register_flops(hiding, lambda x, weight: PRODUCT, backward=lambda x, weight: 7)
    assert flops_of(lambda: hiding.apply(*operands())).backward == 7


@pytest.mark.parametrize(
    ("other", "passes"),
    [
        (torch.ones(16, 16, dtype=torch.int8), 1),
        (torch.ones(128, dtype=torch.uint8), 1),  # 4 bits, packed flat
        (torch.ones(2, 16, dtype=torch.int32), 1),  # as GPTQ packs it
        (torch.ones(8, 8, dtype=torch.bool), 2),  # a mask: x meets itself
    ],
)
def test_a_quantised_weight_gets_no_gradient(other, passes):
    layer = function(lambda x, w: x * 2)
    register_flops(layer, lambda x, weight: PRODUCT)
    assert flops_of(lambda: layer.apply(operands()[0], other)).backward == passes * PRODUCT


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (lambda x, w: (x.bfloat16() @ w.bfloat16()).float(), "bf16"),
        (lambda x, w: torch.from_numpy(outside(x.half(), w.half())).float(), "fp16"),
        (lambda x, w: [x.bfloat16(), x @ w][1], "fp32"),  # as when it saves a smaller copy for backward
    ],
)
def test_a_function_with_a_formula_counts_in_the_dtype_that_it_casts_to(forward, dtype):
    casting = function(forward)
    register_flops(casting, lambda x, weight: 1000)
    count = flops_of(lambda: casting.apply(*operands()))
    assert count.complete and count.by_dtype == {dtype: 3000}


@pytest.mark.parametrize(
    ("name", "spelling"), [("cast_a", "torch.ops.hidden.cast_a"), ("cast_b", "hidden::cast_b.default")]
)
def test_an_operator_that_casts_takes_a_formula_by_any_spelling(name, spelling):
    operator = torch.library.custom_op(
        f"hidden::{name}",
        lambda x, w: x.bfloat16() @ w.bfloat16(),
        mutates_args=(),
        schema="(Tensor x, Tensor w) -> Tensor",
    )
    register_flops(spelling, lambda x, w: PRODUCT)
    assert flops_of(lambda: operator(*operands()), backward=False).by_dtype == {"bf16": PRODUCT}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_function_with_a_formula_in_a_checkpoint(reentrant):
    hiding = function(HIDDEN["returned"])
    x, weight = operands()
    register_flops(hiding, lambda x, weight: PRODUCT)
    count = flops_of(
        lambda: checkpoint(lambda x: hiding.apply(x @ weight, weight), x, use_reentrant=reentrant)
    )
    assert (count.total, count.recomputed) == (6 * PRODUCT, 2 * PRODUCT)


def test_a_function_with_a_formula_in_compiled_code():
    layer = nn.Linear(16, 16, bias=False)
    hiding = function(lambda x, w: x + w[0])
    register_flops(hiding, lambda x, weight: 1000)
    call = torch.compile(lambda x: hiding.apply(layer(x), layer.weight), backend="aot_eager")
    rows, _ = monitored(layer, [torch.ones(8, 16)] * 3, lambda x: call(x).sum().backward())
    assert rows.values("perf/step_flops") == [2 * PRODUCT + 3000] * 3


@pytest.mark.parametrize(
    ("target", "options", "error"),
    [
        ("Norm", {}, "package.module.Function"),
        ("mylib::op", {"backward": len}, "backward= is for an autograd function"),
        ("mylib.Norm", {"backward": 2}, "backward must be a function"),
    ],
)
def test_a_registration_that_cannot_work_is_refused(target, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        register_flops(target, len, **options)


@pytest.mark.parametrize("result", [-1, None])
def test_a_formula_that_gives_no_count_is_named(result):
    hiding = function(HIDDEN["returned"])
    register_flops(hiding, lambda x, weight: result)
    with pytest.warns(MonitorWarning, match="Mend or replace the formula"):
        assert f"{result} is not a count" in flops_of(lambda: hiding.apply(*operands())).missing[0]


@pytest.mark.parametrize(
    ("other", "is_named"),
    [(nn.Linear(16, 16), True), (nn.LayerNorm(16), False), (nn.EmbeddingBag(2, 16), False)],
)
def test_a_forward_pass_on_another_thread_is_named(other, is_named):
    layer = nn.Linear(16, 16)
    x = torch.ones(8, 16, dtype=int if type(other) is nn.EmbeddingBag else None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(threading.get_ident).result()  # the thread is older than the step
        _, summary = monitored(layer, [x], lambda x: layer(pool.submit(other, x).result()))
    assert summary.missing == (("a forward pass on another thread",) if is_named else ())


def test_the_products_in_a_triton_kernels_code():
    code = """
      %1 = tt.load %0 : tensor<64x64x!tt.ptr<bf16>> loc("dot.py")
      %2 = tt.dot %1, %1, %c, inputPrecision = tf32 : tensor<64x64xbf16> * tensor<64x64xbf16> -> tensor<64x64xf32>
      %3 = tt.dot %2, %2, %c, inputPrecision = tf32 : tensor<64x64xf32> * tensor<64x64xf32> -> tensor<64x64xf32>
      %4 = tt.dot %2, %2, %c : tensor<64x64xf32> * tensor<64x64xf32> -> tensor<64x64xf32>
    """
    assert product_precisions(code) == ["bf16", "tf32", "fp32"]


def test_a_product_into_a_wider_sum_has_the_precision_of_its_factors():
    accumulate = torch.library.custom_op(
        "hidden::accumulate",
        lambda total, a, b: None,
        mutates_args=["total"],
        schema="(Tensor(a!) total, Tensor a, Tensor b) -> ()",
    )
    register_flops(accumulate, lambda total, a, b: PRODUCT)
    factors = (t.detach().bfloat16() for t in operands())
    assert flops_of(lambda: accumulate(torch.zeros(8, 16), *factors)).by_dtype == {"bf16": PRODUCT}


@needs_to_watch_compiled
@pytest.mark.parametrize("taken", [True, False])
def test_the_branch_of_a_cond_that_is_taken(taken):
    layer = nn.Linear(16, 16, bias=False)
    x = torch.ones(8, 16, requires_grad=True)

    def branch(x):
        return torch.cond(x.sum() > (0 if taken else 1e9), lambda t: layer(t).sin(), lambda t: t * 2, (x,))

    assert count_flops(layer, x, step=branch).total == 3 * PRODUCT * taken
    rows, summary = monitored(layer, [x] * 3, lambda x: branch(x).sum().backward())
    assert rows.values("perf/step_flops") == [3 * PRODUCT] * 3 * taken and summary.missing == ()


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_attention_on_a_nested_tensor(layout):
    lengths = [3, 5, 9]
    layer = nn.Linear(16, 16)
    x = torch.nested.nested_tensor([torch.randn(n, 16) for n in lengths], layout=layout)

    def attend(x):
        q = layer(x).reshape(3, -1, 2, 8).transpose(1, 2)
        q = q if layout == torch.jagged else q.contiguous()
        mixed = nn.functional.scaled_dot_product_attention(q, q, q).transpose(1, 2).contiguous()
        return torch.nested.to_padded_tensor(mixed, 0.0).sum()

    count = count_flops(layer, x, step=attend)
    linear, attention = 2 * sum(lengths) * 256, 4 * 16 * sum(n * n for n in lengths)
    assert count.complete and (count.forward, count.backward) == (linear + attention, linear + 2 * attention)


def test_an_incomplete_count_shows_as_a_lower_bound(capsys):
    hiding = function(HIDDEN["returned"])
    lightning_trainer = trainer(callback := MFUCallback(**PEAKS), enable_progress_bar=True)
    with pytest.warns(MonitorWarning, match="lower bound.*Norm.*register_flops"):
        lightning_trainer.fit(Tiny(lambda: hiding.apply(*operands())), loader([ids()] * 5))
    assert re.search(r"mfu_note\W+a\s+lower", capsys.readouterr().out)
    rows = [line.split(maxsplit=1) for line in str(callback.summary()).splitlines()[1:]]
    assert [label for label, text in rows if text.startswith("at least ")] == ["MFU", "MAMFU", "TFLOP/s"]
