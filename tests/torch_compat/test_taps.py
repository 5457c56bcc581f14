"""A tapped operator gives what it would have given, wherever it is called from, and no tap outlives its monitor."""

import contextlib
import gc
import multiprocessing
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from mfu_monitor import Monitor
from mfu_monitor.torch_compat import taps
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.helpers import PEAKS, is_watched, python

FLOPS = 4 * 4 * 64  # of the step in `listening`


def tapped():
    return {operator for operator in taps._taps if taps.is_tapped(operator)}


@contextlib.contextmanager
def listening():
    """Runs its block inside a step that is heard and not watched. The monitor must have nothing to complain of."""
    model, x = nn.Linear(8, 8, bias=False), torch.ones(4, 8)
    with Monitor(model, **PEAKS) as monitor:
        for _ in range(2):
            with monitor.step(x, accumulating=False):
                model(x).sum().backward()
        with monitor.step(x, accumulating=False):
            assert taps.is_tapped(torch.ops.aten.mm.default) and not is_watched()
            model(x).sum().backward()
            yield monitor
    assert not monitor.summary().warnings


def square(x: torch.Tensor) -> torch.Tensor:
    return (x @ x).tanh()


class Square(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x @ x

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient @ x.T + x.T @ gradient


def with_fakes(x):
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
        return (fake @ fake).shape


def nested(x, layout):
    rows = torch.nested.nested_tensor([x[:2], x], layout=layout)
    return F.linear(rows, x).unbind()


def fast_path(x):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    with torch.no_grad():
        return nn.TransformerEncoder(layer, 1).eval()(x[None], src_key_padding_mask=torch.arange(4)[None] > 2)


def in_inference_mode(x):
    with torch.inference_mode():
        return F.linear(x + 1, x), F.embedding(x.long().abs(), x), x.max(0), x.sort(stable=True)


def quantised(x):
    values = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    return model(x), values.max().dequantize(), values.topk(2).indices


def sparse_gradient(x):
    table = x.clone().requires_grad_()
    F.embedding(torch.tensor([[0, 1]]), table, sparse=True).sum().backward()
    return table.grad.to_dense()


def forward_mode(x):
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        return tuple(torch.autograd.forward_ad.unpack_dual(dual @ x))


USES = {
    "vmap": lambda x: torch.vmap(square)(x.expand(3, 4, 4)),
    "gradient of each sample": lambda x: torch.vmap(torch.func.grad(lambda y: Square.apply(y).sum()))(
        x[None]
    ),
    "hessian": lambda x: torch.func.hessian(lambda y: square(y).sum())(x),
    "functionalize": lambda x: torch.func.functionalize(square)(x),
    "forward mode": forward_mode,
    "script": lambda x: torch.jit.script(square)(x),
    "trace": lambda x: torch.jit.trace(square, x)(x),
    "export": lambda x: torch.export.export(nn.Linear(4, 4), (x,)).module()(x),
    "fake": with_fakes,
    "meta": lambda x: torch.tensor((x.to("meta") @ x.to("meta")).shape),
    "sparse": lambda x: (x.to_sparse() @ x, x.to_sparse_csr() @ x, torch.addmm(x, x.to_sparse(), x)),
    "sparse gradient": sparse_gradient,
    "mkldnn": lambda x: F.linear(x.to_mkldnn(), x.to_mkldnn()).to_dense(),
    "nested": lambda x: nested(x, torch.strided),
    "jagged": lambda x: nested(x, torch.jagged),
    "fast path": fast_path,
    "complex": lambda x: torch.complex(x, x).mH @ torch.complex(x, x).conj(),
    "negative view": lambda x: torch.complex(x, x).conj().imag @ x,
    "integers": lambda x: (x.long() @ x.long(), torch._int_mm(x.char(), x.char())),
    "quantised": quantised,
    "empty": lambda x: (
        x[:0] @ x,
        x[:, :0] @ x[:0],
        F.scaled_dot_product_attention(*[x[None, None, :0]] * 3),
    ),
    "out": lambda x: (
        torch.mm(x, x, out=torch.empty(0)),
        torch.max(x, 0, out=(torch.empty(0), torch.empty(0).long())),
    ),
    "in place": lambda x: x.clone().addmm_(x, x, beta=0.5, alpha=2),
    "scalars": lambda x: (torch.addmm(x, x, x, beta=0, alpha=True), torch.max(x, torch.tensor(0.5))),
    "generator": lambda x: torch.multinomial(x.abs(), 2, generator=torch.Generator().manual_seed(1)),
    "convolution": lambda x: F.conv_transpose1d(F.conv1d(x[None], x[..., None]), x[..., None]),
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("use", USES)
def test_results_are_the_same(use):
    def run():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return USES[use](torch.rand(4, 4))

    expected = run()
    with listening():
        found = run()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("use", "flops"), [("fake", 0), ("meta", 0), ("vmap", 3 * 128), ("out", 128)])
def test_only_real_work_is_heard(use, flops):
    with listening() as monitor:
        USES[use](torch.rand(4, 4))
    assert monitor.metrics["perf/step_flops"] == FLOPS + flops


@pytest.mark.parametrize(
    "fail",
    [
        lambda x: x @ x[:3],
        lambda x: x @ x.double(),
        lambda x: F.embedding(torch.tensor([9]), x),
        lambda x: x.to_sparse().topk(1),
    ],
    ids=["shapes", "dtypes", "index", "not implemented"],
)
def test_an_operators_error_is_unchanged_and_listening_goes_on(fail):
    x = torch.ones(4, 4)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        fail(x)
    with listening() as monitor:
        with pytest.raises(expected.type) as found:
            fail(x)
        x @ x
    assert str(found.value).splitlines()[0] == str(expected.value).splitlines()[0]
    assert monitor.metrics["perf/step_flops"] == FLOPS + 128


def test_an_operators_warning_still_arrives():
    x = torch.ones(4, 4)
    with listening(), pytest.warns(UserWarning, match="resized"):
        torch.mm(x, x, out=torch.empty(3))


def test_no_tap_is_left_after_close_or_collection():
    before = tapped()
    with listening():
        with listening():
            pass
        assert taps.is_tapped(torch.ops.aten.mm.default)
    assert tapped() == before
    model, x = nn.Linear(4, 4), torch.ones(1, 4)
    monitor = Monitor(model, **PEAKS)
    with monitor.step(x):
        model(x)
    del monitor
    gc.collect()
    assert tapped() == before
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert {each for each in taps._taps if has_kernel(each.name(), "BackendSelect")} == before


def multiply_and_check():
    assert (torch.ones(4, 4) @ torch.ones(4, 4)).sum() == 64


def test_a_forked_child_multiplies():
    with listening() as monitor:
        child = multiprocessing.get_context("fork").Process(target=multiply_and_check)
        child.start()
        child.join(30)
    assert child.exitcode == 0 and monitor.metrics["perf/step_flops"] == FLOPS


THREADS = """
import threading, torch
from mfu_monitor import Monitor

def multiply():
    x = torch.ones(32, 32)
    while not done.is_set():
        assert (x @ x)[0, 0] == 32 and torch.bmm(x[None], x[None]).argmax() == 0

done, model, x = threading.Event(), torch.nn.Linear(8, 8, bias=False), torch.ones(4, 8)
threads = [threading.Thread(target=multiply, daemon=True) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(8):
    with Monitor(model, peak_tflops=1, mamf_tflops=1) as monitor:
        for _ in range(3):
            with monitor.step(x, accumulating=False):
                model(x).sum().backward()
    assert monitor.metrics["perf/step_flops"] == 1024
assert all(thread.is_alive() for thread in threads)
done.set()
for thread in threads:
    thread.join()
"""


def test_other_threads_multiply_while_monitors_open_and_close():
    """In a process of its own, since a tap that another thread has called stays for good."""
    result = python("-c", THREADS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("first_inside", [False, True])
def test_no_graph_is_added_before_during_or_after(backend, first_inside):
    torch.compiler.reset()
    model, x = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend=backend), torch.ones(2, 4)
    before = graphs_compiled()
    if not first_inside:
        model(x).sum().backward()
    with listening() as monitor:
        model(x).sum().backward()
    model(x).sum().backward()
    assert graphs_compiled() == before + 1
    assert monitor.metrics["perf/step_flops"] == FLOPS + 4 * 2 * 16
